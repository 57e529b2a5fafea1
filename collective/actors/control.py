"""The lifecycle's part in the store's calls and `joiners`, which the orchestrator answers."""

import asyncio
from collections.abc import Callable
from typing import Any

from collective.actors.runtime import Runtime
from collective.calls.call import Call
from collective.cluster.rendezvous import Rendezvous
from collective.errors import CollectiveError, CollectiveTimeoutError, UsageError
from collective.requests.control import LEAST_SECONDS, Query
from collective.values import plain


class ControlRequests:
    """Each store call and each `joiners` is a task. One that is cancelled ends as closed."""

    def __init__(self, runtime: Runtime, rendezvous: Rendezvous) -> None:
        self._runtime, self._rendezvous = runtime, rendezvous
        self._tasks: dict[Call, asyncio.Task[None]] = {}

    def start(self, call: Call) -> None:
        self._tasks[call] = task = self._runtime.spawn(self._run(call))
        task.add_done_callback(lambda _: self._reap(call))

    def cancel(self, which: Callable[[Call], object]) -> None:
        for call, task in self._tasks.items():
            if which(call):
                task.cancel()

    async def _run(self, call: Call) -> None:
        try:
            async with self._runtime.clock.timeout(max(call.timeout, LEAST_SECONDS)):
                call.end(await self._ask(call))
        except UsageError as error:
            # The orchestrator does not know the rank.
            call.end(error=UsageError(str(error), [call.rank]))
        except CollectiveError as error:
            call.end(error=error)
        except TimeoutError:
            keys = awaited_keys(call)
            what = "there was no answer" if keys is None else f"{keys!r:.500} had not been set"
            text = f"{call.label}: {what} after {call.timeout:g} s. The group goes on."
            if keys is not None and (loss := self._rendezvous.store_loss):
                text += f" {loss}"
            call.end(error=CollectiveTimeoutError(text))

    async def _ask(self, call: Call) -> Any:
        request = call.request
        assert isinstance(request, Query)
        answer = await self._rendezvous.request(request.op, *request.args)
        return plain.unpack(answer) if request.op == "get" else answer

    def _reap(self, call: Call) -> None:
        task, queue = self._tasks.pop(call), call.queue
        if not call.done():
            call.end(error=queue.closed_error(call.label) if task.cancelled() else task.exception())


def awaited_keys(call: Call) -> object:
    """Return the key or keys that the call waits for somebody to set, or None."""
    request = call.request
    return request.args[0] if isinstance(request, Query) and request.waits_for_keys else None
