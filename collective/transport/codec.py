"""Control messages as bytes. Each is a declared type, which msgspec validates on arrival.

The bytes themselves go through msgpack's packer, because names, tags and keys are users' text, and
msgspec's own packer refuses the lone surrogates that such text can hold.
"""

from typing import Any

import msgpack
import msgspec

from collective.errors import printable


class Message(msgspec.Struct, array_like=True, tag=True, frozen=True):
    """The base of every message. It travels as an array of its class's name and its fields."""


class ProtocolError(Exception):
    """A frame or message is malformed. It costs its sender the connection, and nothing else."""


def encode(message: object) -> bytes:
    plain = msgspec.to_builtins(message, builtin_types=(bytes,))
    return bytes(msgpack.packb(plain, unicode_errors="surrogatepass"))


def decode(data: bytes, expected: Any) -> Any:
    """Return a value of the `expected` type, or raise ProtocolError."""
    try:
        plain = msgpack.unpackb(
            data, use_list=False, strict_map_key=False, unicode_errors="surrogatepass"
        )
        return msgspec.convert(plain, expected, builtin_types=(bytes,))
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise ProtocolError(f"a malformed message ({printable(error, 200)})") from None
