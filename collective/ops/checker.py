"""Proves a flow right by running it on symbols: a value is the multiset of its contributors."""

from collections import Counter

from collective.ops.flow import Flow


class ScheduleError(Exception):
    """A schedule would give a wrong result, or waste a transfer."""


def prove(flow: Flow) -> None:
    """Raise unless every sink ends with each source's contribution exactly once."""
    held = {
        (rank, index): Counter([rank])
        for index, chunk in enumerate(flow.chunks)
        for rank in chunk.sources
    }
    for number, transfers in enumerate(flow.schedule):
        for transfer in transfers:
            if (transfer.source, transfer.chunk) not in held:
                raise ScheduleError(f"round {number}: {transfer} sends what it does not hold")
        sent = [(transfer, held[transfer.source, transfer.chunk]) for transfer in transfers]
        arrivals = Counter((transfer.target, transfer.chunk) for transfer in transfers)
        for transfer, value in sent:
            at = transfer.target, transfer.chunk
            if transfer.reduce and at not in held:
                raise ScheduleError(f"round {number}: {transfer} reduces into nothing")
            if not transfer.reduce and (arrivals[at] > 1 or held.get(at) == value):
                raise ScheduleError(f"round {number}: {transfer} races another, or changes nothing")
            held[at] = held[at] + value if transfer.reduce else value
    for index, chunk in enumerate(flow.chunks):
        everybody = Counter(list(chunk.sources))
        for rank in chunk.sinks:
            if (found := held.get((rank, index))) != everybody:
                raise ScheduleError(f"rank {rank} ends with {found} of chunk {index}")
