"""`run`: a function on every local device."""

import asyncio
import contextlib
import contextvars
import inspect
import threading
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar, overload

import uvloop

from collective.client import Client
from collective.errors import UsageError
from collective.startup import connect, is_success
from collective.work import BREATH_SECONDS

T = TypeVar("T")

# After Ctrl-C, how long the ranks get to unwind. Their threads do not keep the process alive.
_UNWIND_SECONDS = 0.3


class _Rank(threading.Thread):
    def __init__(
        self, place: int, client: Client, call: Callable[[], Any], errors: list[BaseException]
    ) -> None:
        super().__init__(name=f"collective-rank-{client.rank}", daemon=True)
        self.result: Any = None
        self.finished = threading.Event()
        self.interrupt: Callable[[], object] = lambda: None
        self._place, self._client, self._call, self._errors = place, client, call, errors
        self._variables = contextvars.copy_context()

    def run(self) -> None:
        failure = None
        try:
            self._client._member.context.device.activate()
            self._variables.run(self._evaluate)
        except BaseException as error:
            if not is_success(error):
                self._errors.append(failure := error)
        self._client._lifecycle.finish(self._place, failure)
        self.finished.set()

    def _evaluate(self) -> None:
        result = self._call()
        if inspect.isawaitable(result):
            with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
                result = runner.run(self._await(result))
        self.result = result

    async def _await(self, awaitable: Awaitable[Any]) -> Any:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None
        self.interrupt = lambda: loop.call_soon_threadsafe(task.cancel)
        return await awaitable


@overload
def run(fn: Callable[..., Awaitable[T]], /, *args: Any, **options: Any) -> list[T]: ...
@overload
def run(fn: Callable[..., T], /, *args: Any, **options: Any) -> list[T]: ...
def run(fn: Callable[..., Any], /, *args: Any, **options: Any) -> list[Any]:
    """Call `fn(client, *args)` for each local device, each in a thread, and return the results.

    `options` are those of `connect`. If one of them raises, the other ranks' calls fail with its
    text, and once all have returned it is raised here.
    """
    if not callable(fn):
        raise UsageError(f"run needs a function of a client, not a {type(fn).__name__}.")
    errors: list[BaseException] = []
    ranks: list[_Rank] = []
    try:
        with connect(**options) as coordinator:
            for place, client in enumerate(coordinator.clients):
                ranks.append(_Rank(place, client, partial(fn, client, *args), errors))
                ranks[-1].start()
            for rank in ranks:
                while not rank.finished.wait(BREATH_SECONDS):
                    pass
    finally:
        deadline = time.monotonic() + _UNWIND_SECONDS
        for rank in ranks:
            with contextlib.suppress(RuntimeError):  # its loop has closed
                rank.interrupt()
        for rank in ranks:
            rank.join(max(0, deadline - time.monotonic()))
    if errors:  # not in the block, where it would put the blame on every local rank
        raise errors[0]
    return [rank.result for rank in ranks]
