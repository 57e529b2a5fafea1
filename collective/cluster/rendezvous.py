"""A node's place in a job, from entering to leaving, and its requests to the orchestrator."""

import asyncio
import contextlib
import functools
import itertools
import os
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from collective.cluster.formation import Formation, LateError, form_epoch
from collective.cluster.launch.bootstrap import BootstrapStore, as_guest, as_host, write_notice
from collective.cluster.orchestrator import messages
from collective.cluster.orchestrator.client import OrchestratorClient
from collective.cluster.orchestrator.messages import Delay
from collective.cluster.orchestrator.participation import Participation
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
from collective.transport.codec import ProtocolError, decode
from collective.transport.listener import Listener
from collective.transport.mesh import Mesh, Probe
from collective.transport.waiting import Deadline, Tasks, patience

# The orchestrator has this long to confirm that this node has left.
_LEAVE_SECONDS = 0.5
# It has this long to say whom this node waits for.
_ANSWER_SECONDS = 1.0
# Making the connections is allowed at least this long, however short `peer_timeout` is.
_FIRST_MESH_SECONDS = 10.0
_LATER_MESH_SECONDS = 2.0


class Rendezvous:
    """One node's dealings with the orchestrator. Use it on one loop, and always `close` it.

    `arena` is shared with shared-memory peers and never closed here. `report` is called on the loop
    with the question of whoever asks for the job's status, and returns plain data. With a
    `bootstrap`, the address and the token come from there. `now` is the clock of the deadlines.

    `probe` says whether this node's connection to a member can be kept. No id of a member is reused
    within a job.
    """

    def __init__(
        self,
        config: Config,
        *,
        arena: int | None,
        compiled: bool,
        report: Callable[[bytes], Any],
        probe: Callable[[Probe], Awaitable[bool]],
        bootstrap: BootstrapStore | None = None,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self._config, self._now = config, now
        self._bootstrap = bootstrap
        self._compiled = compiled
        self._report = report
        self._host = hosts.host_identity()
        self._seeker = Seeker(config)
        self._tasks = Tasks()
        self._new_mesh = functools.partial(Mesh, arena=arena, probe=probe)
        self._listener: Listener | None = None
        self._tickets = itertools.count()
        self._client: OrchestratorClient | None = None
        # These are the open ask's mesh, and the tasks of the last one that came to nothing.
        self._mesh: Mesh | None = None
        self._abandoned = Tasks()
        self._used: set[int] = set()
        # An accusation that is not urgent waits here until this node asks for the next epoch.
        self._accusations: list[messages.Suspect | messages.Departed] = []
        self._closed = False

    @property
    def address(self) -> str | None:
        """The coordinator address. Where this node hosts it, port 0 gives way to the bound one."""
        return self._seeker.address

    @property
    def has_token(self) -> bool:
        """Whether all who reach this node's orchestrator have proved that they hold a token."""
        return self._config.token is not None

    @property
    def roster(self) -> messages.Roster | None:
        """The roster of this node's epoch, once it is in one. It outlasts the orchestrator."""
        return self._client.roster if self._client else None

    @property
    def store_loss(self) -> str:
        """A sentence that says that the store has lost its keys, if it has."""
        return self._client.store_loss if self._client else ""

    async def status(self, question: bytes) -> bytes:
        """Return the encoded reply to `Status`, or raise a CollectiveError that says why none came.

        The caller sets the deadline. Asking never changes how this node judges the orchestrator.
        """
        if self._client is not None:
            return (await self._client.call(messages.Status(), question, watched=False))[1]
        if self._bootstrap is not None and self.address is None:
            raise PeerLostError(f"node 0 has not arrived at {self._bootstrap.name}.")
        raise PeerLostError(f"no orchestrator answers at {self.address}: {self._seeker.obstacle}.")

    async def host(self) -> str:
        """Host the orchestrator ahead of `enter`, so that its address can be published."""
        await self._seeker.host()
        return str(self.address)

    async def enter(self, devices: Sequence[str]) -> Formation:
        """Start the job, or with `join` enter it at its next reform.

        A failure or a cancellation gives up this node's place, and its ports, at once.
        """
        if self._config.transport == "shm" and not self._compiled:
            raise ConfigError(
                'transport="shm" needs the compiled core, which this installation lacks. '
                'Install with a C compiler present, or use transport="auto".'
            )
        deadline = Deadline(entry_timeout(self._config), self._now)
        try:
            if self._bootstrap is not None and self._config.num_nodes > 1:
                return await self._enter_through(self._bootstrap, devices, deadline)
            return await self._enter(devices, deadline)
        except BaseException:
            self._stop()
            raise

    def suspect(
        self,
        node_rank: int,
        *,
        unreachable: bool = False,
        refused: bool = False,
        closed: bool = False,
    ) -> None:
        """Tell the orchestrator that this node has lost that one in the current epoch.

        `unreachable` says that their connection died or went silent. The two will then never both
        be in the next epoch, so a connection that the peer closed in order to reform must not be
        reported. `refused` says instead that it looks dead, which the orchestrator then checks,
        and `closed` that its kernel ended their connection.
        """
        if (client := self._client) and client.roster:
            accused, epoch = client.roster.members[node_rank], client.roster.epoch
            if unreachable and not refused:
                client.doubt([accused.id])
            if client.is_cut_off and accused.host != self._host and not refused:
                return
            self._accusations.append(
                messages.Suspect(epoch, accused.id, unreachable, refused, closed)
            )
            if unreachable or refused or self._mesh is not None:
                self._accuse(client)

    def cut_off(self) -> None:
        """This node's host has lost the network. If the orchestrator is beyond it, accuse nobody.

        Once the network was back, a node that had done no wrong could be evicted for this one.
        """
        if self._client is not None and self._seeker.is_remote:
            self._client.is_cut_off = True

    def departed(self, node_rank: int) -> None:
        """That node has closed, perhaps while it could not reach the orchestrator to say so."""
        if (client := self._client) and client.roster:
            self._accusations.append(messages.Departed(client.roster.members[node_rank].id))
            if self._mesh is not None:
                self._accuse(client)

    def doubt(self, node_rank: int) -> None:
        """Some node has lost that one. If it hosts the orchestrator, stop waiting long for that."""
        if (client := self._client) and client.roster:
            client.doubt([client.roster.members[node_rank].id])

    async def reform(self, devices: Sequence[str], min_nodes: int, timeout: float) -> Formation:
        """Return the next epoch. After a time-out or a cancellation this node may ask again."""
        client, _ = self._entered()
        if self._mesh is not None:
            raise UsageError("reform: this node is already waiting in reform().")
        deadline = Deadline(timeout, self._now)
        try:
            return await self._form(client, devices, min_nodes, deadline)
        except LateError as late:
            why, ranks = self._late_to_reform(late.absent)
        raise CollectiveTimeoutError(f"reform: after {timeout:g} s, {why}.", ranks)

    async def awaited(self) -> str:
        """Return whom `enter` or `reform` is waiting for, in the words of its time-out."""
        absent = await self._absent()
        if self.roster is not None:
            return self._late_to_reform(absent)[0]
        if self._bootstrap is not None and self.address is None:
            return f"node 0 had not arrived at {self._bootstrap.name}"
        obstacle = "it went silent" if self._mesh else self._seeker.obstacle
        return f"at {self.address}, {self._late_to_enter(absent, obstacle)[0]}"

    async def shortage(self) -> str:
        """Return the same words if only `min_nodes` keeps `reform` waiting, and else none."""
        absent, roster = await self._absent(), self.roster
        if not (absent and roster and absent.delay is Delay.TOO_FEW):
            return ""
        is_short = len(roster.members) - len(absent.nodes) < absent.min_nodes
        return self._late_to_reform(absent)[0] if is_short else ""

    async def request(self, op: str, *args: Any) -> Any:
        """Do what `Caller.request` does."""
        client, _ = self._entered()
        return await client.request(op, *args)

    async def participate(self, report: Callable[[bytes], object], tasks: Tasks) -> Participation:
        """Open a second session, for topics and queues, which no epoch has a bearing on."""
        self._seeker.has_settled = True
        while True:
            self._entered()
            with contextlib.suppress(TimeoutError):
                async with patience(self._config.peer_timeout):
                    return await self._seeker.connect(Participation, report, tasks)

    async def close(self) -> None:
        """Leave the job. Cancelling cuts the waiting short, and still frees every socket."""
        first, self._closed = not self._closed, True
        client, orchestrator, mesh = self._client, self._seeker.orchestrator, self._mesh
        try:
            # A commit that is on its way must not take this node into another epoch.
            if mesh is not None:
                mesh.close()
            if first and client and client.roster:
                # Once this is acknowledged, the node rank is free for this program's next run.
                with contextlib.suppress(CollectiveError, TimeoutError):
                    async with patience(_LEAVE_SECONDS):
                        await client.call(messages.Leave())
                client.close(ClosedError("this node has closed."))
                if orchestrator is not None:
                    await orchestrator.linger()
        finally:
            self._stop()
        await self._tasks.close()
        await (self._abandoned if mesh is None else mesh.tasks).close()
        if self._listener is not None and self._listener.closed:
            await self._listener.tasks.close()
        if orchestrator is not None:
            await orchestrator.aclose()

    async def _absent(self) -> messages.Absent | None:
        if self._client is not None and self._mesh is not None:
            with contextlib.suppress(CollectiveError, TimeoutError, ProtocolError):
                async with patience(_ANSWER_SECONDS):
                    _, answer = await self._client.call(messages.Awaited(), watched=False)
                absent: messages.Absent = decode(answer, messages.Absent)
                return absent
        return None

    def _stop(self) -> None:
        self._closed = True
        if self._seeker.orchestrator is not None:
            self._seeker.orchestrator.stop()
        if self._client is not None:
            self._client.close(ClosedError("this node has closed."))
        if self._mesh is not None:
            self._mesh.close()
        self._tasks.cancel()

    def _accuse(self, client: OrchestratorClient) -> None:
        accusations, self._accusations = self._accusations, []
        for accusation in accusations:
            client.send(accusation)

    def _entered(self) -> tuple[OrchestratorClient, messages.Roster]:
        if self._closed or self._client is None or self._client.roster is None:
            raise ClosedError("this node is not in a job.")
        self._client.check()
        return self._client, self._client.roster

    async def _enter_through(
        self, bootstrap: BootstrapStore, devices: Sequence[str], deadline: Deadline
    ) -> Formation:
        given = self._config
        try:
            async with deadline.enforced():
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

    async def _enter(self, devices: Sequence[str], deadline: Deadline) -> Formation:
        config = self._config
        options = {name: getattr(config, name) for name in messages.AGREED_OPTIONS}
        place = config.job, config.num_nodes, config.node_rank, config.join
        process = self._host, socket.gethostname(), os.getpid(), self._compiled
        absent = None
        while True:
            try:
                async with deadline.enforced():
                    client = await self._connect()
            except TimeoutError:
                raise self._entry_timed_out(absent, self._seeker.obstacle) from None
            client.send(messages.Profile(*place, options, *process, config.peer_timeout))
            try:
                return await self._form(client, devices, 1, deadline)
            except LateError as late:
                raise self._entry_timed_out(late.absent, "it went silent") from None
            except PeerLostError:
                # The orchestrator of a run that is ending goes away, and the next run's comes.
                if not client.may_retry:
                    raise
                absent = client.absent
                await self._seeker.pause()

    async def _connect(self) -> OrchestratorClient:
        """Connect in a task of this object's, so that `close` ends the wait."""
        outcome: OrchestratorClient | Exception = ClosedError("this node has closed.")

        async def connect() -> None:
            nonlocal outcome
            try:
                connecting = self._seeker.connect(OrchestratorClient, self._report, self._tasks)
                outcome = self._client = await connecting
            except Exception as error:
                outcome = error

        if not self._closed:
            await asyncio.wait([self._tasks.spawn(connect())])
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _late_to_reform(self, absent: messages.Absent | None) -> tuple[str, Sequence[int]]:
        client = self._client
        assert client is not None and client.roster is not None
        ranks = client.roster.ranks(absent.nodes) if absent else client.host_ranks
        why = str(absent or f"the orchestrator at {self.address} did not answer")
        if absent and absent.delay in (Delay.NOT_CONNECTED, Delay.NOT_REFORMING):
            why = f"{name_all(ranks) if ranks else 'a joiner'} {why}"
        elif ranks:
            why += f" (missing: {name_all(ranks)})"
        return why, ranks

    def _late_to_enter(
        self, absent: messages.Absent | None, obstacle: str
    ) -> tuple[str, Sequence[int]]:
        config, nodes = self._config, absent.nodes if absent else ()
        why = str(absent or f"no orchestrator answered ({obstacle})")
        if nodes:
            why = f"{name_all(nodes, 'node')} of {config.num_nodes} {why}"
        elif not absent and not config.join and config.node_rank != 0:
            nodes, why = (0,), f"{why}, so node 0 had not arrived to host it"
        return why, nodes

    def _entry_timed_out(self, absent: messages.Absent | None, obstacle: str) -> CollectiveError:
        config, (why, nodes) = self._config, self._late_to_enter(absent, obstacle)
        return CollectiveTimeoutError(
            f"job {config.job!r} at {self.address}: after {entry_timeout(config):g} s, {why}. "
            "Check that every node runs with this address and job, or raise connect_timeout.",
            nodes,
        )

    def listen(self) -> Listener:
        """The listener stays open for as long as it has a tenant, so the node keeps its port."""
        if self._listener is None or self._listener.closed:
            where = self._host, self._seeker.connection_hosts
            self._listener = Listener(self._config, *where, compiled=self._compiled)
        return self._listener

    async def _form(
        self, client: OrchestratorClient, devices: Sequence[str], min_nodes: int, deadline: Deadline
    ) -> Formation:
        """Ask until an epoch is committed."""
        config = self._config
        starting = client.roster is None and not config.join
        seconds = max(config.peer_timeout, _FIRST_MESH_SECONDS if starting else _LATER_MESH_SECONDS)
        self._accuse(client)
        while True:
            mesh = self._new_mesh(self.listen())
            self._mesh, ticket, formation = mesh, next(self._tickets), None
            try:
                reach = mesh.connector.endpoint, client.is_cut_off, self._seeker.round_trip
                ask = messages.Ask(ticket, tuple(devices), min_nodes, seconds, *reach)
                if formation := await form_epoch(client, ask, mesh, self._used, deadline):
                    self._used = mesh.on_demand
                    return formation
            finally:
                self._mesh = None
                if formation is None:
                    mesh.close()
                    self._abandoned = mesh.tasks
