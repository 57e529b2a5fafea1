"""Gathers a node's clients in `reform()`, as the orchestrator gathers the nodes."""

import copy
from collections.abc import Collection, Sequence

from collective.actors.clock import Clock
from collective.calls.call import Call
from collective.calls.queue import CallQueue
from collective.errors import CollectiveError, CollectiveTimeoutError, name_all

# A client that was at fault has this long to join the others.
_GRACE_SECONDS = 1.0


class Gathering:
    """The `reform()` calls that wait on this node, by rank. It ends those that cannot go on."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.calls: dict[int, Call] = {}

    def add(self, call: Call) -> bool:
        """Return whether the call was accepted."""
        self.drop_closed()
        if call.queue.closed:
            call.end(error=call.queue.closed_error(call.label))
        elif self.calls.setdefault(call.rank, call) is not call:
            call.end(error=call.usage_error("this client already waits in reform()"))
        return not call.done()

    def drop_closed(self) -> None:
        for call in [call for call in self.calls.values() if call.queue.closed]:
            self.calls.pop(call.rank).end(error=call.queue.closed_error(call.label))

    def fail(self, error: CollectiveError) -> None:
        while self.calls:
            self.calls.popitem()[1].end(error=copy.copy(error))

    def seconds_left(self) -> float:
        """Return the time until the first of the calls' deadlines, or 0."""
        left = (call.timeout - self._clock.since(call.started) for call in self.calls.values())
        return max(0.0, min(left, default=0.0))

    def waited(self) -> float:
        return max(self._clock.since(call.started) for call in self.calls.values())

    def expire(self, asking: Collection[Call]) -> None:
        """End the overdue calls that came too late to be among those that are `asking`."""
        for call in [call for call in self.calls.values() if call not in asking]:
            if self._clock.since(call.started) >= call.timeout:
                text = "reform: the node's other ranks had gone ahead, and had no epoch yet."
                self.calls.pop(call.rank).end(error=CollectiveTimeoutError(text))

    def is_complete(
        self, world: Sequence[CallQueue], blamed: Collection[int], busy: Sequence[int]
    ) -> bool:
        """Return whether all survivors have asked, and no rank is `busy` with calls in flight.

        At the deadline all of the calls fail.
        """
        if not self.calls:
            return False
        why, late = self.awaited(world, blamed, busy)
        if late and not self.seconds_left():
            self.fail(CollectiveTimeoutError(f"reform: {why} by the deadline.", late))
        return not late

    def awaited(
        self, world: Sequence[CallQueue], blamed: Collection[int], busy: Sequence[int]
    ) -> tuple[str, Sequence[int]]:
        """Return why the node cannot ask for an epoch yet, and the local ranks that are why."""
        absent = [q.rank for q in world if q.rank not in self.calls and not q.closed]
        if self.waited() > _GRACE_SECONDS:
            absent = [rank for rank in absent if rank not in blamed]
        if absent:
            return f"{name_all(absent)} had not called it", absent
        return f"{name_all(busy)} still had calls in flight" if busy else "", busy
