"""The element formats and operators that every kernel shares. `core/fold.h` has the same codes."""

from enum import IntEnum
from typing import Any

import ml_dtypes
import numpy as np


class Op(IntEnum):
    SUM = 0
    PROD = 1
    MIN = 2
    MAX = 3
    AND = 4
    OR = 5
    XOR = 6


class Format(IntEnum):
    BOOL = 0
    INT8 = 1
    INT16 = 2
    INT32 = 3
    INT64 = 4
    UINT8 = 5
    UINT16 = 6
    UINT32 = 7
    UINT64 = 8
    FLOAT16 = 9
    BFLOAT16 = 10
    FLOAT32 = 11
    FLOAT64 = 12
    COMPLEX64 = 13
    COMPLEX128 = 14
    # Compressed: for every BLOCK elements, or the fewer that are left, a float32 scale and then
    # one int8 for each element.
    SCALED_INT8 = 15

    def nbytes(self, count: int) -> int:
        """The bytes that `count` elements take."""
        if self is Format.SCALED_INT8:
            return count + 4 * -(-count // BLOCK)
        return count * DTYPES[self].itemsize


BLOCK = 256

DTYPES: dict[Format, np.dtype[Any]] = {
    format: np.dtype(ml_dtypes.bfloat16 if format is Format.BFLOAT16 else format.name.lower())
    for format in Format
    if format is not Format.SCALED_INT8
}
FORMATS: dict[np.dtype[Any], Format] = {dtype: format for format, dtype in DTYPES.items()}
