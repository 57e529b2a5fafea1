"""Plain data as msgpack: None, numbers, text, bytes, and lists, tuples and dicts of them.

Registered types of such data are plain too. What is unpacked is what was packed, type for type, and
unpacking makes no object of a class that this process has not registered.
"""

from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np

from collective.errors import printable
from collective.signals import reraise_from_handler
from collective.values.expansion import MAX_DEPTH, TOO_DEEP, check_expansion
from collective.values.registry import BY_TYPE, Mention, advice_for, instance

MAX_BYTES = 64 << 20

_TUPLE, _HUGE, _COMPLEX, _REGISTERED = range(4)
_CONTAINERS = dict, list, tuple
# File names can hold lone surrogates.
_TEXT_ERRORS = "surrogatepass"


def pack(data: Any, mentions: list[Mention] | None = None) -> bytes:
    """Return the packed data, or raise TypeError or ValueError in words for the user.

    The registered types in it are added to `mentions`.
    """
    if isinstance(data, _CONTAINERS) or type(data) in BY_TYPE:
        expansion = check_expansion(data)
        check_size(expansion.text_bytes + expansion.number_bytes)
    packed = _pack(_simplify(data, MAX_DEPTH, [] if mentions is None else mentions))
    check_size(len(packed))
    return packed


def pack_leaves(leaves: list[Any]) -> bytes:
    """Do as `pack`, for a list of `None`, text, bytes and integers whose size has been checked."""
    try:
        packed = _pack(leaves)
    except OverflowError as error:
        reraise_from_handler(error)
        return pack(leaves)
    check_size(len(packed))
    return packed


def check_size(nbytes: int) -> None:
    # The limit is on the data, so its framing gets some room.
    if nbytes > MAX_BYTES + 1024:
        raise ValueError(f"{nbytes:,} bytes of plain data are over the limit of 64 MiB")


def plain_text(text: str) -> str:
    """Return the text as exactly a `str`, because a message cannot hold a subclass of that."""
    return str.__str__(text)


def pack_key(key: Any, mentions: list[Mention] | None = None) -> bytes:
    """Pack a dict's key. Keys match across ranks when these bytes do."""
    if type(key) is str and len(key) < 32 and key.isascii():
        return bytes((0xA0 | len(key),)) + key.encode()
    return pack(key, mentions)


def unpack(packed: bytes | memoryview) -> Any:
    """Return the data, or raise UnregisteredError."""
    return _unpack(packed, _extension)


def quote(packed: bytes) -> Any:
    """Return something with the `repr` of the data, even if its types are not registered here."""
    return _unpack(packed, _quoted_extension)


class _Quoted(str):
    def __repr__(self) -> str:
        return printable(self)


def _unpack(packed: bytes | memoryview, hook: Callable[[int, bytes], Any]) -> Any:
    return msgpack.unpackb(packed, ext_hook=hook, strict_map_key=False, unicode_errors=_TEXT_ERRORS)


def _pack(simple: Any) -> bytes:
    return bytes(msgpack.packb(simple, unicode_errors=_TEXT_ERRORS))


def _simplify(data: Any, depth: int, mentions: list[Mention]) -> Any:
    if registered := BY_TYPE.get(type(data)):
        mentions.append(mention := registered.mention(data))
        items = (
            () if registered.is_enum else _simplify(list(registered.items(data)), depth, mentions)
        )
        return msgpack.ExtType(_REGISTERED, _pack([*mention, items]))
    if isinstance(data, np.number | np.bool_):
        data = data.item()
    if isinstance(data, int) and not -(1 << 63) <= data < 1 << 64:
        return msgpack.ExtType(_HUGE, data.to_bytes(data.bit_length() // 8 + 1, signed=True))
    if isinstance(data, str | bytes):
        check_size(len(data))
        return data
    if data is None or isinstance(data, int | float):
        return data
    if isinstance(data, complex):
        return msgpack.ExtType(_COMPLEX, _pack([data.real, data.imag]))
    if not isinstance(data, _CONTAINERS):
        complaint = f"a {type(data).__name__} is not plain data, and nothing is ever pickled"
        raise TypeError(complaint + advice_for(data))
    if depth == 0:
        raise ValueError(TOO_DEEP)
    if isinstance(data, dict):
        return {
            _simplify(key, depth - 1, mentions): _simplify(item, depth - 1, mentions)
            for key, item in data.items()
        }
    items = [_simplify(item, depth - 1, mentions) for item in data]
    return items if isinstance(data, list) else msgpack.ExtType(_TUPLE, _pack(items))


def _extension(code: int, payload: bytes) -> Any:
    if code == _HUGE:
        return int.from_bytes(payload, signed=True)
    if code == _REGISTERED:
        name, detail, items = unpack(payload)
        return instance((name, detail if isinstance(detail, str) else tuple(detail)), items)
    return tuple(unpack(payload)) if code == _TUPLE else complex(*unpack(payload))


def _quoted_extension(code: int, payload: bytes) -> Any:
    if code == _REGISTERED:
        name, detail, items = quote(payload)
        rest = f".{detail}" if isinstance(detail, str) else f"({', '.join(map(repr, items))})"
        return _Quoted(name.rpartition(".")[2] + rest)
    return tuple(quote(payload)) if code == _TUPLE else _extension(code, payload)
