"""Arrays that a value holds more than once, as a model does its tied weights.

Such an array travels once. The sender's layout says which arrays repeat which, and the receiver
fills those by copying, so what the receiver's own arrays share makes no difference to the transfer.
"""

from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from numpy import ndarray

from collective.devices.base import Array, Device
from collective.devices.cpu import CPU
from collective.values.layout import Layout, Value

# A shorter array is sent again, which costs less than to look for it and to copy it afterwards.
# `core/py_keys.c` has the same number.
MIN_TIED_BYTES = 1024


def first_places(arrays: Sequence[Array], device: Device) -> list[int]:
    """Return, for each array, the index of the first that is the same view of the same memory.

    An empty array has no memory, and so is tied to no other.
    """
    seen: dict[Any, int] = {}
    return [
        seen.setdefault(view_key(array, device), index) if array.nbytes else index
        for index, array in enumerate(arrays)
    ]


def view_key(array: Array, device: Device) -> tuple[Any, ...]:
    """Return what is equal for two arrays exactly if they are the same view of the same memory."""
    # Dense arrays may differ in the strides of their axes of length 1, which mean nothing.
    strides = None if array.flags.c_contiguous else array.strides
    return isinstance(array, ndarray), device.address(array), array.shape, strides, array.dtype


def may_repeat(arrays: Sequence[Array], device: Device) -> bool:
    """Return whether two of the arrays start at one address, which is quick to rule out."""
    for array in arrays:
        if device is not CPU or array.base is not None:
            return len(set(map(device.address, arrays))) < len(arrays)
    # Each of them owns its memory.
    return len(set(map(id, arrays))) < len(arrays)


def tied(value: Value, device: Device) -> Value:
    """Note in a flattened value's layout which of its arrays repeat others, and return it."""
    if len(value.arrays) < 2:
        return value
    large = [array for array in value.arrays if array.nbytes >= MIN_TIED_BYTES]
    if len(large) < 2 or not may_repeat(large, device):
        return value
    places = _places(value)
    indexes = [i for i, at in enumerate(places) if value.arrays[at].nbytes >= MIN_TIED_BYTES]
    firsts = [indexes[first] for first in first_places(large, device)]
    ties = tuple(tie for tie in zip(indexes, firsts, strict=True) if tie[0] != tie[1])
    value.layout = value.layout._replace(ties=ties)
    return value


def repeats(value: Value) -> dict[int, int]:
    """Return the places in `value.arrays` of those that do not travel, each with its first's."""
    places = _places(value) if value.layout.ties else []
    return {places[index]: places[first] for index, first in value.layout.ties}


def travelling(value: Value) -> list[Array]:
    """Return the arrays whose bytes, end to end, are the value on the wire."""
    if not value.layout.ties:
        return value.arrays + value.blob
    firsts = repeats(value)
    return [array for at, array in enumerate(value.arrays) if at not in firsts] + value.blob


def left_out(values: Sequence[Value]) -> list[tuple[Array, int]]:
    """Return each array that does not travel, with its first's index among all those that do."""
    found, start = [], 0
    for value in values:
        firsts = repeats(value)
        gaps = sorted(firsts)
        found += [(value.arrays[at], start + firsts[at] - bisect(gaps, firsts[at])) for at in gaps]
        start += len(value.arrays) + len(value.blob) - len(gaps)
    return found


def has_valid_ties(layout: Layout) -> bool:
    """Return whether each tied array repeats an earlier one that is like it, and that travels."""
    specs, tied_indexes = layout.arrays, {index for index, _ in layout.ties}
    return len(tied_indexes) == len(layout.ties) and all(
        first < index < len(specs) and first not in tied_indexes and specs[first] == specs[index]
        for index, first in layout.ties
    )


def _places(value: Value) -> list[int]:
    """Return where each spec's arrays start, since a packed list may have one for each item."""
    counts = [1 if isinstance(kind, int) else len(kind) for kind in value.tree_spec.kinds]
    return list(accumulate(counts, initial=0))[:-1]
