"""One job at the orchestrator: its nodes' messages in, the membership's decisions out."""

import asyncio
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from collective.cluster.orchestrator import effects, messages
from collective.cluster.orchestrator.effects import Proposal
from collective.cluster.orchestrator.membership import Membership, Node
from collective.cluster.orchestrator.store import Answers, Store, Waiter
from collective.errors import UsageError, printable
from collective.transport.channel import Channel, Message, pack

log = logging.getLogger("collective.cluster.orchestrator")

_TICK = 0.05
_MAX_WAITERS = 1 << 20


@dataclass(eq=False)
class Session:
    """One authenticated connection."""

    id: int
    channel: Channel
    hosts: bool = False
    job: "Job | None" = None
    waiters: dict[int, Waiter] = field(default_factory=dict)
    introduced: asyncio.Event = field(default_factory=asyncio.Event)


class Job:
    """`on_change` is called after nodes may have come or gone."""

    def __init__(self, name: str, on_change: Callable[["Job"], None]) -> None:
        self.name = name
        self.sessions: dict[int, Session] = {}  # exactly the membership's nodes
        self.state = Membership()
        self.store_used = False
        self._on_change = on_change
        self._store = Store()
        self._answers = Answers()
        self._seated: dict[int, messages.Ask] = {}
        # Counted in ticks: while this process is stalled, no node's time runs out.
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
                self.sessions[node.id].channel.send(["missing", *self._absent(node.id)])

    def handle(self, session: Session, message: Message, attachment: bytes) -> None:
        node, now = session.id, self._now
        if node not in self.sessions:
            return  # dismissed, and it will read that in time
        match message:
            case ["call", int(call), *request] if node in self.state.members:
                try:
                    return self._call(session, call, request, attachment)
                except UsageError as error:
                    return session.channel.send(["refuse", call, str(error)])
            case ["cancel", int(call)]:
                if waiter := session.waiters.pop(call, None):
                    self._store.withdraw(waiter)
                return
            case ["ask", *fields]:
                self.state.ask(node, messages.read_ask(fields), now)
            case ["ready", int(ticket)]:
                self.state.ready(node, ticket)
            case ["failed", int(ticket), dict(peers), bool(misconfigured)] if all(
                isinstance(why, str) for why in peers.values()
            ):
                reasons = {peer: printable(why, 500) for peer, why in peers.items()}
                self.state.failed(node, ticket, reasons, misconfigured, now)
            case ["withdraw", int(ticket)]:
                session.channel.send(["absent", ticket, *self._absent(node)])
                self.state.withdraw(node, now)
            case ["suspect", int(epoch), int(accused), bool(unreachable)]:
                self.state.suspect(node, epoch, accused, unreachable, now)
            case _:
                raise messages.malformed(message)
        self._advance()

    def describe(self) -> dict[str, Any]:
        state = self.state
        phase = "starting" if not state.members else "reforming" if state.reforming else "running"
        seats = state.starting_seats()
        starting = [self._describe(state.starters[n], rank) for rank, n in seats.items()]
        running = [
            self._describe(state.members[n], rank)
            for rank, n in enumerate(state.seats)
            if n in state.members
        ]
        first = next(iter(state.starters.values()), None)
        expected = len(state.seats) or (first.profile.num_nodes if first else 0)
        here = {member["node_rank"] for member in running or starting}
        return {
            "phase": phase,
            "epoch": state.epoch if state.members else None,
            "num_nodes": expected,
            "members": running or starting,
            "missing": [rank for rank in range(expected) if rank not in here],
            "joiners": [self._describe(joiner, None) for joiner in state.joiners.values()],
            "next_run": starting if running else [],
        }

    def _describe(self, node: Node, node_rank: int | None) -> dict[str, Any]:
        seated = self._seated.get(node.id) if node.id in self.state.members else None
        ask = seated or node.ask
        ranks = None
        if seated:
            first = sum(len(a.devices) for a in list(self._seated.values())[:node_rank])
            ranks = list(range(first, first + len(seated.devices)))
        return {
            "id": node.id,
            "node_rank": node_rank,
            "ranks": ranks,
            "hostname": node.profile.hostname,
            "pid": node.profile.pid,
            "devices": list(ask.devices) if ask else [],
            "compiled": node.profile.compiled,
            "waiting": node.since is not None,
            "report": None,
        }

    def _absent(self, node: int) -> tuple[list[int], str]:
        return self.state.absent(node, self._now)

    def _call(self, session: Session, call: int, request: Message, attachment: bytes) -> None:
        store = self._store

        def reply(value: object = None, attached: bytes = b"") -> None:
            session.waiters.pop(call, None)
            session.channel.send(["reply", call, value], attached)

        def wait(keys: list[str], wake: Callable[[], None]) -> None:
            if len(session.waiters) >= _MAX_WAITERS:
                raise UsageError(f"store: a node may have {_MAX_WAITERS} calls waiting at most.")
            if waiter := store.wait(keys, wake):
                session.waiters[call] = waiter

        if call in session.waiters:
            raise messages.malformed(["call"])
        self.store_used |= request[:1] != ["joiners"]
        match request:
            case ["joiners", int(epoch), int(group), int(count)]:
                waiting = self.state.waiting_joiners
                current = epoch == self.state.epoch
                reply(self._answers.fix(group, count, waiting) if current else waiting)
            case ["set", str(key)]:
                store.set(key, attachment)
                reply()
            case ["get", str(key)]:
                wait([key], lambda: reply(None, store.values[key]))
            case ["add", str(key), int(amount)]:
                reply(store.add(key, amount))
            case ["check", list(keys)] if all(isinstance(key, str) for key in keys):
                reply(all(key in store.values for key in keys))
            case ["wait", list(keys)] if all(isinstance(key, str) for key in keys):
                wait(keys, reply)
            case ["delete", str(key)]:
                reply(store.values.pop(key, None) is not None)
            case _:
                raise messages.malformed(["call"])

    def _drop(self, session: Session) -> None:
        del self.sessions[session.id]
        while session.waiters:
            self._store.withdraw(session.waiters.popitem()[1])

    def _tick(self) -> None:
        self._timer = None
        self._now += _TICK
        self._advance()

    def _advance(self) -> None:
        for effect in self.state.advance(self._now):
            match effect:
                case effects.Propose(proposal):
                    self._propose(proposal)
                case effects.Commit(proposal):
                    self._commit(proposal)
                case effects.Recall(node, ticket):
                    self._tell(node, ["recall", ticket])
                case effects.Waitlist(node):
                    self._tell(node, ["waitlisted"])
                case effects.Dismiss(node, error, reason, node_ranks):
                    log.info("job %r: dismissed a node: %s", self.name, reason)
                    self._tell(node, ["dismiss", error, reason, node_ranks])
                    if session := self.sessions.get(node):
                        self._drop(session)
        if not self.state.members and self._store.values:
            self._store = Store()
        if self._timer is None and (self.state.proposal or self.state.reforming):
            self._timer = asyncio.get_running_loop().call_later(_TICK, self._tick)
        self._on_change(self)

    def _tell(self, node: int, message: Message, attachment: bytes = b"") -> None:
        if session := self.sessions.get(node):
            session.channel.send(message, attachment)

    def _propose(self, proposal: Proposal) -> None:
        nodes = [node for n in proposal.asks if (node := self.state.find(n))]
        roster = pack([messages.write_seat(n.id, n.profile, proposal.asks[n.id]) for n in nodes])
        host = next((node.id for node in nodes if node.hosts), None)
        key = f"{os.urandom(16).hex()}-{proposal.epoch}"
        for rank, (n, ask) in enumerate(proposal.asks.items()):
            terms = [proposal.epoch, key, rank, proposal.patience, host]
            self._tell(n, ["propose", ask.ticket, *terms], roster)

    def _commit(self, proposal: Proposal) -> None:
        log.info("job %r: epoch %d has %d nodes", self.name, proposal.epoch, len(proposal.asks))
        self._answers, self._seated = Answers(), proposal.asks
        for node, ask in proposal.asks.items():
            self._tell(node, ["commit", ask.ticket])
