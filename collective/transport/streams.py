"""How a connection that has just been proven gets its further TCP streams.

The dialler makes them all at once. Each has a handshake of its own, with its number for a rank and
the first connection's name in its context. On the first connection the dialler then sends the set
of those that it has made, and the listener answers with those of them that it holds. Both ends
join exactly these, so a stream that fails costs only speed.
"""

import asyncio
import contextlib
import logging
import math
import socket
from collections.abc import Awaitable, Callable, Iterator

from collective.address import Address
from collective.config import MAX_STREAMS
from collective.limits import few_descriptors
from collective.transport import handshake, sockets
from collective.transport.bundle import Bundle, Socket
from collective.transport.handshake import Proven, Purpose, Terms
from collective.transport.waiting import patience

log = logging.getLogger("collective.transport")

# The bandwidth of a long link is not measured. Streams and windows are made ready for this many
# bytes a second, which is 25 Gbit/s, and TCP finds out how much of that there is.
LONG_LINK_RATE = 25e9 / 8
# Linux lets one connection have about this much in flight, unless its buffers have been raised.
_STREAM_BYTES = 4 << 20
_MOST_AUTOMATIC = 16
_SET_BYTES = MAX_STREAMS // 8
# A stream takes four round trips to make. It gets twice that, and these seconds, for lost packets.
_ROUND_TRIPS, _SPARE_SECONDS = 8, 1.0


def count(proven: Proven) -> int:
    """Return how many streams the connection is to have. Both ends come to the same number."""
    automatic = min(int(proven.round_trip * LONG_LINK_RATE) // _STREAM_BYTES, _MOST_AUTOMATIC)
    return min(proven.streams or max(automatic, 1), MAX_STREAMS)


class _Streams:
    """Owns a connection and its further streams, by their numbers, until they are joined."""

    def __init__(self, proven: Proven) -> None:
        self.proven, self.context = proven, b"stream of " + proven.name
        self.seconds = _SPARE_SECONDS + _ROUND_TRIPS * proven.round_trip
        self.held = {0: proven.socket}

    def close(self) -> None:
        while self.held:
            self.held.popitem()[1].close()

    async def tell(self, numbers: set[int]) -> None:
        bits = sum(1 << number for number in numbers)
        await sockets.send(self.proven.socket, bits.to_bytes(_SET_BYTES))

    async def hear(self, seconds: float) -> set[int]:
        async with patience(seconds):
            bits = int.from_bytes(await sockets.receive(self.proven.socket, _SET_BYTES))
        return {number for number in self.held if bits >> number & 1}

    def join(self, numbers: set[int]) -> Socket:
        first, others = self.proven.socket, sorted(numbers - {0})
        if len(numbers) < (wanted := count(self.proven)):
            log.warning("only %d of a connection's %d streams could be made", len(numbers), wanted)
        if others:
            first = self.held[0] = first if isinstance(first, Bundle) else Bundle(first)
            for number in others:
                first.join(self.held[number])
                del self.held[number]
        return self.held.pop(0)


def _require_descriptors() -> None:
    """Streams only add speed, so they leave half of a process's descriptors to other uses."""
    if limit := few_descriptors(math.inf):
        raise ConnectionRefusedError(limit)


async def widen(proven: Proven, terms: Callable[[socket.socket], Terms], seconds: float) -> Socket:
    """Play the dialler's side. The listener has `seconds` to answer. A failure closes it all."""
    if count(proven) == 1:
        return proven.socket

    async def add(number: int, where: Address) -> None:
        with contextlib.suppress(OSError):
            _require_descriptors()
            async with patience(streams.seconds):
                with sockets.aborted_on_failure(sock := await sockets.dial(where)):
                    about = Purpose.CONNECTION, terms(sock), streams.context, number
                    streams.held[number] = (await handshake.introduce(sock, *about)).socket

    # After a plain close the kernel would still deliver the set of streams, perhaps much later, and
    # the listener would take this dead connection in place of a newer one.
    with contextlib.closing(_Streams(proven)) as streams, sockets.aborted_on_failure(proven.socket):
        where = sockets.peer_address(proven.socket)
        async with asyncio.TaskGroup() as group:
            for number in range(1, count(proven)):
                group.create_task(add(number, where))
        await streams.tell(set(streams.held))
        return streams.join(await streams.hear(seconds + proven.round_trip))


class Gathering(_Streams):
    """The listener's side."""

    async def admit(self, sock: Socket, number: int) -> None:
        _require_descriptors()
        if not self.held or number in self.held or number >= count(self.proven):
            raise ConnectionRefusedError("it is no stream that is still wanted")
        self.held[number] = sock

    async def finish(self) -> Socket:
        """Return the whole connection. Nothing is awaited once the dialler can learn of it."""
        numbers = await self.hear(self.seconds + sockets.STRANGER_SECONDS)
        await self.tell(numbers)
        sock = self.join(numbers)
        self.close()
        return sock


class Gatherings:
    """The connections at a listener that wait for their streams."""

    def __init__(self) -> None:
        self._open: list[Gathering] = []

    def contexts(self) -> dict[bytes, Callable[[Socket, int], Awaitable[None]]]:
        return {gathering.context: gathering.admit for gathering in self._open}

    @contextlib.contextmanager
    def open(self, proven: Proven) -> Iterator[Gathering]:
        self._open.append(gathering := Gathering(proven))
        try:
            yield gathering
        finally:
            self._open.remove(gathering)
            gathering.close()
