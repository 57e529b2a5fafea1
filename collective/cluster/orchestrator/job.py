"""One job at the orchestrator: its nodes' messages come in, and the decisions about them go out."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from collective.cluster.orchestrator import messages
from collective.cluster.orchestrator.channel_messages import Attach, ChannelNews, ChannelRequest
from collective.cluster.orchestrator.fates import Fates
from collective.cluster.orchestrator.membership import JOB_ENDED
from collective.cluster.orchestrator.participants import Participants
from collective.cluster.orchestrator.restoration import RestorableMembership
from collective.cluster.orchestrator.store import Answers, Store, Waiter
from collective.cluster.orchestrator.stream import Stream
from collective.errors import UsageError, printable
from collective.transport.codec import ProtocolError, decode, encode

log = logging.getLogger("collective.orchestrator")

_TICK = 0.05
# A job's clock runs for this many ticks after a node is heard. One that waits pings more often.
_TICKS_PER_SIGN = 14
# A job whose nodes are all away is kept for this many times their `peer_timeout`, up to an hour.
_KEPT_TIMEOUTS = 10
_KEPT_SECONDS = 3600
# A node's calls that wait in the store may take this many bytes.
_MAX_WAITING_BYTES = 128 << 20


@dataclass(eq=False)
class Session:
    """One node's or participant's dealings with the orchestrator, over any number of connections.

    It `hosts` if it is from the orchestrator's own process. `attempt` is that of its latest `Open`.
    """

    id: int
    attempt: int
    hosts: bool = False
    is_refused: bool = False
    token: str = field(default_factory=lambda: os.urandom(8).hex())
    stream: Stream = field(default_factory=Stream)
    job: "Job | None" = None
    waiters: dict[int, Waiter] = field(default_factory=dict)
    waiting_bytes: int = 0

    def stop_waiting(self, number: int) -> Waiter | None:
        if waiter := self.waiters.pop(number, None):
            self.waiting_bytes -= waiter.cost
        return waiter


class Job:
    """Drives a job's membership and serves its store.

    `sessions` holds the membership's nodes, except those that have not returned since a restart.
    `dropped` hears of each that goes, and `on_change` is called after any may have come or gone.
    The `participants` have sessions of their own, and no bearing on the membership.

    The job's clock runs in ticks, and only while its nodes are heard from. So no node's time runs
    out in a pause or an outage that this process shared, or all of the nodes did.
    """

    def __init__(
        self,
        name: str,
        fates: Fates,
        dropped: Callable[[Session], None],
        on_change: Callable[["Job"], None],
    ) -> None:
        self.name = name
        self.sessions: dict[int, Session] = {}
        self.state = RestorableMembership()
        self.participants = Participants()
        # The members of such a job need the orchestrator for more than reforming.
        self.is_relied_on = False
        self._fates, self._dropped, self._on_change = fates, dropped, on_change
        self._store = Store()
        self._answers = Answers()
        # These answer `joiners` once the members of a restored job have said what they were told.
        self._deferred: list[Callable[[], None]] = []
        self._run, self._epoch = "", -1
        self._now = 0.0
        self._ticks_left = 0
        self._timer: asyncio.TimerHandle | None = None
        self._abandoning: asyncio.TimerHandle | None = None

    @property
    def is_deserted(self) -> bool:
        """Whether it has no participant, and none of its nodes has a connection."""
        is_away = all(node in self.state.away for node in self.sessions)
        return is_away and not self.participants.present

    def welcome(self, session: Session, profile: Attach, expel: Callable[[], None]) -> str | None:
        """Take a participant in, or else return why not. `expel` ends its session."""

        def dropped() -> None:
            expel()
            self._drop(session)
            if not self.state.members and not self.participants.has_guests:
                self._store = Store()
            self._on_change(self)

        self.is_relied_on = True
        return self.participants.attach(session, profile, dropped)

    def arrive(self, session: Session, profile: messages.Profile) -> None:
        self.sessions[session.id] = session
        self.state.arrive(session.id, profile, session.hosts)
        self._advance()

    def rejoin(self, session: Session, claim: messages.Rejoin, attachment: bytes) -> None:
        state, roster = self.state, None
        self.sessions[session.id] = session
        if claim.epoch is not None and claim.run is None:
            raise ProtocolError("an epoch of no run")
        if fate := self._fates.find(claim.run):
            ended = fate if claim.epoch is not None else messages.Dismiss(fate.cause, JOB_ENDED)
            session.stream.send(ended)
            return self.leave(session)
        if state.needs_roster(claim):
            roster = decode(attachment, messages.Roster)
            if all(member.id != session.id for member in roster.members):
                raise ProtocolError("a roster without its sender")
        state.rejoin(session.id, claim, roster, self._now)
        self._advance()
        # The deferred calls are answered only in the loop's next turn.
        for answer in claim.answers if claim.epoch == state.epoch else ():
            self._answers.restore(*answer)
        return None

    def attach(self, session: Session) -> None:
        self.state.attach(session.id, self._now)
        self._advance()

    def detach(self, session: Session, *, closed: bool) -> None:
        self.state.detach(session.id, self._now, closed)
        self._advance()

    def leave(self, session: Session) -> None:
        self.participants.leave(session)
        if session.id in self.sessions:
            self.state.leave(session.id, self._now)
            self._advance()

    def refuse_starters(self, dismissal: messages.Dismiss, *, host_too: bool) -> int:
        refused = self.state.refuse_starters(dismissal, host_too=host_too)
        self._advance()
        return refused

    def heard(self, session: Session) -> None:
        """The node is alive. That keeps the clock running, unless it only waits to join others."""
        if session in self.participants:
            return self.participants.heard(session)
        self.state.heard(session.id)
        if session.id in self.state.members or not self.state.running:
            was_stopped, self._ticks_left = not self._ticks_left, _TICKS_PER_SIGN
            if was_stopped:
                self._keep_time()
        return None

    def close(self) -> None:
        """Tell the nodes that wait to start whom they waited for, as they will outlive this."""
        self.participants.close()
        for timer in self._timer, self._abandoning:
            if timer is not None:
                timer.cancel()
        for node in self.state.starters.values():
            if node.ask and not self.state.running:
                self.sessions[node.id].stream.send(self.state.absent(node.id, self._now))

    def handle(self, session: Session, message: messages.ToOrchestrator, attachment: bytes) -> None:
        node, now = session.id, self._now
        match message:
            case _ if session in self.participants:
                self._hear_participant(session, message, attachment)
                return
            case messages.Call(number, messages.Leave()):
                self.leave(session)
                session.stream.send(messages.Reply(number))
                return
            # A node that was dismissed may go on sending until it has read that.
            case _ if node not in self.sessions:
                return
            case messages.Call(number, messages.Awaited()):
                session.stream.send(messages.Reply(number), encode(self.state.absent(node, now)))
                return
            case messages.Call(number, request) if node in self.state.members and isinstance(
                request, messages.MemberRequest
            ):
                self._call(session, number, request, attachment)
                return
            case messages.Cancel(number):
                self._cancel(session, number)
                return
            case messages.Ask():
                self.state.ask(node, message, now)
            case messages.Ready(ticket):
                self.state.ready(node, ticket)
            case messages.Failed(ticket, peers, misconfigured):
                reasons = {peer: printable(why, 500) for peer, why in peers.items()}
                self.state.failed(node, ticket, reasons, misconfigured, now)
            case messages.Withdraw(ticket):
                session.stream.send(messages.Withdrawn(ticket, self.state.absent(node, now)))
                self.state.withdraw(node, now)
            case messages.Suspect(epoch, accused, refused=True, closed=closed):
                self.state.doubt(node, epoch, accused, now, closed)
            case messages.Suspect(epoch, accused, unreachable):
                self.state.suspect(node, epoch, accused, unreachable, now)
            case messages.Departed(member):
                if member != node and {node, member} <= self.state.members.keys():
                    self.state.leave(member, now)
            case _:
                raise ProtocolError(f"an unexpected {type(message).__name__}")
        self._advance()

    def _hear_participant(self, session: Session, message: object, attachment: bytes) -> None:
        match message:
            case messages.Call(number, request) if isinstance(request, ChannelRequest):
                self.participants.serve(session, number, request)
            case messages.Call(number, request) if isinstance(request, messages.StoreRequest):
                self._call(session, number, request, attachment)
            case messages.Cancel(number):
                self._cancel(session, number)
                self.participants.cancel(session, number)
            case _ if isinstance(message, ChannelNews):
                self.participants.hear(session, message)
            case _:
                raise ProtocolError(f"an unexpected {type(message).__name__}")

    def _cancel(self, session: Session, number: int) -> None:
        if waiter := session.stop_waiting(number):
            self._store.withdraw(waiter)

    def _call(self, session: Session, number: int, request: messages.Request, value: bytes) -> None:
        if number in session.waiters:
            raise ProtocolError("an unexpected Call")
        recovery = self.state.recovery
        keys = _keys_read(request) if recovery else ()
        unknown = next((key for key in keys if not self._store.knows(key)), None)
        if recovery and isinstance(request, messages.Joiners) and recovery.is_gathering(self._now):
            self._deferred.append(partial(self._call, session, number, request, value))
        elif unknown is not None:
            session.stream.send(messages.Forgotten(number, unknown))
        else:
            try:
                self._serve(session, number, request, value)
            except UsageError as error:
                session.stream.send(messages.Refusal(number, str(error)))

    def _serve(
        self, session: Session, number: int, request: messages.Request, value: bytes
    ) -> None:
        store = self._store

        def reply(answer: int | None = None, attachment: bytes = b"") -> None:
            session.stop_waiting(number)
            session.stream.send(messages.Reply(number, answer), attachment)

        def wait(keys: Sequence[str], wake: Callable[[], None]) -> None:
            if (waiter := store.wait(keys, wake)) is None:
                return
            if session.waiting_bytes + waiter.cost > _MAX_WAITING_BYTES:
                store.withdraw(waiter)
                raise UsageError(
                    f"store: this node's waiting calls would take over {_MAX_WAITING_BYTES >> 20} "
                    "MiB at the orchestrator. Wait for fewer keys at a time."
                )
            session.waiters[number] = waiter
            session.waiting_bytes += waiter.cost

        self.is_relied_on |= not isinstance(request, messages.Joiners)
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
                reply(store.delete(key, remember=self.state.recovery is not None))

    def _drop(self, session: Session) -> None:
        while session.waiters:
            self._store.withdraw(session.waiters.popitem()[1])
        self._dropped(session)

    def _keep_time(self) -> None:
        if self._timer is None and self._ticks_left and self.sessions and self.state.needs_time:
            self._timer = asyncio.get_running_loop().call_later(_TICK, self._tick)

    def _tick(self) -> None:
        self._timer = None
        self._now += _TICK
        self._ticks_left -= 1
        self._advance()

    def _watch_for_desertion(self) -> None:
        away = self.state.away
        is_due = bool(away) and not self.state.running and not self._is_starting()
        if not is_due and self._abandoning is not None:
            self._abandoning.cancel()
            self._abandoning = None
        elif is_due and self._abandoning is None and (node := self.state.find(next(iter(away)))):
            seconds = min(_KEPT_TIMEOUTS * node.profile.peer_timeout, _KEPT_SECONDS)
            self._abandoning = asyncio.get_running_loop().call_later(seconds, self._abandon)

    def _is_starting(self) -> bool:
        proposal = self.state.proposal
        return proposal is not None and any(n not in self.state.away for n in proposal.asks)

    def _abandon(self) -> None:
        log.info("job %r: gave it up, as none of its nodes has come back", self.name)
        self.state.abandon()
        # The run has not ended for certain, so its nodes may yet restore it.
        self._abandoning, self._run = None, ""
        self._advance()

    def _advance(self) -> None:
        state, roster = self.state, b""
        for node, message in state.advance(self._now):
            if isinstance(message, messages.Dismiss):
                log.info("job %r: dismissed a node: %s", self.name, message.reason)
                self._fates.record(node, message)
            if (session := self.sessions.get(node)) is None:
                continue
            if isinstance(message, messages.Propose):
                nonce = f"{time.time_ns():016x}{os.urandom(16).hex()}"
                roster = roster or encode(state.roster(nonce))
                session.stream.send(message, roster)
            elif isinstance(message, messages.Ping):
                session.stream.ping()
            else:
                session.stream.send(message)
        for node in state.take_forgotten():
            if session := self.sessions.pop(node, None):
                self._drop(session)
        if (state.run, state.epoch) != (self._run, self._epoch):
            self._note_epoch()
        if self._deferred and not (state.recovery and state.recovery.is_gathering(self._now)):
            asyncio.get_running_loop().call_soon(_call_all, self._deferred)
            self._deferred = []
        self._keep_time()
        self._watch_for_desertion()
        self._on_change(self)

    def _note_epoch(self) -> None:
        state = self.state
        if state.members:
            how = ", as its nodes tell" if state.recovery else ""
            count = len(state.members)
            log.info("job %r: epoch %d has %d nodes%s", self.name, state.epoch, count, how)
        if self._run and self._run != state.run:
            reason = "the job ended while this node had no connection to the orchestrator."
            self._fates.record(self._run, messages.Dismiss(messages.Cause.LOST, reason))
        # Guests come before a run and stay after it, and the store is theirs as well.
        if (self._run != state.run or not state.members) and not self.participants.has_guests:
            self._store = Store()
        self._run, self._epoch, self._answers = state.run, state.epoch, Answers()


def _call_all(calls: Sequence[Callable[[], None]]) -> None:
    for call in calls:
        call()


def _keys_read(request: messages.Request) -> Sequence[str]:
    match request:
        case messages.Get(key) | messages.Add(key) | messages.Delete(key):
            return [key]
        case messages.Wait(keys) | messages.Check(keys):
            return keys
    return ()
