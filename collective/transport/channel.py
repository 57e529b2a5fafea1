"""Messages between a node and the orchestrator, after the handshake.

A frame is two 32-bit lengths, a message in a msgpack list, and an attachment of raw bytes. Stored
values travel as attachments, so sending one to many nodes copies nothing.
"""

import asyncio
import enum
import errno
import itertools
import socket
import struct
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from msgspec import Struct

from collective.transport.bundle import Bundle, Socket
from collective.transport.codec import Message, ProtocolError, decode, encode
from collective.transport.sockets import drop_sent, explain

MAX_MESSAGE = 16 << 20
# This holds the largest plain value, with its msgpack headers.
MAX_ATTACHMENT = (64 << 20) + (1 << 16)
_HEADER = struct.Struct("!II")
# A throttled channel with more unsent pieces or bytes than this reads no further requests.
_MAX_UNSENT = 4096
_MAX_UNSENT_BYTES = 16 << 20
# An unprompted read waits this long, so that a run of messages pays for only one.
_REREAD_SECONDS = 0.005

T = TypeVar("T")


class Body(Struct, Generic[T], array_like=True):
    """msgspec analyses a union once if it is a struct's field, but anew for each bare message."""

    message: T


def frame(message: Message, attachment: bytes = b"") -> bytes:
    """Return all of a frame but its attachment."""
    body = encode(Body(message))
    _check_sizes(len(body), len(attachment))
    return _HEADER.pack(len(body), len(attachment)) + body


def _check_sizes(message: int, attachment: int) -> None:
    if message > MAX_MESSAGE:
        raise ProtocolError(f"a message of {message} bytes is over the limit of 16 MiB")
    if attachment > MAX_ATTACHMENT:
        raise ProtocolError(f"a value of {attachment} bytes is over the limit of 64 MiB")


class Parser:
    """Cuts a stream into frames. Its memory grows with the bytes received, never with a length."""

    def __init__(self, expected: Any) -> None:
        self._body = Body[expected]
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[tuple[Any, bytes]]:
        self._buffer += data
        while len(self._buffer) >= _HEADER.size:
            body, attached = _HEADER.unpack_from(self._buffer)
            _check_sizes(body, attached)
            middle = _HEADER.size + body
            if len(self._buffer) < middle + attached:
                return
            with memoryview(self._buffer) as view:
                encoded = bytes(view[_HEADER.size : middle])
                attachment = bytes(view[middle : middle + attached])
            del self._buffer[: middle + attached]
            yield decode(encoded, self._body).message, attachment


class Ending(enum.Enum):
    """How a channel was lost."""

    # All that the other end had sent has arrived, and it has closed or its process has ended.
    CLOSED = enum.auto()
    BROKEN = enum.auto()
    MALFORMED = enum.auto()


class Channel(ABC):
    """An ordered stream of messages. Whoever makes one calls `start` before the loop's next turn.

    Neither callback runs inside `send`, or after `close`.
    """

    def __init__(self) -> None:
        self.closed = False
        self.ending: Ending | None = None
        # This grows whenever the other end shows that it is running.
        self.activity = 0
        self._loop = asyncio.get_running_loop()

    def start(
        self, expected: Any, receive: Callable[[Any, bytes], None], lost: Callable[[str], None]
    ) -> None:
        """Pass each message, of the `expected` type, to `receive` with its attachment.

        Any other message, or a ProtocolError from `receive`, ends the channel through `lost`.
        """
        self._parser, self._on_message, self._on_lost = Parser(expected), receive, lost

    def send(self, message: Message, attachment: bytes = b"") -> None:
        """Queue a message, or drop it once closed. Too large a one is a ProtocolError."""
        self.write(frame(message, attachment), attachment)

    @abstractmethod
    def write(self, head: bytes, attachment: bytes) -> None:
        """As `send`, for a message that has been through `frame`."""

    @abstractmethod
    def close(self) -> None: ...

    def _received(self, data: bytes) -> None:
        self.activity += 1
        try:
            for message, attachment in self._parser.feed(data):
                if self.closed:
                    return
                self._on_message(message, attachment)
        except ProtocolError as error:
            self._lose(f"it sent {error}", Ending.MALFORMED)

    def _lose(self, reason: str, ending: Ending) -> None:
        if not self.closed:
            self.ending = ending
            self.close()
            self._on_lost(reason)


class SocketChannel(Channel):
    """Owns `sock`. Closing drops whatever the kernel has not yet taken."""

    def __init__(self, sock: Socket, *, throttled: bool = False) -> None:
        super().__init__()
        self._sock = sock
        self._throttled = throttled
        self._unsent: deque[memoryview] = deque()
        self._unsent_bytes = 0
        self._reading = self._writing = self._rereading = False
        # The kernel reports a reset once. If a write has taken that, the reader sees a plain end.
        self._write_error: OSError | None = None
        self._watch()

    def write(self, head: bytes, attachment: bytes) -> None:
        if not self.closed:
            self._unsent += [memoryview(piece) for piece in (head, attachment) if piece]
            self._unsent_bytes += len(head) + len(attachment)
            if not self._writing:
                self._write()
            self._watch()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._unsent.clear()
            self._watch()
            self._sock.close()

    def _watch(self) -> None:
        fd = self._sock.fileno()
        is_full = len(self._unsent) > _MAX_UNSENT or self._unsent_bytes > _MAX_UNSENT_BYTES
        reading = not self.closed and not (self._throttled and is_full)
        if reading and not self._reading:
            self._loop.add_reader(fd, self._readable)
            # TLS may have read ahead already, which the loop cannot see.
            if isinstance(self._sock, Bundle):
                self._read_again_soon()
        elif self._reading and not reading:
            self._loop.remove_reader(fd)
        if self._unsent and not self._writing:
            self._loop.add_writer(fd, self._writable)
        elif self._writing and not self._unsent:
            self._loop.remove_writer(fd)
        self._reading, self._writing = reading, bool(self._unsent)

    def _readable(self) -> None:
        try:
            data = self._sock.recv(1 << 18)
        except BlockingIOError:
            return
        except OSError as error:
            return self._lose(explain(error), Ending.BROKEN)
        if not data and self._write_error and self._write_error.errno != errno.EPIPE:
            return self._lose(explain(self._write_error), Ending.BROKEN)
        if not data:
            return self._lose("the connection was closed", Ending.CLOSED)
        self._read_again_soon()
        return self._received(data)

    def _read_again_soon(self) -> None:
        # After a reset uvloop calls a socket's reader once, and never again. So reading goes on
        # unprompted until it would block, or data ahead of the reset would hide it for ever.
        if not self._rereading:
            self._rereading = True
            self._loop.call_later(_REREAD_SECONDS, self._read_again)

    def _read_again(self) -> None:
        self._rereading = False
        if self._reading:
            self._readable()

    def _writable(self) -> None:
        self.activity += 1
        self._write()
        self._watch()

    def _write(self) -> None:
        try:
            sent = self._sock.sendmsg(itertools.islice(self._unsent, 64), (), socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return
        except OSError as error:
            # The reader reports the loss, after the last words that the other end sent.
            self._write_error = self._write_error or error.with_traceback(None)
            self._unsent.clear()
            self._unsent_bytes = 0
            return self._read_again_soon()
        self._unsent_bytes -= sent
        drop_sent(self._unsent, sent)


class LocalChannel(Channel):
    """One end of a pair within one loop, so that a lone node opens no socket."""

    _other: "LocalChannel"

    @classmethod
    def pair(cls) -> tuple["LocalChannel", "LocalChannel"]:
        near, far = cls(), cls()
        near._other, far._other = far, near
        return near, far

    def write(self, head: bytes, attachment: bytes) -> None:
        if not self.closed:
            self._loop.call_soon(self._other._received, head + attachment)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.call_soon(self._other._lose, "the connection was closed", Ending.CLOSED)
