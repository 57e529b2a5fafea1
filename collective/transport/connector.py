"""How a node makes one connection to another node of an epoch, or knocks at its door.

A *knock* is a handshake on a fresh connection, which is then closed. It shows that the path works
and that the node lives, whatever has become of the connection that the two have been using.
"""

import contextlib
import errno
import logging
import math
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Protocol, TypeVar

from collective.address import Address
from collective.limits import limit_met
from collective.transport import handshake, hosts, sharing, sockets, streams
from collective.transport.bundle import Bundle, Socket
from collective.transport.connection import Connection
from collective.transport.handshake import Proven, Purpose
from collective.transport.listener import Admit, Endpoint, Listener, cannot_share, warn_of_tcp
from collective.transport.sockets import explain
from collective.transport.waiting import patience

log = logging.getLogger("collective.transport")

T = TypeVar("T")

# An address that does not answer gets only this long, where the node has another.
_NEXT_ADDRESS_SECONDS = 1.0
# A dial may be reset, and a listener hangs up on a dialler that stalls. Neither shows that the node
# cannot be reached, so it gets this many dials.
_DIALS = 3
_NO_PATH = errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETDOWN, errno.EHOSTDOWN
# TCP retransmits at least this many times within `peer_timeout`, where it can be told to. With
# many more, it would use up its 15 tries and end the connection before that time.
_RETRANSMISSIONS = 8


@dataclass(frozen=True)
class MeshSpec:
    """An epoch's nodes, by node rank. `key` is unique to this run, epoch and attempt.

    `served` says that the orchestrator lives in none of them.
    """

    key: str
    node_rank: int
    endpoints: Sequence[Endpoint]
    ids: Sequence[int]
    served: bool = False

    def context(self, dialler: int, listener: int, errand: str = "") -> bytes:
        """A dialler that wants no lasting connection has an `errand`."""
        return f"{self.key} {dialler} {listener} {errand}".rstrip().encode(errors="replace")


class Outcome(Enum):
    """How a dial has failed."""

    # The node does not listen at any of its addresses, though some other process may.
    REFUSED = auto()
    # Its kernel took the connection, but one of the two processes stalled in the handshake.
    STALLED = auto()
    # Nothing came from its host, as in an outage or behind a firewall.
    UNANSWERED = auto()
    # This node has met a limit of its own host.
    EXHAUSTED = auto()
    FAILED = auto()


class DialError(Exception):
    """The text is a clause that says why."""

    def __init__(self, outcome: Outcome, reason: str) -> None:
        super().__init__(reason)
        self.outcome = outcome


class Owner(Protocol):
    """Hears of what comes to a connector's listener."""

    def accepted(self, peer: int, connection: Connection) -> None: ...

    def knocked(self, peer: int) -> None: ...

    def visited(self, sock: socket.socket) -> None: ...

    def exhausted(self, reason: str) -> None: ...


class Connector:
    """One epoch's tenant of the node's `listener`, from the start until it is closed.

    `arena` is shared with peers and never closed here. The connector is `misconfigured` if
    transport="shm" was asked for and could not be set up.
    """

    _spec: MeshSpec

    def __init__(self, listener: Listener, arena: int | None, owner: Owner) -> None:
        self.misconfigured = False
        self.listener, self.endpoint = listener, listener.endpoint
        self._config, self._arena, self._owner = listener.config, arena, owner
        self._specified = False
        listener.add(self)

    def specify(self, spec: MeshSpec) -> None:
        """Name the nodes. Until then, those that dial this one wait."""
        self._spec, self._specified = spec, True
        self.listener.review()

    def close(self) -> None:
        self.listener.remove(self)

    def can_share_memory(self, peer: int) -> bool:
        theirs = self._spec.endpoints[peer]
        return theirs.host == self.endpoint.host and bool(self.endpoint.unix and theirs.unix)

    def can_dial(self, peer: int) -> bool:
        theirs = self._spec.endpoints[peer]
        return theirs.host == self.endpoint.host or not theirs.is_hidden

    def addresses(self, peer: int) -> tuple[Address, ...]:
        return self._spec.endpoints[peer].seen_from(self.endpoint.host)

    # This node dials.

    async def dial(
        self, peer: int, to_connect: float = math.inf, to_answer: float = math.inf
    ) -> Connection:
        """Connect to a node, or raise DialError. Its kernel and its process get so many seconds."""

        async def share(sock: socket.socket) -> Connection:
            await self._shake_hands(peer, sock)
            return await sharing.offer(sock, self._arena)

        theirs, unshared = self._spec.endpoints[peer], None
        if theirs.unix and self.can_share_memory(peer):
            try:
                return await _dial_at(theirs.unix, to_connect, to_answer, share)
            except OSError as error:
                if self._config.transport == "shm":
                    self.misconfigured = True
                    raise _failure([error], cannot_share(f"node {peer}", error)) from None
                unshared = error
        elif theirs.host == self.endpoint.host and self._config.transport != "tcp":
            log.info("using TCP to node %d: one side lacks the C core or a Unix socket", peer)
        introduce = partial(self._shake_hands, peer)
        proven = await dial_any(self.addresses(peer), to_connect, to_answer, introduce)
        connection = self._tcp_connection(await widen(proven, self.listener, to_answer))
        if unshared is not None:
            warn_of_tcp(f"node {peer}", unshared)
        return connection

    async def knock(self, peer: int, seconds: float, reached: Callable[[], object]) -> None:
        """Return once the node has answered, or raise DialError. Each step gets `seconds`.

        `reached` is called when its kernel has, which needs no GIL there.
        """

        async def introduce(sock: socket.socket) -> None:
            reached()
            await self._shake_hands(peer, sock, "knock")
            sock.close()

        await dial_any(self.addresses(peer), seconds, seconds, introduce)

    async def visit(self, peer: int, seconds: float) -> socket.socket:
        """Dial a node of this host for its slab, or raise DialError or OSError."""

        async def introduce(sock: socket.socket) -> socket.socket:
            await self._shake_hands(peer, sock, "slab")
            return sock

        return await _dial_at(str(self._spec.endpoints[peer].unix), seconds, seconds, introduce)

    async def _shake_hands(self, peer: int, sock: socket.socket, errand: str = "") -> Proven:
        rank, terms = self._spec.node_rank, self.listener.terms(sock, one_stream=bool(errand))
        context = self._spec.context(rank, peer, errand)
        return await handshake.introduce(sock, Purpose.CONNECTION, terms, context, rank)

    # Other nodes dial.

    def contexts(self, dialler: int) -> dict[bytes, Admit] | None:
        if not self._specified:
            return None
        context, own = self._spec.context, self._spec.node_rank
        if dialler >= len(self._spec.endpoints) or dialler == own:
            return {}
        errands: dict[str, Admit] = {
            "": self._admit,
            "knock": self._answer,
            "slab": self._admit_visitor,
        }
        return {context(dialler, own, errand): admit for errand, admit in errands.items()}

    def exhausted(self, error: OSError) -> None:
        self._owner.exhausted(explain(error))

    async def _answer(self, sock: Socket, peer: int) -> None:
        sock.close()
        self._owner.knocked(peer)

    async def _admit_visitor(self, sock: socket.socket, peer: int) -> None:
        self._owner.visited(sock)

    async def _admit(self, sock: Socket, peer: int) -> None:
        if isinstance(sock, Bundle) or sock.family != socket.AF_UNIX:
            return self._owner.accepted(peer, self._tcp_connection(sock))
        try:
            connection = await sharing.accept(sock, self._arena)
        except OSError as error:
            # A dialler may give up half-way, as when the other direction's dial has won.
            if not isinstance(error, ConnectionError | sharing.HungUpError):
                log.warning("memory cannot be shared with node %d: %s", peer, explain(error))
            if limit_met(error) and self._config.transport == "shm":
                self.exhausted(error)
            raise
        return self._owner.accepted(peer, connection)

    def _tcp_connection(self, sock: Socket) -> Connection:
        tune(sock, self._config.peer_timeout)
        return Connection(sock)


def tune(sock: Socket, peer_timeout: float) -> None:
    """Set a TCP connection up for users' data."""
    sockets.cap_back_off(sock, peer_timeout / _RETRANSMISSIONS)
    # Within a host nothing can congest, and pacing, as BBR does it, costs a fifth of the speed.
    with contextlib.suppress(OSError, AttributeError):
        if sock.getsockname()[0] == sock.getpeername()[0]:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


async def widen(proven: Proven, listener: Listener, to_answer: float) -> Socket:
    """Give a connection that this node has dialled its streams, or raise DialError."""
    try:
        return await streams.widen(proven, partial(listener.terms, one_stream=True), to_answer)
    except (TimeoutError, ConnectionError):
        # The listener has just answered, so one of the two processes was too slow for the other.
        raise DialError(Outcome.STALLED, "its streams were not made in time") from None
    except OSError as error:
        raise _failure([error], explain(error)) from None


async def dial_any(
    addresses: Sequence[Address],
    to_connect: float,
    to_answer: float,
    introduce: Callable[[socket.socket], Awaitable[T]],
) -> T:
    """Return what `introduce` makes of the first address that works, or raise DialError."""
    errors: dict[Address, OSError] = {}
    found: list[Address] = []
    for address in addresses:
        try:
            async with patience(to_connect):
                found += (Address(ip, address.port) for ip in await hosts.look_up(address.host))
        except OSError as error:
            errors[address] = error
    for address in found:
        limit = to_connect if address == found[-1] else min(to_connect, _NEXT_ADDRESS_SECONDS)
        try:
            return await _dial_at(address, limit, to_answer, introduce)
        except OSError as error:
            errors[address] = error
    reasons = (f"{address}: {explain(error)}" for address, error in errors.items())
    raise _failure(list(errors.values()), "; ".join(reasons))


async def _dial_at(
    where: Address | str,
    to_connect: float,
    to_answer: float,
    introduce: Callable[[socket.socket], Awaitable[T]],
) -> T:
    dials_left, at = _DIALS, "" if isinstance(where, str) else f"{where}: "
    while True:
        began = time.monotonic()
        try:
            async with patience(to_connect):
                sock = await sockets.dial(where)
        except (ConnectionResetError, ConnectionAbortedError):
            if dials_left := dials_left - 1:
                continue
            raise
        try:
            with sockets.aborted_on_failure(sock):
                async with patience(to_answer):
                    return await introduce(sock)
        except TimeoutError:
            raise DialError(Outcome.STALLED, f"{at}its process did not answer") from None
        except ConnectionError:
            if dials_left := dials_left - 1:
                continue
            # A listener hangs up on a slow dialler after `STRANGER_SECONDS`. Its timer may fire a
            # little early, as a busy uvloop's do, so half of that time counts as slow here.
            if time.monotonic() - began < sockets.STRANGER_SECONDS / 2:
                raise
            raise DialError(Outcome.STALLED, f"{at}the handshake took too long") from None


def _failure(errors: Sequence[OSError], reason: str) -> DialError:
    if limit := next(filter(None, map(limit_met, errors)), None):
        return DialError(Outcome.EXHAUSTED, limit)
    if all(isinstance(each, ConnectionRefusedError | handshake.HandshakeError) for each in errors):
        return DialError(Outcome.REFUSED, reason)
    if any(isinstance(e, TimeoutError | socket.gaierror) or e.errno in _NO_PATH for e in errors):
        return DialError(Outcome.UNANSWERED, reason)
    return DialError(Outcome.FAILED, reason)
