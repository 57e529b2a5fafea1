"""What a thread blocks on until another tells it to go on."""

import threading
from typing import Protocol


class Latch(Protocol):
    """For one waiter, and opened once."""

    def wait(self, seconds: float, /) -> None:
        """Block until it is opened, or the time is up."""

    def open(self) -> None:
        """From any thread. It never blocks for long."""


class SleepingLatch:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def wait(self, seconds: float, /) -> None:
        self._lock.acquire(timeout=seconds)

    def open(self) -> None:
        self._lock.release()
