"""A node's life: entering the job, going from epoch to epoch, and closing."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

from collective.actors import process
from collective.actors.call import Call
from collective.actors.coordinator import CoordinatorActor
from collective.actors.errands import Errands
from collective.actors.member import CLOSED, Member, seconds_of
from collective.actors.node import has_compiled_core
from collective.actors.reform import Reform
from collective.actors.report import report
from collective.actors.runtime import Runtime
from collective.actors.trace import trace_directory
from collective.cluster.launch.bootstrap import BootstrapStore
from collective.cluster.rendezvous import Formation, Rendezvous
from collective.config import Config
from collective.devices.base import Device
from collective.errors import ClosedError, UsageError, name_all
from collective.transport.arena import Arena
from collective.work import Work

log = logging.getLogger("collective")

# What a node that leaves with an error spends on its goodbyes, at most.
_HASTY_SECONDS = 0.25


class _Closing(Work[None]):
    """Done when the runtime's thread is."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self._thread = runtime.thread

    def _outcome(self) -> None:
        with contextlib.suppress(RuntimeError):  # it is this thread
            self._thread.join()


class Lifecycle:
    """Any thread may call `close`, `close_client` and `finish`; the rest runs on the loop.

    A place is an index into `devices`. It keeps its meaning from one epoch to the next.
    """

    def __init__(
        self,
        config: Config,
        devices: Sequence[Device],
        client_of: Callable[["Lifecycle", Member], Any],
        bootstrap: BootstrapStore | None = None,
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
        networked = config.address or config.num_nodes > 1
        self.arena = _open_arena() if compiled and networked and config.transport != "tcp" else None
        self.rendezvous = Rendezvous(
            config,
            arena=self.arena.descriptor if self.arena else None,
            compiled=compiled,
            report=lambda: report(self.coordinator),
            probe=lambda _: asyncio.sleep(0, False),
            bootstrap=bootstrap,
        )
        self._world: dict[int, Member] = {}  # by place; replaced, and never changed
        self._entering: asyncio.Task[None] | None = None
        self._reform = Reform(self._advance)
        self._closing, self._hasty = asyncio.Event(), asyncio.Event()
        self._drained = False  # every client has closed, and its calls have ended
        self._failed_entry: Exception = ClosedError("the coordinator closed before the job began.")
        self._farewells: set[asyncio.Task[None]] = set()
        process.enrol(self)
        self.runtime.thread.start()

    def close(self, grace: object = None, error: BaseException | None = None) -> Work[None]:
        """Calls in flight get `grace` seconds. With an `error` they fail at once, with its text."""
        seconds = _seconds(grace)
        if not self.closed.done():
            for member in self._members():
                member.leave(CLOSED, close=True)
            self.runtime.post(self._close, seconds, error)
        return self.closed

    def close_client(self, member: Member, grace: object) -> Work[None]:
        """Closing the last of a node's world clients closes the node."""
        seconds, work = _seconds(grace), Work[None]()
        for each in member.coordinator.family(member):
            each.leave(CLOSED, close=True)
        self.closed._listen(finish := work._complete)
        work._listen(lambda: self.closed._unlisten(finish))
        if not work.done():
            self.runtime.post(self._close_client, member, seconds, work._complete)
        return work

    def finish(self, place: int, error: BaseException | None) -> None:
        """The code that used this place's clients, of whichever epoch, has returned or raised."""
        if not self.closed.done():
            self.runtime.post(self._finish, place, error)

    def disown(self) -> None:
        """In a forked child, which has none of the threads."""
        for member in self._members():
            member.disown()
        self.entered._listeners.clear()
        self.entered._complete(error=ClosedError("this coordinator belongs to the parent process."))
        self.closed._listeners.clear()
        self.closed._complete()

    def reform(self, min_nodes: int, call: Call) -> None:
        if self._reform.ask(call, min_nodes):
            self._leave(call.member, "called reform()", None, close=False)

    def _members(self) -> list[Member]:
        return self.coordinator.members() if self.coordinator else []

    async def _live(self) -> None:
        try:
            if not self._closing.is_set():
                self._entering = self.runtime.spawn(self._enter())
            await self._closing.wait()
            for task in filter(None, (self._entering, self._reform.task)):
                await asyncio.wait([task])
            while self.coordinator and (draining := self.coordinator.departures.draining):
                await asyncio.wait(list(draining))
        finally:
            self._drained = True
            if self.coordinator:
                self._retire(self.coordinator)
            self._farewells.add(self.runtime.spawn(self.rendezvous.close()))
            await self._say_farewells()

    async def _say_farewells(self) -> None:
        """An error cuts them short, whenever it comes."""

        async def cut_short() -> None:
            await self._hasty.wait()
            await asyncio.sleep(_HASTY_SECONDS)
            for task in self._farewells:
                task.cancel()

        cutter = self.runtime.spawn(cut_short())
        await asyncio.wait(list(self._farewells))
        cutter.cancel()

    async def _enter(self) -> None:
        try:
            formation = await self.rendezvous.enter([device.name for device in self._devices])
            self._adopt(formation, range(len(self._devices)))
        except Exception as error:
            self._failed_entry = error
            self._closing.set()
        else:
            self.entered._complete()

    async def _advance(
        self, survivors: Sequence[Member], min_nodes: int, seconds: float
    ) -> list[Any]:
        old = survivors[0].coordinator
        places = [place for place, member in self._world.items() if member in survivors]
        names = [self._devices[place].name for place in places]
        formation = await self.rendezvous.reform(names, min_nodes, seconds)
        closed = [place for place in places if self._world[place].closed]  # while they waited
        kept = {member.world_rank for member in survivors}
        for member in old.members():
            why = "went on to" if member.world_rank in kept else "was left out of"
            member.leave(f"{why} the next epoch", close=True, chains=True)
        self.errands.cancel(_waits_for_a_key)
        self._adopt(formation, places)
        self._retire(old)
        for place in closed:
            self._finish(place, None)
        clients = zip(places, self.clients, strict=True)
        return [None if place in closed else client for place, client in clients]

    def _adopt(self, formation: Formation, places: Sequence[int]) -> None:
        """It must follow the rendezvous's change of epoch with no turn of the loop between."""

        def suspect(node: int, unreachable: bool) -> None:
            if self.coordinator and self.coordinator.epoch == formation.epoch:
                self.rendezvous.suspect(node, unreachable=unreachable)

        def client_of(member: Member) -> Any:
            return self._client_of(self, member)

        devices = [self._devices[place] for place in places]
        try:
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
        except Exception:  # its connections have closed, so for the others this node is lost
            self._close(0, None)
            raise
        members = list(self.coordinator.world.members.values())
        self._world = dict(zip(places, members, strict=True))
        self.clients = tuple(map(client_of, members))
        log.info(
            "epoch %d: node %d of %d, with %s of %d",
            formation.epoch,
            formation.node_rank,
            len(formation.members),
            name_all(member.rank for member in members),
            members[0].context.size,
        )

    def _retire(self, coordinator: CoordinatorActor) -> None:
        self._farewells.add(task := self.runtime.spawn(coordinator.close()))
        task.add_done_callback(self._farewells.discard)

    def _finish(self, place: int, error: BaseException | None) -> None:
        if (member := self._world.get(place)) and not self._drained:
            if error is not None:
                member.coordinator.breaks.blame(member.group, [member.rank], error)
            self._close_client(member, None, lambda: None)

    def _close(self, grace: float | None, error: BaseException | None) -> None:
        """Neither entering nor reforming gets another turn, so no epoch follows this one."""
        if not self._closing.is_set():
            self._closing.set()
            for task in filter(None, (self._entering, self._reform.task)):
                task.cancel()
        if error is not None:
            self._hasty.set()
            self.errands.cancel(lambda _: True)
        if self._drained or not (coordinator := self.coordinator):
            return
        if error is not None:
            coordinator.breaks.blame(coordinator.world, list(coordinator.world.members), error)
        for member in self._world.values():
            self._leave(member, CLOSED, grace, close=True)

    def _close_client(self, member: Member, grace: float | None, then: Callable[[], None]) -> None:
        """`then` is not called if the whole node closes."""
        if member.coordinator is not self.coordinator:
            return then()
        if self._drained:
            return None
        leaving = self._leave(member, CLOSED, grace, close=True)
        if member in self._world.values() and all(each.closed for each in self._world.values()):
            return self._close(None, None)
        return leaving.add_done_callback(lambda _: then())

    def _leave(
        self, member: Member, why: str, grace: float | None, *, close: bool
    ) -> "asyncio.Task[None]":
        family, departures = member.coordinator.family(member), member.coordinator.departures
        if grace is None:  # the default does not override a deadline that is already running
            grace = math.inf if member in departures.draining.values() else self.config.peer_timeout

        def left(_: object) -> None:
            self.errands.cancel(lambda call: call.member.closed and call.member in family)
            self._reform.review()

        leaving = departures.leave(member, why, grace, close=close)
        leaving.add_done_callback(left)
        # Waiting for a key could take the whole grace, for an answer that nobody will use.
        self.errands.cancel(lambda call: call.member.closed and _waits_for_a_key(call))
        self._reform.review()
        return leaving

    def _crashed(self, error: BaseException) -> None:
        """Whatever went wrong in an actor, nobody may be left waiting for it."""
        if coordinator := self.coordinator:
            coordinator.breaks.collapse(error)

    def _ended(self) -> None:
        if self.arena is not None:
            self.arena.close()
        for member in self._members():
            member.leave(CLOSED, close=True, chains=True)
            for call in member.calls():
                call.end(error=member.closed_error(call))
        process.release(self)
        self.entered._complete(error=self._failed_entry)
        self.closed._complete()


def _seconds(timeout: object) -> float | None:
    try:
        return None if timeout is None else seconds_of(timeout)
    except ValueError as error:
        raise UsageError(f"close: {error}. Nothing was closed.") from None


def _waits_for_a_key(call: Call) -> bool:
    return call.method in ("store.get", "store.wait")


def _open_arena() -> Arena | None:
    try:
        return Arena()
    except OSError as error:
        log.info("client.empty() will use ordinary memory: %s", error)
        return None
