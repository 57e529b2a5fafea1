"""A latch blocks one thread until another opens it."""

import contextlib
import threading
from typing import Protocol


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
        # Releasing raises if the latch is open already.
        with contextlib.suppress(RuntimeError):
            self._lock.release()
