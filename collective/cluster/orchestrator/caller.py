"""Calls to the orchestrator and their answers, for a node and for a participant alike."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args

import msgspec

from collective.cluster.orchestrator import messages
from collective.cluster.orchestrator.link import Link, Owner
from collective.cluster.orchestrator.locate import Site
from collective.errors import CollectiveError, PeerLostError, UsageError, printable
from collective.transport.channel import Channel
from collective.transport.codec import Message, ProtocolError, encode
from collective.transport.waiting import Tasks

log = logging.getLogger("collective.orchestrator")

_REQUESTS = {kind.__name__.lower(): kind for kind in get_args(messages.MemberRequest)}

_Outcome = tuple[Any, bytes] | CollectiveError


@dataclass
class _Pending:
    """A call that awaits its answer. `handle` is its message's in the stream."""

    call: messages.Call
    attachment: bytes
    handle: int
    answer: asyncio.Future[_Outcome]


class Caller(Owner):
    """It owns `channel`. `report` returns the plain data that answers a question about its status.

    With a `site`, and `tasks` to dial it in, a silence fails only the calls that wait just then.
    Once the caller has failed for good or closed, every call raises a copy of that first error.

    Attributes:
        store_loss: A sentence that says that the store has lost its keys, if it has.
    """

    def __init__(
        self,
        channel: Channel,
        where: str,
        peer_timeout: float,
        report: Callable[[bytes], Any],
        site: Site | None,
        tasks: Tasks | None,
    ) -> None:
        self.store_loss = ""
        self._where, self._peer_timeout, self._report = where, peer_timeout, report
        self._loop = asyncio.get_running_loop()
        self._failure: CollectiveError | None = None
        self._numbers = itertools.count()
        self._calls: dict[int, _Pending] = {}
        self._link = Link(self, channel, peer_timeout, site, tasks)

    def send(self, message: Message, attachment: bytes = b"") -> None:
        if self._failure is None:
            self._link.stream.send(message, attachment)

    async def call(
        self, request: messages.Request, attachment: bytes = b"", *, watched: bool = True
    ) -> tuple[Any, bytes]:
        """Return the reply's value and attachment.

        The request is queued before the first suspension, and cancelling withdraws it. Unless the
        call is `watched`, no silence during it counts against the orchestrator.
        """
        self.check()
        call = messages.Call(number := next(self._numbers), request)
        handle = self._link.stream.send(call, attachment)
        answer = self._loop.create_future()
        self._calls[number] = _Pending(call, attachment, handle, answer)
        try:
            with self._link.watched() if watched else contextlib.nullcontext():
                outcome: _Outcome = await answer
        finally:
            self._withdraw(number)
        if isinstance(outcome, CollectiveError):
            raise copy_of(outcome)
        return outcome

    async def request(self, op: str, *args: Any) -> Any:
        """Make the `MemberRequest` that `op` names. The store's values go in and come out encoded.

        Requests are applied in the order in which their coroutines start.
        """
        kind = _REQUESTS[op]
        *fields, value = args if kind is messages.Set else (*args, b"")
        try:
            # A malformed request would cost the caller its connection, so it is validated here too.
            request = msgspec.convert((kind.__name__, *fields), kind)
            answer, attachment = await self.call(request, bytes(value))
        except (msgspec.ValidationError, ProtocolError, OverflowError) as error:
            raise UsageError(f"store.{op}: {error}.") from None
        return attachment if kind is messages.Get else answer

    def check(self) -> None:
        if self._failure is not None:
            raise copy_of(self._failure)

    def close(self, failure: CollectiveError) -> None:
        """Fail the pending calls with `failure`, unless there is an earlier one."""
        self._failure = self._failure or failure
        self._link.close()
        for number in list(self._calls):
            self._answer(number, self._failure)

    def receive(self, message: messages.ToNode, attachment: bytes) -> None:
        match message:
            case messages.Reply(number, value):
                self._answer(number, (value, attachment))
            case messages.Refusal(number, reason):
                self._answer(number, UsageError(printable(reason)))
            case messages.Forgotten(number, key):
                text = f"store: {key!r:.200} has not been set again. {self.store_loss}"
                advice = "Until the next reform(), only keys that are set anew can be used."
                self._answer(number, PeerLostError(f"{text} {advice}"))
            case messages.Report():
                self.send(message, self._encoded_report(attachment))

    def _call_again(self) -> None:
        """Put the pending calls to an orchestrator that has forgotten the session."""
        for pending in self._calls.values():
            pending.handle = self._link.stream.send(pending.call, pending.attachment)

    def _fail_calls(
        self, error: CollectiveError, kinds: Any = object, withdraw: bool = True
    ) -> None:
        """Fail the pending calls of these kinds. A new stream has none of them to `withdraw`."""
        for number, pending in list(self._calls.items()):
            if isinstance(pending.call.request, kinds):
                self._withdraw(number) if withdraw else self._calls.pop(number)
                if not pending.answer.done():
                    pending.answer.set_result(error)

    def _note_store_loss(self) -> None:
        self.store_loss = (
            f"The orchestrator {self._where} was restarted, or had given this job up, "
            "and the store's old keys are gone."
        )

    def _answer(self, number: int, outcome: _Outcome) -> None:
        if (pending := self._calls.pop(number, None)) and not pending.answer.done():
            pending.answer.set_result(outcome)

    def _withdraw(self, number: int) -> None:
        pending = self._calls.pop(number, None)
        if pending is not None and not self._link.stream.retract(pending.handle):
            self.send(messages.Cancel(number))

    def _encoded_report(self, question: bytes) -> bytes:
        try:
            encoded = encode(self._report(question))
        except Exception:
            log.exception("cannot report this node's status")
            return encode(None)
        return encoded if len(encoded) <= messages.MAX_REPORT else encode(None)


def copy_of(error: CollectiveError) -> CollectiveError:
    return type(error)(str(error), error.ranks)
