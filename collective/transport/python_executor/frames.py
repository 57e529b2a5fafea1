"""The frames on a connection: a header, then `length` bytes. `core/wire.h` defines the same
bytes."""

import struct
from enum import IntEnum
from typing import Final, NamedTuple, Self


class Frame(IntEnum):
    HEARTBEAT = 0
    MESSAGE = 1  # msgpack, for the node
    VOTE = 2  # round `tag` of a call's agreement; `step` is the last rank known to arrive
    DATA = 3  # segment `step` of transfer `tag`
    CREDIT = 4  # steps below `step` may be sent
    LOAN = 5  # shared memory only
    RETURN = 6  # shared memory only


MISMATCH: Final = 1  # VOTE: some node's digest differs
AGREED: Final = 2  # DATA: the sender has seen every node agree

MAX_MESSAGE_BYTES: Final = 256 << 20
MAX_EARLY_BYTES: Final = 1 << 20  # a segment sent before the agreement is known

_LAYOUT = struct.Struct("<HHIIIQQQ")
HEADER_BYTES: Final = _LAYOUT.size


class ProtocolError(Exception):
    """A frame that no correct peer sends. It ends its connection."""


class Header(NamedTuple):
    kind: int
    flags: int = 0
    tag: int = 0
    step: int = 0
    length: int = 0
    group: int = 0
    call: int = 0
    digest: int = 0

    def pack(self) -> bytes:
        return _LAYOUT.pack(*self)

    @classmethod
    def unpack(cls, data: bytes | memoryview) -> Self:
        """Read the header at the start of `data`, if it is one that a TCP connection may carry."""
        header = cls._make(_LAYOUT.unpack_from(data))
        if not header._well_formed():
            raise ProtocolError
        return header

    def _well_formed(self) -> bool:
        if self.kind == Frame.MESSAGE:
            return 0 < self.length <= MAX_MESSAGE_BYTES
        if self.kind == Frame.DATA:
            return self.length > 0 and (bool(self.flags & AGREED) or self.length <= MAX_EARLY_BYTES)
        return self.kind in (Frame.HEARTBEAT, Frame.VOTE, Frame.CREDIT) and self.length == 0
