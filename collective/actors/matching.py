"""Matches one rank's messages with its receive requests, as MPI does. It does no I/O.

An envelope that no request wants yet is *unexpected*, and a request that no envelope fits yet is
*posted*. Both are matched oldest first.
"""

import bisect
import heapq
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from collective.calls.envelope import Envelope
from collective.calls.receive import Receive
from collective.requests.point_to_point import Tag

MAX_HELD_BYTES = 64 << 20
_STALE_WEIGHTS = 64

T = TypeVar("T")
# A tag and a source, either of which may be None for any.
Key = tuple[Tag | None, int | None]


class _Queues(Generic[T]):
    """Holds a queue for each key, sorted by `age`. Tags may be many, so empty queues go."""

    def __init__(self, age: Callable[[T], int]) -> None:
        self._age = age
        self._queues: dict[Key, list[T]] = {}

    def add(self, key: Key, item: T) -> None:
        bisect.insort(self._queues.setdefault(key, []), item, key=self._age)

    def first(self, key: Key) -> T | None:
        return next(iter(self._queues.get(key, ())), None)

    def remove(self, key: Key, item: T) -> None:
        queue = self._queues[key]
        del queue[bisect.bisect_left(queue, self._age(item), key=self._age)]
        if not queue:
            del self._queues[key]


class Matching:
    """It also decides which unexpected messages there is room to take in before their `recv`."""

    def __init__(self) -> None:
        self.unexpected: set[Envelope] = set()
        self.posted: dict[Receive, Key] = {}
        self._envelopes: _Queues[Envelope] = _Queues(lambda envelope: envelope.serial)
        self._receives: _Queues[Receive] = _Queues(_age)
        self._held_bytes = 0
        # These wait for room. The heap has the lightest first, so that a message for which there
        # is no room holds up no other.
        self._outside: dict[int, Envelope] = {}
        self._weights: list[tuple[int, int]] = []

    def keep(self, envelope: Envelope) -> None:
        self.unexpected.add(envelope)
        for key in _keys(envelope):
            self._envelopes.add(key, envelope)

    def release(self, envelope: Envelope) -> None:
        if envelope not in self.unexpected:
            return
        self.unexpected.remove(envelope)
        for key in _keys(envelope):
            self._envelopes.remove(key, envelope)
        self._outside.pop(envelope.serial, None)
        # The heap drops a matched envelope only from its top, where another may wait for ever.
        if len(self._weights) > 2 * len(self._outside) + _STALE_WEIGHTS:
            self._weights = sorted(each for each in self._weights if each[1] in self._outside)
        self._held_bytes -= envelope.weight if envelope.held else 0
        envelope.held = False

    def post(self, receive: Receive, key: Key) -> None:
        self.posted[receive] = key
        self._receives.add(key, receive)

    def withdraw(self, receive: Receive) -> Key | None:
        """Return what the request waited for, if it was posted."""
        if key := self.posted.pop(receive, None):
            self._receives.remove(key, receive)
        return key

    def envelope_for(self, key: Key) -> Envelope | None:
        return self._envelopes.first(key)

    def receive_for(self, envelope: Envelope) -> Receive | None:
        return min(filter(None, map(self._receives.first, _keys(envelope))), key=_age, default=None)

    def sought(self) -> dict[int, tuple[Tag, ...]]:
        """Return the tags that posted requests want of each sender whose sends wait here."""
        keys = {(tag, source) for tag, source in self.posted.values() if tag is not None}
        waiting = (each for each in self.unexpected if not (each.coming or each.is_whole))
        senders = {each.offer.source for each in waiting} if keys else set()
        wanted = {s: tuple(tag for tag, source in keys if source in (s, None)) for s in senders}
        return {sender: tags for sender, tags in wanted.items() if tags}

    def stranded(self) -> list[Envelope]:
        """Return, oldest first, the unfinished messages after each sender's last whole one."""
        last: dict[int, int] = {}
        envelopes = sorted(self.unexpected, key=lambda envelope: envelope.serial)
        for each in envelopes:
            if each.is_whole or each.spare_of:
                last[each.offer.source] = each.serial
        return [each for each in envelopes if each.serial > last.get(each.offer.source, -1)]

    def make_room(self, envelope: Envelope) -> None:
        """Let `admit` give this envelope, if it is still unexpected."""
        fits = envelope.weight <= MAX_HELD_BYTES
        if envelope in self.unexpected and fits and (envelope.owed or not envelope.coming):
            self._outside[envelope.serial] = envelope
            heapq.heappush(self._weights, (envelope.weight, envelope.serial))

    def admit(self) -> Iterator[Envelope]:
        """Yield the envelopes whose messages there is now room to hold."""
        while self._weights:
            weight, serial = self._weights[0]
            if serial in self._outside and self._held_bytes + weight > MAX_HELD_BYTES:
                return
            heapq.heappop(self._weights)
            if envelope := self._outside.pop(serial, None):
                envelope.held = True
                self._held_bytes += weight
                yield envelope


def _keys(envelope: Envelope) -> list[Key]:
    offer = envelope.offer
    return [(tag, source) for tag in (offer.tag, None) for source in (offer.source, None)]


def _age(receive: Receive) -> int:
    """The ids of the calls that are no collectives count down."""
    return -receive.id
