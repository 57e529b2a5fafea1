"""Proves a flow right by running it on symbols: a value is the set of its contributors."""

from collections import Counter

from collective.planning.flow import Flow


class ScheduleError(Exception):
    """A schedule would give a wrong result, or waste a transfer."""


def prove(flow: Flow) -> None:
    """Raise unless every sink ends with each source's contribution exactly once."""
    # Each contributor is a bit. One that is counted twice is an error there and then.
    held = {
        (rank, index): 1 << rank
        for index, chunk in enumerate(flow.chunks)
        for rank in chunk.sources
    }
    for number, transfers in enumerate(flow.schedule):
        sent = [held.get((transfer.source, transfer.chunk), 0) for transfer in transfers]
        arrivals = Counter((transfer.target, transfer.chunk) for transfer in transfers)
        for transfer, value in zip(transfers, sent, strict=True):
            at = transfer.target, transfer.chunk
            own = held.get(at, 0)
            if not value:
                raise ScheduleError(f"round {number}: {transfer} sends what it does not hold")
            if transfer.reduce and (not own or own & value):
                raise ScheduleError(f"round {number}: {transfer} adds to nothing, or adds twice")
            if not transfer.reduce and (arrivals[at] > 1 or own == value):
                raise ScheduleError(f"round {number}: {transfer} races another, or changes nothing")
            held[at] = own | value if transfer.reduce else value
    for index, chunk in enumerate(flow.chunks):
        everybody = sum(1 << rank for rank in chunk.sources)
        for rank in chunk.sinks:
            if (found := held.get((rank, index), 0)) != everybody:
                missing = [source for source in chunk.sources if not found >> source & 1]
                raise ScheduleError(f"rank {rank} ends without ranks {missing} of chunk {index}")
