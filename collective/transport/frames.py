"""The frames on a connection: a header, then `length` bytes. `core/wire.h` defines them too."""

import struct
from enum import IntEnum
from typing import Final, NamedTuple, Self

from collective.transport.codec import ProtocolError


class Frame(IntEnum):
    """The kinds of frame.

    A MESSAGE is for the peer's node. A VOTE is round `tag` of a call's agreement, and its `step` is
    the last rank known to have arrived. DATA is segment `step` of transfer `tag`. A CREDIT lets the
    steps below `step` be sent. ZERO_COPY and its ACK occur only in shared memory. An
    ENVELOPE has a message from rank `tag` to rank `step`, whose data comes in the transfer `call`
    unless it is eager. With a REFUND, rank `tag` gives back `step` bytes of credit for eager ones.
    """

    HEARTBEAT = 0
    MESSAGE = 1
    VOTE = 2
    DATA = 3
    CREDIT = 4
    ZERO_COPY = 5
    ACK = 6
    ENVELOPE = 7
    REFUND = 8


# A VOTE has this flag if some node's digest differs.
MISMATCH: Final = 1
# DATA has this flag if its sender has seen every node agree.
AGREED: Final = 2
# An ENVELOPE has the first flag if its data follows, and the second if its payload is an `Offer`.
EAGER: Final = 16
OPAQUE: Final = 32

# An eager message takes at least this much credit.
MIN_EAGER_COST: Final = 1024
MAX_MESSAGE_BYTES: Final = 256 << 20
# This bounds a segment that is sent before the agreement is known, and a vote's notes.
MAX_EARLY_BYTES: Final = 1 << 20

_LAYOUT = struct.Struct("<HHIIIQQQ")
HEADER_BYTES: Final = _LAYOUT.size


class Header(NamedTuple):
    kind: int
    flags: int = 0
    tag: int = 0
    step: int = 0
    length: int = 0
    group: int = 0
    call: int = 0
    digest: int = 0

    @classmethod
    def of_message(cls, message: bytes) -> Self:
        if not 0 < len(message) <= MAX_MESSAGE_BYTES:
            raise ValueError(f"cannot send {len(message)} bytes in one message")
        return cls(Frame.MESSAGE, length=len(message))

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
        if self.kind == Frame.VOTE:
            return self.length <= MAX_EARLY_BYTES
        if self.kind in (Frame.MESSAGE, Frame.ENVELOPE):
            return 0 < self.length <= MAX_MESSAGE_BYTES
        if self.kind == Frame.DATA:
            return self.length > 0 and (bool(self.flags & AGREED) or self.length <= MAX_EARLY_BYTES)
        return self.kind in (Frame.HEARTBEAT, Frame.CREDIT, Frame.REFUND) and self.length == 0
