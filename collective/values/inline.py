"""A short value as bytes that describe themselves, so that it needs no exchange of layouts.

The bytes are a form, as `core/wire.h` defines it, and then the data: an array's own bytes, or else
msgpack. What is unpacked is what `tree.rebuild` would have given.
"""

import struct
from typing import Any

import msgspec
import numpy as np
from msgspec.msgpack import Ext
from numpy import ndarray

from collective.caches import memoized
from collective.devices.cpu import CPU, resizable_tensor
from collective.formats import CODES, Format, native_format, numpy_dtype
from collective.signals import reraise_from_handler
from collective.values.expansion import MAX_DEPTH
from collective.values.registry import BY_TYPE, instance
from collective.values.ties import MIN_TIED_BYTES, may_repeat, view_key
from collective.values.tree import NATIVE, NUMPY_SCALAR, PYTHON_SCALAR, TENSOR, ArraySpec, as_kind

PACKED_KIND = 255
# These are a form's kind, format, number of sizes, and the bytes that a packed value counts for.
_FORM = struct.Struct("<BBHI")
_FORMATS = frozenset(CODES.values())
_PYTHON_FORMATS = frozenset({Format.BOOL, Format.INT64, Format.FLOAT64})
_MAX_DIMENSIONS = 64
_ARRAY, _TUPLE, _REPEAT, _REGISTERED = range(4)
# A packed value's form has this in place of a format if the value may hold a `_REPEAT`.
_HAS_REPEATS = 1
_NUMPY_SCALARS = np.number, np.bool_
_Instance = tuple[str, tuple[str, ...] | str, list[Any]]
_encode = msgspec.msgpack.Encoder().encode


class _DeclinedError(Exception):
    """The value is too long, or holds something that only `tree.flatten` can take or refuse."""


class _Packer:
    """`counted` is the size of the arrays and numbers, and `spent` about that of it all.

    `large` has the arrays that are worth sending only once, in the order of packing.
    """

    __slots__ = ("counted", "large", "limit", "plain", "spent", "typed")

    def __init__(self, limit: int, typed: bool) -> None:
        self.limit, self.typed = limit, typed
        self.spent = self.counted = 0
        self.plain: list[object] = []
        self.large: list[Any] = []

    def simplify(self, value: Any, depth: int) -> Any:
        own = type(value)
        if own is float or (own is int and -(1 << 63) <= value < 1 << 63):
            self.counted += 8
        elif own is str or own is bytes or value is None:
            self.spent += len(value or "")
            if self.spent > self.limit:
                raise _DeclinedError
            self.plain.append(value)
        elif own is ndarray:
            return self.array(value, NATIVE)
        elif own is dict or own is list or own is tuple:
            return self.container(value, depth + 1)
        elif own is bool:
            self.counted += 1
        elif own in BY_TYPE:
            return self.registered(value, depth)
        elif isinstance(value, _NUMPY_SCALARS):
            return self.array(value, NUMPY_SCALAR)
        elif CPU.see_tensor(value):
            return self.array(CPU.view(value), TENSOR)
        else:
            raise _DeclinedError
        return value

    def container(self, value: Any, depth: int) -> Any:
        self.spent += 9 * len(value)
        if self.spent > self.limit or depth > MAX_DEPTH:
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
            # The commonest items are taken here, where one more call would be much of their cost.
            if (own := type(item)) is ndarray:
                simple[key] = self.array(item, NATIVE)
            elif own is float:
                self.counted += 8
                simple[key] = item
            else:
                simple[key] = self.simplify(item, depth)
        return simple

    def registered(self, value: Any, depth: int) -> Ext:
        registered = BY_TYPE[type(value)]
        if not self.typed:
            raise _DeclinedError
        name, detail = registered.mention(value)
        self.spent += len(name) + sum(map(len, detail))
        if self.spent > self.limit:
            raise _DeclinedError
        items = [] if registered.is_enum else self.container([*registered.items(value)], depth + 1)
        packed = Ext(_REGISTERED, _encode([name, detail, items]))
        if registered.is_enum:
            self.plain.append(packed)
        return packed

    def array(self, array: Any, kind: int) -> Ext:
        nbytes = array.nbytes
        self.counted += nbytes
        self.spent += nbytes
        if self.spent > self.limit:
            raise _DeclinedError
        if nbytes >= MIN_TIED_BYTES:
            self.large.append(array)
        return Ext(_ARRAY, _form((kind, array.dtype, array.shape)) + array.tobytes())


class _TyingPacker(_Packer):
    """Packs each large array once, and after that its number among those."""

    __slots__ = ("numbers",)

    def __init__(self, limit: int, typed: bool) -> None:
        super().__init__(limit, typed)
        self.numbers: dict[tuple[Any, ...], int] = {}

    def array(self, array: Any, kind: int) -> Ext:
        packed, count = super().array(array, kind), len(self.numbers)
        if array.nbytes < MIN_TIED_BYTES:
            return packed
        number = self.numbers.setdefault(view_key(array, CPU), count)
        return packed if number == count else Ext(_REPEAT, _encode([kind, number]))


def pack(value: Any, limit: int, typed: bool = True) -> bytes | None:
    """Return the value's bytes, unless it is an unusual one or takes about `limit` or more.

    Unless `typed`, a registered type counts as unusual. That is for a receiver which could not
    keep the bytes if it lacked the type.
    """
    packer, flags = _Packer(limit, typed), 0
    try:
        simple = packer.simplify(value, 0)
        if len(packer.large) > 1 and may_repeat(packer.large, CPU):
            packer, flags = _TyingPacker(limit, typed), _HAS_REPEATS
            simple = packer.simplify(value, 0)
        packed = _encode(simple)
    except (_DeclinedError, ValueError, OverflowError) as error:
        reraise_from_handler(error)
        return None
    counted = packer.counted + (len(_encode(packer.plain)) if packer.plain else 0)
    if len(packed) > limit:
        return None
    return _FORM.pack(PACKED_KIND, flags, 0, counted) + packed


def unpack(body: bytes | memoryview) -> Any:
    """Return the value. Raises ValueError if it is malformed, or holds an unregistered type."""
    if body[0] == PACKED_KIND:
        return (_Repeater().decode if body[1] == _HAS_REPEATS else _decode)(body[_FORM.size :])
    start = form_length(body)
    kind, (format, shape) = read_form(bytes(body[:start]))
    array = np.frombuffer(body, numpy_dtype(format), -1, start).reshape(shape)
    if kind == TENSOR and (tensor := resizable_tensor(array)) is not None:
        return tensor
    return array.copy() if kind == NATIVE else as_kind(array.copy(), kind, CPU)


def counted_bytes(packed: bytes) -> int:
    """Return the size of a packed value's arrays, numbers and plain data."""
    counted: int = _FORM.unpack_from(packed)[3]
    return counted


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
    return unpack(payload) if code == _ARRAY else _container(code, _decode(payload))


def _container(code: int, items: Any) -> Any:
    if code == _TUPLE:
        return tuple(items)
    if code != _REGISTERED:
        raise ValueError(f"{code} is the code of no container")
    name, detail, items = msgspec.convert(items, _Instance)
    return instance((name, detail), items)


class _Repeater:
    """Unpacks a value with repeats, and so remembers where its large arrays are."""

    def __init__(self) -> None:
        self._large: list[memoryview] = []

    def decode(self, data: bytes | memoryview) -> Any:
        return msgspec.msgpack.decode(data, ext_hook=self._extension)

    def _extension(self, code: int, payload: memoryview) -> Any:
        if code == _REPEAT:
            kind, number = msgspec.msgpack.decode(payload, type=tuple[int, int])
            if kind not in (NATIVE, TENSOR) or not 0 <= number < len(self._large):
                raise ValueError("it repeats an array that it does not hold")
            return unpack(bytes([kind]) + self._large[number][1:])
        if code != _ARRAY:
            return _container(code, self.decode(payload))
        if len(payload) - form_length(payload) >= MIN_TIED_BYTES:
            self._large.append(payload)
        return unpack(payload)


_decode = msgspec.msgpack.Decoder(ext_hook=_extension).decode
