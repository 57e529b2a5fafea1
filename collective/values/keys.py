"""The order in which a dict's items travel, which is that of their packed keys.

Programs pass dicts with the same keys again and again, so their orders are remembered.
"""

from typing import Any, NamedTuple

from collective.caches import Cache, footprint
from collective.values import plain


class KeyOrder(NamedTuple):
    """A dict's keys in the order of travel. `places` has the index of each in the dict itself."""

    keys: tuple[Any, ...]
    packed: tuple[bytes, ...]
    places: tuple[int, ...]
    nbytes: int


_sorted = Cache[tuple[Any, ...], KeyOrder]()
_restored = Cache[tuple[Any, ...], list[tuple[Any, int]]]()


def sort_keys(keys: tuple[Any, ...]) -> KeyOrder:
    """Return the order of travel, or raise TypeError or ValueError for a key that cannot travel."""
    if (order := _sorted.get(keys)) is not None:
        return order
    packed = [plain.pack_key(key) for key in keys]
    places = tuple(sorted(range(len(keys)), key=packed.__getitem__))
    in_order = tuple([packed[i] for i in places])
    order = KeyOrder(tuple([keys[i] for i in places]), in_order, places, sum(map(len, packed)))
    # Other keys can be equal and yet pack differently, as 1, 1.0 and True do.
    if all(type(key) is str for key in keys):
        _sorted.put(keys, order, footprint(keys, in_order, places))
    return order


def restore_keys(packed: tuple[bytes, ...], places: tuple[int, ...]) -> list[tuple[Any, int]]:
    """Return the keys in the dict's own order, each with its index in the order of travel."""
    if (keys := _restored.get((packed, places))) is None:
        indexes = sorted(range(len(packed)), key=places.__getitem__)
        keys = [(plain.unpack(packed[index]), index) for index in indexes]
        _restored.put((packed, places), keys, footprint(packed, places, keys))
    return keys
