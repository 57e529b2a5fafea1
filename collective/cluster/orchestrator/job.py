"""One job at the orchestrator: its nodes' messages come in, and the decisions about them go out."""

import asyncio
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from collective.cluster.orchestrator import messages
from collective.cluster.orchestrator.membership import Membership, NodeRecord
from collective.cluster.orchestrator.store import Answers, Store, Waiter
from collective.errors import UsageError, printable
from collective.transport.channel import Channel
from collective.transport.codec import ProtocolError, encode

log = logging.getLogger("collective.orchestrator")

_TICK = 0.05
_MAX_WAITERS = 1 << 20


@dataclass(eq=False)
class Session:
    """One authenticated connection. It `hosts` if it is from the orchestrator's own process."""

    id: int
    channel: Channel
    hosts: bool = False
    job: "Job | None" = None
    waiters: dict[int, Waiter] = field(default_factory=dict)
    introduced: asyncio.Event = field(default_factory=asyncio.Event)


class Job:
    """Drives a job's membership and serves its store.

    `sessions` holds exactly the membership's nodes, and `on_change` is called after any may have
    come or gone.
    """

    def __init__(self, name: str, on_change: Callable[["Job"], None]) -> None:
        self.name = name
        self.sessions: dict[int, Session] = {}
        self.state = Membership()
        self.store_used = False
        self._on_change = on_change
        self._store = Store()
        self._answers = Answers()
        # Time is counted in ticks, so that no node's time runs out while this process is stalled.
        self._now = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def arrive(self, session: Session, profile: messages.Profile) -> None:
        self.sessions[session.id] = session
        self.state.arrive(session.id, profile, session.hosts)
        self._advance()

    def leave(self, session: Session) -> None:
        if session.id in self.sessions:
            self._drop(session)
            self.state.leave(session.id, self._now)
            self._advance()

    def close(self) -> None:
        """Tell the nodes that wait to start whom they waited for, as they will outlive this."""
        if self._timer is not None:
            self._timer.cancel()
        for node in self.state.starters.values():
            if node.ask and not self.state.members:
                self.sessions[node.id].channel.send(self.state.absent(node.id, self._now))

    def handle(self, session: Session, message: messages.ToOrchestrator, attachment: bytes) -> None:
        node, now = session.id, self._now
        match message:
            case messages.Call(number, messages.Leave()):
                self.leave(session)
                return session.channel.send(messages.Reply(number))
            # A node that was dismissed may go on sending until it has read that.
            case _ if node not in self.sessions:
                return
            case messages.Call(number, request) if node in self.state.members:
                try:
                    return self._call(session, number, request, attachment)
                except UsageError as error:
                    return session.channel.send(messages.Refusal(number, str(error)))
            case messages.Cancel(number):
                if waiter := session.waiters.pop(number, None):
                    self._store.withdraw(waiter)
                return
            case messages.Ask():
                self.state.ask(node, message, now)
            case messages.Ready(ticket):
                self.state.ready(node, ticket)
            case messages.Failed(ticket, peers, misconfigured):
                reasons = {peer: printable(why, 500) for peer, why in peers.items()}
                self.state.failed(node, ticket, reasons, misconfigured, now)
            case messages.Withdraw(ticket):
                session.channel.send(messages.Withdrawn(ticket, self.state.absent(node, now)))
                self.state.withdraw(node, now)
            case messages.Suspect(epoch, accused, unreachable):
                self.state.suspect(node, epoch, accused, unreachable, now)
            case _:
                raise ProtocolError(f"an unexpected {type(message).__name__}")
        self._advance()

    def describe(self) -> messages.JobStatus:
        state = self.state
        starting = [_describe(node, rank) for rank, node in state.starters_by_rank().items()]
        running, first_rank = [], 0
        for node_rank, (node, ask) in enumerate(state.committed.items()):
            if member := state.members.get(node):
                running.append(_describe(member, node_rank, ask, first_rank))
            first_rank += len(ask.devices)
        first = next(iter(state.starters.values()), None)
        expected = len(state.committed) or (first.profile.num_nodes if first else 0)
        here = {member.node_rank for member in running or starting}
        return messages.JobStatus(
            phase="starting" if not running else "reforming" if state.reforming else "running",
            epoch=state.epoch if running else None,
            num_nodes=expected,
            members=running or starting,
            missing=[rank for rank in range(expected) if rank not in here],
            joiners=[_describe(joiner, None) for joiner in state.joiners.values()],
            next_run=starting if running else [],
        )

    def _call(self, session: Session, number: int, request: messages.Request, value: bytes) -> None:
        store = self._store

        def reply(answer: int | None = None, attachment: bytes = b"") -> None:
            session.waiters.pop(number, None)
            session.channel.send(messages.Reply(number, answer), attachment)

        def wait(keys: Sequence[str], wake: Callable[[], None]) -> None:
            if len(session.waiters) >= _MAX_WAITERS:
                raise UsageError(f"store: a node may have {_MAX_WAITERS} calls waiting at most.")
            if waiter := store.wait(keys, wake):
                session.waiters[number] = waiter

        if number in session.waiters:
            raise ProtocolError("an unexpected Call")
        self.store_used |= not isinstance(request, messages.Joiners)
        match request:
            case messages.Joiners(epoch, group, count):
                waiting = self.state.waiting_joiners
                current = epoch == self.state.epoch
                reply(self._answers.fix(group, count, waiting) if current else waiting)
            case messages.Set(key):
                store.set(key, value)
                reply()
            case messages.Get(key):
                wait([key], lambda: reply(None, store.values[key]))
            case messages.Add(key, amount):
                reply(store.add(key, amount))
            case messages.Wait(keys):
                wait(keys, reply)
            case messages.Check(keys):
                reply(all(key in store.values for key in keys))
            case messages.Delete(key):
                reply(store.values.pop(key, None) is not None)

    def _drop(self, session: Session) -> None:
        del self.sessions[session.id]
        while session.waiters:
            self._store.withdraw(session.waiters.popitem()[1])

    def _tick(self) -> None:
        self._timer = None
        self._now += _TICK
        self._advance()

    def _advance(self) -> None:
        state, epoch, roster = self.state, self.state.epoch, b""
        for node, message in state.advance(self._now):
            if (session := self.sessions.get(node)) is None:
                continue
            if isinstance(message, messages.Propose):
                roster = roster or encode(state.roster(os.urandom(16).hex()))
                session.channel.send(message, roster)
            else:
                session.channel.send(message)
            if isinstance(message, messages.Dismiss):
                log.info("job %r: dismissed a node: %s", self.name, message.reason)
                self._drop(session)
        if state.epoch != epoch:
            log.info("job %r: epoch %d has %d nodes", self.name, state.epoch, len(state.members))
            self._answers = Answers()
        if not state.members and self._store.values:
            self._store = Store()
        if self._timer is None and (state.proposal or state.reforming):
            self._timer = asyncio.get_running_loop().call_later(_TICK, self._tick)
        self._on_change(self)


def _describe(
    node: NodeRecord, node_rank: int | None, committed: messages.Ask | None = None, first: int = 0
) -> messages.NodeStatus:
    """A member has the ask that its epoch `committed`, and its ranks begin at `first`."""
    ask, profile = committed or node.ask, node.profile
    devices = ask.devices if ask else ()
    ranks = list(range(first, first + len(devices))) if committed else None
    waiting = node.since is not None
    return messages.NodeStatus(
        node.id, node_rank, ranks, profile.hostname, profile.pid, devices, profile.compiled, waiting
    )
