"""The order in which a dict's items travel, which is that of their packed keys.

Programs pass dicts with the same keys again and again, so their orders are remembered.
"""

from typing import Any, NamedTuple

from collective.caches import Cache, footprint
from collective.values import plain, registry
from collective.values.registry import TEXT_ENUMS, Mention


class KeyOrder(NamedTuple):
    """A dict's keys in the order of travel. `places` has the index of each in the dict itself."""

    keys: tuple[Any, ...]
    packed: tuple[bytes, ...]
    places: tuple[int, ...]
    nbytes: int
    mentions: tuple[Mention, ...]


_sorted = Cache[tuple[Any, ...], KeyOrder]()
_restored = Cache[tuple[Any, ...], list[tuple[Any, int]]]()


def sort_keys(keys: tuple[Any, ...]) -> KeyOrder:
    """Return the order of travel, or raise TypeError or ValueError for a key that cannot travel."""
    # The member of a registered `StrEnum` equals its text, and must not be taken for that.
    order = _sorted.get(keys)
    if order is not None and (not TEXT_ENUMS or TEXT_ENUMS.isdisjoint(map(type, keys))):
        return order
    mentions: list[Mention] = []
    packed = [plain.pack_key(key, mentions) for key in keys]
    places = tuple(sorted(range(len(keys)), key=packed.__getitem__))
    in_order = tuple([packed[i] for i in places])
    nbytes = sum(map(len, packed))
    order = KeyOrder(tuple([keys[i] for i in places]), in_order, places, nbytes, tuple(mentions))
    # Other keys can be equal and yet pack differently, as 1, 1.0 and True do.
    if all(type(key) is str for key in keys):
        _sorted.put(keys, order, footprint(keys, in_order, places))
    return order


def restore_keys(packed: tuple[bytes, ...], places: tuple[int, ...]) -> list[tuple[Any, int]]:
    """Return the keys in the dict's own order, each with its index in the order of travel."""
    # A key may be an instance of a class that has since been defined again.
    entry = packed, places, len(registry.changes)
    if (keys := _restored.get(entry)) is None:
        indexes = sorted(range(len(packed)), key=places.__getitem__)
        keys = [(plain.unpack(packed[index]), index) for index in indexes]
        _restored.put(entry, keys, footprint(entry, keys))
    return keys
