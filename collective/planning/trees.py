"""The shapes in which one value is broadcast from participant 0 to participants 1 to n - 1.

Each is a list of rounds of (parent, child). Run backwards, a shape reduces instead.
"""

from collections.abc import Callable
from functools import partial

Tree = list[list[tuple[int, int]]]
Shape = Callable[[int], Tree]


def star(n: int) -> Tree:
    """The root sends to everybody at once."""
    return [[(0, child) for child in range(1, n)]] if n > 1 else []


def chain(n: int) -> Tree:
    """Each sends to the next. With a different root for every chunk, this is a ring."""
    return [[(parent, parent + 1)] for parent in range(n - 1)]


def binomial(n: int) -> Tree:
    """The holders double in every round. With a root for every chunk, so do the messages."""
    distances = (1 << k for k in range((n - 1).bit_length()))
    return [[(parent, parent + d) for parent in range(min(d, n - d))] for d in distances]


def k_ary(k: int, n: int) -> Tree:
    """Each sends to up to `k` others."""
    rounds, first, width = [], 1, k
    while first < n:
        rounds.append([((child - 1) // k, child) for child in range(first, min(first + width, n))])
        first, width = first + width, width * k
    return rounds


_TREES: dict[str, Shape] = {"centralized": star, "ring": chain, "halving_doubling": binomial}


def shape_of(strategy: str) -> Shape:
    return _TREES.get(strategy) or partial(k_ary, int(strategy.removeprefix("tree:")))
