"""The handle on a submitted call: the only part of it that other threads see."""

from collective.latch import SleepingLatch
from collective.transport.executor import DONE, RUNNING


class PythonTicket:
    """Takes no lock, since a signal handler may interrupt a caller and then wait for the loop.

    `latest` is the last rank known to have made the call, and `waited` is how many seconds this
    node waited for the others to make it.
    """

    def __init__(self, latest: int) -> None:
        self.latest, self.waited = latest, 0.0
        self._state = RUNNING
        self._waiters: set[SleepingLatch] = set()
        # `watch` and `end` race to set the one key, which `setdefault` does atomically.
        self._first: dict[str, int] = {}

    def state(self) -> int:
        return self._state

    def wait(self, seconds: float, /) -> int:
        """The runtime's loop does the work, so its own thread would wait here in vain."""
        self._waiters.add(latch := SleepingLatch())
        if self._state == RUNNING:
            latch.wait(seconds)
        self._waiters.discard(latch)
        return self._state

    def watch(self) -> int:
        return self._first.setdefault("state", RUNNING) if self._state == RUNNING else self._state

    def delay(self) -> tuple[float, int]:
        if self._state == RUNNING:
            raise ValueError("the call is running")
        return self.waited, self.latest

    def launched(self) -> bool:
        return True

    def nbytes(self) -> int:
        return 0

    def collect(self, call: object, seconds: float, /) -> bool:
        return False

    def end(self, state: int) -> bool:
        """Publish the outcome, and return whether the listener must hear of it."""
        self._state = state
        for latch in self._waiters.copy():
            latch.open()
        return self._first.setdefault("state", state) == RUNNING or state != DONE
