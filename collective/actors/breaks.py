"""How groups break and ranks leave, and how every node comes to name the same cause."""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from collective.actors.call import Call
from collective.actors.faults import Fault, error_text
from collective.actors.group import Group
from collective.actors.member import Member
from collective.devices.base import AbandonedError
from collective.errors import name_all, printable

if TYPE_CHECKING:
    from collective.actors.coordinator import CoordinatorActor

log = logging.getLogger("collective")

# A rank that raises its MismatchError must not turn it into a PeerLostError for a slower one, whose
# last descriptions are by then on their way.
_DESCRIPTION_SECONDS = 0.15


class Breaks:
    """`suspect(node, unreachable)` tells the orchestrator whom the next epoch need not wait for."""

    def __init__(
        self, coordinator: "CoordinatorActor", suspect: Callable[[int, bool], None]
    ) -> None:
        self._coordinator, self._node, self.suspect = coordinator, coordinator.node, suspect
        self._faults: list[Fault] = []
        self.at_fault: set[int] = set()  # world ranks
        self._gone: dict[int, str] = {}  # the world ranks that have left, and why
        self._node.handlers["fault"] = self._on_fault
        self._node.handlers["bye"] = self._on_bye
        coordinator.handle("left", self._on_left)

    def declare(self, fault: Fault) -> None:
        """This node has found a fault."""
        self._node.post(range(len(self._node.members)), "fault", *fault)
        self._apply(fault)

    def blame(self, group: Group, ranks: Sequence[int], error: BaseException) -> None:
        if isinstance(error, AbandonedError):  # an effect of the group's fault, and not a cause
            return
        self.declare(
            Fault(tuple(group.ranks[rank] for rank in ranks), f"raised {error_text(error)}")
        )

    def lose(self, nodes: Sequence[int], reason: str) -> None:
        for node in nodes:
            self.suspect(node, True)
        self.declare(Fault(self._ranks_of(nodes), reason))

    def break_all(self, reason: str) -> None:
        """Fail whatever is still pending here, and tell nobody."""
        for group in list(self._coordinator.groups.values()):
            if group.fault is None:
                self._break(group, Fault((), reason, only=group.id))

    def catch_up(self, group: Group) -> None:
        """A new group may hold a rank that has already failed or left."""
        for fault in self._faults:
            if fault.breaks(group.id, group.ranks):
                return self._break(group, fault)
        for member in group.members.values():
            if member.world_rank in self._gone:
                self.leave(member, self._gone[member.world_rank], close=True)

    def leave(self, member: Member, why: str, *, close: bool) -> None:
        """The member makes no more calls. Those that it has made go on."""
        group = member.group
        member.leave(why, close=close)
        if member.rank not in group.departed:
            expecting = self._coordinator.postbox.close(member)
            news = member.rank, why, list(member.counts.items()), expecting
            self._node.post(group.peers, "left", group.id, *news)
            self._on_left(group, *news)

    async def drain(self, member: Member, grace: float, errands: bool = True) -> None:
        """Wait for a leaving member's calls. After `grace` they fail, and break its group."""

        def unfinished() -> list[Call]:
            return [c for c in member.calls() if not c.done() and (errands or not c.errand)]

        if not await _all_done(unfinished(), grace):
            if any(not call.errand for call in unfinished()):
                self.declare(
                    Fault(
                        (member.world_rank,),
                        f"{member.left} with calls in flight",
                        only=member.group.id,
                    )
                )
            await _all_done([call for call in unfinished() if not call.errand], None)

    def check_departures(self, group: Group, calls: Iterable[Call]) -> None:
        """Break the group if one of these collectives needs a rank that left before making it."""
        for call in calls if group.departed else ():
            if call.sequence is not None:
                absent = [
                    rank
                    for rank, (_, counts) in group.departed.items()
                    if counts.get(call.name, 0) <= call.sequence
                ]
                if absent:
                    return self.needed(group, absent, call)

    def needed(self, group: Group, ranks: Sequence[int], call: Call) -> None:
        if group.fault is None:
            reason = f"{group.departed[ranks[0]][0]} while {call.label} at {call.place} needed it"
            self.declare(Fault(tuple(group.ranks[rank] for rank in ranks), reason, only=group.id))

    def _on_left(
        self, group: Group, rank: int, why: str, counts: Iterable[Any], expecting: Collection[int]
    ) -> None:
        group.departed.setdefault(rank, (why, dict(counts)))
        if group is self._coordinator.world:
            self._gone[rank] = why
        for member in group.members.values():
            with member.lock:
                member.direct = False
            self.check_departures(group, member.calls())
        self._coordinator.postbox.departed(group, rank, expecting)

    def _on_bye(self, peer: int) -> None:
        """The peer's lane is about to end. A node that stays behind was not wanted any more."""
        self._node.excuse(peer)
        for group in list(self._coordinator.groups.values()):
            for rank in (rank for rank, node in enumerate(group.node_of) if node == peer):
                self._on_left(group, rank, "closed", (), ())

    def _on_fault(self, peer: int, *fields: Any) -> None:
        fault = Fault(*fields)
        groups = self._coordinator.groups.values()
        if any(group.fault is None and fault.breaks(group.id, group.ranks) for group in groups):
            # Passed on, the cause reaches everybody ahead of whatever this node does about it.
            self._node.post(self._node.peers - {peer}, "fault", *fault)
        self._apply(fault)

    def _apply(self, fault: Fault) -> None:
        coordinator = self._coordinator
        if fault not in self._faults:
            self._faults.append(fault)
        if fault.only is None:
            self.at_fault.update(fault.ranks)
            for node in {coordinator.world.node_of[rank] for rank in fault.ranks} - {
                self._node.rank
            }:
                if all(r in self.at_fault or r in self._gone for r in self._ranks_of([node])):
                    self.suspect(node, False)
        elif fault.only not in coordinator.groups:
            self._node.executor.abort(fault.only)
        for group in list(coordinator.groups.values()):
            if group.fault is None and fault.breaks(group.id, group.ranks):
                who = f"world {name_all(fault.ranks)} " if fault.ranks else ""
                log.info("a group is broken: %s%s", who, printable(fault.reason))
                self._break(group, fault)

    def _break(self, group: Group, fault: Fault) -> None:
        group.fault = fault
        for member in group.members.values():
            with member.lock:
                member.direct = False
        self._node.executor.abort(group.id)
        self._coordinator.postbox.clear(group)
        if fault.reason.startswith("raised MismatchError"):
            group.slots = {id: slot for id, slot in group.slots.items() if slot.described}
            self._coordinator.runtime.loop.call_later(_DESCRIPTION_SECONDS, self._fail_all, group)
            self._fail_idle(group)
        else:
            self._fail_all(group)

    def _fail_all(self, group: Group) -> None:
        group.slots.clear()
        self._fail_idle(group)

    def _fail_idle(self, group: Group) -> None:
        """A call that the executor or a run still has is failed when they let go of it."""
        for member in group.members.values():
            for call in member.calls():
                if not (call.ticket or call.busy or call.errand or call.id in group.slots):
                    group.fail(call)
                elif call.request and call.request.mark:  # its stream may never get that far
                    call.request.mark.abandon()

    def _ranks_of(self, nodes: Collection[int]) -> tuple[int, ...]:
        return tuple(
            rank for rank, node in enumerate(self._coordinator.world.node_of) if node in nodes
        )


async def _all_done(calls: Sequence[Call], seconds: float | None) -> bool:
    futures = [call._future() for call in calls]
    _, waiting = await asyncio.wait(futures, timeout=seconds) if futures else ((), ())
    for future in waiting:
        future.cancel()
    return not waiting
