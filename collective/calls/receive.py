"""The two things that meet at a message's receiver: its envelope, and a receive request.

An envelope is matched once. A `recv` whose await is cancelled after that still finishes, but a
spare of its envelope goes back among the unexpected ones, in the place that the message had.
Whoever asks first gets the message: that `recv`, awaited again, or another.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from collective.calls.call import Call
from collective.devices.base import Array
from collective.errors import UsageError
from collective.protocol.messages import Offer
from collective.values.staging import paired
from collective.values.tree import Value, allocate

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
    """

    offer: Offer
    serial: int
    sender: Call | None = None
    coming: bool = False
    held: bool = False
    value: Value | None = None
    receive: "Receive | None" = None
    spare_of: "Receive | None" = None

    @property
    def weight(self) -> int:
        return max(self.offer.layout.nbytes, _OVERHEAD_BYTES)


class Receive(Call):
    """A `recv`. Its caller and the coordinator decide their races by who first writes to a dict.

    It keeps its `envelope` until its caller has seen the result, and its `spare` once cancelled.
    """

    envelope: Envelope | None = None
    spare: Envelope | None = None

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._winners: dict[str, object] = {}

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
        if not self._wins("out", "cancelled") and (pairs := self._move_out()):
            self.queue.context.device.copy(pairs, None)
        self.queue.outlets.to_coordinator(Cancelled(self))

    def _outcome(self) -> Any:
        if not self._wins("message", "caller"):
            raise self.withdrawn_error()
        self.envelope = None
        if "cancel" in self._winners:
            self.queue.outlets.to_coordinator(Reclaimed(self))
        return super()._outcome()


class Cancelled(NamedTuple):
    """A message for the coordinator: an await of this `recv` was cancelled."""

    call: Receive


class Reclaimed(NamedTuple):
    """A message for the coordinator: this `recv` was awaited again after all."""

    call: Receive
