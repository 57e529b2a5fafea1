"""Keeps in one order the collectives that a DDP hook makes from its futures' callbacks.

PowerSGD does that. Callbacks run whenever their call ends, so on each rank their calls would fall
differently among the next buckets', and buckets of one shape would be mixed up unnoticed. So before
a thread makes a collective, it lets the callbacks of its hooks' earlier futures end. A bucket then
overlaps the computing of the next one, and no more.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType

import torch

from collective.extension import is_handler


class _Here(threading.local):
    def __init__(self) -> None:
        # The running hook or callback has yet to see these end.
        self.turns: list[Turn] = []
        self.in_turn = False


_here = _Here()


class Turn:
    """The callbacks of one future. `complete` waits for its call, and runs them if nobody has."""

    def __init__(self, complete: Callable[[], None]) -> None:
        self._complete: Callable[[], None] | None = complete
        self._ran = threading.Event()
        self._later: list[Turn] = []
        _here.turns.append(self)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        outer = _here.turns, _here.in_turn
        _here.turns, _here.in_turn = self._later, True
        try:
            yield
        finally:
            _here.turns, _here.in_turn = outer
            self._complete = None
            self._ran.set()

    def finish(self) -> None:
        if complete := self._complete:
            complete()
        self._ran.wait()
        _finish_all(self._later)


def in_turn() -> bool:
    """Return whether this thread is running a turn's callbacks."""
    return _here.in_turn


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_join() -> bool:
    """Return whether DDP runs the hook for a rank that has no more inputs, and so no backward."""
    codes = callers(sys._getframe())
    return any(code.co_name == "_match_all_reduce_for_bwd_pass" for code in codes)


def callers(frame: FrameType | None) -> Iterator[CodeType]:
    while frame is not None:
        yield frame.f_code
        frame = frame.f_back


def finish_earlier() -> None:
    if _here.turns and (_here.in_turn or in_backward() or in_join()):
        # A signal handler's call is none of the hook's, and may have interrupted a turn.
        if _in_handler():
            return
        _finish_all(_here.turns)
    # Once backward is over, DDP has waited for them, or was interrupted.
    _here.turns.clear()


def _in_handler() -> bool:
    """Looking at a frame keeps its variables alive, so those outside backward are left alone."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        if is_handler(frame):
            return True
        frame = frame.f_back
    return False


def _finish_all(turns: list[Turn]) -> None:
    while turns:
        turns[0].finish()
        del turns[0]
