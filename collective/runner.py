"""`run`: a function on every local device."""

import asyncio
import contextlib
import contextvars
import inspect
import threading
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar, Unpack, overload

import uvloop

from collective.client import Client
from collective.errors import UsageError
from collective.scope import is_success
from collective.startup import ConnectOptions, connect
from collective.work import SIGNAL_CHECK_SECONDS

T = TypeVar("T")

# After Ctrl-C, the ranks get this long to unwind. Their threads do not keep the process alive.
_UNWIND_SECONDS = 0.3


class _Rank(threading.Thread):
    def __init__(
        self, index: int, client: Client, call: Callable[[], Any], errors: list[BaseException]
    ) -> None:
        super().__init__(name=f"collective-rank-{client.rank}", daemon=True)
        self.result: Any = None
        self.finished = threading.Event()
        self.interrupt: Callable[[], object] = lambda: None
        self._index, self._client, self._call, self._errors = index, client, call, errors
        self._variables = contextvars.copy_context()

    def run(self) -> None:
        failure = None
        try:
            self._client._queue.context.device.activate()
            self._variables.run(self._evaluate)
        except BaseException as error:
            if not is_success(error):
                self._errors.append(failure := error)
        self._client._system.returned(self._index, failure)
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
def run(
    fn: Callable[..., Awaitable[T]], /, *args: Any, **options: Unpack[ConnectOptions]
) -> list[T]: ...
@overload
def run(fn: Callable[..., T], /, *args: Any, **options: Unpack[ConnectOptions]) -> list[T]: ...
def run(fn: Callable[..., Any], /, *args: Any, **options: Unpack[ConnectOptions]) -> list[Any]:
    """Call `fn(client, *args)` for each local device, each in a thread, and return the results.

        async def main(client):
            return await client.all_reduce(client.rank)

        assert collective.run(main, devices=2) == [1, 1]

    Args:
        fn: A plain or an `async` function. The latter gets a loop of its own.
        args: Its further arguments.
        options: Those of `connect`.

    Raises:
        BaseException: The first that `fn` raised, once all local ranks have returned. The other
            ranks' calls have failed with its text.
        CollectiveError: The job could not start.

    Ctrl-C cancels an `async` function, and does not wait for a rank that is busy otherwise.
    """
    if not callable(fn):
        raise UsageError(f"run needs a function of a client, not a {type(fn).__name__}.")
    errors: list[BaseException] = []
    ranks: list[_Rank] = []
    try:
        with connect(**options) as coordinator:
            for index, client in enumerate(coordinator.clients):
                ranks.append(_Rank(index, client, partial(fn, client, *args), errors))
                ranks[-1].start()
            for rank in ranks:
                while not rank.finished.wait(SIGNAL_CHECK_SECONDS):
                    pass
    finally:
        deadline = time.monotonic() + _UNWIND_SECONDS
        for rank in ranks:
            # Its loop may have closed.
            with contextlib.suppress(RuntimeError):
                rank.interrupt()
        for rank in ranks:
            rank.join(max(0, deadline - time.monotonic()))
    # Raised in the block, the error would put the blame on every local rank.
    if errors:
        raise errors[0]
    return [rank.result for rank in ranks]
