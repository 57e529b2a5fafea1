"""Threads that run jobs side by side."""

import _thread
import queue
from collections import deque
from collections.abc import Callable


class Pool:
    """One thread gives it jobs, which must not raise. It starts up to `size` threads as needed.

    A `ThreadPoolExecutor` and a `Thread` take locks that all of their kind share. A signal handler
    may have interrupted the main thread in one of those, and wait for the job.
    """

    def __init__(self, size: int) -> None:
        self._size, self._started = size, 0
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._ended: queue.SimpleQueue[None] = queue.SimpleQueue()
        # A thread leaves an item here each time that it is free again.
        self._idle: deque[None] = deque(maxlen=size)

    def submit(self, job: Callable[[], None]) -> None:
        """If there is no thread and none can be started, the job runs here."""
        if self._idle:
            self._idle.pop()
        elif self._started < self._size:
            try:
                _thread.start_new_thread(self._run, ())
                self._started += 1
            except RuntimeError:
                if not self._started:
                    return job()
        self._jobs.put(job)

    def close(self) -> None:
        """Wait for the jobs, and end the threads."""
        started, self._started = self._started, 0
        for _ in range(started):
            self._jobs.put(None)
        for _ in range(started):
            self._ended.get()

    def _run(self) -> None:
        try:
            while job := self._jobs.get():
                job()
                # The job holds its arrays.
                del job
                self._idle.append(None)
        finally:
            self._ended.put(None)
