"""A putter's rules: it keeps each item until a `get` has returned it, and lends it to one getter.

This is a state machine with no I/O and no clock. Each event is a method, and `advance` then returns
what the getters must be told. They are known by their ids.

A lone getter is sent items before it asks. Among several, only one that is *hungry* is, and what
the others have not claimed is recalled for it. So no item waits at a busy getter while another has
nothing to do.
"""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from collective.channels.messages import Account, Items, Recall
from collective.transport.pipe import Payload

# A getter is lent about this many bytes ahead, but two items however large.
WINDOW = 1 << 20
# An item of this size goes in a frame of its own, and is never copied into a batch.
LARGE = 64 << 10


@dataclass(slots=True)
class _Item:
    data: Payload
    cost: int
    getter: int | None = None


@dataclass
class _Getter:
    """It keeps its loans while it has no connection. `heard` counts this connection's accounts."""

    lent: dict[int, _Item] = field(default_factory=dict)
    lent_bytes: int = 0
    heard: int = 0
    is_recalled: bool = False


class Send(NamedTuple):
    getter: int
    message: Items | Recall
    payloads: list[Payload]


class Outbox:
    """`serials` is the number of items ever put, and `freed` the cost of all that were taken."""

    def __init__(self) -> None:
        self.serials = self.freed = 0
        self._items: dict[int, _Item] = {}
        # This is a heap. A serial in it is passed over if its item is lent or taken by then.
        self._unsent: list[int] = []
        self._getters: dict[int, _Getter] = {}
        self._connected: dict[int, None] = {}
        self._hungry: dict[int, None] = {}

    def __len__(self) -> int:
        return len(self._items)

    @property
    def oldest(self) -> int:
        """Every item below this serial has been taken."""
        return next(iter(self._items), self.serials)

    def put(self, data: Payload, cost: int) -> None:
        self._items[self.serials] = _Item(data, cost)
        heapq.heappush(self._unsent, self.serials)
        self.serials += 1

    def account(self, who: int, account: Account) -> None:
        getter = self._getters.setdefault(who, _Getter())
        for serial in account.taken:
            if (item := self._items.pop(serial, None)) is not None:
                self._end_loan(serial, item)
                self.freed += item.cost
        if account.held is not None:
            self._connected[who], getter.heard, getter.is_recalled = None, 0, False
            self._take_back(who, getter.lent.keys() - set(account.held))
            for serial in account.held:
                if (item := self._items.get(serial)) and item.getter is None:
                    self._lend(who, serial, item)
        self._take_back(who, account.returned)
        getter.heard += 1
        if account.is_last:
            self.lost(who)
        elif account.is_hungry and who in self._connected:
            self._hungry[who] = None

    def disconnected(self, who: int) -> None:
        self._connected.pop(who, None)
        self._hungry.pop(who, None)

    def lost(self, who: int) -> None:
        """The getter has gone, or counts as lost. What it had not taken goes to the next."""
        self.disconnected(who)
        if who in self._getters:
            self._take_back(who, list(self._getters[who].lent))
            del self._getters[who]

    def advance(self) -> list[Send]:
        sends: list[Send] = []
        is_alone = len(self._connected) == 1
        share = -(-len(self._unsent) // max(1, len(self._connected)))
        for who in list(self._connected if is_alone else self._hungry) if self._unsent else ():
            sends += self._feed(who, share)
        for who in self._connected if self._hungry else ():
            getter = self._getters[who]
            # One that seems hungry itself may have given up its `get` since.
            is_wanted = len(self._hungry) > (who in self._hungry)
            if getter.lent and not getter.is_recalled and is_wanted:
                getter.is_recalled = True
                sends.append(Send(who, Recall(), []))
        return sends

    def _feed(self, who: int, most: int) -> list[Send]:
        getter, unsent = self._getters[who], self._unsent
        batches: list[dict[int, Payload]] = []
        is_full = True
        while unsent and most:
            # Gets that nobody has read yet may hold the whole window, while a further one waits.
            has_room = getter.lent_bytes < WINDOW or len(getter.lent) < 2
            if not has_room and (batches or who not in self._hungry):
                break
            item = self._items.get(serial := heapq.heappop(unsent))
            if item is not None and item.getter is None:
                self._lend(who, serial, item)
                if (is_large := len(item.data) >= LARGE) or is_full:
                    batches.append({})
                batches[-1][serial], is_full, most = item.data, is_large, most - 1
        if batches:
            getter.is_recalled = False
            self._hungry.pop(who, None)
        return [
            Send(who, Items(tuple(b), tuple(map(len, b.values())), getter.heard), list(b.values()))
            for b in batches
        ]

    def _lend(self, who: int, serial: int, item: _Item) -> None:
        getter = self._getters[who]
        item.getter, getter.lent[serial] = who, item
        getter.lent_bytes += item.cost

    def _end_loan(self, serial: int, item: _Item) -> None:
        if item.getter is not None:
            getter, item.getter = self._getters[item.getter], None
            del getter.lent[serial]
            getter.lent_bytes -= item.cost

    def _take_back(self, who: int, serials: Iterable[int]) -> None:
        for serial in serials:
            if item := self._getters[who].lent.get(serial):
                self._end_loan(serial, item)
                heapq.heappush(self._unsent, serial)
