"""One node's edges in the trees that span a topology.

A tree passes three levels (the hosts, a host's nodes, a node's ranks), so a chunk leaves or enters
each host and each node once. A node finds its edges by arithmetic on its position, without looking
at anybody else's.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

from collective.planning.topology import Ranks, Topology
from collective.planning.trees import Shape, depth


class Transfer(NamedTuple):
    """In this `round`, `target` gets what `source` held of a chunk when the round began.

    A partial result is the reduction of so many `contributors`, of which `lowest` is the lowest
    rank, and the target combines it with what it holds. Without `contributors` the value is the
    chunk's final one, and replaces what the target holds.
    """

    round: int
    source: int
    target: int
    contributors: int = 0
    lowest: int = 0


class Shapes(NamedTuple):
    """The tree at each level. With `in_order`, reductions follow the ranks instead of the trees."""

    hosts: Shape
    nodes: Shape
    ranks: Shape
    in_order: bool


class Level:
    """The participants of a level, each of which is a list of nodes' ranks, by their lowest rank.

    This node is part of the participant `own` or, if that is None, holds them all. `index` numbers
    the level from the top, and `widest` is the most participants that it has on any host or node.
    """

    def __init__(
        self, index: int, participants: Sequence[Sequence[Ranks]], own: int | None, widest: int
    ) -> None:
        self.index, self.participants, self.own, self.widest = index, participants, own, widest
        self.sizes = [sum(map(len, nodes)) for nodes in participants]
        # Two laps let a run that wraps round the end be read as one slice.
        self._laps = self.sizes * 2
        self._totals = list(accumulate(self._laps, initial=0))

    def broadcast(self, shape: Shape, root: Sequence[int], first: int) -> list[Transfer]:
        """Return the edges from the `root` position to its successors, from the round `first`."""
        width, transfers = len(self.sizes), []
        start = root[self.index] % width
        for child in self._children(shape, start, +1):
            round, parent = shape.edge(child)
            source = self._leader((start + parent) % width, root)
            target = self._leader((start + child) % width, root)
            transfers.append(Transfer(first + round, source, target))
        return transfers

    def reduce(self, shape: Shape, root: Sequence[int], last: int) -> list[Transfer]:
        """Return the edges to the `root` position from its predecessors, up to the round `last`."""
        width, transfers = len(self.sizes), []
        start = root[self.index] % width
        for child in self._children(shape, start, -1):
            round, parent = shape.edge(child)
            source = self._leader((start - child) % width, root)
            target = self._leader((start - parent) % width, root)
            contributors, lowest = self._gathered(shape.subtree(child, width), start)
            transfers.append(Transfer(last - round, source, target, contributors, lowest))
        transfers.sort(key=itemgetter(0))
        return transfers

    def _children(self, shape: Shape, start: int, direction: int) -> Sequence[int]:
        """Return the lower end of each edge that touches this node, as the shape numbers it."""
        width = len(self.sizes)
        if self.own is None:
            return range(1, width)
        position = direction * (self.own - start) % width
        children = shape.children(position, width)
        return (position, *children) if position else children

    def _leader(self, participant: int, root: Sequence[int]) -> int:
        """Each host and node is led from the root's position, which spreads the roots' loads."""
        nodes = self.participants[participant]
        ranks = nodes[root[1] % len(nodes)]
        return ranks[root[2] % len(ranks)]

    def _gathered(self, runs: Sequence[range], start: int) -> tuple[int, int]:
        """Return how many ranks lie these distances before participant `start`, and the lowest."""
        width = lowest = len(self.sizes)
        contributors = 0
        for run in runs:
            step, low, high = run.step, width + start - run[-1], width + start - run.start
            if step == 1:
                contributors += self._totals[high + 1] - self._totals[low]
            else:
                contributors += sum(self._laps[low : high + 1 : step])
            # A run that wraps has its lowest participant at the start of the second lap.
            least = (low - width) % step if low < width <= high else low % width
            lowest = min(lowest, least, low)
        return contributors, self.participants[lowest][0][0]


class View:
    """A topology as one of its nodes sees it. Any thread may use it.

    `ranks` are the node's own. Edges depend on no size, so each tree's are found only once.
    """

    def __init__(self, topology: Topology, node: int) -> None:
        self.node, self.node_of, self._positions = node, topology.node_of, topology.positions
        hosts, (h, n, _) = topology.hosts, topology.positions[topology.node_of.index(node)]
        self.ranks = hosts[h][n]
        levels = (
            Level(0, hosts, h, len(hosts)),
            Level(1, [(ranks,) for ranks in hosts[h]], n, max(map(len, hosts))),
            Level(2, [((rank,),) for rank in self.ranks], None, max(map(len, topology.nodes))),
        )
        # These are the levels that have any edges, from the top.
        self.levels = [level for level in levels if level.widest > 1]
        self._host, self._place = hosts[h], n
        self._found: dict[tuple[Shapes, int, int, int | None], tuple[Transfer, ...]] = {}
        self._local: dict[tuple[Shape, int, int, bool], list[Transfer]] = {}
        self._depths: dict[tuple[Shapes, int], list[int]] = {}

    def rounds(self, shapes: Shapes, top: int = 0) -> int:
        """Return how many rounds a broadcast or a reduction takes, from `levels[top]` down."""
        return self._starts(shapes, top)[-1]

    def broadcast(self, shapes: Shapes, root: int, first: int, top: int = 0) -> Sequence[Transfer]:
        """Return the edges by which every rank gets the root's chunk, from the round `first` on."""
        return self._tree(shapes, root, top, first)

    def reduce(self, shapes: Shapes, root: int, top: int = 0) -> Sequence[Transfer]:
        """Return the edges by which the root gets the reduction, from round 0 on."""
        return self._tree(shapes, root, top, None)

    def _starts(self, shapes: Shapes, top: int) -> list[int]:
        """Return the round of a broadcast in which each level starts, and then its end."""
        if (starts := self._depths.get((shapes, top))) is None:
            depths = [depth(shapes[:3][each.index], each.widest) for each in self.levels[top:]]
            starts = self._depths[shapes, top] = list(accumulate(depths, initial=0))
        return starts

    def _tree(self, shapes: Shapes, root: int, top: int, first: int | None) -> Sequence[Transfer]:
        """Return a broadcast that starts in the round `first`, or without one a reduction."""
        if (found := self._found.get(key := (shapes, root, top, first))) is not None:
            return found
        position, starts, found = self._positions[root], self._starts(shapes, top), ()
        for level, start in zip(self.levels[top:], starts, strict=False):
            if level.index == 0 and position[1] % len(self._host) != self._place:
                # Another of this host's nodes leads it.
                continue
            shape = shapes[:3][level.index]
            if first is None:
                found = (*self._fan(level, shape, position, starts[-1] - 1 - start, True), *found)
            else:
                found = (*found, *self._fan(level, shape, position, first + start, False))
        self._found[key] = found
        return found

    def _fan(
        self, level: Level, shape: Shape, root: Sequence[int], round: int, reduces: bool
    ) -> list[Transfer]:
        fan = level.reduce if reduces else level.broadcast
        if level.own is not None:
            return fan(shape, root, round)
        # Within the node, all the roots that are in one position on theirs share a tree.
        if (key := (shape, root[2], round, reduces)) not in self._local:
            self._local[key] = fan(shape, root, round)
        return self._local[key]


@lru_cache(maxsize=32)
def view_of(topology: Topology, node: int) -> View:
    return View(topology, node)
