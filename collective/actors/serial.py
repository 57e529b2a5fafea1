"""A thread that runs jobs one after another."""

import logging
import queue
import threading
from collections.abc import Callable

log = logging.getLogger("collective")

Job = Callable[[], None]


class Serial:
    """Takes a job in one step, which Ctrl-C cannot leave half done as in a `ThreadPoolExecutor`.

    It also goes on after the main thread has returned.
    """

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._stopped = False
        self._draining = threading.Lock()
        self.thread = threading.Thread(target=self._run, name=name, daemon=True)

    def submit(self, job: Job) -> None:
        """Any thread may submit. Once the thread has stopped, those who submit run the jobs."""
        self._jobs.put(job)
        if self._stopped:
            self._drain()

    def stop(self) -> None:
        """Stop after the jobs that are waiting."""
        self.submit(lambda: setattr(self, "_stopped", True))

    def _run(self) -> None:
        while not self._stopped:
            try:
                self._jobs.get()()
            except BaseException:
                # A callback may raise SystemExit.
                log.exception("a job on %s raised", self.thread.name)
        self._drain()

    def _drain(self) -> None:
        while not self._jobs.empty() and self._draining.acquire(blocking=False):
            try:
                if not self._jobs.empty():
                    self._jobs.get()()
            finally:
                self._draining.release()
