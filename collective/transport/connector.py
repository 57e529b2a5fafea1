"""A node's listeners for one epoch, and how it makes one connection to another node."""

import asyncio
import contextlib
import logging
import math
import os
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated

from msgspec import Meta, Struct

from collective.address import Address, as_ip, is_loopback
from collective.config import Config
from collective.errors import ConfigError
from collective.transport import handshake, sharing, sockets
from collective.transport.connection import Connection
from collective.transport.handshake import Purpose
from collective.transport.sockets import explain
from collective.transport.waiting import Tasks, patience

log = logging.getLogger("collective.transport")

# An address that does not answer gets only this long, where the node has another.
_NEXT_ADDRESS_SECONDS = 1.0
# A listener hangs up on a dialler that stalls. That is no fault of the path, so it dials again.
_DIALS = 3


class Endpoint(Struct, array_like=True, frozen=True):
    """Where a node listens during one epoch. It has a `unix` name if it can share memory."""

    host: Annotated[str, Meta(max_length=255)]
    addresses: Annotated[tuple[Address, ...], Meta(max_length=64)]
    unix: Annotated[str, Meta(pattern=r"\Acollective-[0-9a-f]{32}\Z")] | None

    def __post_init__(self) -> None:
        for host, port in self.addresses:
            if as_ip(host) is None or not host.isprintable() or not 0 < port < 65536:
                raise ValueError("an address is not an IP address with a port")

    @property
    def is_hidden(self) -> bool:
        """Whether it listens on loopback alone, so that no other host can dial it."""
        return all(is_loopback(address.host) for address in self.addresses)


@dataclass(frozen=True)
class MeshSpec:
    """An epoch's nodes, by node rank. `key` is unique to this run, epoch and attempt."""

    key: str
    node_rank: int
    endpoints: Sequence[Endpoint]
    ids: Sequence[int]

    def context(self, dialler: int, listener: int) -> bytes:
        return f"{self.key} {dialler} {listener}".encode(errors="replace")


class Outcome(Enum):
    """How a dial has failed."""

    # Nothing listens at any of the node's addresses.
    REFUSED = auto()
    # Its kernel took the connection, but one of the two processes stalled in the handshake.
    STALLED = auto()
    FAILED = auto()


class DialError(Exception):
    """The text is a clause that says why."""

    def __init__(self, outcome: Outcome, reason: str) -> None:
        super().__init__(reason)
        self.outcome = outcome


class Connector:
    """Listens at `hosts` from the start, and gives `accepted` each connection with its node rank.

    `arena` is shared with peers and never closed here. The connector is `misconfigured` if
    transport="shm" was asked for and could not be set up.
    """

    _spec: MeshSpec

    def __init__(
        self,
        config: Config,
        host: str,
        hosts: Sequence[str],
        tasks: Tasks,
        *,
        arena: int | None,
        compiled: bool,
        accepted: Callable[[int, Connection], object],
    ) -> None:
        self.misconfigured = False
        self._config, self._arena, self._accepted = config, arena, accepted
        self._specified = asyncio.Event()
        with contextlib.ExitStack() as undo:
            try:
                listeners = [undo.enter_context(sockets.listen(Address(h, 0))) for h in hosts]
            except OSError as error:
                raise ConfigError(f"cannot listen at {hosts[0]}: {explain(error)}.") from None
            addresses = tuple(sockets.local_address(listener) for listener in listeners)
            unix = None
            if hosts and compiled and config.transport != "tcp":
                name = f"collective-{os.urandom(16).hex()}"
                try:
                    listeners.append(sockets.listen(name))
                    unix = name
                except OSError as error:
                    if config.transport == "shm":
                        raise ConfigError(_cannot_share("its peers", error)) from None
                    _warn_of_tcp("its peers", error)
            undo.pop_all()
        self.endpoint = Endpoint(host, addresses, unix)
        self._acceptor = sockets.Acceptor(listeners, self._admit, tasks)

    def specify(self, spec: MeshSpec) -> None:
        """Name the nodes. Until then, those that dial this one wait."""
        self._spec = spec
        self._specified.set()

    def close(self) -> None:
        self._acceptor.close()

    def can_share_memory(self, peer: int) -> bool:
        theirs = self._spec.endpoints[peer]
        return theirs.host == self.endpoint.host and bool(self.endpoint.unix and theirs.unix)

    async def dial(self, peer: int, seconds: float = math.inf) -> Connection:
        """Connect to a node, or raise DialError. Its kernel and its process get `seconds` each."""
        theirs, unshared = self._spec.endpoints[peer], None
        if theirs.unix and self.can_share_memory(peer):
            try:
                return await self._dial_at(peer, theirs.unix, seconds, seconds)
            except OSError as error:
                if self._config.transport == "shm":
                    self.misconfigured = True
                    raise _failure([error], _cannot_share(f"node {peer}", error)) from None
                unshared = error
        elif theirs.host == self.endpoint.host and self._config.transport != "tcp":
            log.info("using TCP to node %d: one side lacks the C core or a Unix socket", peer)
        errors: dict[Address, OSError] = {}
        for address in theirs.addresses:
            limit = seconds if address == theirs.addresses[-1] else _NEXT_ADDRESS_SECONDS
            try:
                connection = await self._dial_at(peer, address, limit, seconds)
            except OSError as error:
                errors[address] = error
                continue
            if unshared is not None:
                _warn_of_tcp(f"node {peer}", unshared)
            return connection
        reasons = (f"{address}: {explain(error)}" for address, error in errors.items())
        raise _failure(list(errors.values()), "; ".join(reasons))

    async def _dial_at(
        self, peer: int, where: Address | str, to_connect: float, to_answer: float
    ) -> Connection:
        dials_left = _DIALS
        while True:
            began = time.monotonic()
            async with patience(to_connect):
                sock = await sockets.dial(where)
            try:
                with sockets.closed_on_failure(sock):
                    async with patience(to_answer):
                        return await self._introduce(peer, sock)
            except TimeoutError:
                raise DialError(Outcome.STALLED, "its process did not answer") from None
            except ConnectionError:
                if dials_left := dials_left - 1:
                    continue
                if time.monotonic() - began < sockets.STRANGER_SECONDS:
                    raise
                raise DialError(Outcome.STALLED, "the handshake took too long") from None

    async def _introduce(self, peer: int, sock: socket.socket) -> Connection:
        rank = self._spec.node_rank
        context = self._spec.context(rank, peer)
        await handshake.introduce(sock, Purpose.CONNECTION, self._config.token, context, rank)
        if sock.family != socket.AF_UNIX:
            return _tcp_connection(sock)
        return await sharing.offer(sock, self._arena)

    async def _context_for(self, peer: int) -> bytes:
        await self._specified.wait()
        return self._spec.context(peer, self._spec.node_rank)

    async def _admit(self, sock: socket.socket) -> None:
        peer = await handshake.challenge(
            sock, Purpose.CONNECTION, self._config.token, self._context_for
        )
        if peer >= len(self._spec.endpoints) or peer == self._spec.node_rank:
            raise handshake.HandshakeError(f"node {peer} is not one that dials this node")
        try:
            shared = sock.family == socket.AF_UNIX
            connection = (
                await sharing.accept(sock, self._arena) if shared else _tcp_connection(sock)
            )
        except OSError as error:
            # A dialler may give up half-way, as when the other direction's dial has won.
            if not isinstance(error, ConnectionError | sharing.HungUpError):
                log.warning("memory cannot be shared with node %d: %s", peer, explain(error))
            raise
        self._accepted(peer, connection)


def _failure(errors: Sequence[OSError], reason: str) -> DialError:
    refused = all(isinstance(error, ConnectionRefusedError) for error in errors)
    return DialError(Outcome.REFUSED if refused else Outcome.FAILED, reason)


def _cannot_share(peer: str, error: OSError) -> str:
    return f'transport="shm" cannot share memory with {peer}: {explain(error)}'


def _warn_of_tcp(peer: str, error: OSError) -> None:
    log.warning("using TCP, as memory cannot be shared with %s: %s", peer, explain(error))


def _tcp_connection(sock: socket.socket) -> Connection:
    """Within a host nothing can congest, and pacing, as BBR does it, costs a fifth of the speed."""
    with contextlib.suppress(OSError, AttributeError):
        if sock.getsockname()[0] == sock.getpeername()[0]:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
    return Connection(sock)
