"""A node's counters, summed over all of its groups and epochs, so that they never fall."""

import weakref
from collections import Counter, defaultdict, deque
from typing import Any

from collective.calls.queue import CallQueue
from collective.stats import Stats


class _Sums:
    """`own` goes by the index of the device, and `waited_for` by the world rank at the time."""

    def __init__(self) -> None:
        self.own = defaultdict[int, Counter[str]](Counter)
        self.waited_for = Counter[int]()

    def add(self, device: int, ranks: tuple[int, ...], stats: Stats) -> None:
        waits: dict[Any, Any] = {ranks[rank]: s for rank, s in stats.waited_for.copy().items()}
        own = {"calls": stats.calls, "bytes": stats.bytes, "wait_seconds": sum(waits.values())}
        self.own[device].update(own)
        self.waited_for.update(waits)


class Totals:
    """It keeps no queue alive, and adds nothing to a call. Use it on one thread."""

    def __init__(self) -> None:
        self._past = _Sums()
        self._live: dict[weakref.ref[CallQueue], tuple[int, tuple[int, ...], Stats]] = {}
        # A queue may be collected on any thread.
        self._collected: deque[weakref.ref[CallQueue]] = deque()

    def follow(self, device: int, queue: CallQueue) -> None:
        while self._collected:
            self._past.add(*self._live.pop(self._collected.popleft()))
        gone = weakref.ref(queue, self._collected.append)
        self._live[gone] = device, queue.group.ranks, queue.stats

    def read(self) -> tuple[dict[int, dict[str, float]], dict[int, float]]:
        """Return each device's counters, and the seconds that all have waited for each rank."""
        sums = _Sums()
        sums.waited_for.update(self._past.waited_for)
        for device, own in self._past.own.items():
            sums.own[device].update(own)
        for entry in self._live.values():
            sums.add(*entry)
        return {device: dict(own) for device, own in sums.own.items()}, dict(sums.waited_for)
