"""What a run's nodes share through the orchestrator: the store, and the answers to `joiners`."""

import bisect
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from collective.errors import UsageError, printable
from collective.transport.codec import ProtocolError, decode, encode

_MAX_GROUPS = 65536
_MAX_CHANGES = 1024


@dataclass(eq=False)
class Waiter:
    missing: set[str]
    wake: Callable[[], None]


class Store:
    """Maps keys to encoded values. Only `add` looks inside a value."""

    def __init__(self) -> None:
        self.values: dict[str, bytes] = {}
        self._waiters: dict[str, dict[Waiter, None]] = {}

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
        for key in waiter.missing:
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

    def fix(self, group: int, count: int, current: int) -> int:
        """Answer a group's `count`-th question with `current`, unless it was answered before."""
        history = self._groups.setdefault(group, _History())
        self._groups.move_to_end(group)
        if len(self._groups) > _MAX_GROUPS:
            self._groups.popitem(last=False)
        changes = history.changes
        if count > history.latest or not changes:
            history.latest = count
            if not changes or changes[-1][1] != current:
                changes.append((count, current))
            if len(changes) > _MAX_CHANGES:
                del changes[0]
                history.forgotten = True
        index = bisect.bisect_right(changes, count, key=lambda change: change[0])
        if index == 0 and history.forgotten:
            raise UsageError(f"joiners: this rank is over {_MAX_CHANGES} answers behind another.")
        return changes[max(index - 1, 0)][1]
