"""A node's end of its connection to the orchestrator."""

import asyncio
import contextlib
import itertools
import logging
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from collective.cluster.orchestrator import messages
from collective.errors import CollectiveError, ConfigError, PeerLostError, UsageError, printable
from collective.transport.channel import Channel, Message, ProtocolError, pack, unpack

log = logging.getLogger("collective.cluster.orchestrator")

_PING_SECONDS = 0.5
_DOUBTED_SECONDS = 1.5  # of silence, from an orchestrator whose host node is already lost


class Link:
    """Owns `channel`. Once `failure` is set, every call raises a copy of it."""

    def __init__(
        self, channel: Channel, where: str, peer_timeout: float, report: Callable[[], Any]
    ) -> None:
        self.failure: CollectiveError | None = None
        self.vanished = False  # the failure is only that the connection closed
        self.waitlisted = False
        self.missing: tuple[list[int], str] | None = None  # a closing orchestrator's last words
        self.own_ranks: range = range(0)
        self._channel = channel
        self._where = where
        self._peer_timeout = peer_timeout
        self._report = report
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[tuple[Any, bytes] | CollectiveError]] = {}
        self._decisions: deque[Message] = deque(maxlen=1024)
        self._decided = asyncio.Event()
        self._host: str | None = None
        self._host_ranks: range = range(0)
        self._silence_limit = peer_timeout
        self._silence = 0.0
        self._activity = 0
        self._pinged = False
        self._waiting = 0
        self._watchdog: asyncio.TimerHandle | None = None
        channel.start(self._handle, self._lost)

    def hosted_by(self, name: str | None, ranks: range = range(0)) -> None:
        """Note which member's process holds the orchestrator, if any does.

        Such an orchestrator is silent while that process holds its GIL. The connections' heartbeats
        go on, so it counts as alive until `doubt`.
        """
        self._host, self._host_ranks = name, ranks
        self._silence_limit = math.inf if name else self._peer_timeout

    def doubt(self) -> None:
        """The member that holds the orchestrator is unreachable."""
        self._silence_limit = min(self._peer_timeout, _DOUBTED_SECONDS)

    def send(self, message: Message) -> None:
        self._channel.send(message)

    async def call(self, *request: Any, attachment: bytes = b"") -> tuple[Any, bytes]:
        """The request is queued before the first suspension. Cancelling withdraws a waiter."""
        self.check()
        number = next(self._numbers)
        try:
            self._channel.send(["call", number, *request], attachment)
        except (ProtocolError, OverflowError, TypeError) as error:
            raise UsageError(f"store.{request[0]}: {error}.") from None
        self._calls[number] = self._loop.create_future()
        try:
            with self._watched():
                outcome = await self._calls[number]
        finally:
            if self._calls.pop(number, None) is not None:
                self._channel.send(["cancel", number])
        if isinstance(outcome, CollectiveError):
            raise type(outcome)(str(outcome), outcome.ranks)
        return outcome

    async def decision(self, ticket: int) -> Message:
        """The next message about the ask with this ticket."""
        with self._watched():
            while True:
                while self._decisions:
                    kind, about, *terms = self._decisions.popleft()
                    if about == ticket:
                        return [kind, *terms]
                self.check()
                self._decided.clear()
                await self._decided.wait()

    def check(self) -> None:
        if self.failure is not None:
            raise type(self.failure)(str(self.failure), self.failure.ranks)

    def close(self, failure: CollectiveError) -> None:
        """Pending calls fail with `failure`, unless there is an earlier one."""
        self.failure = self.failure or failure
        self._channel.close()
        if self._watchdog is not None:
            self._watchdog.cancel()
        for number in list(self._calls):
            self._answer(number, self.failure)
        self._decided.set()

    def _answer(self, number: int, outcome: tuple[Any, bytes] | CollectiveError) -> None:
        if (call := self._calls.pop(number, None)) is not None and not call.done():
            call.set_result(outcome)

    def _handle(self, message: Message, attachment: bytes) -> None:
        match message:
            case ["reply", int(number), value]:
                self._answer(number, (value, attachment))
            case ["refuse", int(number), str(text)]:
                self._answer(number, UsageError(printable(text)))
            case ["pong"]:
                pass
            case ["welcome", bool(embedded)]:
                self.hosted_by("another node" if embedded else None)
            case ["waitlisted"]:
                self.waitlisted = True
            case ["report", int(number)]:
                self._channel.send(["report", number], self._packed_report())
            case ["propose", int(), int(), str(), int(rank), float(), int() | None]:
                roster = messages.read_roster(unpack(attachment))
                if not 0 <= rank < len(roster):
                    raise messages.malformed(message)
                self._decide([*message, roster])
            case ["commit" | "recall", int()]:
                self._decide(message)
            case ["absent", int(ticket), list(numbers), str(why)]:
                self._decide(["absent", ticket, _whole(numbers), printable(why)])
            case ["missing", list(numbers), str(why)]:
                self.missing = _whole(numbers), printable(why)
            case ["dismiss", "evicted", str(reason), list()]:
                text = f"this node was evicted, and {printable(reason)}. Re-enter with join=True."
                self.close(PeerLostError(text, self.own_ranks))
            case ["dismiss", "config" | "lost" as kind, str(reason), list(numbers)]:
                error = ConfigError if kind == "config" else PeerLostError
                self.close(error(printable(reason), _whole(numbers)))
            case _:
                raise messages.malformed(message)

    def _decide(self, message: Message) -> None:
        self._decisions.append(message)
        self._decided.set()

    def _packed_report(self) -> bytes:
        try:
            packed = pack(self._report())
        except Exception:
            log.exception("cannot report this node's status")
            return pack(None)
        return packed if len(packed) <= messages.MAX_REPORT else pack(None)

    def _lost(self, reason: str, vanished: bool = True) -> None:
        self.vanished = vanished
        text = f"lost the orchestrator {self._where}: {reason}."
        if self._host:
            text += f" It ran in {self._host}. One from `collective serve` outlives any node."
        self.close(PeerLostError(text, self._host_ranks))

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        self._waiting += 1
        if self._watchdog is None:
            self._keep_watch()
        try:
            yield
        finally:
            self._waiting -= 1

    def _keep_watch(self) -> None:
        # Silence is counted in steps, so that a stall of this process is not taken for one.
        if self._waiting and self.failure is None:
            step = min(_PING_SECONDS, self._peer_timeout / 2) / 2
            self._watchdog = self._loop.call_later(step, self._watch, step)

    def _watch(self, step: float) -> None:
        self._watchdog = None
        if self._activity != self._channel.activity:
            self._activity, self._silence, self._pinged = self._channel.activity, 0.0, False
        elif not self._pinged:
            self._channel.send(["ping"])
            self._pinged, self._silence = True, step
        else:
            self._silence += step
            if self._silence >= self._silence_limit:
                self._lost(f"it was silent for {self._silence:g} s", vanished=False)
        self._keep_watch()


def _whole(numbers: list[Any]) -> list[int]:
    if not all(isinstance(number, int) for number in numbers):
        raise ProtocolError("a malformed list of nodes")
    return numbers
