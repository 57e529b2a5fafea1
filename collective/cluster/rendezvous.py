"""From the options to a full mesh of connections, for each epoch of a job."""

import asyncio
import contextlib
import dataclasses
import itertools
import os
import socket
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from collective.cluster.launch.bootstrap import BootstrapStore, as_guest, as_host, write_notice
from collective.cluster.orchestrator import messages
from collective.cluster.orchestrator.link import Link
from collective.cluster.orchestrator.messages import Member
from collective.cluster.orchestrator.seeker import Seeker
from collective.config import Config, entry_timeout
from collective.errors import (
    ClosedError,
    CollectiveError,
    CollectiveTimeoutError,
    ConfigError,
    PeerLostError,
    UsageError,
    name_all,
)
from collective.transport import hosts
from collective.transport.connection import Connection
from collective.transport.mesh import Mesh, Plan
from collective.transport.waiting import Tasks, patience, until

__all__ = ["Formation", "Member", "Rendezvous"]

# For the orchestrator to confirm that this node gives up waiting, and that it has left.
_WITHDRAW_SECONDS = 1.0
_LEAVE_SECONDS = 0.5
# The least time allowed for making the connections, however short `peer_timeout` is.
_FIRST_MESH_SECONDS = 10.0
_LATER_MESH_SECONDS = 2.0


@dataclass
class Formation:
    """An epoch. `members` and `connections` go by node rank.

    `connections` holds only the new connections, which the receiver owns. Each replaces any earlier
    one to that member, and a member without an entry keeps the one that it has.
    """

    epoch: int
    members: tuple[Member, ...]
    node_rank: int
    connections: dict[int, Connection]
    key: str  # the same on all nodes, and unique to this run and epoch


class _LateError(Exception):
    """A deadline passed. `absent` holds node ranks at start-up, and later members' ids."""

    def __init__(self, absent: Sequence[int] = (), why: str = "") -> None:
        self.absent, self.why = absent, why


class Rendezvous:
    """One node's dealings with the orchestrator. Use it on one loop, and always `close` it.

    `arena` is lent to shared-memory peers and never closed here. `report` is called on the loop
    when somebody asks for the job's status, and returns plain data. With a `bootstrap`, the
    address and the token come from there.

    `probe` is given a member's id, which is never reused within a job, and says whether this node's
    connection to that member can be kept. It returns False at once if there is none, True once the
    connection has answered a ping, and False if it ends first. It may wait for ever, and may be
    cancelled.
    """

    def __init__(
        self,
        config: Config,
        *,
        arena: int | None,
        compiled: bool,
        report: Callable[[], Any],
        probe: Callable[[int], Awaitable[bool]],
        bootstrap: BootstrapStore | None = None,
    ) -> None:
        self._config = config
        self._bootstrap = bootstrap
        self._arena = arena
        self._compiled = compiled
        self._report = report
        self._probe = probe
        self._host = hosts.host_identity()
        self._seeker = Seeker(config)
        self._tasks = Tasks()
        self._tickets = itertools.count()
        self._link: Link | None = None
        self._mesh: Mesh | None = None
        self._epoch = -1
        self._members: tuple[Member, ...] = ()
        self._orchestrator_id: int | None = None  # the member in whose process it lives
        self._closed = False

    @property
    def address(self) -> str | None:
        """The coordinator address. Where this node hosts it, port 0 gives way to the bound one."""
        return self._seeker.address

    async def host(self) -> str:
        """Host the orchestrator ahead of `enter`, so that its address can be published."""
        return await self._seeker.host()

    async def enter(self, devices: Sequence[str]) -> Formation:
        """Start the job, or with `join` enter it at its next reform.

        A failure or a cancellation gives up this node's place, and its ports, at once.
        """
        if self._config.transport == "shm" and not self._compiled:
            raise ConfigError(
                'transport="shm" needs the compiled core, which this installation lacks. '
                'Install with a C compiler present, or use transport="auto".'
            )
        deadline = asyncio.get_running_loop().time() + entry_timeout(self._config)
        try:
            if self._bootstrap is not None and self._config.num_nodes > 1:
                return await self._enter_through(self._bootstrap, devices, deadline)
            return await self._enter(devices, deadline)
        except BaseException:
            self._stop()
            raise

    def suspect(self, node_rank: int, *, unreachable: bool = False) -> None:
        """This node has lost that one in the current epoch.

        `unreachable` says that their connection died or went silent. The two will then never both
        be in the next epoch, so a connection that the peer closed in order to reform must not be
        reported.
        """
        if self._link is not None:
            accused = self._members[node_rank].id
            self._link.send(["suspect", self._epoch, accused, unreachable])
            if unreachable and accused == self._orchestrator_id:
                self._link.doubt()

    async def reform(self, devices: Sequence[str], min_nodes: int, timeout: float) -> Formation:
        """The next epoch. After a time-out or a cancellation this node may ask again."""
        link = self._entered()
        if self._mesh is not None:
            raise UsageError("reform: this node is already waiting in reform().")
        deadline = asyncio.get_running_loop().time() + timeout
        try:
            return await self._form(link, devices, min_nodes, deadline)
        except _LateError as late:
            ranks = [rank for node in late.absent for rank in self._ranks(node)]
            if not late.why:
                ranks = list(self._ranks(self._orchestrator_id))
            why = late.why or f"the orchestrator at {self.address} did not answer"
            if why.startswith("had "):
                why = f"{name_all(ranks) if ranks else 'a joiner'} {why}"
            elif ranks:
                why += f" (missing: {name_all(ranks)})"
            raise CollectiveTimeoutError(f"reform: after {timeout:g} s, {why}.", ranks) from None

    async def joiners(self, group: int, count: int) -> int:
        """How many nodes waited when a group's `count`-th question of this epoch was first put."""
        return int((await self._entered().call("joiners", self._epoch, group, count))[0])

    async def store(self, op: str, *args: Any) -> Any:
        """Requests are applied in the order in which their coroutines start."""
        link = self._entered()
        match op, args:
            case "set", (str(key), bytes() | bytearray() | memoryview() as value):
                await link.call(op, key, attachment=bytes(value))
                return None
            case "get", (str(key),):
                return (await link.call(op, key))[1]
            case ("add", (str(), int())) | ("delete", (str(),)):
                return (await link.call(op, *args))[0]
            case "check" | "wait", (Iterable() as given,) if not isinstance(given, str):
                keys = list(given)
                if all(isinstance(key, str) for key in keys):
                    return (await link.call(op, keys))[0]
        raise UsageError(f"store.{op}: keys are strings, and an amount is an integer.")

    async def close(self) -> None:
        """Leave the job. Cancelling cuts the waiting short, and still frees every socket."""
        first, self._closed = not self._closed, True
        orchestrator = self._seeker.orchestrator
        try:
            if first and self._link is not None and self._members:
                # Once this is acknowledged, the node rank is free for this program's next run.
                with contextlib.suppress(CollectiveError, TimeoutError):
                    async with patience(_LEAVE_SECONDS):
                        await self._link.call("leave")
                self._link.close(ClosedError("this node has closed."))
                if orchestrator is not None:
                    await orchestrator.linger()
        finally:
            self._stop()
        await self._tasks.close()
        if orchestrator is not None:
            await orchestrator.close()

    def _stop(self) -> None:
        self._closed = True
        if self._seeker.orchestrator is not None:
            self._seeker.orchestrator.stop()
        if self._link is not None:
            self._link.close(ClosedError("this node has closed."))
        if self._mesh is not None:
            self._mesh.close()
        self._tasks.cancel()

    def _entered(self) -> Link:
        if self._closed or self._link is None or not self._members:
            raise ClosedError("this node is not in a job.")
        self._link.check()
        return self._link

    def _ranks(self, node: int | None) -> range:
        first = 0
        for member in self._members:
            if member.id == node:
                return range(first, first + len(member.devices))
            first += len(member.devices)
        return range(0)

    async def _enter_through(
        self, bootstrap: BootstrapStore, devices: Sequence[str], deadline: float
    ) -> Formation:
        given = self._config
        try:
            async with until(deadline):
                self._config = await (as_guest if given.node_rank else as_host)(given, bootstrap)
        except TimeoutError:
            raise CollectiveTimeoutError(
                f"job {given.job!r}: after {entry_timeout(given):g} s, node 0 had not arrived at "
                f"{bootstrap.name}. Check that it is running, or raise connect_timeout.",
                [0],
            ) from None
        self._seeker = Seeker(self._config)
        if given.node_rank:
            return await self._enter(devices, deadline)
        notice = write_notice(await self.host(), None if given.token else self._config.token)
        entering = asyncio.create_task(self._enter(devices, deadline))
        showing = asyncio.create_task(bootstrap.show(notice))
        try:
            await asyncio.wait([entering, showing], return_when=asyncio.FIRST_COMPLETED)
            if not entering.done():
                showing.result()
            return await entering
        finally:
            entering.cancel()
            showing.cancel()
            await asyncio.gather(entering, showing, return_exceptions=True)

    async def _enter(self, devices: Sequence[str], deadline: float) -> Formation:
        config = self._config
        profile = messages.Profile(
            config.job,
            config.num_nodes,
            config.node_rank,
            config.join,
            {name: getattr(config, name) for name in messages.AGREED_OPTIONS},
            self._host,
            socket.gethostname(),
            os.getpid(),
            self._compiled,
        )
        late = _LateError()
        while True:
            try:
                async with until(deadline):
                    link = await self._connect()
            except TimeoutError:
                raise self._entry_timed_out(late) from None
            link.send(["arrive", dataclasses.asdict(profile)])
            try:
                return await self._form(link, devices, 1, deadline)
            except _LateError as error:
                self._seeker.obstacle = "it went silent"
                raise self._entry_timed_out(error) from None
            except PeerLostError:
                # The orchestrator of a run that is ending goes away, and the next run's comes.
                if not link.vanished or link.waitlisted or self._orchestrator_id is not None:
                    raise
                late = _LateError(*link.missing) if link.missing else _LateError()
                await self._seeker.pause()

    async def _connect(self) -> Link:
        """Connects in a task of this object's, so that `close` ends the wait."""
        links: list[Link] = []
        failures: list[CollectiveError] = []

        async def connect() -> None:
            try:
                channel = await self._seeker.connect()
            except CollectiveError as error:
                return failures.append(error)
            where = f"at {self.address}" if self.address else "in this process"
            self._link = Link(channel, where, self._config.peer_timeout, self._report)
            links.append(self._link)

        if not self._closed:
            await asyncio.wait([task := self._tasks.spawn(connect())])
            if not task.cancelled():
                task.result()
        if not links:
            raise failures[0] if failures else ClosedError("this node has closed.")
        return links[0]

    def _entry_timed_out(self, late: _LateError) -> CollectiveTimeoutError:
        config, absent, why = self._config, late.absent, late.why
        if absent:
            why = f"{name_all(absent, 'node')} of {config.num_nodes} {why}"
        elif not why:
            why = f"no orchestrator answered ({self._seeker.obstacle})"
            if not config.join and config.node_rank != 0:
                absent, why = [0], f"{why}, so node 0 had not arrived to host it"
        return CollectiveTimeoutError(
            f"job {config.job!r} at {self.address}: after {entry_timeout(config):g} s, {why}. "
            "Check that every node runs with this address and job, or raise connect_timeout.",
            absent,
        )

    async def _form(
        self, link: Link, devices: Sequence[str], min_nodes: int, deadline: float
    ) -> Formation:
        config = self._config
        starting = not self._members and not config.join
        seconds = max(config.peer_timeout, _FIRST_MESH_SECONDS if starting else _LATER_MESH_SECONDS)
        while True:
            ticket = next(self._tickets)
            self._mesh = mesh = Mesh(
                config,
                self._host,
                self._seeker.connection_hosts,
                arena=self._arena,
                compiled=self._compiled,
                probe=self._probe,
                tasks=self._tasks,
            )
            attempt = Tasks(self._tasks)
            ask = messages.Ask(ticket, tuple(devices), min_nodes, seconds, mesh.endpoint)
            try:
                link.send(["ask", *messages.write_ask(ask)])
                if formation := await self._follow(link, ticket, mesh, attempt, deadline):
                    return formation
            except asyncio.CancelledError:
                if self._members:
                    link.send(["withdraw", ticket])
                raise
            finally:
                attempt.cancel()
                mesh.close()
                self._mesh = None

    async def _follow(
        self, link: Link, ticket: int, mesh: Mesh, attempt: Tasks, deadline: float
    ) -> Formation | None:
        """See one ask through. Returns None if it is recalled."""
        formation = host_id = None
        withdrawn = False
        while True:
            try:
                async with patience(_WITHDRAW_SECONDS) if withdrawn else until(deadline):
                    decision = await link.decision(ticket)
            except TimeoutError:
                if withdrawn:
                    raise _LateError from None
                # A commit may be on its way, so the orchestrator has the last word.
                link.send(["withdraw", ticket])
                withdrawn = True
                continue
            match decision:
                case ["propose", epoch, key, node_rank, seconds, host_id, roster] if not formation:
                    members, endpoints = zip(*roster, strict=True)
                    formation = Formation(epoch, members, node_rank, {}, key)
                    plan = Plan(key, node_rank, endpoints, [member.id for member in members])
                    if not self._members and host_id is not None:
                        self._orchestrator_id = host_id
                        rank = [member.id for member in members].index(host_id)
                        link.hosted_by(f"node {rank}", range(rank, rank + 1))
                    attempt.spawn(self._build(link, ticket, mesh, plan, members, seconds))
                case ["commit"] if formation and not self._closed:
                    formation.connections = mesh.take()
                    self._adopt(link, formation, host_id)
                    return formation
                case ["recall"] if not withdrawn:
                    return None
                case ["absent", absent, why]:
                    raise _LateError(absent, why)

    async def _build(
        self,
        link: Link,
        ticket: int,
        mesh: Mesh,
        plan: Plan,
        members: Sequence[Member],
        seconds: float,
    ) -> None:
        failures = {members[n].id: why for n, why in (await mesh.build(plan, seconds)).items()}
        if self._orchestrator_id in failures:
            link.doubt()
        link.send(
            ["failed", ticket, failures, mesh.misconfigured] if failures else ["ready", ticket]
        )

    def _adopt(self, link: Link, formation: Formation, host_id: int | None) -> None:
        self._epoch, self._members = formation.epoch, formation.members
        self._orchestrator_id = host_id
        link.own_ranks = self._ranks(formation.members[formation.node_rank].id)
        link.hosted_by(None)
        for node_rank, member in enumerate(formation.members):
            if member.id == host_id:
                ranks = self._ranks(host_id)
                name = (
                    f"node {node_rank} ({name_all(ranks)}, pid {member.pid} on {member.hostname})"
                )
                link.hosted_by(name, ranks)
