"""Schedules: who sends a chunk to whom, and when. They depend on the topology alone.

Nearly every collective is made of two moves. `Reduce` brings a chunk from all ranks to one,
reducing on the way; `Broadcast` takes it from one to all. A schedule is never written out whole:
each node asks it for its own `part`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from collective.planning.flow import Chunk
from collective.planning.levels import INWARD, OUTWARD, Shapes, Transfer, View


class Direct:
    """Each chunk goes from its one source to its one sink, in a single round."""

    def part(self, view: View, chunk: Chunk) -> Sequence[Transfer]:
        source, sink = chunk.sources.start, chunk.sinks.start
        concerned = view.node in (view.node_of[source], view.node_of[sink])
        return (Transfer(0, source, sink),) if concerned and source != sink else ()


class InOrder:
    """The root gets ((x0 + x1) + x2) + ..., wherever the ranks are."""

    def part(self, view: View, chunk: Chunk) -> Sequence[Transfer]:
        last, root = len(chunk.sources) - 1, chunk.root
        senders = sorted({a for rank in view.ranks for a in (rank - 1, rank) if 0 <= a < last})
        transfers = [Transfer(a - last - 1, a, a + 1, a + 1) for a in senders]
        if 0 <= last != root and view.node in (view.node_of[last], view.node_of[root]):
            transfers.append(Transfer(-1, last, root))
        return transfers


class Broadcast(NamedTuple):
    """Every rank gets the root's chunk."""

    shapes: Shapes

    def part(self, view: View, chunk: Chunk) -> Sequence[Transfer]:
        return view.tree(self.shapes, chunk.root, OUTWARD)


class Reduce(NamedTuple):
    """The root gets the reduction of every rank's chunk. It travels the same way round a ring."""

    shapes: Shapes

    def part(self, view: View, chunk: Chunk) -> Sequence[Transfer]:
        if self.shapes.in_order:
            return InOrder().part(view, chunk)
        return view.tree(self.shapes, chunk.root, INWARD)


class AllReduce(NamedTuple):
    """Each chunk is reduced to its root, and broadcast from there."""

    shapes: Shapes

    def part(self, view: View, chunk: Chunk) -> Sequence[Transfer]:
        shapes, root = self.shapes, chunk.root
        inward = InOrder().part(view, chunk) if shapes.in_order else view.tree(shapes, root, INWARD)
        return (*inward, *view.tree(shapes, root, OUTWARD))


class Exchange(NamedTuple):
    """All-reduce in one hop: at the top level each sends to all, and reduces for itself."""

    shapes: Shapes

    def part(self, view: View, chunk: Chunk) -> Sequence[Transfer]:
        top, shapes = view.levels[0], self.shapes
        heads, own = [nodes[0][0] for nodes in top.participants], view.ranks[0]
        swap = [
            Transfer(0, source, target, size, source)
            for source, size in zip(heads, top.sizes, strict=True)
            for target in (heads if source == own else (own,))
            if source != target and own in heads
        ]
        return (*view.tree(shapes, 0, INWARD, top=1), *swap, *view.tree(shapes, 0, OUTWARD, top=1))
