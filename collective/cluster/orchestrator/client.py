"""A node's requests to the orchestrator, and what it must tell one that has forgotten it."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Callable, Container, Sequence
from typing import Any

from collective.cluster.orchestrator import messages
from collective.cluster.orchestrator.caller import Caller, copy_of
from collective.cluster.orchestrator.locate import Site
from collective.cluster.orchestrator.messages import Cause, Decision, Roster
from collective.errors import (
    CollectiveError,
    ConfigError,
    PeerLostError,
    name_all,
    printable,
)
from collective.transport.channel import Channel
from collective.transport.codec import Message, ProtocolError, decode, encode
from collective.transport.waiting import Tasks

log = logging.getLogger("collective.orchestrator")

# An orchestrator whose host node is already lost may be silent for only this long.
_DOUBTED_SECONDS = 1.5
# The nodes take this much longer than `peer_timeout` to find out which host has been cut off.
_VERDICT_SECONDS = 0.5


class OrchestratorClient(Caller):
    """Makes a node's calls, queues decisions, and says when the orchestrator is lost.

    Attributes:
        proposed: The roster of the latest proposal.
        roster: The roster of this node's epoch, once it is in one.
        host_ranks: The ranks to blame if the orchestrator is lost.
        is_cut_off: This node's host has lost the network in this epoch, so a silence is its fault.
        absent: The last words of an orchestrator that closed while this node waited to start.
        may_retry: The connection closed before this node had a stake in the job, so the
            orchestrator may have been an earlier run's.
    """

    proposed: Roster

    def __init__(
        self,
        channel: Channel,
        where: str,
        peer_timeout: float,
        report: Callable[[bytes], Any],
        site: Site | None = None,
        tasks: Tasks | None = None,
    ) -> None:
        self.roster: Roster | None = None
        self.host_ranks: Sequence[int] = ()
        self.absent: messages.Absent | None = None
        self.may_retry = self.is_cut_off = False
        self._last_silence: CollectiveError | None = None
        self._decisions: deque[Decision] = deque(maxlen=1024)
        self._decided = asyncio.Event()
        self._own_ranks: Sequence[int] = ()
        self._is_served = False
        # The rest is what a `Rejoin` says, or what follows it.
        self._profile: messages.Profile | None = None
        self._awaited_run: str | None = None
        self._ticket: int | None = None
        self._ready_for: str | None = None
        self._testimony: dict[Message, None] = {}
        self._answers: deque[tuple[int, int, int]] = deque(maxlen=messages.MAX_ANSWERS)
        self._hosted_by(None)
        super().__init__(channel, where, peer_timeout, report, site, tasks)

    def send(self, message: Message, attachment: bytes = b"") -> None:
        match message:
            case messages.Profile():
                self._profile = message
            case messages.Ask(ticket):
                self._ticket, self._ready_for = ticket, None
            case messages.Ready(self._ticket):
                self._ready_for = self.proposed.key
            case messages.Withdraw(self._ticket):
                self._ticket = None
            case messages.Suspect() | messages.Departed():
                self._testimony[message] = None
        super().send(message, attachment)

    def adopt(self, roster: Roster, node_rank: int) -> None:
        """Note that this node has entered the roster's epoch."""
        self.roster, self._own_ranks = roster, roster.ranks([roster.members[node_rank].id])
        self._ticket, self.is_cut_off = None, False
        self._testimony.clear()
        self._answers.clear()
        if roster.restored:
            self._note_store_loss()
        if (rank := roster.orchestrator_rank) is None:
            return self._hosted_by(None)
        host = roster.members[rank]
        ranks = roster.ranks([host.id])
        name = f"node {rank} ({name_all(ranks)}, pid {host.pid} on {host.hostname})"
        self._hosted_by(name, ranks, host.id)

    def doubt(self, unreachable: Container[int]) -> None:
        """Limit the orchestrator's silence if it lives in one of these members."""
        self._is_doubted |= self._host_id in unreachable

    async def decision(self, ticket: int) -> Decision:
        """Return the next message about the ask with this ticket."""
        silence = self._last_silence
        while True:
            while self._decisions:
                if (decision := self._decisions.popleft()).ticket == ticket:
                    return decision
            self.check()
            if self._last_silence is not None and self._last_silence is not silence:
                raise copy_of(self._last_silence)
            self._decided.clear()
            with self._link.watched():
                await self._decided.wait()

    def close(self, failure: CollectiveError) -> None:
        super().close(failure)
        self._decided.set()

    # The link reports to these.

    def receive(self, message: messages.ToNode, attachment: bytes) -> None:
        match message:
            case messages.Reply(number, value):
                self._note_answer(number, value)
            case messages.Waitlisted(run):
                self._awaited_run = run
            case messages.Propose(_, node_rank):
                self._note_proposal(decode(attachment, Roster), node_rank)
            case messages.Absent():
                self.absent = message
            case messages.Dismiss(Cause.EVICTED, reason):
                text = f"this node was evicted, and {printable(reason)}. Re-enter with join=True."
                self.close(PeerLostError(text, self._own_ranks))
            case messages.Dismiss(cause, reason, node_ranks):
                error = ConfigError if cause is Cause.CONFIG else PeerLostError
                self.close(error(printable(reason), node_ranks))
        super().receive(message, attachment)
        if isinstance(message, Decision):
            self._decisions.append(message)
            self._decided.set()

    def accepts(self, welcome: messages.Welcome) -> bool:
        if not (self._is_served and welcome.embedded):
            self._is_served = not welcome.embedded
            if self.roster is None and self._host_id is None:
                self._hosted_by("another node" if welcome.embedded else None)
            return True
        # Some node 0 has found the port free. A running job waits for `collective serve` instead.
        if self.roster is None:
            self.lost("a node has taken its place")
        return False

    def renewed(self, *, restarted: bool, certain: bool) -> None:
        if self._profile is None:
            return self.lost("it has forgotten this connection")
        roster, stream = self.roster, self._link.stream
        claim = messages.Rejoin(
            self._profile,
            run=roster.run if roster else self._awaited_run,
            epoch=roster.epoch if roster else None,
            certain=certain,
            ticket=self._ticket,
            ready_for=self._ready_for if restarted else None,
            answers=tuple(self._answers),
        )
        stream.send(claim, encode(roster) if roster else b"")
        for message in self._testimony:
            stream.send(message)
        if roster is not None:
            self._note_store_loss()
            log.warning("%s", self.store_loss)
        # Whatever these calls had changed was lost with the store, so none takes effect twice.
        return self._call_again()

    def silence_limits(self) -> tuple[float, float]:
        """An orchestrator in a node's process is silent while that holds its GIL.

        The node's heartbeats go on, so it counts as alive until `doubt`. A node that waits to start
        has `connect_timeout`.
        """
        timeout = self._peer_timeout
        if self._is_doubted:
            return min(timeout, _DOUBTED_SECONDS), timeout
        if self._profile is None:
            return timeout, timeout
        if self.roster is None and self._awaited_run is None:
            return math.inf, math.inf
        return (math.inf, timeout + _VERDICT_SECONDS) if self._host_name else (timeout, timeout)

    def silent(self, reason: str) -> None:
        self._last_silence = self._cut_off(reason) or self._loss(reason)
        self._fail_calls(self._last_silence)
        self._decided.set()

    def lost(self, reason: str) -> None:
        self.may_retry = self._awaited_run is None and self._host_id is None
        self.close(self._loss(reason))

    def _hosted_by(
        self, name: str | None, ranks: Sequence[int] = (), id: int | None = None
    ) -> None:
        """Note which node's process holds the orchestrator, if any does."""
        self._host_name, self.host_ranks, self._host_id = name, ranks, id
        self._is_doubted = False

    def _note_answer(self, number: int, value: int | None) -> None:
        request = pending.call.request if (pending := self._calls.get(number)) else None
        epoch = self.roster.epoch if self.roster else None
        if isinstance(request, messages.Joiners) and request.epoch == epoch:
            self._answers.append((request.group, request.count, value or 0))

    def _note_proposal(self, roster: Roster, node_rank: int) -> None:
        if node_rank >= len(roster.members):
            raise ProtocolError("a malformed roster")
        self.proposed = roster
        if self.roster is None and (rank := roster.orchestrator_rank) is not None:
            self._hosted_by(f"node {rank}", [rank], roster.members[rank].id)

    def _cut_off(self, reason: str) -> PeerLostError | None:
        if not (self.is_cut_off and self.roster and (own := self._profile)):
            return None
        near = [member.id for member in self.roster.members if member.host == own.host]
        text = f"lost the orchestrator {self._where}: {reason}."
        text += f" This node's host, {own.hostname}, was cut off from the others."
        return PeerLostError(text, self.roster.ranks(near))

    def _loss(self, reason: str) -> PeerLostError:
        text = f"lost the orchestrator {self._where}: {reason}."
        if self._host_name:
            text += f" It ran in {self._host_name}. One from `collective serve` outlives any node."
        return PeerLostError(text, self.host_ranks)
