"""The overlay: the few connections that every epoch begins with, which carry heartbeats and news.

A node's neighbours are 1, 2, 4 and so on places before and after it, round the ring of node ranks.
They are the nodes with which it votes, and its peers in rings and in binomial trees.
"""

from collections.abc import Container


def neighbours(node: int, count: int) -> set[int]:
    """Return at most 2 log2(count) nodes. Up to 5 nodes, and among 7, those are all the others."""
    distances = [1 << k for k in range((count - 1).bit_length())]
    return {(node + sign * distance) % count for distance in distances for sign in (1, -1)}


def reachable(node: int, count: int, gone: Container[int]) -> set[int]:
    """Return the nodes to which a path of neighbours leads from `node`, avoiding the `gone`."""
    offsets, found, frontier = neighbours(0, count), {node}, [node]
    while frontier:
        start = frontier.pop()
        for other in ((start + offset) % count for offset in offsets):
            if other not in found and other not in gone:
                found.add(other)
                frontier.append(other)
    return found
