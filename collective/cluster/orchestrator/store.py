"""What a run's nodes share through the orchestrator: the store, and the answers to `joiners`."""

import bisect
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from collective.errors import UsageError, printable
from collective.transport.codec import ProtocolError, decode, encode

_MAX_CHANGES = 1024
# A job's answers, and its notes of deleted keys, each take about this many bytes at most.
_MAX_BYTES = 16 << 20
_GROUP_BYTES = 400
_CHANGE_BYTES = 130
_KEY_BYTES = 150
# A waiter takes about this many bytes, and this many more for each key, beyond the key itself.
_WAITER_BYTES = 1000
_AWAITED_KEY_BYTES = 350


@dataclass(eq=False)
class Waiter:
    """It takes about `cost` bytes of memory."""

    missing: set[str]
    wake: Callable[[], None]
    cost: int = 0


class Store:
    """Maps keys to encoded values. Only `add` looks inside a value."""

    def __init__(self) -> None:
        self.values: dict[str, bytes] = {}
        self._waiters: dict[str, dict[Waiter, None]] = {}
        self._deleted: dict[str, None] = {}
        self._deleted_bytes = 0

    def knows(self, key: str) -> bool:
        """Return whether the key's state is certain, even if an earlier store has been lost."""
        return key in self.values or key in self._deleted

    def delete(self, key: str, *, remember: bool) -> bool:
        """Return whether the key was set. `knows` then holds for it, if it is to `remember`."""
        if remember and key not in self._deleted and self._deleted_bytes < _MAX_BYTES:
            self._deleted[key] = None
            self._deleted_bytes += sys.getsizeof(key) + _KEY_BYTES
        return self.values.pop(key, None) is not None

    def set(self, key: str, value: bytes) -> None:
        self.values[key] = value
        for waiter in self._waiters.pop(key, ()):
            waiter.missing.remove(key)
            if not waiter.missing:
                waiter.wake()

    def add(self, key: str, amount: int) -> int:
        """Return the new value. A UsageError changes nothing."""
        encoded = self.values.get(key, b"\0")
        try:
            # An integer takes 9 bytes at most. Any longer value fails here without being read.
            value: int = decode(encoded if len(encoded) <= 9 else b"", int)
        except ProtocolError:
            text = f"store.add: the value of '{printable(key, 200)}' is not an integer."
            raise UsageError(text) from None
        if not -(1 << 63) <= (total := value + amount) < 1 << 64:
            raise UsageError(f"store.add: {value} + {amount} does not fit in 64 bits.")
        self.set(key, encode(total))
        return total

    def wait(self, keys: Iterable[str], wake: Callable[[], None]) -> Waiter | None:
        """Call `wake` once each key has had a value: at once, or through the waiter returned."""
        waiter = Waiter({key for key in keys if key not in self.values}, wake)
        if not waiter.missing:
            wake()
            return None
        waiter.cost = _WAITER_BYTES
        for key in waiter.missing:
            waiter.cost += sys.getsizeof(key) + _AWAITED_KEY_BYTES
            self._waiters.setdefault(key, {})[waiter] = None
        return waiter

    def withdraw(self, waiter: Waiter) -> None:
        for key in waiter.missing:
            del self._waiters[key][waiter]
            if not self._waiters[key]:
                del self._waiters[key]
        waiter.missing.clear()


@dataclass
class _History:
    """Each of the `changes` is the first question that got a new answer, and that answer."""

    latest: int = -1
    forgotten: bool = False
    changes: list[tuple[int, int]] = field(default_factory=list)


class Answers:
    """One epoch's answers to `joiners`. Only changes are kept, so asking costs no memory."""

    def __init__(self) -> None:
        self._groups: OrderedDict[int, _History] = OrderedDict()
        self._bytes = 0

    def restore(self, group: int, count: int, answer: int) -> None:
        """An earlier orchestrator gave this answer."""
        history = self._history(group)
        history.latest = max(history.latest, count)
        index = bisect.bisect_right(history.changes, count, key=lambda change: change[0])
        if index == 0 or history.changes[index - 1][1] != answer:
            self._note(history, index, count, answer)

    def fix(self, group: int, count: int, current: int) -> int:
        """Answer a group's `count`-th question with `current`, unless it was answered before."""
        history = self._history(group)
        changes = history.changes
        if count > history.latest or not changes:
            history.latest = count
            if not changes or changes[-1][1] != current:
                self._note(history, len(changes), count, current)
        index = bisect.bisect_right(changes, count, key=lambda change: change[0])
        if index == 0 and history.forgotten:
            raise UsageError(f"joiners: this rank is over {_MAX_CHANGES} answers behind another.")
        return changes[max(index - 1, 0)][1]

    def _history(self, group: int) -> _History:
        """Return a group's history. Those of the groups that asked longest ago make room for it."""
        if group not in self._groups:
            self._groups[group] = _History()
            self._bytes += _GROUP_BYTES
        self._groups.move_to_end(group)
        while self._bytes > _MAX_BYTES and len(self._groups) > 1:
            _, oldest = self._groups.popitem(last=False)
            self._bytes -= _GROUP_BYTES + _CHANGE_BYTES * len(oldest.changes)
        return self._groups[group]

    def _note(self, history: _History, index: int, count: int, answer: int) -> None:
        history.changes.insert(index, (count, answer))
        if len(history.changes) > _MAX_CHANGES:
            del history.changes[0]
            history.forgotten = True
        else:
            self._bytes += _CHANGE_BYTES
