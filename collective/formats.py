"""The element formats and operators that all kernels share. `core/reduce.h` has the same codes."""

import functools
from collections.abc import Callable
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from collective.dtypes import FLOAT8, Described, DType, describe, named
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

# These are the dtypes that can be reduced. The names are spelt as NumPy and torch spell them.
NAMES: dict[str, Format] = {f.name.lower(): f for f in Format if f is not Format.SCALED_INT8}
_SIZES = [2 if name == "bfloat16" else np.dtype(name).itemsize for name in NAMES]

# The float8 types are only ever moved. Their codes follow the formats', and no kernel knows them.
FLOAT8_CODES = {name: len(Format) + index for index, name in enumerate(FLOAT8)}
CODES = {name: int(format) for name, format in NAMES.items()} | FLOAT8_CODES
_NAME_OF = {code: name for name, code in CODES.items()}

# A dtype travels as its code if it has one, and else as its description.
if TYPE_CHECKING:
    Element = int | Described
else:
    Element = Literal[tuple(_NAME_OF)] | Described


class _Dtypes(dict[Element, DType]):
    def __missing__(self, element: Element) -> DType:
        if isinstance(element, Described):
            return element.dtype()
        if element not in _NAME_OF:
            raise ValueError(f"{element} is the code of no dtype")
        return self.setdefault(element, named(_NAME_OF[element]))


class _ItemBytes(dict[Element, int]):
    def __missing__(self, element: Described) -> int:
        return element.itemsize


class _NativeFormats(dict[DType, int]):
    """Only the few dtypes with a code are kept. Any other may be large, as a structured one is."""

    def __missing__(self, dtype: DType) -> int:
        if not dtype.isnative or dtype.name not in CODES:
            return -1
        return self.setdefault(dtype, CODES[dtype.name])


class _Elements(dict[DType, Element]):
    def __missing__(self, dtype: DType) -> Element:
        code = CODES.get(dtype.name, _STOOD_FOR.get(dtype))
        return describe(dtype) if code is None else self.setdefault(dtype, code)


# CuPy has no float8. On a GPU, the array behind such a tensor has one of these dtypes instead.
_STAND_INS: dict[Element, DType] = {
    code: np.dtype([(("collective's stand-in", name), np.uint8)])
    for name, code in FLOAT8_CODES.items()
}
_STOOD_FOR = {dtype: code for code, dtype in _STAND_INS.items()}

ITEM_BYTES = _ItemBytes((code, _SIZES[code] if code < len(_SIZES) else 1) for code in _NAME_OF)
# This returns an element's dtype, in this machine's byte order.
numpy_dtype: Callable[[Element], DType] = _Dtypes().__getitem__
# This is the reverse, for either byte order. It raises TypeError for a dtype that cannot travel.
element_of: Callable[[DType], Element] = _Elements().__getitem__
# This returns the code of a dtype if it has one and travels as it is, and else -1.
native_format = _NativeFormats().__getitem__


@functools.cache
def format_of(dtype: DType) -> Format:
    """Return the format of a dtype in either byte order, or raise TypeError."""
    if dtype.name not in NAMES:
        raise TypeError(f"dtype {dtype} is not one of {', '.join(NAMES)}")
    return NAMES[dtype.name]


def dtype_name(element: Element) -> str:
    """Return an element's dtype in words, even if this process's ml_dtypes lacks it."""
    return str(element.dtype()) if isinstance(element, Described) else _NAME_OF[element]


def gpu_tensor_dtype(element: Element) -> DType:
    """Return the dtype of the array behind a tensor on a GPU."""
    return _STAND_INS[element] if element in _STAND_INS else numpy_dtype(element)


def stood_for(dtype: DType) -> DType:
    """Return the float8 type that this dtype stands in for, or else the dtype itself."""
    return numpy_dtype(_STOOD_FOR[dtype]) if dtype.names and dtype in _STOOD_FOR else dtype


def is_bfloat16(dtype: DType) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_foreign(dtype: DType) -> bool:
    """Return whether the dtype is one of ml_dtypes', which NumPy cannot export or copy quickly."""
    return dtype.type.__module__ == "ml_dtypes"


def dtype_of(spelling: Any) -> DType:
    """Call `numpy.dtype`, with the names of bfloat16 and the float8 types known."""
    if isinstance(spelling, str):
        return named(spelling)
    if not is_quotable(spelling):
        raise TypeError(f"{brief(spelling)} is no dtype")
    dtype: DType = np.dtype(spelling)
    return dtype


def native(dtype: DType) -> DType:
    """Return the dtype in this machine's byte order. `isnative` overlooks sub-array fields."""
    return dtype if dtype.isnative and dtype.names is None else dtype.newbyteorder("=")
