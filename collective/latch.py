"""A latch blocks one thread until another opens it."""

import threading
from typing import Protocol

from collective.signals import reraise_from_handler


class Latch(Protocol):
    """A latch has one waiter, which must not wait again once it has been let go."""

    def wait(self, seconds: float, /) -> None:
        """Block until it is opened, or the time is up."""

    def open(self) -> None:
        """Let the waiter go. Any thread may call this any number of times, and it is quick."""


class SleepingLatch:
    """The `Latch` whose waiter only sleeps."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def wait(self, seconds: float, /) -> None:
        self._lock.acquire(timeout=min(max(seconds, 0), threading.TIMEOUT_MAX))

    def open(self) -> None:
        try:
            self._lock.release()
        except RuntimeError as error:
            # It is open already.
            reraise_from_handler(error)
