"""One node's actors and their runtime, as the other threads see them."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import Any

from collective.actors import messages as m
from collective.actors import process
from collective.actors.coordinator import Coordinator
from collective.actors.lifecycle import Lifecycle
from collective.actors.node import Node, has_compiled_core
from collective.actors.reporter import Reporter
from collective.actors.runtime import Closing, Runtime, closing_seconds
from collective.actors.seat import DeviceSeat
from collective.calls.queue import CallQueue
from collective.calls.trace import trace_directory
from collective.channels.hub import Hub
from collective.cluster.launch.bootstrap import BootstrapStore
from collective.cluster.rendezvous import Rendezvous
from collective.config import Config
from collective.devices.base import Device
from collective.errors import ClosedError, ConfigError
from collective.limits import limit_met, this_node
from collective.protocol.group import Group
from collective.protocol.messages import Leaving
from collective.transport.arena import Arena
from collective.transport.mesh import Probe
from collective.work import Work

log = logging.getLogger("collective")


class ActorSystem:
    """Starts the actors, and any thread may call its methods. `client_of` makes a user's client."""

    def __init__(
        self,
        config: Config,
        devices: Sequence[Device],
        client_of: Callable[["ActorSystem", CallQueue], Any],
        bootstrap: BootstrapStore | None = None,
    ) -> None:
        trace = trace_directory()
        self.config, self._compiled = config, has_compiled_core()
        may_share = (config.address or config.num_nodes > 1) and config.transport != "tcp"
        self._runtime = runtime = Runtime(self._live, self._ended)
        self.arena = _open_arena() if self._compiled and may_share else None
        self._mail = runtime.mail
        rendezvous = Rendezvous(
            config,
            arena=self.arena.descriptor if self.arena else None,
            compiled=self._compiled,
            report=lambda question: self.reporter.answer(question),
            probe=self._probe,
            bootstrap=bootstrap,
            now=runtime.clock.now,
        )
        names = [device.name for device in devices]
        self.reporter: Reporter = Reporter(
            config, names, self._compiled, rendezvous, lambda: self._lifecycle.world
        )

        def client(queue: CallQueue) -> Any:
            self.reporter.follow(made := client_of(self, queue), queue)
            return made

        self.hub = Hub(runtime, config, rendezvous, runtime.clock.now)
        self._lifecycle = Lifecycle(runtime, rendezvous, self.hub, devices, client, config)
        self._mail.lifecycle.handle = self._lifecycle.handle
        self._mail.coordinator.handle = Coordinator(runtime, config, client, trace).handle
        self.entered, self.closed = self._lifecycle.entered, Closing(runtime.thread)
        process.enrol(self)
        runtime.start()

    @property
    def clients(self) -> tuple[Any, ...]:
        """The current epoch's clients."""
        return tuple(self._lifecycle.clients.values())

    def seat(self, queue: CallQueue) -> DeviceSeat:
        """Return the seat at the hub of a client that is being made."""
        return DeviceSeat(queue, lambda: self._lifecycle.world)

    def open_view(self, queue: CallQueue, group: Group, device: Device) -> Work[Any]:
        """Get a client in a view, for the rank whose `queue` in the world this is."""
        work = Work[Any]()

        def fail() -> None:
            work._complete(error=queue.closed_error("a new group"))

        self.closed._listen(fail)
        work._listen(lambda: self.closed._unlisten(fail))
        if not work.done():
            self._mail.coordinator.put(m.OpenView(queue, group, device, work))
        return work

    def close(self, grace: object = None, error: BaseException | None = None) -> Work[None]:
        """Calls in flight get `grace` seconds. With an `error` they fail at once, with its text."""
        seconds = closing_seconds(grace)
        if not self.closed.done():
            for queue in self._lifecycle.world.values():
                queue.leave(Leaving.CLOSED)
            self._mail.lifecycle.put(m.Close(seconds, error))
        return self.closed

    def close_client(self, queue: CallQueue, grace: object) -> Work[None]:
        """Close a client, and with the last of the world's clients close the node."""
        seconds, work = closing_seconds(grace), Work[None]()
        queue.leave(Leaving.CLOSED)
        self.closed._listen(finish := work._complete)
        work._listen(lambda: self.closed._unlisten(finish))
        if not work.done():
            self._mail.lifecycle.put(m.CloseClient(queue, seconds, work))
        return work

    def returned(self, device: int, error: BaseException | None) -> None:
        """The code that used this device's clients, of whichever epoch, has returned or raised."""
        if not self.closed.done():
            self._mail.lifecycle.put(m.Returned(device, error))

    def disown(self) -> None:
        """End everything in a forked child, which has none of the threads."""
        for queue in self._queues():
            queue.disown()
        self.hub.disown()
        self.entered._listeners.clear()
        self.entered._complete(error=ClosedError("this coordinator belongs to the parent process."))
        self.closed._listeners.clear()
        self.closed._complete()

    def _queues(self) -> list[CallQueue]:
        world = self._lifecycle.world.values()
        return [queue for each in world for queue in list(each.relatives.values())]

    def _probe(self, probe: Probe) -> "asyncio.Future[bool]":
        self._mail.node.put(m.Keep(probe, reply := self._runtime.loop.create_future()))
        return reply

    async def _live(self) -> None:
        try:
            node = Node(self._runtime, self.config, self._compiled, self.arena)
        except Exception as error:
            self._lifecycle.entry_error = error
            return
        self._mail.node.handle = node.handle
        for mailbox in self._mail.node, self._mail.coordinator:
            mailbox.put(m.Tick())
        async with self.reporter.listed():
            await self._lifecycle.live()

    def _ended(self, failure: Exception | None) -> None:
        if self.arena is not None:
            self.arena.close()
        for queue in self._queues():
            queue.abandon()
        self.hub.abandon()
        process.release(self)
        too_soon = ClosedError("the coordinator closed before the job began.")
        error = self._lifecycle.entry_error or failure or too_soon
        self.entered._complete(error=cannot_start(error, self.config) or error)
        self.closed._complete()


def cannot_start(error: Exception, config: Config) -> ConfigError | None:
    """Return the error of a node that a limit of its host keeps from starting, if one does."""
    limit = limit_met(error)
    return ConfigError(f"{this_node(config.node_rank)} cannot start: {limit}.") if limit else None


def _open_arena() -> Arena | None:
    try:
        return Arena()
    except OSError as error:
        log.info("client.empty() will use ordinary memory: %s", error)
        return None
