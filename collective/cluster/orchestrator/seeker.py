"""How a node comes by an orchestrator: it hosts one, or dials until one answers."""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import Callable
from typing import TypeVar

from collective.address import Address, is_loopback
from collective.cluster.orchestrator import locate
from collective.cluster.orchestrator.caller import Caller
from collective.cluster.orchestrator.locate import (
    ExhaustedError,
    SilentError,
    Site,
    UnreachableError,
)
from collective.cluster.orchestrator.server import Orchestrator
from collective.config import Config
from collective.errors import ConfigError
from collective.transport import sockets
from collective.transport.channel import Channel, SocketChannel
from collective.transport.waiting import Tasks

log = logging.getLogger("collective.orchestrator")

C = TypeVar("C", bound=Caller)
Report = Callable[[bytes], object]


class Seeker:
    """Whoever makes one closes its `orchestrator`, if it has come to host one.

    `connection_hosts` says where this node listens for the other nodes, and `obstacle` why the
    latest try failed. A hosted orchestrator is `embedded` if it shares its process with a node.
    The orchestrator `is_remote` if it is on another host, a `round_trip` of so many seconds away.
    """

    def __init__(self, config: Config, *, embedded: bool = True) -> None:
        self.orchestrator: Orchestrator | None = None
        self.address = config.address
        self.connection_hosts: list[str] = []
        self.obstacle = "no answer"
        self.is_remote = False
        self.round_trip = 0.0
        self._config = config
        self._embedded = embedded
        self._site: Site | None = None
        self._pause = 0.002
        self._silences = 0
        # Once a node is in a job, it begins no orchestrator for the sake of a further session.
        self.has_settled = False

    async def host(self) -> Orchestrator:
        """Host the orchestrator now. Afterwards `address` has the port that was bound."""
        while self.orchestrator is None:
            try:
                self._host(await Site.find(self._config), insist=True)
            except ExhaustedError as error:
                raise self._exhausted("listen", error) from None
            except UnreachableError as error:
                raise ConfigError(f"cannot listen at {self.address}: {error}.") from None
        return self.orchestrator

    async def connect(self, make: Callable[..., C], report: Report, tasks: Tasks) -> C:
        """Keep trying until there is a connection, so the caller sets the deadline.

        `make` takes the arguments of a `Caller`, which redials in `tasks`.
        """
        channel = await self._find()
        where = f"at {self.address}" if self.address else "in this process"
        site = self._site if self.orchestrator is None else None
        return make(channel, where, self._config.peer_timeout, report, site, tasks)

    async def _find(self) -> Channel:
        if self.address is None and self.orchestrator is None:
            self.orchestrator = Orchestrator(self._config, [], embedded=True)
        blocked, told = 0.0, ""
        while self.orchestrator is None:
            try:
                if channel := await self._try():
                    return channel
            except ExhaustedError as error:
                raise self._exhausted("reach the orchestrator", error) from None
            except UnreachableError as error:
                self._silences += (is_silent := isinstance(error, SilentError))
                if str(error) != told:
                    level = logging.WARNING if is_silent else logging.INFO
                    log.log(level, "waiting for the orchestrator at %s: %s", self.address, error)
                self.obstacle = told = str(error)
                blocked = blocked + self._pause if error.verdict else 0.0
                # An orchestrator that is closing looks the same, but only for a moment.
                if error.verdict and blocked > locate.FOREIGN_SECONDS:
                    raise error.verdict from None
                await self.pause()
        return self.orchestrator.attach()

    async def pause(self) -> None:
        await asyncio.sleep(self._pause)
        self._pause = min(self._pause * 1.3, 0.25)

    async def _try(self) -> Channel | None:
        config = self._config
        site = self._site = await Site.find(config)
        is_first = not config.join and config.node_rank in (0, None) and not self.has_settled
        may_host = config.serve or (config.serve is None and is_first)
        if site.address.port == 0 and (config.num_nodes > 1 or not may_host):
            raise ConfigError(f"address {site.address} has port 0, where nodes cannot meet.")
        occupied = None
        if may_host:
            try:
                if self._host(site, insist=bool(config.serve)):
                    return None
            except ExhaustedError:
                raise
            except UnreachableError as error:
                occupied = error
        try:
            # Each try waits longer, since it stays in the backlog of a host that is stalled.
            sock = await site.dial(site.greeting_seconds * 2**self._silences, self._accepted)
        except (SilentError, ExhaustedError):
            raise
        except UnreachableError as error:
            raise (error if error.verdict else occupied or error) from None
        own, self.round_trip = sockets.local_address(sock).host, sockets.round_trip(sock)
        self.connection_hosts = site.connection_hosts([own])
        with contextlib.suppress(OSError):
            self.is_remote = not is_loopback(own) and sock.getsockname()[0] != sock.getpeername()[0]
        return SocketChannel(sock)

    def _accepted(self) -> None:
        self.obstacle = locate.SILENT

    def _exhausted(self, action: str, limit: ExhaustedError) -> ConfigError:
        rank = self._config.node_rank
        role = "this node" if rank is None else f"node {rank}"
        who = f"{role if self._embedded else '`collective serve`'}"
        who += f" (pid {os.getpid()} on {socket.gethostname()})"
        text = f"{who} cannot {action} at {self.address}: {limit}."
        return ConfigError(text, () if rank is None else [rank])

    def _host(self, site: Site, insist: bool) -> bool:
        if listeners := site.listen(insist):
            bound = [sockets.local_address(listener) for listener in listeners]
            self.address = str(Address(site.address.host, bound[0].port))
            self.connection_hosts = site.connection_hosts([address.host for address in bound])
            self.orchestrator = Orchestrator(self._config, listeners, embedded=self._embedded)
            if self._embedded:
                log.info("hosting the orchestrator at %s", ", ".join(map(str, bound)))
        return bool(listeners)
