"""The process's caches, which share one bound on the memory that they hold.

A hit is a look-up in a plain dict, and records nothing. Past the bound, entries of all caches are
dropped at random. So what is no longer used fades, and a program whose calls do not quite fit still
finds most of them, where dropping the oldest would leave it none.

Nothing here takes a lock. Any thread, or a signal handler, may interrupt any other.
"""

import random
import sys
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")

# Plans grow with the nodes of a job, and so does the bound.
_LEAST_BYTES, _BYTES_PER_NODE, _MOST_BYTES = 32 << 20, 4 << 20, 256 << 20
# Making room looks at every entry, so it leaves only this share of the bound in use.
_KEPT = 7 / 8
# This is an entry's place in two dicts, and the number that gives its size.
_ENTRY_BYTES = 160
_TUPLE_BYTES, _NUMBER_BYTES, _ROUNDING_BYTES = 48, 32, 8


class _Budget:
    """`spent` leaves out nothing, but still counts caches that have gone since room was made."""

    def __init__(self) -> None:
        self.limit, self.spent = _LEAST_BYTES, 0
        self.caches: set[weakref.ref[Cache[object, object]]] = set()
        # The user's own sequence of random numbers is not disturbed.
        self._random = random.Random(0).random

    def spend(self, nbytes: int) -> None:
        self.spent += nbytes
        while self.spent > self.limit:
            self.spent = held = held_bytes()
            if held > self.limit * _KEPT:
                self._drop(1 - self.limit * _KEPT / held)

    def _drop(self, share: float) -> None:
        for cache in self.living():
            for key in list(cache.sizes):
                if self._random() < share:
                    self.spent -= cache.sizes.pop(key, 0)
                    cache.entries.pop(key, None)

    def living(self) -> "list[Cache[object, object]]":
        return [cache for each in list(self.caches) if (cache := each()) is not None]


_budget = _Budget()


class Cache(Generic[K, V]):
    """A table from which any entry may vanish at any moment. Only `put` may add to `entries`."""

    __slots__ = ("__weakref__", "entries", "get", "sizes")

    def __init__(self, entries: dict[K, V] | None = None) -> None:
        self.entries = {} if entries is None else entries
        self.sizes: dict[K, int] = {}
        self.get = self.entries.get
        _budget.caches.add(weakref.ref(self, _budget.caches.discard))  # type: ignore[arg-type]

    def put(self, key: K, value: V, nbytes: int) -> None:
        """Keep an entry whose key and value hold `nbytes`, unless it would crowd out all others."""
        nbytes += _ENTRY_BYTES
        if nbytes < _budget.limit * _KEPT:
            # Dropping goes in the other order, so no race leaves an entry without its size.
            self.entries[key] = value
            self.sizes[key] = nbytes
            _budget.spend(nbytes)

    def clear(self) -> None:
        self.sizes.clear()
        self.entries.clear()


class _Results(dict[K, V]):
    def __init__(self, function: Callable[[K], V]) -> None:
        self._function, self._cache = function, Cache(self)

    def __missing__(self, key: K) -> V:
        result = self._function(key)
        self._cache.put(key, result, footprint(key, result))
        return result


def memoized(function: Callable[[K], V]) -> Callable[[K], V]:
    """Keep the results of a function of one argument in a cache. A hit runs no Python code."""
    return _Results(function).__getitem__


def make_room_for(nodes: int) -> None:
    """Raise the bound to what a job of so many nodes needs."""
    _budget.limit = max(_budget.limit, min(nodes * _BYTES_PER_NODE, _MOST_BYTES))


def held_bytes() -> int:
    return sum(sum(cache.sizes.values()) for cache in _budget.living())


def footprint(*things: object) -> int:
    """Return about how much memory these hold. Only tuples, lists and dicts are looked into."""
    nbytes, left = 0, list(things)
    for thing in left:
        if type(thing) is int:
            # Small ones are shared.
            if thing > 256:
                nbytes += _NUMBER_BYTES
        elif isinstance(thing, (tuple, list)):
            if thing:
                nbytes += _TUPLE_BYTES + 8 * len(thing)
                left += thing
        elif thing is not None:
            nbytes += sys.getsizeof(thing) + _ROUNDING_BYTES
            if isinstance(thing, dict):
                left += [*thing, *thing.values()]
    return nbytes
