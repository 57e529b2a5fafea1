"""A call's buffers as flat bytes, whatever their arrays' dtypes and shapes."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

# Copying up to this many bytes where one stands is quicker than the trip to another thread.
INLINE_BYTES = 64 << 10


def flat(array: Any, *, written: bool) -> Bytes:
    """Return a view of a dense array's bytes."""
    view = np.frombuffer(array, np.uint8)
    if written and not view.flags.writeable:
        raise ValueError("an array that the program writes is read-only")
    return view


class Buffer:
    """The concatenation of some pieces, which it borrows."""

    def __init__(self, pieces: Iterable[Bytes]) -> None:
        self._pieces = [piece for piece in pieces if piece.size]
        self._starts = [0, *accumulate(piece.size for piece in self._pieces)]
        self.size = self._starts[-1]

    def cut(self, start: int, size: int) -> list[Bytes]:
        """Return views that cover `size` bytes from `start` on."""
        parts = []
        index = bisect_right(self._starts, start) - 1
        start -= self._starts[index]
        while size:
            parts.append(self._pieces[index][start : start + size])
            size -= parts[-1].size
            index, start = index + 1, 0
        return parts
