"""A node's end of its connection to the orchestrator."""

import asyncio
import itertools
import logging
import math
from collections import deque
from collections.abc import Awaitable, Callable, Container, Sequence
from typing import Any

from collective.cluster.orchestrator import messages
from collective.cluster.orchestrator.messages import Cause, Decision, Roster
from collective.errors import (
    CollectiveError,
    ConfigError,
    PeerLostError,
    UsageError,
    name_all,
    printable,
)
from collective.transport.channel import Channel
from collective.transport.codec import ProtocolError, decode, encode

log = logging.getLogger("collective.orchestrator")

_PING_SECONDS = 0.5
# An orchestrator whose host node is already lost may be silent for only this long.
_DOUBTED_SECONDS = 1.5


class OrchestratorClient:
    """Makes calls, queues decisions, and notices when the orchestrator is lost. It owns `channel`.

    Once the client has failed or closed, every call raises a copy of that first error.

    Attributes:
        proposed: The roster of the latest proposal.
        roster: The roster of this node's epoch, once it is in one.
        host_ranks: The ranks to blame if the orchestrator is lost.
        absent: The last words of an orchestrator that closed while this node waited to start.
        may_retry: The connection closed before this node had a stake in the job, so the
            orchestrator may have been an earlier run's.
    """

    proposed: Roster

    def __init__(
        self, channel: Channel, where: str, peer_timeout: float, report: Callable[[bytes], Any]
    ) -> None:
        self.roster: Roster | None = None
        self.host_ranks: Sequence[int] = ()
        self.absent: messages.Absent | None = None
        self.may_retry = False
        self.send = channel.send
        self._channel = channel
        self._where = where
        self._peer_timeout = peer_timeout
        self._report = report
        self._loop = asyncio.get_running_loop()
        self._failure: CollectiveError | None = None
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[tuple[Any, bytes] | CollectiveError]] = {}
        self._decisions: deque[Decision] = deque(maxlen=1024)
        self._decided = asyncio.Event()
        self._waitlisted = False
        self._own_ranks: Sequence[int] = ()
        self._silence = 0.0
        self._activity = 0
        self._waiting = 0
        self._watchdog: asyncio.TimerHandle | None = None
        self._hosted_by(None)
        channel.start(messages.ToNode, self._handle, self._vanished)

    def adopt(self, roster: Roster, node_rank: int) -> None:
        """Note that this node has entered the roster's epoch."""
        self.roster, self._own_ranks = roster, roster.ranks([roster.members[node_rank].id])
        if (rank := roster.orchestrator_rank) is None:
            return self._hosted_by(None)
        host = roster.members[rank]
        ranks = roster.ranks([host.id])
        name = f"node {rank} ({name_all(ranks)}, pid {host.pid} on {host.hostname})"
        self._hosted_by(name, ranks, host.id)

    def doubt(self, unreachable: Container[int]) -> None:
        """Limit the orchestrator's silence if it lives in one of these members."""
        if self._host_id in unreachable:
            self._silence_limit = min(self._peer_timeout, _DOUBTED_SECONDS)

    async def call(
        self, request: messages.Request, attachment: bytes = b"", *, watched: bool = True
    ) -> tuple[Any, bytes]:
        """Return the reply's value and attachment.

        The request is queued before the first suspension, and cancelling withdraws it. Unless the
        call is `watched`, no silence during it counts against the orchestrator.
        """
        self.check()
        number = next(self._numbers)
        self.send(messages.Call(number, request), attachment)
        self._calls[number] = answer = self._loop.create_future()
        outcome: tuple[Any, bytes] | CollectiveError
        try:
            outcome = await (self._watched(answer) if watched else answer)
        finally:
            if self._calls.pop(number, None) is not None:
                self.send(messages.Cancel(number))
        if isinstance(outcome, CollectiveError):
            raise type(outcome)(str(outcome), outcome.ranks)
        return outcome

    async def decision(self, ticket: int) -> Decision:
        """Return the next message about the ask with this ticket."""
        while True:
            while self._decisions:
                if (decision := self._decisions.popleft()).ticket == ticket:
                    return decision
            self.check()
            self._decided.clear()
            await self._watched(self._decided.wait())

    def check(self) -> None:
        if self._failure is not None:
            raise type(self._failure)(str(self._failure), self._failure.ranks)

    def close(self, failure: CollectiveError) -> None:
        """Fail the pending calls with `failure`, unless there is an earlier one."""
        self._failure = self._failure or failure
        self._channel.close()
        if self._watchdog is not None:
            self._watchdog.cancel()
        for number in list(self._calls):
            self._answer(number, self._failure)
        self._decided.set()

    def _hosted_by(
        self, name: str | None, ranks: Sequence[int] = (), id: int | None = None
    ) -> None:
        """Note which node's process holds the orchestrator, if any does.

        Such an orchestrator is silent while that process holds its GIL. The node's heartbeats go
        on, so the orchestrator counts as alive until `doubt`.
        """
        self._host_name, self.host_ranks, self._host_id = name, ranks, id
        self._silence_limit = math.inf if name else self._peer_timeout

    def _answer(self, number: int, outcome: tuple[Any, bytes] | CollectiveError) -> None:
        if (call := self._calls.pop(number, None)) is not None and not call.done():
            call.set_result(outcome)

    def _handle(self, message: messages.ToNode, attachment: bytes) -> None:
        match message:
            case messages.Reply(number, value):
                return self._answer(number, (value, attachment))
            case messages.Refusal(number, reason):
                self._answer(number, UsageError(printable(reason)))
            case messages.Welcome(embedded):
                self._hosted_by("another node" if embedded else None)
            case messages.Waitlisted():
                self._waitlisted = True
            case messages.Report():
                self.send(message, self._encoded_report(attachment))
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
        if isinstance(message, Decision):
            self._decisions.append(message)
            self._decided.set()

    def _note_proposal(self, roster: Roster, node_rank: int) -> None:
        rank = roster.orchestrator_rank
        if not max(node_rank, rank or 0) < len(roster.members) == len(roster.endpoints):
            raise ProtocolError("a malformed roster")
        self.proposed = roster
        if self.roster is None and rank is not None:
            self._hosted_by(f"node {rank}", [rank], roster.members[rank].id)

    def _encoded_report(self, question: bytes) -> bytes:
        try:
            encoded = encode(self._report(question))
        except Exception:
            log.exception("cannot report this node's status")
            return encode(None)
        return encoded if len(encoded) <= messages.MAX_REPORT else encode(None)

    def _vanished(self, reason: str) -> None:
        self.may_retry = not self._waitlisted and self._host_id is None
        self._lost(reason)

    def _lost(self, reason: str) -> None:
        text = f"lost the orchestrator {self._where}: {reason}."
        if self._host_name:
            text += f" It ran in {self._host_name}. One from `collective serve` outlives any node."
        self.close(PeerLostError(text, self.host_ranks))

    async def _watched(self, answer: Awaitable[Any]) -> Any:
        """Wait for `answer`. The orchestrator's silence counts only while somebody waits."""
        self._waiting += 1
        self._keep_watch()
        try:
            return await answer
        finally:
            self._waiting -= 1

    def _keep_watch(self) -> None:
        # Silence is counted in steps, so that a stall of this process is not taken for one.
        if self._watchdog is None and self._waiting and self._failure is None:
            step = min(_PING_SECONDS, self._peer_timeout / 2) / 2
            self._watchdog = self._loop.call_later(step, self._watch, step)

    def _watch(self, step: float) -> None:
        self._watchdog = None
        self._silence += step
        if self._activity != self._channel.activity:
            self._activity, self._silence = self._channel.activity, 0.0
        elif self._silence == step:
            # The first silent step prompts a ping.
            self.send(messages.Ping())
        elif self._silence >= self._silence_limit:
            self._lost(f"it was silent for {self._silence:g} s")
        self._keep_watch()
