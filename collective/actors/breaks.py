"""How groups break, and how every node comes to name the same cause."""

import logging
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from collective.actors.call import Call
from collective.actors.faults import Fault, error_text
from collective.actors.group import Group
from collective.actors.member import CLOSED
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
        self._faults: list[Fault] = []  # of the whole job: each has put another rank at fault
        self.at_fault: set[int] = set()  # world ranks
        self.suspects: set[int] = set()  # the nodes that have no rank left but those
        self._node.handlers["fault"] = self._on_fault

    def declare(self, fault: Fault) -> None:
        """This node has found a fault."""
        self._node.post(self._concerned(fault), "fault", *fault)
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

    def collapse(self, error: BaseException) -> None:
        """An actor has raised, and may have dropped a call on the way."""
        world = self._coordinator.world
        if not self.at_fault.issuperset(world.members):
            self.blame(world, list(world.members), error)
        for group in list(self._coordinator.groups.values()):
            if group.fault is not None:
                self._fail_all(group)

    def catch_up(self, group: Group) -> None:
        """A new group may hold a rank that has already failed."""
        for fault in self._faults:
            if fault.breaks(group.id, group.ranks):
                return self._break(group, fault)

    def review(self, node: int) -> None:
        """Suspect a node whose ranks are at fault, but for any that have closed."""
        world = self._coordinator.world
        if node == self._node.rank or node in self.suspects or not self.at_fault:
            return
        ranks = self._ranks_of([node])
        others = [rank for rank in ranks if rank not in self.at_fault]
        closed = [rank for rank in others if world.departed.get(rank, [None])[0] == CLOSED]
        if len(closed) == len(others) < len(ranks):
            self.suspects.add(node)
            self.suspect(node, False)

    def needed(self, group: Group, ranks: Sequence[int], call: Call) -> None:
        if group.fault is None:
            reason = f"{group.departed[ranks[0]][0]} while {call.label} at {call.place} needed it"
            self.declare(Fault(tuple(group.ranks[rank] for rank in ranks), reason, only=group.id))

    def _concerned(self, fault: Fault) -> Collection[int]:
        """The other nodes that must hear of it. A lost one may wake, and should know why."""
        coordinator = self._coordinator
        group = None if fault.only is None else coordinator.groups.get(fault.only)
        return (group or coordinator.world).peers

    def _on_fault(self, peer: int, *fields: Any) -> None:
        fault = Fault(*fields)
        groups = self._coordinator.groups.values()
        if any(group.fault is None and fault.breaks(group.id, group.ranks) for group in groups):
            # Passed on, the cause reaches everybody ahead of whatever this node does about it.
            self._node.post(set(self._concerned(fault)) - {peer}, "fault", *fault)
        self._apply(fault)

    def _apply(self, fault: Fault) -> None:
        coordinator = self._coordinator
        if fault.only is None and not self.at_fault.issuperset(fault.ranks):
            self._faults.append(fault)
            self.at_fault.update(fault.ranks)
            for node in {coordinator.world.node_of[rank] for rank in fault.ranks}:
                self.review(node)
        elif fault.only is not None and fault.only not in coordinator.groups:
            self._node.executor.abort(fault.only)
            coordinator.hold(partial(self._apply, fault))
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
        self._coordinator.runtime.loop.call_soon(self._coordinator.release_held)

    def _fail_all(self, group: Group) -> None:
        group.slots.clear()
        self._fail_idle(group)

    def _fail_idle(self, group: Group) -> None:
        """A call that the executor or a run still has is failed when they let go of it."""
        for member in group.members.values():
            for call in member.calls():
                if not (call.ticket or call.busy or call.errand or call.id in group.slots):
                    group.fail(call)
                elif call.request and call.request.event:  # its stream may never get that far
                    call.request.event.abandon()

    def _ranks_of(self, nodes: Collection[int]) -> tuple[int, ...]:
        return tuple(
            rank for rank, node in enumerate(self._coordinator.world.node_of) if node in nodes
        )
