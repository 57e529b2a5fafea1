"""A short value as bytes that describe themselves, so that it needs no exchange of layouts.

The bytes are a form, as `core/wire.h` defines it, and then the data: an array's own bytes, or else
msgpack. What is unpacked is what `tree.rebuild` would have given, and unpacking runs nobody's code.
"""

import struct
from typing import Any

import msgspec
import numpy as np
from msgspec.msgpack import Ext

from collective.caches import memoized
from collective.devices.cpu import CPU
from collective.formats import Format, native_format, numpy_dtype
from collective.signals import reraise_from_handler
from collective.values.expansion import MAX_DEPTH
from collective.values.tree import NATIVE, NUMPY_SCALAR, PYTHON_SCALAR, TENSOR, ArraySpec, as_kind

PACKED_KIND = 255
# These are a form's kind, format, number of sizes, and the bytes that a packed value counts for.
_FORM = struct.Struct("<BBHI")
_FORMATS = frozenset(Format) - {Format.SCALED_INT8}
_PYTHON_FORMATS = frozenset({Format.BOOL, Format.INT64, Format.FLOAT64})
_MAX_DIMENSIONS = 64
_ARRAY, _TUPLE = range(2)
_encode = msgspec.msgpack.Encoder().encode


class _DeclinedError(Exception):
    """The value is too long, or holds something that only `tree.flatten` can take or refuse."""


class _Packer:
    """`counted` is the size of the arrays and numbers, and `spent` about that of it all."""

    __slots__ = ("counted", "limit", "plain", "spent")

    def __init__(self, limit: int) -> None:
        self.limit, self.spent, self.counted = limit, 0, 0
        self.plain: list[object] = []

    def simplify(self, value: Any, depth: int) -> Any:
        own = type(value)
        if own is float or (own is int and -(1 << 63) <= value < 1 << 63):
            self.counted += 8
        elif own is str or own is bytes or value is None:
            self.spend(len(value or ""))
            self.plain.append(value)
        elif own is dict or own is list or own is tuple:
            return self.container(value, depth + 1)
        elif own is bool:
            self.counted += 1
        else:
            return self.array(value)
        return value

    def container(self, value: Any, depth: int) -> Any:
        self.spend(9 * len(value))
        if depth > MAX_DEPTH:
            raise _DeclinedError
        if type(value) is not dict:
            items = [self.simplify(item, depth) for item in value]
            return items if type(value) is list else Ext(_TUPLE, _encode(items))
        simple = {}
        for key, item in value.items():
            if type(key) is str:
                self.spent += len(key)
            elif type(key) is not int:
                raise _DeclinedError
            simple[key] = self.simplify(item, depth)
        return simple

    def array(self, value: Any) -> Ext:
        if type(value) is np.ndarray:
            kind = NATIVE
        elif isinstance(value, np.number | np.bool_):
            kind = NUMPY_SCALAR
        elif CPU.see_tensor(value):
            kind, value = TENSOR, CPU.view(value)
        else:
            raise _DeclinedError
        self.spend(nbytes := value.nbytes)
        self.counted += nbytes
        return Ext(_ARRAY, _form((kind, value.dtype, value.shape)) + value.tobytes())

    def spend(self, nbytes: int) -> None:
        self.spent += nbytes
        if self.spent > self.limit:
            raise _DeclinedError


def pack(value: Any, limit: int) -> bytes | None:
    """Return the value's bytes, unless it is an unusual one or takes about `limit` or more."""
    packer = _Packer(limit)
    try:
        packed = _encode(packer.simplify(value, 0))
    except (_DeclinedError, UnicodeError, OverflowError) as error:
        reraise_from_handler(error)
        return None
    counted = packer.counted + (len(_encode(packer.plain)) if packer.plain else 0)
    return _FORM.pack(PACKED_KIND, 0, 0, counted) + packed if len(packed) <= limit else None


def unpack(body: bytes | memoryview) -> Any:
    """Return the value, or raise ValueError."""
    if body[0] == PACKED_KIND:
        return _decode(body[_FORM.size :])
    start = form_length(body)
    kind, (format, shape) = read_form(bytes(body[:start]))
    array = np.frombuffer(body, numpy_dtype(format), -1, start).reshape(shape).copy()
    return array if kind == NATIVE else as_kind(array, kind, CPU)


def form_length(body: bytes | memoryview) -> int:
    return _FORM.size + 8 * body[2]


@memoized
def read_form(form: bytes) -> tuple[int, ArraySpec]:
    """Return the kind and the spec of an array, or raise ValueError."""
    try:
        kind, format, ndim, _ = _FORM.unpack_from(form)
        shape = struct.unpack_from(f"<{ndim}Q", form, _FORM.size)
    except struct.error:
        raise ValueError("its form is cut short") from None
    formats = _PYTHON_FORMATS if kind == PYTHON_SCALAR else _FORMATS
    most = 0 if kind >= NUMPY_SCALAR else _MAX_DIMENSIONS
    if kind > PYTHON_SCALAR or format not in formats or ndim > most:
        raise ValueError("its form is of no array")
    return kind, (format, shape)


@memoized
def _form(array: tuple[int, np.dtype[Any], tuple[int, ...]]) -> bytes:
    kind, dtype, shape = array
    if (format := native_format(dtype)) < 0:
        raise _DeclinedError
    return _FORM.pack(kind, format, len(shape), 0) + struct.pack(f"<{len(shape)}Q", *shape)


def _extension(code: int, payload: memoryview) -> Any:
    return tuple(_decode(payload)) if code == _TUPLE else unpack(payload)


_decode = msgspec.msgpack.Decoder(ext_hook=_extension).decode
