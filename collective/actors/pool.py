"""Threads that run jobs side by side."""

import itertools
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable

from collective.actors import process
from collective.signals import reraise_from_handler, start_thread

log = logging.getLogger("collective")

Job = Callable[[], object]

_JOIN_SECONDS = 0.001


class Pool:
    """Starts up to `size` threads as they are needed. The interpreter's exit waits for its jobs.

    Any thread may submit. Unlike a `ThreadPoolExecutor` it takes no lock, since a signal handler
    may interrupt the main thread in here, and then wait for a job.
    """

    def __init__(self, size: int, name: str) -> None:
        self._size, self._name = size, name
        # None tells a thread to end once no job is left.
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._starts, self._stopped = itertools.count(), False
        self._living: set[int] = set()
        # A thread leaves an item here each time that it is free again.
        self._idle: deque[None] = deque(maxlen=size)
        process.join_at_exit(self)

    def submit(self, job: Job) -> None:
        """If there is no thread and none can be started, the job runs here."""
        self._jobs.put(job)
        if self._stopped or (not self._take_idle() and next(self._starts) < self._size):
            try:
                start_thread(self._run, self._name)
            except RuntimeError as error:
                reraise_from_handler(error)
                self._starts = itertools.count(len(self._living))
                if self._stopped or not self._living:
                    self._drain()

    def stop(self) -> None:
        """Have the threads end after the jobs that are waiting. A later job gets a new one."""
        self._stopped = True
        self._jobs.put(None)

    def join(self) -> None:
        self.stop()
        self._drain()
        while self._living:
            time.sleep(_JOIN_SECONDS)

    def _take_idle(self) -> bool:
        try:
            self._idle.pop()
        except IndexError as error:
            reraise_from_handler(error)
            return False
        return True

    def _run(self) -> None:
        self._living.add(threading.get_ident())
        try:
            while self._do(self._jobs.get()):
                self._idle.append(None)
            self._drain()
        finally:
            self._living.discard(threading.get_ident())

    def _drain(self) -> None:
        try:
            while True:
                self._do(self._jobs.get_nowait())
        except queue.Empty:
            pass
        finally:
            if self._stopped:
                self._jobs.put(None)

    def _do(self, job: Job | None) -> bool:
        try:
            if job is not None:
                job()
        except Exception as error:
            reraise_from_handler(error)
            log.exception("a job on %s raised", self._name)
        return job is not None
