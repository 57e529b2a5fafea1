"""The largest set of nodes that can all reach one another. Nothing here does I/O."""

import functools
from collections.abc import Iterable, Sequence

# With up to this many contested nodes, every choice is tried.
_EXACT = 24


def largest_peaceful_set(nodes: Sequence[int], conflicts: Iterable[tuple[int, int]]) -> set[int]:
    """Return the most nodes with no conflict among them. Of equal sets, earlier nodes win.

    Beyond `_EXACT` contested nodes the least contested are taken first, which is still exact for
    a clean partition.
    """
    foes: dict[int, set[int]] = {node: set() for node in nodes}
    for a, b in conflicts:
        if a in foes and b in foes:
            foes[a].add(b)
            foes[b].add(a)
    kept = {node for node in nodes if not foes[node]}
    contested = [node for node in nodes if foes[node]]
    while len(contested) > _EXACT:
        left = set(contested)
        calmest = min(contested, key=lambda node: len(foes[node] & left))
        kept.add(calmest)
        contested = [node for node in contested if node != calmest and node not in foes[calmest]]

    @functools.cache
    def best(candidates: tuple[int, ...]) -> tuple[int, ...]:
        if not candidates:
            return ()
        first, rest = candidates[0], candidates[1:]
        friends = tuple(node for node in rest if node not in foes[first])
        return max((first, *best(friends)), best(rest), key=len)

    return kept.union(best(tuple(contested)))
