"""Schedules: who sends which chunk to whom, and when. They depend on the topology alone.

Nearly every collective is made of two moves. `reduce` brings a chunk from all ranks to one,
reducing on the way; `broadcast` takes it from one to all. Both go through three levels (a node's
ranks, a host's nodes, the hosts), so a chunk leaves or enters each node and each host once.
"""

from collections.abc import Iterable, Sequence
from itertools import chain, pairwise, zip_longest
from typing import NamedTuple

from collective.planning.topology import Topology
from collective.planning.trees import Shape


class Transfer(NamedTuple):
    """`target` gets what `source` held of `chunk` when the round began.

    With `reduce` it combines that with what it holds, and otherwise replaces what it holds.
    """

    source: int
    target: int
    chunk: int
    reduce: bool


Schedule = list[list[Transfer]]


class Shapes(NamedTuple):
    """The tree at each level. With `in_order`, reductions follow the ranks instead of the trees."""

    hosts: Shape
    nodes: Shape
    ranks: Shape
    in_order: bool


def together(schedules: Iterable[Schedule]) -> Schedule:
    """Run schedules that touch different chunks or ranks side by side."""
    return [list(chain(*rounds)) for rounds in zip_longest(*schedules, fillvalue=())]


def _fan(shape: Shape, ranks: Sequence[int], root: int, chunk: int, direction: int) -> Schedule:
    """Broadcast from `ranks[root]` to its successors or, with direction -1, its predecessors."""
    n = len(ranks)
    turned = [ranks[(root + direction * i) % n] for i in range(n)]
    return [[Transfer(turned[a], turned[b], chunk, False) for a, b in step] for step in shape(n)]


def _levels(
    topology: Topology, shapes: Shapes, root: int, chunk: int, direction: int
) -> tuple[Schedule, Schedule, Schedule]:
    """Return a broadcast's three levels. Each host and node is led from the root's position."""
    h, n, r = topology.positions[root]
    leaders = [[node[r % len(node)] for node in host] for host in topology.hosts]
    heads = [host[n % len(host)] for host in leaders]
    hosts = (host for host in leaders if len(host) > 1)
    nodes = (node for node in topology.nodes if len(node) > 1)
    return (
        _fan(shapes.hosts, heads, h, chunk, direction),
        together(_fan(shapes.nodes, host, n % len(host), chunk, direction) for host in hosts),
        together(_fan(shapes.ranks, node, r % len(node), chunk, direction) for node in nodes),
    )


def _backwards(schedule: Schedule) -> Schedule:
    return [[Transfer(t.target, t.source, t.chunk, True) for t in step] for step in schedule[::-1]]


def broadcast(topology: Topology, shapes: Shapes, root: int, chunk: int = 0) -> Schedule:
    """Every rank gets the root's chunk."""
    return list(chain(*_levels(topology, shapes, root, chunk, +1)))


def reduce(topology: Topology, shapes: Shapes, root: int, chunk: int = 0) -> Schedule:
    """The root gets the reduction of every rank's chunk. It travels the same way round a ring."""
    if shapes.in_order:
        return reduce_in_order(topology.size, root, chunk)
    return _backwards(list(chain(*_levels(topology, shapes, root, chunk, -1))))


def reduce_in_order(size: int, root: int, chunk: int = 0) -> Schedule:
    """The root gets ((x0 + x1) + x2) + ..., wherever the ranks are."""
    handover = [[Transfer(size - 1, root, chunk, False)]] if root != size - 1 else []
    return [[Transfer(a, b, chunk, True)] for a, b in pairwise(range(size))] + handover


def all_reduce(topology: Topology, shapes: Shapes, owners: Sequence[int]) -> Schedule:
    """Each chunk is reduced to its owner, and broadcast from there."""
    return together(
        reduce(topology, shapes, owner, chunk) + broadcast(topology, shapes, owner, chunk)
        for chunk, owner in enumerate(owners)
    )


def exchange(topology: Topology, shapes: Shapes) -> Schedule:
    """All-reduce in one hop: at the top level each sends to all, and reduces for itself."""
    inward, outward = (_levels(topology, shapes, 0, 0, direction) for direction in (-1, +1))
    if len(topology.hosts) > 1:
        heads, below = [host[0][0] for host in topology.hosts], 1
    else:
        heads, below = [node[0] for node in topology.nodes], 2
    swap = [Transfer(a, b, 0, True) for a in heads for b in heads if a != b]
    return [*_backwards(list(chain(*inward[below:]))), swap, *chain(*outward[below:])]
