"""A getter's rules: what it holds of each putter's items, and what it must tell each of them.

This is a state machine with no I/O and no clock. Each event is a method, and `advance` then returns
the accounts that are due. Putters are known by their ids.
"""

import itertools
from collections import deque
from dataclasses import dataclass, field

from collective.buffers import Bytes
from collective.channels.messages import Account, Items
from collective.channels.shelf import Delivery, Shelf
from collective.transport.codec import ProtocolError

# So many putters that have no connection are remembered, in case they come back.
_MAX_ABSENT = 4096


@dataclass
class _Putter:
    """`unheard` has the serials that were taken, under the number of the account that said so.

    They are said again on the next connection, so that no item is repeated because one was reset.
    """

    held: dict[int, Delivery] = field(default_factory=dict)
    taken: list[int] = field(default_factory=list)
    unheard: deque[tuple[int, tuple[int, ...]]] = field(default_factory=deque)
    accounts: int = 0
    knows_hunger: bool = False
    has_recalled: bool = False


class Inbox:
    """It fills `shelf`, and learns from that which items were taken."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._connected: dict[int, _Putter] = {}
        self._absent: dict[int, _Putter] = {}
        self._arrivals = itertools.count()

    def connected(self, who: int) -> None:
        """The putter has a new connection, in place of any other."""
        self.disconnected(who)
        before = self._absent.pop(who, None) or _Putter()
        taken = [serial for _, serials in before.unheard for serial in serials] + before.taken
        self._connected[who] = _Putter(before.held, taken)

    def disconnected(self, who: int) -> None:
        """Its items that nobody has claimed go, as the putter may have ended or lent them again."""
        if putter := self._connected.pop(who, None):
            self._withdraw(who, putter)
            self._absent[who] = putter
            if len(self._absent) > _MAX_ABSENT:
                del self._absent[next(iter(self._absent))]

    def arrived(self, who: int, items: Items, payload: Bytes) -> None:
        if len(items.serials) != len(items.sizes) or sum(items.sizes) != len(payload):
            raise ProtocolError("items that do not fit their frame")
        putter, ready, start = self._connected[who], self._shelf.ready, 0
        putter.knows_hunger = putter.has_recalled = False
        while putter.unheard and putter.unheard[0][0] < items.heard:
            putter.unheard.popleft()
        for serial, size in zip(items.serials, items.sizes, strict=True):
            if serial not in putter.held:
                data, arrival = payload[start : start + size], next(self._arrivals)
                ready[arrival] = putter.held[serial] = Delivery(arrival, who, serial, data, {})
            start += size

    def recalled(self, who: int) -> None:
        self._connected[who].has_recalled = True

    def advance(self, is_hungry: bool) -> list[tuple[int, Account]]:
        """The getter `is_hungry` if a `get` still waits, after all have claimed what they can."""
        self._note_taken()
        accounts = []
        for who, putter in self._connected.items():
            returned = []
            if putter.has_recalled and putter.held:
                returned = self._withdraw(who, putter)
            tells_hunger = is_hungry and not putter.knows_hunger
            if putter.taken or returned or tells_hunger or not putter.accounts:
                putter.knows_hunger |= is_hungry
                accounts.append((who, self._account(putter, tuple(returned), tells_hunger)))
        return accounts

    def close(self) -> list[tuple[int, Account]]:
        """Return the last accounts. From now on no `get` returns an item that it has not yet."""
        for putter in (*self._connected.values(), *self._absent.values()):
            self._shelf.taken += [each for each in putter.held.values() if not each.void()]
        self._note_taken()
        self._shelf.ready.clear()
        return [(who, self._account(p, is_last=True)) for who, p in self._connected.items()]

    def _note_taken(self) -> None:
        taken = self._shelf.taken
        for _ in range(len(taken)):
            _, who, serial, *_ = taken.popleft()
            putter = self._connected.get(who) or self._absent.get(who)
            if putter and putter.held.pop(serial, None):
                putter.taken.append(serial)

    def _withdraw(self, who: int, putter: _Putter) -> list[int]:
        """The latest go first, so that a `get` meanwhile cannot pass an earlier one by."""
        pop = self._shelf.ready.pop
        gone = [each for each in reversed(putter.held.values()) if pop(each.arrival, None)]
        serials = [each.serial for each in gone + self._shelf.withdraw_restored(who)]
        for serial in serials:
            putter.held.pop(serial, None)
        return serials

    def _account(
        self,
        putter: _Putter,
        returned: tuple[int, ...] = (),
        is_hungry: bool = False,
        is_last: bool = False,
    ) -> Account:
        taken, putter.taken = tuple(putter.taken), []
        if taken:
            putter.unheard.append((putter.accounts, taken))
        held = None if putter.accounts else tuple(putter.held)
        putter.accounts += 1
        return Account(taken, held, returned, is_hungry, is_last)
