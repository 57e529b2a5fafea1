"""The two things that meet at a message's receiver: its envelope, and a receive request.

An envelope is matched once. A `recv` whose await is cancelled after that still finishes, but a
spare of its envelope goes back among the unexpected ones, in the place that the message had.
Whoever asks first gets the message: that `recv`, awaited again, or another.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from collective.calls.call import Call
from collective.devices.base import Array
from collective.devices.cpu import CPU
from collective.errors import CollectiveError, UsageError, printable
from collective.protocol.messages import Offer
from collective.requests.point_to_point import Tag
from collective.transport.codec import ProtocolError, decode
from collective.transport.executor import DONE, Delivered, Receipt, Ticket
from collective.transport.frames import EAGER, MIN_EAGER_COST, OPAQUE, Header
from collective.values import inline
from collective.values.staging import paired
from collective.values.tree import TreeSpec, Value, allocate, alone, flatten

# Holding an envelope costs this much, however small its message is.
_OVERHEAD_BYTES = 256


@dataclass(eq=False)
class Envelope:
    """An offered message, and how far it has come.

    Attributes:
        serial: Its place in the order of arrival.
        sender: The `send`, until it ends, if that was made on this node.
        coming: Its bytes are on their way, or here.
        held: It counts against the receiver's limit.
        value: The message, once it has arrived.
        receive: The request that it was matched to, until that ends.
        spare_of: The cancelled request that also has a claim to it.
        owed: The credit that its sender gets back once it is held or matched.
    """

    offer: Offer
    serial: int
    sender: Call | None = None
    coming: bool = False
    held: bool = False
    value: Value | None = None
    receive: "Receive | None" = None
    spare_of: "Receive | None" = None
    owed: int = 0

    @property
    def weight(self) -> int:
        return max(self.offer.layout.nbytes, _OVERHEAD_BYTES)


def open_envelope(delivered: Delivered) -> Envelope:
    """Return what a frame says. The data of an eager one is read only if it is all there.

    Raises:
        ProtocolError: The frame is malformed.
    """
    serial, header, payload = delivered
    if header.flags & OPAQUE:
        if (offer := decode(payload, Offer)).group != header.group:
            raise ProtocolError("a malformed message (it names two groups)")
        return Envelope(offer, serial)
    try:
        start = 4 + int.from_bytes(payload[:4], "little")
        tag, body, value = _read_tag(payload[4:start]), memoryview(payload)[start:], None
        if header.flags & EAGER and len(payload) == header.length:
            value = flatten(inline.unpack(body), CPU, "the message", carries=True)
            value.given, layout, tree_spec = None, value.layout, value.tree_spec
        if body[0] != inline.PACKED_KIND:
            kind, spec = inline.read_form(bytes(body[: inline.form_length(body)]))
            layout, tree_spec = alone(spec), TreeSpec((kind,))
        elif value is None:
            raise ValueError("its packed value is missing")
        if not header.flags & EAGER and (len(body) > inline.form_length(body) or not layout.nbytes):
            raise ValueError("it is not eager, and yet needs no transfer")
    except (ValueError, IndexError, RecursionError) as error:
        raise ProtocolError(f"a malformed message ({printable(error, 200)})") from None
    offer = Offer(header.group, header.call, header.tag, header.step, tag, layout, tree_spec)
    owed = max(header.length, MIN_EAGER_COST) if header.flags & EAGER else 0
    return Envelope(offer, serial, coming=bool(owed), value=value, owed=owed)


def _read_tag(data: bytes) -> Tag:
    if data[:1] == b"s":
        return data[1:].decode(errors="replace")
    if data[:1] != b"i" or len(data) != 9:
        raise ValueError("its tag is neither text nor an integer")
    return int.from_bytes(data[1:], "little", signed=True)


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
        envelope.coming, envelope.value, envelope.owed = True, None, 0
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
        complaint = f"rank {self.source}'s message cannot be built: {error!r}."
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


class Reclaimed(NamedTuple):
    """A message for the coordinator: this `recv` was awaited again after all."""

    call: Receive
