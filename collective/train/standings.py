"""What the ranks of an elastic loop tell one another, and what all of them conclude from it."""

from collections.abc import Sequence
from typing import NamedTuple

# This is the number of a rank that holds no state.
NO_STATE = -1

# More would add little to a receiver's link, and each has to call `save`.
_MAX_SOURCES = 8


class Standing(NamedTuple):
    """What a rank tells the others when they are levelled.

    Attributes:
        number: It has applied the steps below this.
        credit: This is minus its followers' debts.
        checksum: This is of its state, until it has applied a step.
        generation: Its `Elastic` has followed so many others.
        stop: Its current loop ends here.
        id: This is the same in every epoch.
    """

    number: int
    credit: int
    checksum: int
    generation: int
    stop: int
    node: int
    id: int

    @property
    def version(self) -> tuple[int, int]:
        return self.number, self.credit


def in_past_loops(standings: Sequence[Standing]) -> list[int]:
    """Return the ranks whose loops have no step left, while another rank is in a later loop."""
    ranked, latest = list(enumerate(standings)), max(s.generation for s in standings)
    if earlier := [rank for rank, s in ranked if s.generation < latest and s.stop <= s.number]:
        return earlier
    reached = min(max(s.number for s in standings), max(s.stop for s in standings) - 1)
    return [rank for rank, s in ranked if s.stop <= reached]


def sources_and_behind(
    standings: Sequence[Standing], newest: Standing
) -> tuple[list[int], list[int]]:
    """Return the ranks that send the newest state, and those that lack it.

    A node's ranks share its link, so only its first holder sends.
    """
    firsts: dict[int, int] = {}
    behind = []
    for rank, standing in enumerate(standings):
        if (standing.version, standing.checksum) == (newest.version, newest.checksum):
            firsts.setdefault(standing.node, rank)
        else:
            behind.append(rank)
    return list(firsts.values())[:_MAX_SOURCES], behind
