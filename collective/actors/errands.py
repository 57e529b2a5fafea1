"""Calls that the orchestrator answers. A broken group does not stop them."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from collective.actors.call import Call
from collective.actors.runtime import Runtime
from collective.errors import CollectiveError, CollectiveTimeoutError, UsageError
from collective.transport.waiting import until

# With a time-out shorter than the trip there and back, a key that is set would count as unset.
_LEAST_SECONDS = 0.1


class Errands:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._tasks: dict[Call, asyncio.Task[None]] = {}

    def start(self, what: str, ask: Callable[[], Awaitable[Any]], call: Call) -> None:
        """`what` completes the sentence of a time-out."""
        self._tasks[call] = task = self._runtime.spawn(self._run(call, what, ask))
        task.add_done_callback(lambda _: self._reap(call))

    def cancel(self, which: Callable[[Call], bool]) -> None:
        for call, task in self._tasks.items():
            if which(call):
                task.cancel()

    async def _run(self, call: Call, what: str, ask: Callable[[], Awaitable[Any]]) -> None:
        try:
            async with until(self._runtime.loop.time() + max(call.timeout, _LEAST_SECONDS)):
                call.end(await ask())
        except UsageError as error:  # the orchestrator does not know the rank
            call.end(error=UsageError(str(error), [call.member.rank]))
        except CollectiveError as error:
            call.end(error=error)
        except TimeoutError:
            text = f"{call.label}: {what} after {call.timeout:g} s. The group goes on."
            call.end(error=CollectiveTimeoutError(text))

    def _reap(self, call: Call) -> None:
        del self._tasks[call]
        if not call.done():
            call.end(error=call.member.closed_error(call))
