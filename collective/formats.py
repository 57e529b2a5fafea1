"""The element formats and operators that all kernels share. `core/reduce.h` has the same codes."""

import functools
from collections.abc import Callable, Iterator, Mapping
from enum import IntEnum
from typing import Any, TypeVar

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
    # In this compressed format, every BLOCK elements, or the fewer that are left, take a float32
    # scale and then one int8 each.
    SCALED_INT8 = 15

    def nbytes(self, count: int) -> int:
        """Return the bytes that `count` elements take."""
        if self is Format.SCALED_INT8:
            return count + 4 * -(-count // BLOCK)
        return count * _SIZES[self]


BLOCK = 256

K = TypeVar("K")
V = TypeVar("V")

_dtypes: dict[Format, np.dtype[Any]] = {
    format: np.dtype(format.name.lower())
    for format in Format
    if format not in (Format.BFLOAT16, Format.SCALED_INT8)
}
_formats = {dtype: format for format, dtype in _dtypes.items()}
_SIZES = {format: dtype.itemsize for format, dtype in _dtypes.items()} | {Format.BFLOAT16: 2}


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16"


@functools.cache
def _add_bfloat16() -> None:
    import ml_dtypes

    dtype = np.dtype(ml_dtypes.bfloat16)
    _dtypes[Format.BFLOAT16], _formats[dtype] = dtype, Format.BFLOAT16


class _Table(Mapping[K, V]):
    """A table that gains bfloat16 on demand, as importing ml_dtypes can take most of a second."""

    def __init__(self, known: dict[K, V], is_late: Callable[[K], bool]) -> None:
        self._known, self._is_late = known, is_late

    def __getitem__(self, key: K) -> V:
        if key not in self._known and self._is_late(key):
            _add_bfloat16()
        return self._known[key]

    def get(self, key: K, default: Any = None) -> Any:
        found = self._known.get(key)
        return super().get(key, default) if found is None else found

    def __iter__(self) -> Iterator[K]:
        _add_bfloat16()
        return iter(self._known)

    def __len__(self) -> int:
        return len(_SIZES)


DTYPES = _Table(_dtypes, lambda format: format == Format.BFLOAT16)
FORMATS = _Table(_formats, is_bfloat16)
# The names are spelt as NumPy and torch spell them.
NAMES = {format.name.lower(): format for format in sorted(_SIZES)}


def dtype_of(spelling: Any) -> np.dtype[Any]:
    """Call `numpy.dtype`, which knows the name bfloat16 only once ml_dtypes has been imported."""
    if isinstance(spelling, str) and spelling == "bfloat16":
        return DTYPES[Format.BFLOAT16]
    dtype: np.dtype[Any] = np.dtype(spelling)
    return dtype


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype in this machine's byte order."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")
