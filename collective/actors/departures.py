"""How ranks leave their groups, and what becomes of the calls that they leave behind.

A rank tells its group how many collectives it has made. Those go on; any other that needs it breaks
the group.
"""

import asyncio
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from collective.actors.call import Call
from collective.actors.faults import Fault
from collective.actors.group import Group
from collective.actors.member import CLOSED, Member

if TYPE_CHECKING:
    from collective.actors.coordinator import CoordinatorActor

_CHAIN_SECONDS = 0.005  # between two looks at the chains of a rank that is leaving


class Departures:
    def __init__(self, coordinator: "CoordinatorActor") -> None:
        self._coordinator, self._node = coordinator, coordinator.node
        self.draining: dict[asyncio.Task[None], Member] = {}
        self._node.handlers["bye"] = self._on_bye
        coordinator.handle("left", self._on_left)

    def leave(self, member: Member, why: str, grace: float, *, close: bool) -> "asyncio.Task[None]":
        """A world client closes its sub-groups'. The task ends when all of their calls have.

        After `grace` seconds those calls fail, and break their groups. Of several, the earliest
        deadline counts.
        """
        family = self._coordinator.family(member)
        for each in family:
            each.leave(why, close=close or each is not member)
        if not any(map(_has_chains, family)):
            self._announce_all(family, why)
        task = self._coordinator.runtime.spawn(self._drain(family, why, grace))
        self.draining[task] = member
        task.add_done_callback(self.draining.pop)
        return task

    def catch_up(self, group: Group) -> None:
        """A new sub-group may hold ranks that are leaving the job, and so may never get it."""
        gone, local = self._coordinator.world.departed, self._coordinator.world.members
        for rank, world_rank in enumerate(group.ranks):
            if rank in group.members and (why := local[world_rank].left):
                self._announce(group.members[rank], why, close=True)
            elif world_rank in gone and rank not in group.departed:
                self._depart(group, rank, gone[world_rank][0])

    def check(self, group: Group, calls: Iterable[Call]) -> None:
        """Break the group if one of these collectives needs a rank that left before making it."""
        for call in calls if group.departed else ():
            if call.sequence is not None:
                absent = [
                    rank
                    for rank, (_, counts) in group.departed.items()
                    if counts.get(call.name, 0) <= call.sequence
                ]
                if absent:
                    return self._coordinator.breaks.needed(group, absent, call)

    def _announce_all(self, family: Sequence[Member], why: str) -> None:
        for member in family:
            if not member.announced:
                self._announce(member, why, close=False)

    def _announce(self, member: Member, why: str, *, close: bool) -> None:
        group = member.group
        member.leave(why, close=close, chains=True)
        if member.rank not in group.departed:
            expecting = self._coordinator.postbox.close(member)
            news = member.rank, why, list(member.counts.items()), expecting
            self._node.post(group.peers, "left", group.id, *news)
            self._on_left(group, *news)

    async def _drain(self, family: Sequence[Member], why: str, grace: float) -> None:
        coordinator, now = self._coordinator, self._coordinator.runtime.loop.time
        deadline = now() + grace
        while any(map(_has_chains, family)) and now() < deadline:
            await asyncio.sleep(_CHAIN_SECONDS)
        self._announce_all(family, why)
        for member in family:
            group = member.group
            awaited = [call for call in member.calls() if member.closed or not call.errand]
            await _all_done(awaited, max(0, deadline - now()))
            if stuck := [call for call in awaited if not (call.errand or call.done())]:
                if group.fault is None:
                    reason = f"{member.left} with calls in flight"
                    coordinator.breaks.declare(Fault((member.world_rank,), reason, only=group.id))
                await _all_done(stuck, None)
            if all(
                rank in group.departed and all(call.done() for call in each.calls())
                for rank, each in group.members.items()
            ):
                coordinator.drop(group)

    def _on_left(
        self, group: Group, rank: int, why: str, counts: Iterable[Any], expecting: Collection[int]
    ) -> None:
        self._depart(group, rank, why, counts, expecting)
        if group is self._coordinator.world:
            # It has left its sub-groups first, but for one whose split failed on its node alone.
            for other in list(self._coordinator.groups.values()):
                if rank in other.ranks and other.ranks.index(rank) not in other.departed:
                    self._depart(other, other.ranks.index(rank), why)
            self._coordinator.breaks.review(group.node_of[rank])

    def _on_bye(self, peer: int) -> None:
        """The peer's connection is about to end, so it will see no transfer through any more."""
        self._node.excuse(peer)
        for group in list(self._coordinator.groups.values()):
            for rank in (rank for rank, node in enumerate(group.node_of) if node == peer):
                self._depart(group, rank, CLOSED)

    def _depart(
        self,
        group: Group,
        rank: int,
        why: str,
        counts: Iterable[Any] = (),
        expecting: Collection[int] = (),
    ) -> None:
        group.departed.setdefault(rank, (why, dict(counts)))
        for member in group.members.values():
            with member.lock:
                member.direct = False
            self.check(group, member.calls())
        self._coordinator.postbox.departed(group, rank, expecting)


def _has_chains(member: Member) -> bool:
    """Whether it has calls in flight that are yet to make others, and still can."""
    return bool(member.chains) and not member.announced and member.group.fault is None


async def _all_done(calls: Sequence[Call], seconds: float | None) -> None:
    if futures := [call._future() for call in calls if not call.done()]:
        try:
            await asyncio.wait(futures, timeout=seconds)
        finally:
            for future in futures:
                future.cancel()
