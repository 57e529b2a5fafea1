"""A node's life: entering the job, going from epoch to epoch, and closing."""

import asyncio
import contextlib
import copy
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from collective.actors import process
from collective.actors.call import Call
from collective.actors.coordinator import CoordinatorActor
from collective.actors.errands import Errands
from collective.actors.member import Member
from collective.actors.node import has_compiled_core
from collective.actors.report import report
from collective.actors.runtime import Runtime
from collective.actors.trace import trace_directory
from collective.config import Config
from collective.devices.base import Device
from collective.errors import ClosedError, CollectiveError, CollectiveTimeoutError, name_all
from collective.rendezvous import Formation, Rendezvous
from collective.transport.arena import Arena
from collective.work import Work

log = logging.getLogger("collective")

# How long the peers get to read this node's last bytes: normally, and when it leaves with an error.
_LINGER_SECONDS = 5.0
_HASTY_SECONDS = 0.25
# How long a client that was at fault has to join the others in reform().
_REFORM_GRACE_SECONDS = 1.0


class _Closing(Work[None]):
    """Done when the runtime's thread is."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self._thread = runtime.thread

    def _outcome(self) -> None:
        with contextlib.suppress(RuntimeError):  # it is this thread
            self._thread.join()


class Lifecycle:
    """Any thread may call `close`, `close_client` and `fail`; the rest runs on the loop."""

    def __init__(
        self,
        config: Config,
        devices: Sequence[Device],
        client_of: Callable[["Lifecycle", Member], Any],
    ) -> None:
        self.config = config
        self._trace = trace_directory()
        self.clients: tuple[Any, ...] = ()
        self.coordinator: CoordinatorActor | None = None
        self.entered: Work[None] = Work()
        self.runtime = Runtime(self._live, self._crashed, self._ended)
        self.closed = _Closing(self.runtime)
        self.errands = Errands(self.runtime)
        self._devices, self._client_of = devices, client_of
        compiled = has_compiled_core()
        self.arena = (
            _open_arena() if compiled and config.address and config.transport != "tcp" else None
        )
        self.rendezvous = Rendezvous(
            config,
            arena=self.arena.descriptor if self.arena else None,
            compiled=compiled,
            report=lambda: report(self.coordinator),
        )
        self._closing = asyncio.Event()
        self._failed_entry: Exception = ClosedError("the coordinator closed before the job began.")
        self._hasty = False
        self._grace = config.peer_timeout
        self._leaving: dict[Member, asyncio.Task[None]] = {}
        self._asking: dict[Member, tuple[Call, int]] = {}
        self._changed = asyncio.Event()
        self._reforming: asyncio.Task[None] | None = None
        self._retiring: set[asyncio.Task[None]] = set()
        process.enrol(self)
        self.runtime.thread.start()

    def close(self, grace: float | None = None, error: BaseException | None = None) -> Work[None]:
        """Calls in flight get `grace` seconds. With an `error` they fail at once, with its text."""
        if not self.closed.done():
            for member in self._world():
                member.leave("closed", close=True)
            self.runtime.post(self._begin_closing, grace, error)
        return self.closed

    def close_client(self, member: Member, grace: float | None) -> Work[None]:
        """Closing the last of a node's world clients closes the node."""
        work: Work[None] = Work()
        member.leave("closed", close=True)
        self.closed._listen(finish := work._settle)
        work._listen(lambda: self.closed._unlisten(finish))
        if not work.done():
            self.runtime.post(self._close_client, member, grace, work)
        return work

    def fail(self, member: Member, error: BaseException) -> None:
        """The rank's own code has raised."""
        self.runtime.post(member.coordinator.breaks.blame, member.group, [member.rank], error)

    def disown(self) -> None:
        """In a forked child, which has none of the threads."""
        for member in self.coordinator.members() if self.coordinator else ():
            member.disown()
        for work in (self.entered, self.closed):
            work._listeners.clear()
        self.entered._settle(error=ClosedError("this coordinator belongs to the parent process."))
        self.closed._settle()

    def reform(self, min_nodes: int, call: Call) -> None:
        member = call.member
        if member.closed:
            return call.end(error=member.closed_error(call))
        if member in self._asking:
            return call.end(error=member.usage_error(call, "this client already waits in reform()"))
        self._asking[member] = call, min_nodes
        self._leave(member, "called reform()", None, close=False)
        self._changed.set()
        self._reforming = self._reforming or self.runtime.spawn(self._reform())

    async def _live(self) -> None:
        entering = self.runtime.spawn(self._enter())
        await self._closing.wait()
        try:
            for task in (entering, self._reforming):
                if task is not None:
                    task.cancel()
                    await asyncio.wait([task])
            if self.coordinator is not None:
                leaving = [self._leave(member, "closed", self._grace) for member in self._world()]
                await asyncio.wait(leaving)
                await self._retire(self.coordinator)
            if self._retiring:
                await asyncio.wait(self._retiring)
        finally:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(
                    self.rendezvous.close(), _HASTY_SECONDS if self._hasty else None
                )

    async def _enter(self) -> None:
        try:
            formation = await self.rendezvous.enter([device.name for device in self._devices])
            self._adopt(formation, self._devices)
        except Exception as error:
            self._failed_entry = error
            self._closing.set()
        else:
            self.entered._settle()

    def _adopt(self, formation: Formation, devices: Sequence[Device]) -> list[Member]:
        def suspect(node: int, unreachable: bool) -> None:
            if self.coordinator and self.coordinator.epoch == formation.epoch:
                self.rendezvous.suspect(node, unreachable=unreachable)

        def client_of(member: Member) -> Any:
            return self._client_of(self, member)

        self.coordinator = CoordinatorActor(
            self.runtime,
            self.config,
            formation,
            devices,
            self.arena,
            client_of,
            suspect,
            self._trace,
        )
        members = self._world()
        self.clients = tuple(map(client_of, members))
        log.info(
            "epoch %d: node %d of %d, with %s of %d",
            formation.epoch,
            formation.node_rank,
            len(formation.members),
            name_all(member.rank for member in members),
            members[0].seat.size,
        )
        return members

    def _world(self) -> list[Member]:
        return list(self.coordinator.world.members.values()) if self.coordinator else []

    def _begin_closing(self, grace: float | None, error: BaseException | None) -> None:
        if grace is not None and not self._closing.is_set():
            self._grace = grace
        if error is not None:
            self._hasty, self._grace = True, 0
            self.errands.cancel(lambda _: True)
            if coordinator := self.coordinator:
                coordinator.breaks.blame(coordinator.world, list(coordinator.world.members), error)
        self._closing.set()

    def _close_client(self, member: Member, grace: float | None, work: Work[None]) -> None:
        leaving = self._leave(member, "closed", grace)
        if all(each.closed for each in self._world()):
            self._begin_closing(grace, None)
        else:
            leaving.add_done_callback(lambda _: work._settle())

    def _leave(
        self, member: Member, why: str, grace: float | None, close: bool = True
    ) -> "asyncio.Task[None]":
        """A world client takes its sub-groups' with it. The task ends when their calls have."""
        coordinator = member.coordinator
        family = [member]
        if member.group is coordinator.world:
            family += [
                m
                for m in coordinator.members()
                if m.world_rank == member.world_rank and m is not member
            ]
        for each in family:
            coordinator.breaks.leave(each, why, close=close or each is not member)
        # Waiting for a key could take the whole grace, for an answer that nobody will use.
        self.errands.cancel(
            lambda call: call.member.closed and call.method in ("store.get", "store.wait")
        )
        if close and (asked := self._asking.pop(member, None)):
            asked[0].end(error=member.closed_error(asked[0]))
        self._changed.set()
        seconds = self.config.peer_timeout if grace is None else grace
        task = self._leaving[member] = self.runtime.spawn(self._drain(family, seconds))
        task.add_done_callback(
            lambda _: self._leaving.get(member) is task and self._leaving.pop(member)
        )
        return task

    async def _drain(self, family: Sequence[Member], grace: float) -> None:
        deadline = self.runtime.loop.time() + grace
        for member in family:
            coordinator, group = member.coordinator, member.group
            await coordinator.breaks.drain(
                member, max(0, deadline - self.runtime.loop.time()), member.closed
            )
            self.errands.cancel(lambda call: call.member.closed and call.member in family)
            if all(
                each.closed and all(c.done() for c in each.calls())
                for each in group.members.values()
            ):
                coordinator.drop(group)

    async def _reform(self) -> None:
        assert self.coordinator is not None
        old = self.coordinator
        try:
            deadline = await self._await_local_clients(old)
            survivors = [member for member in self._world() if member in self._asking]
            if not survivors:
                return
            devices = [member.seat.device for member in survivors]
            formation = await self.rendezvous.reform(
                [device.name for device in devices],
                max(min_nodes for _, min_nodes in self._asking.values()),
                max(0.0, deadline - time.monotonic()),
            )
            for member in self._world():
                why = (
                    "went on to the next epoch"
                    if member in survivors
                    else "was left out of the next epoch"
                )
                member.leave(why, close=True)
            for member, successor in zip(survivors, self._adopt(formation, devices), strict=True):
                member.successor = successor
            self.errands.cancel(lambda call: call.method in ("store.get", "store.wait"))
            self._retiring.add(task := self.runtime.spawn(self._retire(old)))
            task.add_done_callback(self._retiring.discard)
            for member, client in zip(survivors, self.clients, strict=True):
                if member in self._asking:
                    self._asking.pop(member)[0].end(client)
                elif member.successor is not None:  # it closed while it waited
                    self._close_client(member.successor, 0, Work())
        except CollectiveError as error:
            for call, _ in self._asking.values():
                call.end(error=copy.copy(error))
        finally:
            for call, _ in self._asking.values():
                call.end(error=call.member.closed_error(call))
            self._asking.clear()
            self._reforming = None

    async def _await_local_clients(self, coordinator: CoordinatorActor) -> float:
        """Wait for all survivors to ask, and for their calls to end. Returns the deadline."""
        began = time.monotonic()
        while True:
            now = time.monotonic()
            deadline = min((c.started + c.timeout for c, _ in self._asking.values()), default=now)
            absent = [m for m in self._world() if m not in self._asking and not m.closed]
            if now - began > _REFORM_GRACE_SECONDS:
                absent = [m for m in absent if m.world_rank not in coordinator.breaks.at_fault]
            if not self._asking or not (absent or self._leaving):
                return deadline
            if now >= deadline:
                ranks = [member.rank for member in absent or self._leaving]
                why = "had not called it" if absent else "still had calls in flight"
                raise CollectiveTimeoutError(
                    f"reform: {name_all(ranks)} {why} by the deadline.", ranks
                )
            self._changed.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), 0.005 if self._leaving else 0.1)

    async def _retire(self, coordinator: CoordinatorActor) -> None:
        await coordinator.close(_HASTY_SECONDS if self._hasty else _LINGER_SECONDS)

    def _crashed(self, error: BaseException) -> None:
        """Whatever went wrong in an actor, nobody may be left waiting for it."""
        if (coordinator := self.coordinator) and coordinator.world.fault is None:
            coordinator.breaks.blame(coordinator.world, list(coordinator.world.members), error)

    def _ended(self) -> None:
        if self.arena is not None:
            self.arena.close()
        for member in self.coordinator.members() if self.coordinator else ():
            member.leave("closed", close=True)
            for call in member.calls():
                call.end(error=member.closed_error(call))
        process.release(self)
        self.entered._settle(error=self._failed_entry)
        self.closed._settle()


def _open_arena() -> Arena | None:
    try:
        return Arena()
    except OSError as error:
        log.info("client.empty() will use ordinary memory: %s", error)
        return None
