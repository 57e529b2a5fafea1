"""Which nodes a partition has parted, though they had no connection to lose. Nothing here does I/O.

A node can report only the few peers that it is connected to. Counting those alone, the smaller side
of a partition can look as credible as the larger, and a mixture of the two can look peaceful.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Sequence

from collective.transport import overlay


def parted(
    order: Sequence[int], present: Container[int], losses: Collection[tuple[int, int]]
) -> Iterator[tuple[int, int]]:
    """Yield the losses that nodes would report as well, if every pair were connected.

    `order` lists the epoch's nodes by node rank, and a loss is its accuser and its accused. A
    *side* holds the `present` nodes that the overlay still joins. Where a node has lost a neighbour
    on another side, all of its side have lost all of that one. Neighbours speak for themselves.
    """
    neighbours = {
        node: {order[other] for other in overlay.neighbours(rank, len(order))}
        for rank, node in enumerate(order)
        if node in present
    }
    cut = [(a, b) for a, b in losses if b in neighbours and a in neighbours and b in neighbours[a]]
    links = {node: its & neighbours.keys() for node, its in neighbours.items()}
    for a, b in cut:
        links[a].discard(b)
        links[b].discard(a)
    side_of, sides = _sides(links), defaultdict(list)
    for node in neighbours:
        sides[side_of[node]].append(node)
    for ours, theirs in sorted({(side_of[a], side_of[b]) for a, b in cut}):
        if ours != theirs:
            pairs = itertools.product(sides[ours], sides[theirs])
            yield from ((a, b) for a, b in pairs if b not in neighbours[a])


def _sides(links: dict[int, set[int]]) -> dict[int, int]:
    """Return, for each node, the first of the nodes to which a path leads from it."""
    side_of: dict[int, int] = {}
    for first in links:
        frontier = [first]
        while frontier:
            if (node := frontier.pop()) not in side_of:
                side_of[node] = first
                frontier += links[node]
    return side_of
