"""The handle on a submitted call: the only part of it that other threads see."""

import threading

from collective.transport.executor import DONE, RUNNING


class PythonTicket:
    def __init__(self, latest: int) -> None:
        self.latest = latest  # the last rank known to have made the call
        self.waited = 0.0  # for the other nodes to make it
        self._state = RUNNING
        self._watched = False
        self._changed = threading.Condition()

    def state(self) -> int:
        return self._state

    def wait(self, seconds: float, /) -> int:
        """The runtime's loop does the work, so its own thread would wait here in vain."""
        with self._changed:
            if self._state == RUNNING:
                self._changed.wait(min(seconds, threading.TIMEOUT_MAX))
            return self._state

    def watch(self) -> int:
        with self._changed:
            self._watched = True
            return self._state

    def delay(self) -> tuple[float, int]:
        if self._state == RUNNING:
            raise ValueError("the call is running")
        return self.waited, self.latest

    def end(self, state: int) -> bool:
        """Publish the outcome, and return whether the listener must hear of it."""
        with self._changed:
            self._state = state
            self._changed.notify_all()
            return self._watched or state != DONE
