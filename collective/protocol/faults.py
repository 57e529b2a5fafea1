"""Which groups a fault breaks, and how every node comes to name the same cause.

A node tells of a fault before it acts on it, and news keeps the order of cause and effect. So the
first cause arrives everywhere ahead of its effects, such as a neighbour that gives up next.
"""

from collections.abc import Collection
from typing import NamedTuple

from collective.protocol.fault import Cause, Fault
from collective.protocol.group import Group


class Tell(NamedTuple):
    nodes: Collection[int]
    fault: Fault


class Break(NamedTuple):
    group: int
    fault: Fault


class Blame(NamedTuple):
    """These world ranks are at fault, so `reform()` waits for them only briefly."""

    epoch: int
    ranks: Collection[int]


class Suspect(NamedTuple):
    """Tell the orchestrator that the next epoch need not wait for this node.

    If it has `refused` a knock it only looks dead, so the orchestrator checks that itself. It
    is more surely dead if its kernel has `closed` their connection, as no packet filter would.
    """

    epoch: int
    node: int
    unreachable: bool
    refused: bool = False
    closed: bool = False


class CutOff(NamedTuple):
    """This node's own host has lost the network, which says nothing against the other hosts."""

    epoch: int


Effect = Tell | Break | Blame | Suspect | CutOff


class Faults:
    """One epoch's faults, as one node knows them."""

    def __init__(self, world: Group) -> None:
        self._world = world
        self._healthy: dict[int, Group] = {}
        # Each of these has taken at least one more rank from its groups.
        self.history: list[Fault] = []
        self._missing: set[int] = set()
        # These are only out of step, so a later fault has yet to take them from the views.
        self._astray: set[int] = set()
        self._at_fault: set[int] = set()
        self._closed: set[int] = set()
        # These nodes have ranks at fault, and all of their other ranks have closed.
        self.suspects: set[int] = set()

    def add(self, group: Group) -> list[Effect]:
        """A group has been formed. It may hold a rank that has already failed."""
        for fault in self.history:
            if fault.breaks(group):
                return [Break(group.id, fault)]
        self._healthy[group.id] = group
        return []

    def remove(self, group: Group) -> None:
        self._healthy.pop(group.id, None)

    def declare(self, fault: Fault) -> list[Effect]:
        """This node has found a fault. Even a lost node is told, since it may wake."""
        return [Tell(self._concerned(fault), fault), *self.hear(fault)]

    def hear(self, fault: Fault) -> list[Effect]:
        """A node has told of a fault."""
        effects: list[Effect] = []
        ranks = fault.missing(self._world.node, self._world.node_of) if fault.group is None else ()
        if fault.cause is Cause.CUT_OFF and self._world.local[0] in fault.ranks:
            effects.append(CutOff(self._world.epoch))
        known = self._missing | self._astray if fault.spares_views else self._missing
        if not known.issuperset(ranks):
            self.history.append(fault)
            (self._astray if fault.spares_views else self._missing).update(ranks)
        if fault.cause is not Cause.DISCONNECTED and not self._at_fault.issuperset(ranks):
            self._at_fault.update(ranks)
            effects.append(Blame(self._world.epoch, ranks))
            for node in {self._world.node_of[rank] for rank in ranks}:
                effects += self._review(node)
        for group in [group for group in self._healthy.values() if fault.breaks(group)]:
            self.remove(group)
            effects.append(Break(group.id, fault))
        return effects

    def close(self, rank: int) -> list[Effect]:
        """A world rank has closed."""
        self._closed.add(rank)
        return self._review(self._world.node_of[rank]) if self._at_fault else []

    def _concerned(self, fault: Fault) -> Collection[int]:
        group = None if fault.group is None else self._healthy.get(fault.group)
        return (group or self._world).peers

    def _review(self, node: int) -> list[Effect]:
        ranks = set(self._world.ranks_on(node))
        is_spent = ranks & self._at_fault and ranks <= self._at_fault | self._closed
        if not is_spent or node == self._world.node or node in self.suspects:
            return []
        self.suspects.add(node)
        return [Suspect(self._world.epoch, node, unreachable=False)]
