"""What only rank 0 does."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar, overload

from collective.client import Client
from collective.errors import CollectiveError, brief, printable
from collective.extension import Steps, chain, complete, device_named, reserved, start_thread
from collective.train.arguments import refusal
from collective.train.elastic import Elastic, current
from collective.work import Work

T = TypeVar("T")

_KIND = "on_main"

# The thread of an async function checks this often whether the caller's loop has ended.
_POLL_SECONDS = 0.1

# Within `fn`, this holds its client and the Work that ends when it does.
_within: contextvars.ContextVar[tuple[Client, Work[Any]]] = contextvars.ContextVar("within")


def print_main(client: Client | Elastic, *args: object, **kwargs: Any) -> None:
    """Print on rank 0, and do nothing on the other ranks.

        train.print_main(client, "loss", loss, flush=True)

    Args:
        client: It says whether this is rank 0.
        *args: What `print` gets.
        **kwargs: The keywords of `print`.
    """
    if current(client).is_main:
        print(*args, **kwargs)


@overload
def on_main(
    client: Client | Elastic, fn: Callable[[], Awaitable[T]], *, timeout: float | None = None
) -> Work[T | None]: ...
@overload
def on_main(
    client: Client | Elastic, fn: Callable[[], T], *, timeout: float | None = None
) -> Work[T | None]: ...
def on_main(
    client: Client | Elastic, fn: Callable[[], Any], *, timeout: float | None = None
) -> Work[Any]:
    """Run `fn()` on rank 0 once every rank has called this, and release all ranks when it ends.

        await train.on_main(client, lambda: np.savez("checkpoint", **params))

    Rank 0 gets what `fn` returns or raises, and the others get None. One client's functions run one
    after another. Cancelling an await ends only that await: `fn` still runs, to its end.

    Args:
        client: Every rank of its group makes this call.
        fn: It runs on a thread of its own. An async one runs on the caller's loop, if there is one,
            so await the Work there.
        timeout: The seconds to wait for the other ranks, and then again for `fn`. Rank 0 itself
            waits for `fn` to end.

    Raises:
        CollectiveError: On the other ranks, `fn` has raised this text. The group goes on.
        UsageError: `fn` is not callable, or this is called within another `on_main`'s function.
        CollectiveTimeoutError: A rank or `fn` took too long. The group is broken.
        PeerLostError: A rank has gone. The group is broken.
    """
    client = current(client)
    if (outer := _within.get(None)) and outer[0] is client and not outer[1].done():
        raise refusal(_KIND, client, "it cannot be called from the function of another on_main")
    return chain(client, _KIND, _on_main(client, fn, timeout))


def _on_main(client: Client, fn: Callable[[], Any], timeout: float | None) -> Steps[Any]:
    start = _prepare(client, fn) if client.is_main else None
    yield client.barrier(name=reserved(_KIND, first=True), timeout=timeout)
    value, error = (yield start()) if start else (None, None)
    news = [error and f"{type(error).__name__}: {printable(error)}"] if start else None
    try:
        (failure,) = yield client.broadcast(news, name=reserved(_KIND), timeout=timeout)
    finally:
        if error is not None:
            raise error
    if failure is not None:
        raise CollectiveError(f"{_KIND}: rank 0 raised {printable(failure)}", [0])
    return value


def _prepare(client: Client, fn: Callable[[], Any]) -> Callable[[], Work[Any]]:
    """Note the caller's loop, context and GPU work, and return what starts `fn` with them.

    The Work that it returns gives `(value, error)`.
    """
    device, loop = device_named(client.device), asyncio._get_running_loop()
    event, context = device.record_event(), contextvars.copy_context()
    work: Work[Any] = Work()

    def run() -> None:
        try:
            if not callable(fn):
                raise refusal(_KIND, client, f"fn must be a function, not {brief(fn)}")
            _within.set((client, work))
            device.activate()
            if event is not None:
                event.wait()
            value = fn()
            if inspect.isawaitable(value):
                if loop is None or loop.is_closed():
                    value = asyncio.run(_awaited(value))
                else:
                    value = _run_on(loop, value)
        except BaseException as error:
            complete(work, (None, error))
        else:
            complete(work, (value, None))

    def start() -> Work[Any]:
        # It is no daemon, so that the program's end does not cut a checkpoint short.
        start_thread(partial(context.run, run), "collective-on-main", daemon=False)
        return work

    return start


def _run_on(loop: asyncio.AbstractEventLoop, awaitable: Awaitable[Any]) -> Any:
    future = asyncio.run_coroutine_threadsafe(_awaited(awaitable), loop)
    while not concurrent.futures.wait([future], _POLL_SECONDS).done:
        abandoned = not (loop.is_running() or threading.main_thread().is_alive())
        if (loop.is_closed() or abandoned) and not future.done():
            raise RuntimeError("the caller's event loop ended while fn ran on it")
    return future.result()


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable
