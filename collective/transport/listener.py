"""Where a node listens for the other nodes. One port serves all of its epochs."""

import asyncio
import contextlib
import errno
import logging
import os
import socket
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from functools import partial
from typing import Annotated, Any, Protocol

from msgspec import Meta, Struct

from collective.address import Address, as_ip, canonical_host, is_loopback, is_wildcard
from collective.config import Config, port_range
from collective.errors import ConfigError
from collective.limits import limit_met, this_node
from collective.transport import handshake, sockets, streams
from collective.transport.handshake import Proven, Purpose, Terms
from collective.transport.sockets import explain
from collective.transport.waiting import Tasks

log = logging.getLogger("collective.transport")

_NOT_LOCAL = errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT

Addresses = Annotated[tuple[Address, ...], Meta(max_length=64)]
# It takes an authenticated `Socket`, with the node rank of its dialler. A Unix one is no bundle.
Admit = Callable[[Any, int], Awaitable[None]]


class Endpoint(Struct, array_like=True, frozen=True):
    """Where a node listens. It has a `unix` name if it can share memory.

    If it has an `advertised` address, other hosts dial that instead of its `addresses`.
    """

    host: Annotated[str, Meta(max_length=255)]
    addresses: Addresses
    unix: Annotated[str, Meta(pattern=r"\Acollective-[0-9a-f]{32}\Z")] | None
    advertised: Address | None = None

    def __post_init__(self) -> None:
        if not all(as_ip(host) for host, _ in self.addresses):
            raise ValueError("an address is not an IP address")
        for host, port in {*self.addresses, *self.seen_from(None)}:
            if canonical_host(host) is None or not host.isprintable() or not 0 < port < 65536:
                raise ValueError("an address is not a host with a port")

    @property
    def is_hidden(self) -> bool:
        """Whether it listens on loopback alone, so that no other host can dial it."""
        return not self.advertised and all(is_loopback(host) for host, _ in self.addresses)

    def seen_from(self, host: str | None) -> tuple[Address, ...]:
        """Return the addresses that a node on `host` dials."""
        return (self.advertised,) if self.advertised and host != self.host else self.addresses


class Tenant(Protocol):
    """An epoch, or an attempt at one, that takes connections at the listener."""

    def contexts(self, dialler: int) -> dict[bytes, Admit] | None:
        """Return what a node may prove, or None while the epoch's nodes are not known."""

    def exhausted(self, error: OSError) -> None:
        """A connection waits, and a limit of the host keeps it from being accepted."""


class Listener:
    """Listens at `hosts` until its last tenant has left. `tasks` are its handshakes.

    Without the `compiled` core, connections have one stream each and no shared memory.
    """

    def __init__(self, config: Config, host: str, hosts: Sequence[str], *, compiled: bool) -> None:
        self.config, self.tasks, self.closed = config, Tasks(), False
        self._streams = 1 if not compiled else 0 if config.streams == "auto" else config.streams
        self._gatherings = streams.Gatherings()
        self._gathering_tasks = Tasks(self.tasks)
        self._tenants: list[Tenant] = []
        self._changed = asyncio.Event()
        with contextlib.ExitStack() as undo:
            listeners = [undo.enter_context(sock) for sock in _listen_in_range(config, hosts)]
            addresses = tuple(map(_dialled_at, listeners))
            unix = None
            if hosts and compiled and config.transport != "tcp":
                name = f"collective-{os.urandom(16).hex()}"
                try:
                    listeners.append(sockets.listen(name))
                    unix = name
                except OSError as error:
                    if config.transport == "shm":
                        reason = cannot_share("its peers", error)
                        raise ConfigError(f"{this_node(config.node_rank)}: {reason}.") from None
                    warn_of_tcp("its peers", error)
            undo.pop_all()
        self.endpoint = Endpoint(host, addresses, unix, _advertised(config, hosts, addresses))
        self._acceptor = sockets.Acceptor(listeners, self._admit, self.tasks, self._exhausted)

    def add(self, tenant: Tenant) -> None:
        self._tenants.append(tenant)

    def remove(self, tenant: Tenant) -> None:
        if tenant in self._tenants:
            self._tenants.remove(tenant)
            self.review()
        if not self._tenants:
            self.closed = True
            self._acceptor.close()
            self._gathering_tasks.cancel()

    def review(self) -> None:
        """A tenant has learned its nodes, so the diallers that wait may now be recognised."""
        self._changed.set()
        self._changed = asyncio.Event()

    def terms(self, sock: socket.socket, *, one_stream: bool = False) -> Terms:
        """Return what this node asks of a connection, whichever end has dialled."""
        if sock.family == socket.AF_UNIX:
            return Terms(self.config.token)
        return Terms(self.config.token, self.config.encrypt, 1 if one_stream else self._streams)

    async def _admit(self, sock: socket.socket) -> None:
        offered: dict[bytes, Admit] = {}
        contexts = partial(self._contexts, offered)
        proven = await handshake.challenge(sock, Purpose.CONNECTION, self.terms(sock), contexts)
        if streams.count(proven) == 1:
            return await offered[proven.context](proven.socket, proven.rank)
        # It is no stranger now, so its own streams must not crowd it out.
        # A task that is cancelled before it starts runs no code, so a callback cleans up after it.
        undo = contextlib.ExitStack()
        gathering = undo.enter_context(self._gatherings.open(proven))
        task = self._gathering_tasks.spawn(self._gather(proven, gathering))
        return task.add_done_callback(lambda _: undo.close())

    async def _gather(self, proven: Proven, gathering: streams.Gathering) -> None:
        try:
            sock = await gathering.finish()
            with sockets.closed_on_failure(sock):
                await self._still_offered(proven)(sock, proven.rank)
        except OSError as error:
            log.info("dropped a connection while its streams were made: %s", explain(error))

    def _still_offered(self, proven: Proven) -> Admit:
        for tenant in self._tenants:
            if admit := (tenant.contexts(proven.rank) or {}).get(proven.context):
                return admit
        raise ConnectionAbortedError(errno.ECONNABORTED, "Its epoch is over")

    async def _contexts(
        self, offered: dict[bytes, Admit], dialler: int
    ) -> AsyncGenerator[bytes, None]:
        """A dialler may learn of a proposal before this node does, and then has to wait."""
        while True:
            changed, known = self._changed, [each.contexts(dialler) for each in self._tenants]
            for contexts in filter(None, [*known, self._gatherings.contexts()]):
                offered |= contexts
                for context in contexts:
                    yield context
            if None not in known:
                return
            await changed.wait()

    def _exhausted(self, error: OSError) -> None:
        for tenant in list(self._tenants):
            tenant.exhausted(error)


def cannot_share(peer: str, error: OSError) -> str:
    return f'transport="shm" cannot share memory with {peer}: {explain(error)}'


def warn_of_tcp(peer: str, error: OSError) -> None:
    log.warning("using TCP, as memory cannot be shared with %s: %s", peer, explain(error))


def _listen_in_range(config: Config, hosts: Sequence[str]) -> list[socket.socket]:
    """Listen at the first port that is free at all of the hosts."""
    me = this_node(config.node_rank)
    # A port that the kernel has picked at one host is rarely in use at another.
    for port in port_range(config) if config.ports else [0] * 8:
        try:
            return _listen(hosts, port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                where = Address(hosts[0], port) if port and not limit_met(error) else hosts[0]
                raise ConfigError(f"{me} cannot listen at {where}: {explain(error)}.") from None
    raise ConfigError(
        f"{me} cannot listen at {hosts[0]}: every port of ports={config.ports!r} is in use. "
        "Each node on a host needs one, so widen the range."
    )


def _listen(hosts: Sequence[str], port: int) -> list[socket.socket]:
    listeners: list[socket.socket] = []
    with contextlib.ExitStack() as undo:
        for host in hosts:
            try:
                listeners.append(undo.enter_context(sockets.listen(Address(host, port))))
                port = listeners[0].getsockname()[1]
            except OSError as error:
                # A host may lack IPv6.
                if not (":" in host and is_wildcard(host) and error.errno in _NOT_LOCAL):
                    raise
        undo.pop_all()
    return listeners


def _dialled_at(listener: socket.socket) -> Address:
    """Only a node's own host dials a wildcard listener directly."""
    host, port = sockets.local_address(listener)
    return Address(("::1" if ":" in host else "127.0.0.1") if is_wildcard(host) else host, port)


def _advertised(config: Config, hosts: Sequence[str], own: Sequence[Address]) -> Address | None:
    if config.advertise is None or not own:
        return None
    if all(map(is_loopback, hosts)) and not is_loopback(config.advertise):
        log.info("advertise=%r is not used, as this job stays on loopback", config.advertise)
        return None
    return Address(config.advertise, own[0].port)
