"""One member's mail: the letters that wait for a `recv`, and the other way round. No I/O."""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic, TypeVar

from collective.actors.call import Call
from collective.actors.letters import Letter, Receipt
from collective.requests.point_to_point import Tag

MAX_HELD_BYTES = 64 << 20

T = TypeVar("T")
Key = tuple[Tag, int | None]  # a tag, and a source or any


class _Queues(Generic[T]):
    """A queue for each key. Tags may be used once each, so an empty queue goes."""

    def __init__(self) -> None:
        self._queues: dict[Key, OrderedDict[T, None]] = {}

    def __iter__(self) -> Iterator[T]:
        return itertools.chain.from_iterable(self._queues.values())

    def add(self, key: Key, item: T, *, front: bool = False) -> None:
        queue = self._queues.setdefault(key, OrderedDict())
        queue[item] = None
        queue.move_to_end(item, last=not front)

    def first(self, key: Key) -> T | None:
        return next(iter(self._queues.get(key, ())), None)

    def has(self, key: Key, item: T) -> bool:
        return item in self._queues.get(key, ())

    def remove(self, key: Key, item: T) -> bool:
        if not self.has(key, item):
            return False
        del self._queues[key][item]
        if not self._queues[key]:
            del self._queues[key]
        return True


class Mailbox:
    def __init__(self) -> None:
        self.sending: dict[int, Call] = {}  # by transfer id
        self.moving: set[int] = set()  # the transfers that it has begun to receive
        self._letters: _Queues[Letter] = _Queues()
        self._receipts: _Queues[Receipt] = _Queues()
        self._held = 0
        self._outside: dict[int, Letter] = {}  # by id: the letters that wait for room
        # Their (weight, id), lightest first, so that a letter with no room holds up no other.
        self._weights: list[tuple[int, int]] = []

    def keep(self, letter: Letter) -> None:
        for source in (letter.source, None):
            self._letters.add((letter.tag, source), letter, front=letter.spare_of is not None)

    def make_room(self, letter: Letter) -> None:
        """Let `admit` give this letter, if it still waits for its `recv`."""
        waits = self._letters.has((letter.tag, None), letter)
        if waits and not letter.coming and letter.weight <= MAX_HELD_BYTES:
            self._outside[letter.id] = letter
            heapq.heappush(self._weights, (letter.weight, letter.id))

    def release(self, letter: Letter) -> None:
        for source in (letter.source, None):
            self._letters.remove((letter.tag, source), letter)
        self._outside.pop(letter.id, None)
        if letter.held:
            letter.held = False
            self._held -= letter.weight

    def admit(self) -> Iterator[Letter]:
        """The letters that there is now room to hold."""
        while self._weights:
            weight, id = self._weights[0]
            if id in self._outside and self._held + weight > MAX_HELD_BYTES:
                return
            heapq.heappop(self._weights)
            if letter := self._outside.pop(id, None):
                letter.held = True
                self._held += weight
                yield letter

    def letter_for(self, receipt: Receipt) -> Letter | None:
        return self._letters.first(receipt.wanted)

    def wait(self, receipt: Receipt) -> None:
        self._receipts.add(receipt.wanted, receipt)

    def withdraw(self, receipt: Receipt) -> bool:
        """Returns whether it was waiting."""
        return self._receipts.remove(receipt.wanted, receipt)

    def receipt_for(self, letter: Letter) -> Receipt | None:
        """The oldest that wants it. Their ids count down."""
        firsts = (self._receipts.first((letter.tag, source)) for source in (letter.source, None))
        return max(filter(None, firsts), key=lambda receipt: receipt.id, default=None)

    def waiting(self) -> list[Receipt]:
        return list(self._receipts)

    def clear(self) -> None:
        self._letters, self._receipts = _Queues(), _Queues()
        self._outside.clear()
