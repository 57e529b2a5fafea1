"""A fault says why a group is broken. Its `Cause` steers control, and its text is made last."""

from collections.abc import Sequence
from enum import IntEnum, auto

from msgspec.structs import replace

from collective.errors import (
    CollectiveError,
    CollectiveTimeoutError,
    MismatchError,
    PeerLostError,
    name_all,
    printable,
)
from collective.limits import limit_note
from collective.protocol.group import Group, is_view
from collective.transport.codec import Message

_MAX_DETAILS = 16


class Cause(IntEnum):
    RAISED = auto()
    RAISED_MISMATCH = auto()
    LOST = auto()
    SILENT = auto()
    MALFORMED = auto()
    LEFT_WHILE_NEEDED = auto()
    LEFT_WITH_CALLS = auto()
    ABSENT = auto()
    UNFINISHED = auto()
    UNRECEIVED = auto()
    UNDELIVERED = auto()
    ENDED = auto()
    UNREACHABLE = auto()
    # Its connection has ended. It may be healthy, so nobody holds this against it.
    DISCONNECTED = auto()
    # The ranks are those of a host that has found itself without the network.
    CUT_OFF = auto()
    EXHAUSTED = auto()
    # An exception, such as Ctrl-C, has left one of its collectives half made.
    INTERRUPTED = auto()


_TIMEOUTS = Cause.ABSENT, Cause.UNFINISHED, Cause.UNRECEIVED, Cause.UNDELIVERED
_LOSSES = (
    Cause.LOST, Cause.SILENT, Cause.MALFORMED, Cause.UNREACHABLE, Cause.DISCONNECTED, Cause.CUT_OFF
)  # fmt: skip
_REASONS = {
    Cause.RAISED: "raised {subject}",
    Cause.RAISED_MISMATCH: "raised {subject}",
    Cause.INTERRUPTED: "raised {subject}",
    Cause.LOST: "({subject}) was lost: {how}",
    Cause.SILENT: "({subject}) went silent for {seconds:g} s: stopped, or cut off",
    Cause.UNREACHABLE: "({subject}) could not be reached for {seconds:g} s: {how}",
    Cause.DISCONNECTED: "({subject}) was lost: {how}",
    Cause.CUT_OFF: "({subject}) was cut off: its host reached no other for {seconds:g} s ({how})",
    Cause.EXHAUSTED: "({subject}) could not make a connection: {how}",
    Cause.MALFORMED: "({subject}) sent a message that makes no sense",
    Cause.LEFT_WHILE_NEEDED: "{how} while {subject} needed it",
    Cause.LEFT_WITH_CALLS: "{how} with calls in flight",
    Cause.ABSENT: "had not called {subject} within the timeout of {seconds:g} s",
    Cause.UNFINISHED: "every rank had called {subject}, but it had not finished within the "
    "timeout of {seconds:g} s",
    Cause.UNRECEIVED: "had not received a send at {subject} after {seconds:g} s",
    Cause.UNDELIVERED: "had not finished sending to a recv at {subject} after {seconds:g} s",
    Cause.ENDED: "the group has closed",
}


class Fault(Message, frozen=True):
    """A fault travels between nodes, so it counts in world ranks.

    With a `group` it breaks that one alone, and otherwise all that hold one of its `ranks`.
    Where those are `CUT_OFF`, their groups among themselves go on.
    `subject`, `how` and `seconds` fill in its text, and `details` has a line for some ranks.
    """

    cause: Cause
    ranks: tuple[int, ...] = ()
    subject: str = ""
    how: str = ""
    seconds: float = 0.0
    group: int | None = None
    details: tuple[tuple[int, str], ...] = ()

    @classmethod
    def raised(
        cls, ranks: tuple[int, ...], error: BaseException, node: int | None = None
    ) -> "Fault":
        """The error was raised in this process, which is `node`."""
        note = limit_note(error, node)
        try:
            text = str(error)[: 1000 if note else 2000]
        except Exception:
            text = ""
        cause = Cause.RAISED_MISMATCH if isinstance(error, MismatchError) else Cause.RAISED
        return cls(cause, ranks, type(error).__name__ + (text and f": {text}") + note)

    @property
    def reason(self) -> str:
        """What the ranks did, or a whole clause if there are none."""
        return _REASONS[self.cause].format(subject=self.subject, how=self.how, seconds=self.seconds)

    @property
    def is_loss(self) -> bool:
        """Whether the ranks' nodes are gone, and not only at fault."""
        return self.cause in _LOSSES

    @property
    def spares_views(self) -> bool:
        """Whether the ranks are only out of step, which has no bearing on a group apart."""
        return self.cause in _TIMEOUTS or self.cause is Cause.INTERRUPTED

    def found_in(self, group: int) -> "Fault":
        """Return the fault as it is declared, now that it has been found in this group."""
        return replace(self, group=group) if is_view(group) and not self.is_loss else self

    def breaks(self, group: Group) -> bool:
        if self.group is not None:
            return self.group == group.id
        if self.spares_views and is_view(group.id):
            return False
        held = len(set(self.ranks).intersection(group.ranks))
        return held > 0 and (self.cause is not Cause.CUT_OFF or held < len(group.ranks))

    def missing(self, node: int, node_of: Sequence[int]) -> tuple[int, ...]:
        """Return the world ranks that `node` has to do without. `node_of` gives each one's node."""
        if self.cause is Cause.CUT_OFF and any(node_of[rank] == node for rank in self.ranks):
            return tuple(sorted(set(range(len(node_of))).difference(self.ranks)))
        return self.ranks

    def error(self, label: str, group: Group) -> CollectiveError:
        """Return the error of the call `label`, with the ranks numbered as in its group."""
        numbers = {world: rank for rank, world in enumerate(group.ranks)}
        at_fault = [numbers[world] for world in self.ranks if world in numbers]
        who = f"{name_all(at_fault)} " if at_fault else ""
        sides: dict[str, list[int]] = {}
        for world, line in self.details:
            if world in numbers:
                sides.setdefault(printable(line), []).append(numbers[world])
        lines = [f"{label}: {who}{printable(self.reason)}"]
        lines += [f"  {name_all(side)}: {line}" for line, side in sides.items()][:_MAX_DETAILS]
        lines.append("The group is broken. Its survivors can go on after reform().")
        kind = CollectiveTimeoutError if self.cause in _TIMEOUTS else PeerLostError
        return kind("\n".join(lines), at_fault)
