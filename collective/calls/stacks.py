"""The Python stacks of a node's ranks: places in the code, with no values and no source text.

Calls do not note who makes them, which would slow them. So a thread or a task counts as a rank's if
it holds one of that rank's clients, and those that hold no client are shown for every rank.
"""

import asyncio
import gc
import itertools
import os
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import CellType, FrameType
from typing import Any

_MAX_FRAMES = 40
_MAX_STACKS = 8
_MAX_TASKS = 4096
_MAX_PATH = 200
_MAX_NAME = 100

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_INSTALLED = f"-packages{os.sep}"
_UVLOOP = f"{_INSTALLED}uvloop{os.sep}"
_RUNNER = asyncio.Runner.run.__code__
_RUN_FOREVER = asyncio.BaseEventLoop.run_forever.__code__


@dataclass(eq=False)
class _Stack:
    """A thread's or a waiting task's frames, outermost first, and the ranks whose clients it holds.

    `thread` is the one that it runs on. An `idle` one only waits for its loop's events.
    """

    title: str
    frames: list[tuple[str, int, str]]
    ranks: set[int]
    thread: threading.Thread
    is_task: bool = False
    idle: bool = False


class Stacks:
    """The process's stacks at one moment. `owners` maps the `id` of each client to its rank."""

    def __init__(self, owners: Mapping[int, int]) -> None:
        self._owners = owners
        self._stacks: list[_Stack] = []
        tops = sys._current_frames()
        del tops[threading.get_ident()]
        # The main thread comes first. `threading.enumerate` would wait for a lock that a caller
        # may hold while its signal handler waits for this thread.
        for thread in list(vars(threading)["_active"].values()):
            if thread.name != "collective" and (top := tops.get(thread.ident or 0)):
                self._add_thread(thread, top)

    def of(self, rank: int, most_frames: int) -> dict[str, Any]:
        """Return the likeliest `stacks`, of about `most_frames` in all, and how many `more` fit."""
        own = [stack for stack in self._stacks if rank in stack.ranks]
        threads = {stack.thread for stack in own}
        # The thread that `run` has given a rank is that rank's for certain.
        certain = any(thread.name.startswith("collective-rank-") for thread in threads)
        taken = {each.thread for each in self._stacks if each.ranks and not each.is_task} - threads
        unowned = [
            stack
            for stack in self._stacks
            if not stack.ranks
            and stack.thread not in taken
            and (stack.thread in threads or not certain)
            and not all(_is_plumbing(file) for file, _, _ in stack.frames)
        ]
        unowned.sort(key=lambda stack: stack.thread not in threads)
        with_tasks = {stack.thread for stack in own + unowned if stack.is_task}
        fitting = [each for each in own + unowned if not (each.idle and each.thread in with_tasks)]
        shown = []
        for stack in fitting[:_MAX_STACKS]:
            if most_frames > 0:
                frames = stack.frames[-min(_MAX_FRAMES, most_frames) :]
                most_frames -= len(frames)
                omitted = len(stack.frames) - len(frames)
                shown.append({"of": stack.title, "omitted": omitted, "frames": _plain(frames)})
        return {"stacks": shown, "more": len(fitting) - len(shown)}

    def _add_thread(self, thread: threading.Thread, top: FrameType) -> None:
        frames = list(_outwards(top))[::-1]
        loop = next(filter(None, map(_loop_run_by, reversed(frames))), None)
        running = asyncio.current_task(loop) if loop else None
        title = f"thread {thread.name[:_MAX_NAME]}"
        # These are its target's arguments, or a subclass's attributes.
        held = list(vars(thread).values())
        held += gc.get_referents(*(each for each in held if type(each) in (tuple, dict)))
        stack = _Stack(title, _places(frames), self._ranks(held), thread)
        stack.idle = bool(loop) and not running and _is_plumbing(top.f_code.co_filename)
        self._stacks.append(stack)
        tasks = asyncio.all_tasks(loop) - {running} if loop else ()
        for task in sorted(itertools.islice(tasks, _MAX_TASKS), key=_age):
            awaits = list(_awaits(task.get_coro()))
            held = gc.get_referents(*(awaitable for awaitable, _ in awaits))
            held += gc.get_referents(*(each for each in held if type(each) is CellType))
            places = _places([frame for _, frame in awaits])
            name = f"task {task.get_name()[:_MAX_NAME]} on {title}"
            self._stacks.append(_Stack(name, places, self._ranks(held), thread, is_task=True))

    def _ranks(self, held: Iterable[object]) -> set[int]:
        return {self._owners[id(each)] for each in held if id(each) in self._owners}


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _loop_run_by(frame: FrameType) -> Any:
    """No user's frame has its locals read, since before Python 3.13 that keeps them alive."""
    if frame.f_code is _RUNNER:
        return getattr(frame.f_locals.get("self"), "_loop", None)
    return frame.f_locals.get("self") if frame.f_code is _RUN_FOREVER else None


def _awaits(awaitable: Any) -> Iterator[tuple[object, FrameType]]:
    while frame := getattr(awaitable, "cr_frame", None) or getattr(awaitable, "gi_frame", None):
        yield awaitable, frame
        awaitable = getattr(awaitable, "cr_await", None) or getattr(awaitable, "gi_yieldfrom", None)


def _age(task: "asyncio.Task[Any]") -> tuple[int, str]:
    """Names that asyncio gives count up, so this puts Task-9 before Task-10."""
    return len(name := task.get_name()), name


def _places(frames: list[FrameType]) -> list[tuple[str, int, str]]:
    """The frames that only start a thread or a loop are left out, unless there are no others."""
    places = [(f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_qualname) for f in frames]
    return list(itertools.dropwhile(lambda place: _is_plumbing(place[0]), places)) or places


def _is_plumbing(file: str) -> bool:
    standard = file.startswith(_STANDARD) and _INSTALLED not in file
    return standard or file.startswith(_PACKAGE) or _UVLOOP in file


def _plain(frames: list[tuple[str, int, str]]) -> list[dict[str, Any]]:
    return [
        {"file": file[-_MAX_PATH:], "line": line, "function": function[-_MAX_NAME:]}
        for file, line, function in frames
    ]
