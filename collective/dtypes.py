"""The dtypes that are only moved and have parameters: structured, string, datetime and raw ones.

They travel as JSON of this form, from which no dtype that holds objects can be made:

    a number     its name, such as "float32"
    a plain one  "S5", "U5", "V5", "M8[ns]" or "m8[10s]"
    a sub-array  [its element, its shape]
    a structure  {"itemsize": bytes, "fields": [[name, title or null, offset, dtype], ...]}

The text leaves out byte order, and all that NumPy's `==` ignores: metadata and the `align` flag.
"""

import importlib
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec import Struct

from collective.caches import Cache
from collective.errors import printable
from collective.signals import reraise_from_handler

DType = np.dtype[Any]

NUMBERS = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)
# A type's place here is part of its code on the wire, so a new one goes last.
FLOAT8 = (
    *("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz"),
    *("float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "float8_e5m3fnu"),
)
MAX_TEXT_BYTES = 256 << 10
_MAX_DEPTH = 32
_TOO_LARGE = f"its description is over the limit of {MAX_TEXT_BYTES >> 10} KiB"
# No field takes fewer bytes of the text than this.
_FIELD_BYTES = 16
# NumPy divides by a unit's multiple, so 0 is none.
_PLAIN = re.compile(r"[SUV]\d{1,10}|[Mm]8(\[([1-9]\d{0,9})?[A-Za-z]{1,2}\])?", re.ASCII)
# A dtype takes up to about this much memory for each byte of its text.
_HELD_BYTES_PER_BYTE = 24

_parsed = Cache[str, DType]()


class Described(Struct, frozen=True, array_like=True):
    """A dtype as its text. Making or decoding one raises ValueError unless the text is valid."""

    text: str

    def __post_init__(self) -> None:
        _parse(self.text)

    def __sizeof__(self) -> int:
        return object.__sizeof__(self) + sys.getsizeof(self.text)

    @property
    def itemsize(self) -> int:
        return _parse(self.text).itemsize

    def dtype(self) -> DType:
        """Return a new dtype each time, since a user may rename the fields of a result's."""
        return _parse(self.text).newbyteorder("=")


def describe(dtype: DType) -> Described:
    """Return the description of a dtype in either byte order, or raise TypeError."""
    try:
        return Described(_text_of(dtype))
    except ValueError as error:
        reraise_from_handler(error)
        raise TypeError(f"{_name(dtype)} is not one of those that can travel: {error}") from None


def named(name: str) -> DType:
    """Return a dtype by its name. Importing ml_dtypes can take most of a second, so few do that."""
    if name != "bfloat16" and name not in FLOAT8:
        return np.dtype(name)
    if (scalar := getattr(importlib.import_module("ml_dtypes"), name, None)) is None:
        raise TypeError(f"{name} needs a newer ml_dtypes than this process has")
    dtype: DType = np.dtype(scalar)
    return dtype


def is_compact(dtype: DType) -> bool:
    """Return whether all of an item's bytes belong to fields, in this machine's byte order.

    NumPy's `isnative` does not look into sub-arrays.
    """
    if dtype.names is None:
        return is_compact(dtype.base) if dtype.subdtype else dtype.isnative
    end = 0
    for _, field, offset, _ in sorted(_fields(dtype), key=lambda each: each[2]):
        if offset > end or not is_compact(field):
            return False
        end = max(end, offset + field.itemsize)
    return end == dtype.itemsize


def _name(dtype: DType) -> str:
    """A structure's own text may be of any length."""
    return "this structured dtype" if dtype.names or dtype.subdtype else f"dtype {dtype}"


def _fields(dtype: DType) -> Iterator[tuple[str, DType, int, Any]]:
    """Yield each field's name, dtype, offset and title."""
    fields: Any = dtype.fields
    for name in dtype.names or ():
        field, offset, *title = fields[name]
        yield name, field, offset, title[0] if title else None


def _text_of(dtype: DType) -> str:
    if dtype.subdtype:
        raise ValueError("no array has a sub-array as its dtype")
    return json.dumps(_Outliner().outline(dtype, 0), separators=(",", ":"))


class _Outliner:
    """Counts the fields on the way, since a small dtype can hold one structure very many times."""

    def __init__(self) -> None:
        self._fields_left = MAX_TEXT_BYTES // _FIELD_BYTES

    def outline(self, dtype: DType, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise ValueError(f"it is nested more than {_MAX_DEPTH} deep, which is the limit")
        if dtype.subdtype:
            return [self.outline(dtype.subdtype[0], depth + 1), dtype.shape]
        if dtype.names is not None and dtype.kind == "V":
            return self._structure(dtype, depth)
        if dtype.name in NUMBERS or dtype.name in FLOAT8:
            return dtype.name
        if dtype.kind == "T":
            raise ValueError('StringDType holds pointers; convert it to a fixed width, as "U16"')
        if dtype.hasobject:
            raise ValueError("it holds Python objects, and nothing is ever pickled")
        is_raw = dtype.type is np.void
        if (dtype.kind in "SUMm" or is_raw) and _PLAIN.fullmatch(dtype.str[1:]):
            return dtype.str[1:]
        raise ValueError(
            f"{dtype} is none of {', '.join(NUMBERS)}, nor a float8, string or datetime type"
        )

    def _structure(self, dtype: DType, depth: int) -> dict[str, Any]:
        self._fields_left -= len(dtype.names or ())
        if self._fields_left < 0:
            raise ValueError(_TOO_LARGE)
        fields = []
        for name, field, offset, title in _fields(dtype):
            if title is not None and not isinstance(title, str):
                raise ValueError(f"the title of field {name[:60]!r} is not a str")
            try:
                fields.append([name, title, offset, self.outline(field, depth + 1)])
            except ValueError as error:
                raise ValueError(f"in field {name[:60]!r}, {error}") from None
        if _overlaps(dtype) and dtype != dtype.newbyteorder("="):
            raise ValueError("its fields overlap, so their byte order cannot be made native")
        return {"itemsize": dtype.itemsize, "fields": fields}


def _overlaps(dtype: DType) -> bool:
    end = 0
    for offset, size in sorted((offset, field.itemsize) for _, field, offset, _ in _fields(dtype)):
        if size and offset < end:
            return True
        end = max(end, offset + size)
    return False


def _parse(text: str) -> DType:
    """Only the very text that a dtype is described by is taken, so equal dtypes have equal ones."""
    if (dtype := _parsed.get(text)) is not None:
        return dtype
    if len(text) > MAX_TEXT_BYTES:
        raise ValueError(_TOO_LARGE)
    try:
        dtype = _make(outline := json.loads(text))
        is_valid = outline not in NUMBERS + FLOAT8 and _text_of(dtype) == text
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        reraise_from_handler(error)
        dtype = None
    if dtype is None or not is_valid:
        raise ValueError(f"{printable(text, 60)} describes no dtype that can travel")
    _parsed.put(text, dtype, 256 + _HELD_BYTES_PER_BYTE * len(text))
    return dtype


def _make(outline: Any) -> DType:
    if isinstance(outline, str):
        if outline not in NUMBERS + FLOAT8 and not _PLAIN.fullmatch(outline):
            raise ValueError(outline)
        return named(outline)
    if isinstance(outline, list):
        element, shape = outline
        return np.dtype((_make(element), tuple(shape)))
    fields = outline["fields"]
    parts: Any = {
        "names": [field[0] for field in fields],
        "titles": [field[1] for field in fields],
        "offsets": [field[2] for field in fields],
        "formats": [_make(field[3]) for field in fields],
        "itemsize": outline["itemsize"],
    }
    dtype: DType = np.dtype(parts)
    # NumPy's own check adds these in 32 bits.
    if any(offset + field.itemsize > dtype.itemsize for _, field, offset, _ in _fields(dtype)):
        raise ValueError(outline)
    return dtype
