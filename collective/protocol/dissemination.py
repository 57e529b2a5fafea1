"""How every node comes to hold all the descriptions of one call, in log₂ N rounds.

This is Bruck's all-gather, over the connections that the executors' votes take. In round k a node
sends to the one 2^k places on. It sends the descriptions of 2^k nodes, its own and those of the
nodes just before it, as soon as the earlier rounds have brought them. The last round may come full
circle, and then carries only the fewer that its receiver lacks.

A node that is complete has sent all of its rounds, so it may leave at once. It also knows that all
have described the call, so whatever the others still lack is on its way.
"""

from collections.abc import Mapping
from typing import NamedTuple

from collective.protocol.group import Group
from collective.protocol.messages import Descriptions, Side
from collective.requests.request import Description
from collective.transport.codec import encode


class Forward(NamedTuple):
    node: int
    message: Descriptions


def rounds(group: Group) -> int:
    return (len(group.nodes) - 1).bit_length()


class Dissemination:
    """One node's part for one call. `latest` is the rank that is known to have made it last."""

    def __init__(self, group: Group, call: int) -> None:
        self._group, self._call, self._rounds = group, call, rounds(group)
        # These are this node's own, and those of the rounds before `_round`.
        self._sides: list[Side] = []
        self._round = 0
        self._unsent = list(range(self._rounds))
        # These have come before their turn, by round.
        self._early: dict[int, Descriptions] = {}
        self.latest = 0

    @property
    def is_complete(self) -> bool:
        return bool(self._sides) and self._round == self._rounds

    @property
    def has_sent_all(self) -> bool:
        return not self._unsent

    def start(self, own: Mapping[int, Description], latest: int) -> list[Forward]:
        """All of this node's ranks have described the call."""
        self._sides = [(each._replace(own=None), {rank: each.own}) for rank, each in own.items()]
        self.latest = latest
        return [*self._forward(), *self._advance()]

    def hear(self, message: Descriptions) -> list[Forward]:
        # A message leaves with the last arrival that it speaks for, so the last message names that.
        self._early[message.round], self.latest = message, message.latest
        return self._advance() if self._sides else []

    def descriptions(self) -> list[Description]:
        """Return all of them, by rank."""
        found = {
            rank: common if own is None else common._replace(own=own)
            for common, owns in self._sides
            for rank, own in owns.items()
        }
        return [found[rank] for rank in range(len(self._group.ranks))]

    def _advance(self) -> list[Forward]:
        forwards = []
        while (message := self._early.pop(self._round, None)) is not None:
            self._sides += message.sides
            self._round += 1
            forwards += self._forward()
        return forwards

    def _forward(self) -> list[Forward]:
        """Return the messages whose descriptions have now all come."""
        group, forwards, held = self._group, [], 1 << self._round
        nodes, place = group.nodes, group.nodes.index(group.node)
        if self._unsent:
            self._sides = _merged(self._sides)
        for round in tuple(self._unsent):
            distance = 1 << round
            if (count := min(distance, len(nodes) - distance)) > held:
                continue
            self._unsent.remove(round)
            sides = self._sides
            if count < held:
                sides = _of_nodes(sides, {nodes[place - back] for back in range(count)}, group)
            message = Descriptions(group.id, self._call, round, self.latest, tuple(sides))
            forwards.append(Forward(nodes[(place + distance) % len(nodes)], message))
        return forwards


def _of_nodes(sides: list[Side], nodes: set[int], group: Group) -> list[Side]:
    return [
        (common, kept)
        for common, owns in sides
        if (kept := {rank: own for rank, own in owns.items() if group.node_of[rank] in nodes})
    ]


def _merged(sides: list[Side]) -> list[Side]:
    """Join the sides whose descriptions have the same bytes. `==` would take 1 for 1.0 or True."""
    if len(sides) == 1:
        return sides
    merged: dict[bytes, Side] = {}
    for common, owns in sides:
        merged.setdefault(encode(common), (common, {}))[1].update(owns)
    return list(merged.values())
