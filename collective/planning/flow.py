"""A flow: a call's chunks, where each starts and must end, and the schedule that gets it there."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

from collective.planning.arithmetic import Arithmetic
from collective.planning.schedules import Schedule, Transfer


class Chunk(NamedTuple):
    """A run of elements that travels as one.

    Attributes:
        sources: The ranks that contribute, each with the byte offset into its input buffer.
        sinks: The ranks that get a result, each with the byte offset into its output buffer.
        prefixes: The sinks that get the reduction of only the first so many sources. The schedule
            must then reduce in rank order, and such a sink must form or receive its prefix.
    """

    elements: int
    sources: Mapping[int, int]
    sinks: Mapping[int, int]
    prefixes: Mapping[int, int] = {}


class Flow(NamedTuple):
    chunks: list[Chunk]
    schedule: Schedule
    arithmetic: Arithmetic = Arithmetic()


def direct(chunks: list[Chunk]) -> Flow:
    """Send each chunk from its one source to its one sink, all in a single round."""
    routes = ((*chunk.sources, *chunk.sinks) for chunk in chunks)
    return Flow(chunks, [[Transfer(a, b, k, False) for k, (a, b) in enumerate(routes) if a != b]])


def split(length: int, parts: int) -> list[tuple[int, int]]:
    """Return the (start, stop) of each part, as `numpy.array_split` cuts."""
    size, longer = divmod(length, parts)
    return list(pairwise(accumulate((size + (i < longer) for i in range(parts)), initial=0)))
