"""The helper threads that talk to CUDA and wait for it, so that the runtime's loop never does."""

from collections import deque
from collections.abc import Callable
from threading import Condition

from collective.signals import start_thread

MAX_THREADS = 32
LINGER_SECONDS = 0.2


class Helpers:
    """Starts jobs in order, each at once while fewer than `MAX_THREADS` run. Idle threads end."""

    def __init__(self, when_idle: Callable[[], None]) -> None:
        self._when_idle = when_idle
        self._jobs: deque[Callable[[], None]] = deque()
        self._changed = Condition()
        self._threads = 0
        self._waiting = 0

    def submit(self, job: Callable[[], None]) -> None:
        """`job` must not raise. If this does, no thread could be had, and `job` never runs."""
        with self._changed:
            if len(self._jobs) >= self._waiting and self._threads < MAX_THREADS:
                try:
                    start_thread(self._serve, "collective-cuda")
                    self._threads += 1
                except RuntimeError:
                    if not self._threads:
                        raise
            self._jobs.append(job)
            self._changed.notify()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._waiting += 1
                self._changed.wait_for(lambda: self._jobs, LINGER_SECONDS)
                self._waiting -= 1
                if not self._jobs:
                    self._threads -= 1
                    last = not self._threads
                    break
                job = self._jobs.popleft()
            job()
            # The job holds the call's arrays, which must not live on while this thread idles.
            del job
        if last:
            self._when_idle()
