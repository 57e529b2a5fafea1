"""What a node tells `collective status` and `collective metrics`, and whom it tells what."""

import contextlib
import os
import socket
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from collective.calls import report
from collective.calls.queue import CallQueue
from collective.calls.stacks import Stacks
from collective.calls.totals import Totals
from collective.cluster.local.listener import Listing
from collective.cluster.local.messages import LocalNode
from collective.cluster.rendezvous import Rendezvous
from collective.config import Config
from collective.transport.codec import ProtocolError, decode, encode

# All of a job's stacks share this many frames, so that its reports fit in one reply.
_JOB_FRAMES = 1 << 15
_RANK_FRAMES = 120
_NODE_FRAMES = 2048


class Question(Struct, frozen=True):
    """What a report should hold besides the calls."""

    stacks: bool = False
    counters: bool = False

    def encoded(self) -> bytes:
        return encode(self)


class Reporter:
    """Lives on the runtime's loop. `world` returns the node's queues by the index of the device.

    Attributes:
        role: What the code that started the node calls it. Any thread may set it.
    """

    def __init__(
        self,
        config: Config,
        devices: Sequence[str],
        compiled: bool,
        rendezvous: Rendezvous,
        world: Callable[[], Mapping[int, CallQueue]],
    ) -> None:
        self.role: str | None = None
        self._config, self._devices, self._compiled = config, tuple(devices), compiled
        self._rendezvous, self._world = rendezvous, world
        self._totals = Totals()
        self._clients = weakref.WeakKeyDictionary[Any, int]()
        # This tells a reader of the counters whether they go on from those that it last saw.
        self._source = os.urandom(8).hex()

    def follow(self, client: object, queue: CallQueue) -> None:
        """Count a new client, of whichever group, as its device's."""
        for device, own in self._world().items():
            if own.relatives is queue.relatives:
                self._clients[client] = device
                self._totals.follow(device, queue)

    def listed(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Within this block the node's user can find it. A lone node opens no socket."""
        if self._config.address is None and self._config.num_nodes == 1:
            return contextlib.nullcontext()
        return Listing(self._describe, self._rendezvous.status)

    def answer(self, question: bytes) -> dict[str, Any]:
        """Answer the orchestrator. Without a token anybody can ask through it, or pose as it."""
        return self._report(question, trusted=self._rendezvous.has_token)

    def _report(self, encoded: bytes, trusted: bool) -> dict[str, Any]:
        question, world = Question(), self._world()
        with contextlib.suppress(ProtocolError):
            question = decode(encoded, Question)
        queues = [queue for own in world.values() for queue in list(own.relatives.values())]
        data: dict[str, Any] = {"groups": list(map(report.status, queues)), "role": self.role}
        if question.counters:
            own, waited_for = self._totals.read()
            ranks = [{"rank": q.rank, "device": d, "totals": own[d]} for d, q in world.items()]
            data["counters"] = {"source": self._source, "ranks": ranks, "waited_for": waited_for}
        if question.stacks:
            data |= {"stacks": self._stacks(world)} if trusted else {"stacks_refused": True}
        return data

    def _stacks(self, world: Mapping[int, CallQueue]) -> dict[int, Any]:
        # The clients are held meanwhile, so that no other object has one of their ids.
        clients = [(each, device) for each, device in self._clients.items() if device in world]
        stacks = Stacks({id(client): world[device].rank for client, device in clients})
        found = {}
        for queue in world.values():
            share = min(_NODE_FRAMES // len(world), _JOB_FRAMES // len(queue.group.ranks))
            found[queue.rank] = stacks.of(queue.rank, max(1, min(_RANK_FRAMES, share)))
        return found

    def _describe(self, number: int, question: bytes) -> LocalNode:
        config, roster = self._config, self._rendezvous.roster
        group = next((queue.group for queue in self._world().values()), None)
        # The rendezvous enters an epoch a moment before the queues do.
        if group is None or roster is None or roster.epoch != group.epoch:
            group = roster = None
        return LocalNode(
            number=number,
            job=config.job,
            address=self._rendezvous.address,
            num_nodes=config.num_nodes,
            node_rank=group.node if group else config.node_rank,
            join=config.join,
            hostname=socket.gethostname(),
            pid=os.getpid(),
            devices=self._devices,
            compiled=self._compiled,
            role=self.role,
            roster=roster,
            report=encode(self._report(question, trusted=True)) if roster else None,
        )
