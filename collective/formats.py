"""The element formats and operators that all kernels share. `core/reduce.h` has the same codes."""

import functools
import importlib
from enum import IntEnum
from typing import Any

import numpy as np

from collective.errors import brief, is_quotable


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
    # In this compressed format, every BLOCK elements, or the fewer that are left, take a float32
    # scale and then one int8 each.
    SCALED_INT8 = 15

    def nbytes(self, count: int) -> int:
        """Return the bytes that `count` elements take."""
        if self is Format.SCALED_INT8:
            return count + 4 * -(-count // BLOCK)
        return count * _SIZES[self]


BLOCK = 256

# The names are spelt as NumPy and torch spell them.
NAMES: dict[str, Format] = {f.name.lower(): f for f in Format if f is not Format.SCALED_INT8}
_SIZES = [2 if name == "bfloat16" else np.dtype(name).itemsize for name in NAMES]


@functools.cache
def numpy_dtype(format: int) -> np.dtype[Any]:
    return dtype_of(Format(format).name.lower())


@functools.cache
def format_of(dtype: np.dtype[Any]) -> Format:
    """Return the format of a dtype in either byte order, or raise TypeError."""
    if dtype.name not in NAMES:
        raise TypeError(f"dtype {dtype} is not one of {', '.join(NAMES)}")
    return NAMES[dtype.name]


class _NativeFormats(dict[np.dtype[Any], int]):
    """Only the few dtypes that travel are kept. Any other may be large, as a structured one is."""

    def __missing__(self, dtype: np.dtype[Any]) -> int:
        if not dtype.isnative or dtype.name not in NAMES:
            return -1
        return self.setdefault(dtype, int(NAMES[dtype.name]))


# This returns the code of a dtype's format if it travels as it is, and else -1.
native_format = _NativeFormats().__getitem__


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16"


def dtype_of(spelling: Any) -> np.dtype[Any]:
    """Call `numpy.dtype`. Only bfloat16 needs ml_dtypes, whose import can take most of a second."""
    if isinstance(spelling, str) and spelling == "bfloat16":
        spelling = importlib.import_module("ml_dtypes").bfloat16
    elif not is_quotable(spelling):
        raise TypeError(f"{brief(spelling)} is no dtype")
    dtype: np.dtype[Any] = np.dtype(spelling)
    return dtype


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype in this machine's byte order."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")
