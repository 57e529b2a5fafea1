"""A receive request, and what becomes of its message if its await is cancelled.

An envelope is matched once. A `recv` whose await is cancelled after that still finishes, but a
spare of its envelope goes back among the unexpected ones, in the place that the message had.
Whoever asks first gets the message: that `recv`, awaited again, or another.
"""

from typing import Any, NamedTuple

from collective.calls.call import Call
from collective.calls.envelope import Envelope, open_envelope
from collective.devices.base import Array
from collective.devices.cpu import CPU
from collective.errors import CollectiveError, UsageError
from collective.limits import limit_note
from collective.transport.executor import DONE, Delivered, Receipt, Ticket
from collective.transport.frames import Header
from collective.values.staging import paired
from collective.values.tree import allocate, flatten


class Receive(Call):
    """A `recv`. Its caller and the coordinator decide their races by who first writes to a dict.

    It keeps its `envelope` until its caller has seen the result, and its `spare` once cancelled.
    If the C core has it, or has matched it, it keeps its ticket as a `receipt` instead.
    """

    __slots__ = ("_winners", "envelope", "receipt", "source", "spare", "tag")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.source = self.tag = None
        self.envelope: Envelope | None = None
        self.spare: Envelope | None = None
        self.receipt: Receipt | None = None
        self._winners: dict[str, object] = {}

    def read_receipt(self) -> Envelope | None:
        """Return the envelope that the core has matched it to, if any."""
        receipt = self.receipt
        if receipt is None or (matched := receipt.envelope()) is None:
            return None
        serial, (header, payload) = matched
        envelope = open_envelope(Delivered.of(serial, header, payload))
        envelope.coming, envelope.value, envelope.eager, envelope.owed = True, None, None, 0
        return envelope

    def resume(self) -> None:
        """Let the core end it after all, although it was cancelled."""
        self.ticket = receipt = self.receipt
        if receipt is not None and receipt.watch() == DONE:
            self.harvest(receipt)

    def harvest(self, ticket: Ticket) -> bool:
        """Only the core launches a receive. If this has a request, the coordinator has adopted it.

        A thread may have read the ticket before that, and the core then declines.
        """
        return ticket.collect(self, 0)

    def unbuildable(self, error: Exception) -> None:
        if (receipt := self.receipt) and (matched := receipt.envelope()):
            self.source = Header.unpack(matched[1][0]).tag
        note = limit_note(error, self.queue.group.node)
        complaint = f"rank {self.source}'s message cannot be built: {error!r}{note}."
        self.end(error=CollectiveError(f"recv on rank {self.rank}: {complaint}", [self.rank]))

    def fill(self) -> list[tuple[Array, Array]]:
        """Its arrays now hold the message. Return the copies to make before it may end."""
        return [] if self._wins("out", "filled") else self._move_out()

    def surrender(self) -> bool:
        """Let another `recv` have the message, unless the caller has seen it."""
        return self._wins("message", "another")

    def withdrawn_error(self) -> UsageError:
        return self.usage_error("it was withdrawn when its await was cancelled")

    def _wins(self, race: str, runner: object) -> bool:
        return self._winners.setdefault(race, runner) == runner

    def _move_out(self) -> list[tuple[Array, Array]]:
        """A message that lies only in an `out` must leave it before the user is free to write.

        That falls to whichever comes second, the filling or the cancelling.
        """
        envelope = self.envelope
        if envelope is None or envelope.value is None or envelope.value.given is None:
            return []
        borrowed, offer = envelope.value, envelope.offer
        envelope.value = allocate(offer.layout, offer.tree_spec, self.queue.context.device)
        envelope.value.blob = borrowed.blob
        return paired(envelope.value.arrays, borrowed.arrays)

    def _cancelled(self) -> None:
        if self._error or "message" in self._winners or not self._wins("cancel", object()):
            return
        # From here on the core does not end it. So either it has done so, or the coordinator will.
        self.ticket = None
        if self._done and not self._error and (envelope := self.read_receipt()):
            envelope.value = flatten(self._value, CPU, "the message", carries=True)
            self.envelope = envelope
            self._wins("out", "filled")
        if not self._wins("out", "cancelled") and (pairs := self._move_out()):
            self.queue.context.device.copy(pairs, None)
        if not self.queue.to_matching(Cancelled(self)) and not self._done:
            self.fail()

    def _outcome(self) -> Any:
        if self._winners.setdefault("message", "caller") != "caller":
            raise self.withdrawn_error()
        self.envelope = self.receipt = None
        if "cancel" in self._winners:
            self.queue.outlets.to_coordinator(Reclaimed(self))
        return self._value if self._error is None else super()._outcome()


class Cancelled(NamedTuple):
    """A message for the coordinator: an await of this `recv` was cancelled."""

    call: Receive


class Overdue(NamedTuple):
    """A message for the coordinator: this `recv` is `seconds` past its deadline."""

    call: Receive
    seconds: float


class Reclaimed(NamedTuple):
    """A message for the coordinator: this `recv` was awaited again after all."""

    call: Receive
