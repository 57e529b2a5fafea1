"""What a thread blocks on until another tells it to go on."""

import contextlib
import threading
from typing import Protocol


class Latch(Protocol):
    """For one waiter, which must not wait again once it has been let go."""

    def wait(self, seconds: float, /) -> None:
        """Block until it is opened, or the time is up."""

    def open(self) -> None:
        """From any thread, any number of times. It never blocks for long."""


class SleepingLatch:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def wait(self, seconds: float, /) -> None:
        self._lock.acquire(timeout=min(max(seconds, 0), threading.TIMEOUT_MAX))

    def open(self) -> None:
        with contextlib.suppress(RuntimeError):  # it is open already
            self._lock.release()
