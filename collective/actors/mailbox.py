"""Mailboxes. All of a runtime's share one queue, so no message overtakes one that caused it."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from collective.signals import reraise_from_handler

M = TypeVar("M")

# After this many messages in a row, the loop's sockets and timers get a turn.
_BATCH = 256


class Dispatcher:
    """Hands messages to their actors, one at a time. `crash` hears of a handler's exception."""

    def __init__(self, loop: asyncio.AbstractEventLoop, crash: Callable[[Exception], None]) -> None:
        self.loop, self._crash = loop, crash
        self.messages: deque[tuple[Mailbox[Any], object]] = deque()
        self._dispatching_on: int | None = None

    def wake(self) -> bool:
        """Have the queue dispatched soon. Return False if the runtime has ended."""
        try:
            if self._dispatching_on != threading.get_ident():
                self.loop.call_soon_threadsafe(self.dispatch)
        except RuntimeError as error:
            reraise_from_handler(error)
            self.messages.clear()
            return False
        return True

    def dispatch(self) -> None:
        if self._dispatching_on is not None:
            return
        self._dispatching_on = threading.get_ident()
        for _ in range(_BATCH):
            if not self.messages:
                break
            mailbox, message = self.messages.popleft()
            try:
                mailbox.handle(message)
            except Exception as error:
                self._crash(error)
        self._dispatching_on = None
        if self.messages:
            self.wake()


class Mailbox(Generic[M]):
    """One actor's. The actor sets `handle` before the runtime starts."""

    handle: Callable[[M], None]

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def put(self, message: M) -> bool:
        """Leave a message, from any thread. Return False if the runtime has ended."""
        self._dispatcher.messages.append((self, message))
        return self._dispatcher.wake()

    def put_now(self, message: M) -> None:
        """Leave a message from a callback of the loop, and save it the loop's next turn."""
        self._dispatcher.messages.append((self, message))
        self._dispatcher.dispatch()

    def put_later(self, seconds: float, message: M) -> None:
        self._dispatcher.loop.call_later(seconds, self.put_now, message)
