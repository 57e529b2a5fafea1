"""The items that have reached a getter. Its callers take them here, without the runtime's thread.

No lock is taken, since a signal handler may interrupt a `get` and make another. Every change is a
single call of a built-in container.
"""

import bisect
import contextlib
import operator
from collections import OrderedDict, deque
from typing import NamedTuple

from collective.buffers import Bytes
from collective.signals import reraise_from_handler

_VALUE = operator.itemgetter(1)


class Delivery(NamedTuple):
    """An item at a getter. `arrival` is unique, and gives the order of the gets.

    `verdict` settles a race between a `get` that returns the item, and the getter's closing.
    """

    arrival: int
    putter: int
    serial: int
    data: Bytes
    verdict: dict[None, bool]

    def take(self) -> bool:
        """Return whether a `get` may return it."""
        return self.verdict.setdefault(None, True)

    def void(self) -> bool:
        """Return whether no `get` has returned it, or ever will."""
        return not self.verdict.setdefault(None, False)


class Shelf:
    """An item is *claimed* by one `get`, and then either *taken* or *restored*."""

    def __init__(self) -> None:
        self.ready = OrderedDict[int, Delivery]()
        self.taken = deque[Delivery]()
        # This is kept in order. All in it came before any that is ready.
        self._restored: list[Delivery] = []

    def claim(self, held: list[Delivery]) -> bool:
        """Move the next item into `held`, in one step that Ctrl-C cannot split, if there is one."""
        while self._restored or self.ready:
            try:
                if self._restored:
                    held.extend(map(self._restored.pop, (0,)))
                else:
                    held.extend(map(_VALUE, map(self.ready.popitem, (False,))))
            except LookupError as error:
                # Another thread was quicker.
                reraise_from_handler(error)
            else:
                return True
        return False

    def restore(self, held: list[Delivery]) -> None:
        """Give back what is in `held`. Of two threads that do so, one does."""
        try:
            deque(map(bisect.insort, (self._restored,), map(list.pop, (held,))), 0)
        except IndexError as error:
            reraise_from_handler(error)

    def withdraw_restored(self, putter: int) -> list[Delivery]:
        """Remove one putter's restored items, the latest first, unless a `get` is quicker."""
        found = []
        for each in reversed(self._restored.copy()):
            with contextlib.suppress(ValueError):
                if each.putter == putter:
                    self._restored.remove(each)
                    found.append(each)
        return found
