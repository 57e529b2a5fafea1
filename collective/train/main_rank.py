"""What only rank 0 does."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from collective.client import Client
from collective.errors import CollectiveError, printable
from collective.extension import Chain, Steps, complete, device_named, reserved
from collective.train.arguments import refusal
from collective.work import BREATH_SECONDS, Work

_KIND = "on_main"

# Within `fn`: its client, and the Work that ends when it does.
_within: contextvars.ContextVar[tuple[Client, Work[Any]]] = contextvars.ContextVar("within")


def print_main(client: Client, *args: Any, **kwargs: Any) -> None:
    """`print`, on rank 0 only."""
    if client.is_main:
        print(*args, **kwargs)


def on_main(client: Client, fn: Callable[[], Any], *, timeout: float | None = None) -> Work[Any]:
    """Once every rank has called this, run `fn()` on rank 0. Done, on all ranks, when that ends.

    Rank 0 gets what `fn` returns or raises. The others get None, or a `CollectiveError` with the
    error's text, and the group goes on. `fn` runs on a thread of its own; an async one runs on the
    caller's loop, if there is one, so await the Work there. `timeout` limits the wait for the other
    ranks, and then the wait for `fn`. One client's functions run one after another.
    """
    if (outer := _within.get(None)) and outer[0] is client and not outer[1].done():
        raise refusal(_KIND, client, "it cannot be called from the function of another on_main")
    return Chain(client, _KIND, _on_main(client, fn, timeout))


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
    """Notes the caller's loop, context and GPU work. The Work gives (value, error)."""
    device, loop = device_named(client.device), asyncio._get_running_loop()
    mark, context = device.record_event(), contextvars.copy_context()
    work: Work[Any] = Work()

    def run() -> None:
        try:
            if not callable(fn):
                raise refusal(_KIND, client, f"fn must be a function, not {fn!r:.60}")
            _within.set((client, work))
            device.activate()
            if mark is not None:
                mark.wait()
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
        # Not a daemon: a checkpoint that has been begun is not cut short by the program's end.
        target = partial(context.run, run)
        threading.Thread(target=target, name="collective-on-main", daemon=False).start()
        return work

    return start


def _run_on(loop: asyncio.AbstractEventLoop, awaitable: Awaitable[Any]) -> Any:
    future = asyncio.run_coroutine_threadsafe(_awaited(awaitable), loop)
    while not concurrent.futures.wait([future], BREATH_SECONDS).done:
        abandoned = not (loop.is_running() or threading.main_thread().is_alive())
        if (loop.is_closed() or abandoned) and not future.done():
            raise RuntimeError("the caller's event loop ended while fn ran on it")
    return future.result()


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable
