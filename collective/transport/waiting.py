"""Owned tasks, and deadlines for other processes that a stall of this one cannot trip."""

import asyncio
import contextlib
import logging
import math
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from collective.signals import start_thread

T = TypeVar("T")

log = logging.getLogger("collective.transport")

_LEAST_SLICE, _SLICE = 0.001, 0.25


def _log_failure(error: BaseException) -> None:
    log.error("a background task failed", exc_info=error)


class Tasks:
    """The owner of some background tasks.

    Its `parent` owns them as well. Where there is none, `failed` hears of what they raise.
    """

    def __init__(
        self, parent: "Tasks | None" = None, failed: Callable[[BaseException], None] = _log_failure
    ) -> None:
        self._parent, self._failed = parent, failed
        self._running: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._parent.spawn(work) if self._parent else asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    async def close(self) -> None:
        """Cancel every task, and wait until each has cleaned up."""
        while self._running:
            self.cancel()
            await asyncio.wait(self._running)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if self._parent is None and not task.cancelled() and (error := task.exception()):
            self._failed(error)


class Notifier:
    """Tasks wait here for conditions on state that its owner changes. It needs no lock."""

    def __init__(self) -> None:
        self._changed = asyncio.Event()

    def notify(self) -> None:
        """Have every waiter test its condition again."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()


def on_own_thread(job: Callable[[], T], name: str) -> Future[T]:
    """Start a job that cannot be interrupted. Its thread holds up neither a close nor the exit."""
    outcome = Future[T]()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(job())
        except Exception as error:
            outcome.set_exception(error)

    start_thread(run, name)
    return outcome


@contextlib.asynccontextmanager
async def patience(seconds: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, but time in which this loop could not run is not counted.

    After another thread has held the GIL, or the process was stopped, a plain timer would fire
    before the answer that has long been waiting is read.
    """
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle | None = None

    def count_down(left: float) -> None:
        nonlocal timer
        if left <= 0:
            limit.reschedule(loop.time())
        elif left < math.inf:
            timer = loop.call_later(min(left, _SLICE), count_down, left - _SLICE)

    async with asyncio.timeout(None) as limit:
        count_down(seconds)
        try:
            yield
        finally:
            if timer is not None:
                timer.cancel()


class Deadline:
    """It passes `seconds` from now, which may be infinite, on a clock that may stand still."""

    def __init__(self, seconds: float, now: Callable[[], float]) -> None:
        self._now, self._at = now, now() + seconds

    @property
    def left(self) -> float:
        return self._at - self._now()

    @contextlib.asynccontextmanager
    async def enforced(self) -> AsyncIterator[None]:
        """Like `asyncio.timeout_at`."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle | None = None

        def look() -> None:
            nonlocal timer
            if (left := self.left) <= 0:
                limit.reschedule(loop.time())
            elif left < math.inf:
                timer = loop.call_later(max(_LEAST_SLICE, min(left, _SLICE)), look)

        async with asyncio.timeout(None) as limit:
            look()
            try:
                yield
            finally:
                if timer is not None:
                    timer.cancel()
