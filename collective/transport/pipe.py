"""Messages with payloads of any size, between two participants, after the handshake.

A frame is a 32-bit and a 64-bit length, a message, and a payload of raw bytes. A payload leaves
from where it lies, and is read straight into its place.
"""

import asyncio
import contextlib
import errno
import itertools
import math
import socket
import struct
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol

import numpy as np

from collective.buffers import Bytes
from collective.transport import sockets
from collective.transport.bundle import Socket
from collective.transport.channel import MAX_MESSAGE, Body
from collective.transport.codec import Message, ProtocolError, decode, encode
from collective.transport.waiting import patience

_HEADER = struct.Struct("!IQ")
_READ_AHEAD = 16 << 10
# A socket that always has more gives the loop's other work a turn after this many bytes.
_TURN_BYTES = 4 << 20

# A payload is bytes, or a flat array of them.
Payload = Any
# It returns the memory for a message's payload of so many bytes, or None for new memory.
Place = Callable[[Any, int], Bytes | None]


class Pipe(Protocol):
    """One task may send while another receives. After an error or a cancellation, close it.

    Both raise OSError, which is a TimeoutError if no byte has moved for `silence` seconds.
    """

    async def send(
        self, message: Message, payloads: Sequence[Payload] = (), silence: float = math.inf
    ) -> None: ...

    async def receive(
        self, expected: Any, silence: float = math.inf, place: Place | None = None
    ) -> tuple[Any, Bytes]:
        """Return a message of the `expected` type with its payload, or raise ProtocolError."""

    def close(self) -> None: ...


class SocketPipe:
    """The `Pipe` over a socket, which it owns. `received` counts the bytes that have come."""

    def __init__(self, sock: Socket) -> None:
        self.received = 0
        self._sock = sock
        self._ahead = memoryview(b"")
        self._since_turn = 0

    def close(self) -> None:
        self._sock.close()

    def is_idle(self) -> bool:
        """Return whether it is open with nothing to read. If not, it is of no further use."""
        try:
            self._sock.recv(1)
        except BlockingIOError:
            return not self._ahead
        except OSError:
            pass
        return False

    async def send(
        self, message: Message, payloads: Sequence[Payload] = (), silence: float = math.inf
    ) -> None:
        body, views = encode(Body(message)), [memoryview(each) for each in payloads if len(each)]
        header = _HEADER.pack(len(body), sum(map(len, views)))
        unsent = deque([memoryview(header + body), *views])

        def write() -> int:
            return self._sock.sendmsg(itertools.islice(unsent, 64), (), socket.MSG_NOSIGNAL)

        while unsent:
            sent = await self._when_ready(write, sockets.writable, silence)
            sockets.drop_sent(unsent, sent)
            await self._moved(sent)

    async def receive(
        self, expected: Any, silence: float = math.inf, place: Place | None = None
    ) -> tuple[Any, Bytes]:
        await self._read(header := bytearray(_HEADER.size), silence)
        size, nbytes = _HEADER.unpack(header)
        if size > MAX_MESSAGE or nbytes >> 48:
            raise ProtocolError("a frame that is too long")
        await self._read(body := bytearray(size), silence)
        message = decode(bytes(body), Body[expected]).message
        if place is None or (payload := place(message, nbytes)) is None:
            payload = np.empty(nbytes, np.uint8)
        await self._read(payload, silence)
        return message, payload

    async def _read(self, target: Any, silence: float) -> None:
        left = memoryview(target)

        def read() -> int:
            nonlocal left
            if len(left) < _READ_AHEAD:
                self._ahead = memoryview(self._sock.recv(_READ_AHEAD))
                return len(self._ahead)
            count = self._sock.recvmsg_into([left])[0]
            left = left[count:]
            return count

        while left:
            if count := min(len(self._ahead), len(left)):
                left[:count], self._ahead = self._ahead[:count], self._ahead[count:]
                left = left[count:]
                continue
            if not (count := await self._when_ready(read, sockets.readable, silence)):
                raise ConnectionResetError(errno.ECONNRESET, "the connection was closed")
            self.received += count
            await self._moved(count)

    async def _when_ready(
        self, move: Callable[[], int], ready: Callable[[Socket], Awaitable[None]], silence: float
    ) -> int:
        """Call `move` until it does not block, within `silence` seconds in all.

        A bundle also wakes for bytes that it cannot deliver yet, so a wake-up restarts no timer.
        """
        try:
            return move()
        except BlockingIOError:
            self._since_turn = 0
        async with patience(silence):
            while True:
                await ready(self._sock)
                with contextlib.suppress(BlockingIOError):
                    return move()

    async def _moved(self, nbytes: int) -> None:
        self._since_turn += nbytes + _READ_AHEAD
        if self._since_turn >= _TURN_BYTES:
            self._since_turn = 0
            await asyncio.sleep(0)


class LocalPipe:
    """One end of a `Pipe` within one loop, so that a lone node opens no socket.

    It is never silent, and hands a lone payload over as it is.
    """

    def __init__(self, inbound: "asyncio.Queue[Any]", outbound: "asyncio.Queue[Any]") -> None:
        self._inbound, self._outbound = inbound, outbound

    @classmethod
    def pair(cls) -> tuple["LocalPipe", "LocalPipe"]:
        there, back = asyncio.Queue[Any](), asyncio.Queue[Any]()
        return cls(back, there), cls(there, back)

    def close(self) -> None:
        self._outbound.put_nowait(None)

    async def send(
        self, message: Message, payloads: Sequence[Payload] = (), silence: float = math.inf
    ) -> None:
        whole = payloads[0] if len(payloads) == 1 else b"".join(payloads)
        self._outbound.put_nowait((message, np.frombuffer(whole, np.uint8)))

    async def receive(
        self, expected: Any, silence: float = math.inf, place: Place | None = None
    ) -> tuple[Any, Bytes]:
        frame: tuple[Any, Bytes] | None = await self._inbound.get()
        if frame is None:
            raise ConnectionResetError(errno.ECONNRESET, "the connection was closed")
        return frame
