"""The two ends of a point-to-point message at its receiver: the letter, and the `recv`.

A `recv` whose await is cancelled after it was matched still finishes, but its letter goes back to
the front of the queue. Whoever asks first gets it: that `recv`, awaited again, or the next one.
"""

from dataclasses import dataclass, field
from typing import Any

from collective.actors.call import Call, Site
from collective.actors.member import Member
from collective.devices.base import Array
from collective.errors import CollectiveError
from collective.ops.point_to_point import Recv, Tag
from collective.ops.values import Dress, Layout, Value, allocate

# What a letter costs to hold, however small it is.
_OVERHEAD_BYTES = 256


@dataclass(eq=False)
class Letter:
    target: int
    source: int
    tag: Tag
    id: int  # of its transfer
    layout: Layout
    dress: Dress
    send: Call | None  # if the sender is on this node
    request: Recv | None = None  # what the transfer fills, once it has been started
    value: Value | None = None  # once it has arrived
    arrived: bool = False
    counted: bool = False  # against the receiver's limit
    returned: bool = False  # to the queue, by the last of `receipts`
    receipts: list["Receipt"] = field(default_factory=list)

    @property
    def weight(self) -> int:
        return max(self.layout.nbytes, _OVERHEAD_BYTES)

    @property
    def receipt(self) -> "Receipt | None":
        return self.receipts[-1] if self.receipts else None

    def unfinished(self) -> list["Receipt"]:
        return [receipt for receipt in self.receipts if not receipt.done()]

    def was_claimed(self) -> bool:
        return self.returned and bool(self.receipts) and self.receipts[-1].claimed

    def give_to(self, receipt: "Receipt") -> "Receipt | None":
        """Returns the `recv` that it is taken from, if there is one."""
        earlier = self.receipt
        if earlier is not None:
            earlier.superseded = True
        self.receipts = [*self.unfinished(), receipt]
        self.counted = self.returned = False
        receipt.letter = self
        return earlier


class Receipt(Call):
    """A `recv`."""

    def __init__(self, member: Member, site: Site) -> None:
        super().__init__(member, "recv", site)
        self.letter: Letter | None = None
        self.claimed = False  # its maker has seen the result
        self.superseded = False  # a later `recv` has taken its letter
        self._abandoned = self._filled = False
        self._matching: tuple[int | None, Tag] | None = None

    @property
    def wanted(self) -> int | None:
        return self._match()[0]

    @property
    def tag(self) -> Tag:
        return self._match()[1]

    def rescue(self) -> list[tuple[Array, Array]]:
        """Its arrays have been filled. Returns the copies that an abandoned letter still needs."""
        with self.member.lock:
            self._filled = True
            return self._move_out() if self._abandoned else []

    def deliver(self, letter: Letter) -> None:
        assert self.request is not None
        self.source = letter.source
        self.member.count(letter.layout.nbytes)
        self.end(self.request.result())

    def withdrawn_error(self) -> CollectiveError:
        return self.member.usage_error(self, "it was withdrawn when its await was cancelled")

    def _match(self) -> tuple[int | None, Tag]:
        if isinstance(self.request, Recv):
            self._matching = self.request.source, self.request.tag
        return self._matching or (None, 0)

    def _move_out(self) -> list[tuple[Array, Array]]:
        """A letter that lies only in an `out` must leave it before the user is free to write."""
        letter = self.letter
        if letter is None or letter.value is None or letter.value.given is None:
            return []
        borrowed = letter.value
        letter.value = allocate(letter.layout, letter.dress, self.member.seat.device)
        letter.value.blob = borrowed.blob
        return list(zip(letter.value.arrays, borrowed.arrays, strict=True))

    def _cancelled(self) -> None:
        if self.claimed or self._error is not None:
            return
        with self.member.lock:
            self._abandoned = True
            pairs = self._move_out() if self._filled else []
        if pairs:
            self.member.seat.device.copy(pairs, None)
        self.member.runtime.post(self.member.coordinator.postbox.abandon, self)

    def _outcome(self) -> Any:
        if self.superseded:
            raise self.withdrawn_error()
        self.claimed = True
        if self.letter is not None and not self._abandoned:
            self.letter.receipts, self.letter = [], None  # lets go of a held copy at once
        return super()._outcome()
