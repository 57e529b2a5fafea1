"""Runs a generator of calls on its caller's own thread or task.

Unlike a chain, such a generator may call the user's functions, and may outlive its client.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Generator
from typing import Any, NamedTuple, TypeVar

from collective.errors import CollectiveError, UsageError
from collective.extension import reraise_from_handler
from collective.work import SIGNAL_CHECK_SECONDS, Work

T = TypeVar("T")


class Pause(NamedTuple):
    """Wait for this work for a moment at most, and ignore its outcome."""

    work: Work[Any]


# Each `yield` gives the result of what was yielded, or raises its error.
Routine = Generator[Awaitable[Any] | Pause, Any, T]


def run_blocking(routine: Routine[T]) -> T:
    resume: Any = routine.send
    outcome = None
    while True:
        try:
            awaited = resume(outcome)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        try:
            resume, outcome = routine.send, _block(awaited)
        except BaseException as error:
            resume, outcome = routine.throw, error


async def run_awaiting(routine: Routine[T]) -> T:
    resume: Any = routine.send
    outcome = None
    while True:
        try:
            awaited = resume(outcome)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        try:
            resume, outcome = routine.send, await _await(awaited)
        except BaseException as error:
            resume, outcome = routine.throw, error


def outcome_of(work: Work[T]) -> Generator[Work[Any], Any, T]:
    """Do as `yield work` does, with no change of thread if it is done."""
    return work.wait() if work.done() else (yield work)


def _block(awaited: Awaitable[Any] | Pause) -> Any:
    if isinstance(awaited, Work):
        return awaited.wait()
    if not isinstance(awaited, Pause):
        if inspect.iscoroutine(awaited):
            awaited.close()
        raise UsageError("Elastic: an async `save` or `load` needs `async for`.")
    try:
        awaited.work.wait(SIGNAL_CHECK_SECONDS)
    except (CollectiveError, TimeoutError) as error:
        reraise_from_handler(error)
    return None


async def _await(awaited: Awaitable[Any] | Pause) -> Any:
    if not isinstance(awaited, Pause):
        return await awaited
    try:
        async with asyncio.timeout(SIGNAL_CHECK_SECONDS):
            await awaited.work
    except (CollectiveError, TimeoutError) as error:
        reraise_from_handler(error)
    return None
