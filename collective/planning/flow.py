"""A flow: a call's chunks, where each starts and must end, and the schedule that gets it there."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

from collective.planning.arithmetic import Arithmetic
from collective.planning.schedules import Schedule


class Chunk(NamedTuple):
    """Each rank has one input and one output buffer, and these are byte offsets into them."""

    elements: int
    sources: Mapping[int, int]  # the ranks that contribute
    sinks: Mapping[int, int]  # the ranks that get the result


class Flow(NamedTuple):
    chunks: list[Chunk]
    schedule: Schedule
    arithmetic: Arithmetic = Arithmetic()


def split(length: int, parts: int) -> list[tuple[int, int]]:
    """The (start, stop) of each part, as `numpy.array_split` cuts."""
    size, longer = divmod(length, parts)
    return list(pairwise(accumulate((size + (i < longer) for i in range(parts)), initial=0)))
