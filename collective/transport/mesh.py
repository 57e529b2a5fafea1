"""One attempt at a connection from this node to every other, keeping those that still answer.

The two ends of a pair probe their old connection separately, and may judge it differently. Only the
dialler's judgement makes a new one. The listener accepts that until the epoch is committed, even if
it has already reported that it is ready, and records it before the dialler can learn that it
succeeded. A commit needs the dialler's report, so it finds both ends with the same connection. If
only the listener has lost the old one, nobody dials, and the listener reports a failure.
"""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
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
# After one connection fails, the others have this long to show whether they fail too.
_GATHER_SECONDS = 0.25
# A listener hangs up on a dialler that stalls. That is no fault of the path, so it dials again.
_DIALS = 3


class Endpoint(Struct, array_like=True, frozen=True):
    """Where a node listens during one attempt. It has a `unix` name if it can share memory."""

    host: Annotated[str, Meta(max_length=255)]
    addresses: Annotated[tuple[Address, ...], Meta(max_length=64)]
    unix: Annotated[str, Meta(pattern=r"\Acollective-[0-9a-f]{32}\Z")] | None

    def __post_init__(self) -> None:
        for host, port in self.addresses:
            if as_ip(host) is None or not host.isprintable() or not 0 < port < 65536:
                raise ValueError("an address is not an IP address with a port")


@dataclass(frozen=True)
class MeshSpec:
    """The nodes to connect, by node rank. `key` is unique to this run, epoch and attempt."""

    key: str
    node_rank: int
    endpoints: Sequence[Endpoint]
    ids: Sequence[int]

    def dials(self, a: int, b: int) -> bool:
        """Say whether `a` dials `b`. The lower rank dials, unless only it can be reached."""
        hidden_a, hidden_b = (
            all(is_loopback(address.host) for address in self.endpoints[n].addresses)
            for n in (a, b)
        )
        return a < b if hidden_a == hidden_b else hidden_a

    def context(self, dialler: int, listener: int) -> bytes:
        return f"{self.key} {dialler} {listener}".encode(errors="replace")


class Mesh:
    """Listens at `hosts` from the start, and owns its new connections until `take`.

    `arena` is shared with peers and never closed here. `probe` says whether the connection to the
    node with an id can be kept. The mesh is `misconfigured` if transport="shm" was asked for and
    could not be set up. Closing it cancels its `tasks`.
    """

    def __init__(
        self,
        config: Config,
        host: str,
        hosts: Sequence[str],
        tasks: Tasks,
        *,
        arena: int | None,
        compiled: bool,
        probe: Callable[[int], Awaitable[bool]],
    ) -> None:
        self.misconfigured = self.closed = False
        self.tasks = Tasks(tasks)
        self._config = config
        self._arena = arena
        self._probe = probe
        self._connected: set[int] = set()
        self._connections: dict[int, Connection] = {}
        self._failures: dict[int, str] = {}
        self._specified = asyncio.Event()
        self._progress = asyncio.Event()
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
                    self._do_without_shared_memory("its peers", error)
            undo.pop_all()
        self.endpoint = Endpoint(host, addresses, unix)
        self._acceptor = sockets.Acceptor(listeners, self._admit, self.tasks)

    async def build(self, spec: MeshSpec, seconds: float) -> dict[int, str]:
        """Keep or make a connection to each peer. Return why any failed, by the peer's id."""
        self._spec = spec
        self._specified.set()
        peers = [n for n in range(len(spec.endpoints)) if n != spec.node_rank]
        for peer in peers:
            self.tasks.spawn(self._connect(peer))
        try:
            async with patience(seconds):
                while len(self._connected) < len(peers) and not self._failures:
                    await self._progress.wait()
                    self._progress.clear()
        except TimeoutError:
            silent = f"no connection was made within {seconds:g} s"
            return {spec.ids[peer]: silent for peer in peers if peer not in self._connected}
        if self._failures:
            await asyncio.sleep(_GATHER_SECONDS)
        return dict(self._failures)

    def take(self) -> dict[int, Connection]:
        """Hand the new connections' sockets and descriptors to the caller."""
        connections, self._connections = self._connections, {}
        return dict(sorted(connections.items()))

    def close(self) -> None:
        self.closed = True
        self._acceptor.close()
        self.tasks.cancel()
        for connection in self.take().values():
            discard(connection)

    def _add(self, peer: int, connection: Connection) -> None:
        # A peer dials again only when it has given up its earlier connection.
        if peer in self._connections:
            discard(self._connections[peer])
        self._connections[peer] = connection
        self._connected.add(peer)
        self._progress.set()

    async def _connect(self, peer: int) -> None:
        if await self._probe(self._spec.ids[peer]):
            self._connected.add(peer)
            self._progress.set()
        elif self._spec.dials(self._spec.node_rank, peer):
            await self._dial(peer)

    def _do_without_shared_memory(self, peer: str, error: OSError) -> None:
        if self._config.transport == "shm":
            self.misconfigured = True
            raise ConfigError(
                f'transport="shm" cannot share memory with {peer}: {explain(error)}'
            ) from None
        log.warning("using TCP, as memory cannot be shared with %s: %s", peer, explain(error))

    async def _dial(self, peer: int) -> None:
        theirs = self._spec.endpoints[peer]
        reasons = []
        near = theirs.host == self.endpoint.host and self._config.transport != "tcp"
        try:
            if near and self.endpoint.unix and theirs.unix:
                try:
                    return await self._dial_at(peer, theirs.unix)
                except OSError as error:
                    self._do_without_shared_memory(f"node {peer}", error)
            elif near:
                log.info("using TCP to node %d: one side lacks the C core or a Unix socket", peer)
            for address in theirs.addresses:
                try:
                    return await self._dial_at(peer, address, hurry=address != theirs.addresses[-1])
                except OSError as error:
                    reasons.append(f"{address}: {explain(error)}")
        except ConfigError as error:
            reasons.append(str(error))
        self._failures[self._spec.ids[peer]] = "; ".join(reasons)
        self._progress.set()

    async def _dial_at(self, peer: int, where: Address | str, hurry: bool = False) -> None:
        rank, token = self._spec.node_rank, self._config.token
        context = self._spec.context(rank, peer)
        for dials_left in reversed(range(_DIALS)):
            async with patience(_NEXT_ADDRESS_SECONDS if hurry else float("inf")):
                sock = await sockets.dial(where)
            try:
                with sockets.closed_on_failure(sock):
                    await handshake.introduce(sock, Purpose.CONNECTION, token, context, rank)
                    if sock.family != socket.AF_UNIX:
                        return self._add(peer, _tcp_connection(sock))
                    return self._add(peer, await sharing.offer(sock, self._arena))
            except ConnectionError:
                if not dials_left:
                    raise

    async def _context_for(self, peer: int) -> bytes:
        await self._specified.wait()
        return self._spec.context(peer, self._spec.node_rank)

    async def _admit(self, sock: socket.socket) -> None:
        peer = await handshake.challenge(
            sock, Purpose.CONNECTION, self._config.token, self._context_for
        )
        spec = self._spec
        if peer >= len(spec.endpoints) or not spec.dials(peer, spec.node_rank):
            raise handshake.HandshakeError(f"node {peer} is not one that dials this node")
        if sock.family != socket.AF_UNIX:
            return self._add(peer, _tcp_connection(sock))
        try:
            self._add(peer, await sharing.accept(sock, self._arena))
        except OSError as error:
            log.warning("memory cannot be shared with node %d: %s", peer, explain(error))
            raise


def discard(connection: Connection) -> None:
    connection.socket.close()
    for fd in (connection.rings, connection.arena):
        if fd is not None:
            os.close(fd)


def _tcp_connection(sock: socket.socket) -> Connection:
    """Within a host nothing can congest, and pacing, as BBR does it, costs a fifth of the speed."""
    with contextlib.suppress(OSError, AttributeError):
        if sock.getsockname()[0] == sock.getpeername()[0]:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
    return Connection(sock)
