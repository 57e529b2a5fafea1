"""The two ends of a point-to-point message at its receiver: the letter, and the `recv`.

A letter is matched once. A `recv` whose await is cancelled after that still finishes, but it puts
a spare of its letter at the front of the queue. Whoever asks first gets the message: that `recv`,
awaited again, or another.
"""

from dataclasses import dataclass
from typing import Any

from collective.actors.call import Call, Site
from collective.actors.member import Member
from collective.devices.base import Array
from collective.errors import CollectiveError
from collective.requests.point_to_point import Tag
from collective.values.tree import Layout, TreeSpec, Value, allocate

# What a letter costs to hold, however small it is.
_OVERHEAD_BYTES = 256


@dataclass(eq=False)
class Letter:
    target: int
    source: int
    tag: Tag
    id: int  # of its transfer
    layout: Layout
    tree_spec: TreeSpec
    send: Call | None = None  # if the sender is on this node
    coming: bool = False  # its bytes are on their way, or here
    held: bool = False  # it counts against the receiver's limit
    value: Value | None = None  # once it has arrived
    receipt: "Receipt | None" = None  # from the match until that is done
    spare_of: "Receipt | None" = None

    @property
    def weight(self) -> int:
        return max(self.layout.nbytes, _OVERHEAD_BYTES)


class Receipt(Call):
    """A `recv`. Its member's lock orders what its caller does against what the postbox does."""

    def __init__(self, member: Member, site: Site) -> None:
        super().__init__(member, "recv", site)
        self.wanted: tuple[Tag, int | None] = 0, None
        self.letter: Letter | None = None  # until its caller has seen the result
        self.spare: Letter | None = None
        self._abandoned = self._filled = self._claimed = self._surrendered = False

    def fill(self) -> list[tuple[Array, Array]]:
        """Its arrays hold the message. Returns the copies to make before it may end."""
        with self.member.lock:
            first, self._filled = not self._filled, True
            return self._move_out() if first and self._abandoned else []

    def surrender(self) -> bool:
        """Let another `recv` have the message, unless the caller has seen it."""
        with self.member.lock:
            self._surrendered = not self._claimed
        return self._surrendered

    def withdrawn_error(self) -> CollectiveError:
        return self.member.usage_error(self, "it was withdrawn when its await was cancelled")

    def _move_out(self) -> list[tuple[Array, Array]]:
        """A message that lies only in an `out` must leave it before the user is free to write."""
        letter = self.letter
        if letter is None or letter.value is None or letter.value.given is None:
            return []
        borrowed = letter.value
        letter.value = allocate(letter.layout, letter.tree_spec, self.member.context.device)
        letter.value.blob = borrowed.blob
        return list(zip(letter.value.arrays, borrowed.arrays, strict=True))

    def _cancelled(self) -> None:
        member = self.member
        with member.lock:
            if self._abandoned or self._claimed or self._error is not None:
                return
            self._abandoned = True
            pairs = self._move_out() if self._filled else []
        if pairs:
            member.context.device.copy(pairs, None)
        member.runtime.post(member.coordinator.postbox.abandon, self)

    def _outcome(self) -> Any:
        member = self.member
        with member.lock:
            if self._surrendered:
                raise self.withdrawn_error()
            self._claimed, self.letter = True, None
        if self._abandoned:
            member.runtime.post(member.coordinator.postbox.reclaim, self)
        return super()._outcome()
