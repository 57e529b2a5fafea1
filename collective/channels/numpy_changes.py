"""The changes between two versions of a chunk, in NumPy. `core/py_changes.c` does the same.

A chunk is read as unsigned elements of 1, 2, 4 or 8 bytes, so every bit counts, whatever the dtype.
*Gaps* name the elements that have changed. A byte below 255 passes over so many elements, and names
the next. A byte of 255 passes over 255, and names none.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from collective.buffers import Bytes

_SKIP = 255
_MISFIT = "the changes do not fit the chunk"


def find_changes(old: Bytes, new: Bytes, width: int, /) -> bytes | None:
    """Return the gaps, or None if they and the new elements would be no shorter than the chunk."""
    changed = _elements(old, width) != _elements(new, width)
    if (named := np.count_nonzero(changed)) * (width + 1) >= new.size:
        return None
    gaps = _gaps(np.flatnonzero(changed))
    return gaps if len(gaps) + named * width < new.size else None


def merge_changes(all_gaps: tuple[bytes, ...], count: int, /) -> bytes:
    """Return the gaps of the elements, out of `count`, that any of these name."""
    changed = np.zeros(count, bool)
    for gaps in all_gaps:
        changed[_indexes(gaps, count)] = True
    return _gaps(np.flatnonzero(changed))


def gather_changes(new: Bytes, gaps: bytes, width: int, /) -> bytes:
    """Return the elements that the gaps name."""
    elements = _elements(new, width)
    return elements[_indexes(gaps, elements.size)].tobytes()


def apply_changes(new: Bytes, old: Bytes, gaps: bytes, values: Bytes, width: int, /) -> None:
    """Set `new` to `old`, but for the elements that the gaps name, or raise ValueError."""
    elements = _elements(new, width)
    indexes = _indexes(gaps, elements.size)
    if old.size != new.size or indexes.size * width != len(values):
        raise ValueError(_MISFIT)
    new[:] = old
    elements[indexes] = _elements(values, width)


def _elements(chunk: Any, width: int) -> NDArray[Any]:
    if width not in (1, 2, 4, 8) or len(chunk) % width:
        raise ValueError(_MISFIT)
    return np.frombuffer(chunk, f"u{width}")


def _gaps(indexes: NDArray[np.intp]) -> bytes:
    skips, rest = np.divmod(np.diff(indexes, prepend=-1) - 1, _SKIP)
    gaps = np.full(indexes.size + skips.sum(), _SKIP, np.uint8)
    gaps[np.cumsum(skips + 1) - 1] = rest
    return gaps.tobytes()


def _indexes(gaps: bytes, count: int) -> NDArray[np.intp]:
    steps = np.frombuffer(gaps, np.uint8)
    names = steps != _SKIP
    indexes: NDArray[np.intp] = np.cumsum(steps + names, dtype=np.intp)[names] - 1
    if indexes.size and indexes[-1] >= count:
        raise ValueError(_MISFIT)
    return indexes
