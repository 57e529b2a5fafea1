"""Keeps in one order the collectives that a DDP hook makes from its futures' callbacks.

PowerSGD does that. Callbacks run whenever their call ends, so on each rank their calls would fall
differently among the next buckets', and buckets of one shape would be mixed up unnoticed. So before
a thread makes a collective, it lets the callbacks of its hooks' earlier futures end. A bucket then
overlaps the computing of the next one, and no more.
"""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from collective.extension import SleepingLatch, has_handler_since
from collective.work import SIGNAL_CHECK_SECONDS

T = TypeVar("T")


class _Here(threading.local):
    def __init__(self) -> None:
        # This thread has yet to see these end.
        self.turns: list[Turn] = []
        # This is the hook that runs here, or whose callbacks do, and the frame that began that.
        self.running: tuple[object, FrameType] | None = None


here = _Here()


class Turn:
    """The callbacks of one future, which a running hook has asked for.

    `complete` waits for the future's call, runs the callbacks if nobody has, and returns whether it
    is this thread that runs them.
    """

    def __init__(self, group: object, complete: Callable[[], bool]) -> None:
        assert here.running is not None
        self.group, self.hook = group, here.running[0]
        self._complete: Callable[[], bool] | None = complete
        self._ran = SleepingLatch()
        self._later: list[Turn] = []
        here.turns.append(self)

    @property
    def is_over(self) -> bool:
        return self._complete is None and all(turn.is_over for turn in self._later)

    def run(self, callbacks: Callable[[], None]) -> None:
        outer = here.turns
        try:
            here.turns = self._later
            _run_for(self.hook, callbacks)
        finally:
            here.turns, self._complete = outer, None
            self._ran.open()

    def finish(self) -> None:
        # Callbacks of this thread's own have ended, unless a signal handler has interrupted them.
        if (complete := self._complete) and not complete():
            while self._complete is not None:
                self._ran.wait(SIGNAL_CHECK_SECONDS)
        for turn in list(self._later):
            turn.finish()


def run_hook(hook: Callable[..., T], *args: Any) -> T:
    return _run_for(hook, hook, *args)


def _run_for(hook: object, job: Callable[..., T], *args: Any) -> T:
    outer = here.running
    try:
        here.running = hook, sys._getframe()
        return job(*args)
    finally:
        here.running = outer


def finish_earlier(group: object) -> None:
    """Wait for the turns that could make a call on this group, which is about to have one."""
    turns, (hook, frame) = here.turns, here.running or (None, None)
    for turn in list(turns):
        # A signal handler's call is none of the hook's, and other ranks' handlers may wait for it.
        if turn.group is group or (turn.hook is hook and not has_handler_since(frame)):
            turn.finish()
    turns[:] = [turn for turn in turns if not turn.is_over]
