"""How ranks leave their groups, and what becomes of the calls that they leave behind.

A rank tells its group how many collectives it has made. Those go on, and any other call that needs
the rank breaks the group.
"""

from collections.abc import Sequence
from enum import Enum, auto

from collective.protocol.call import CallView
from collective.protocol.fault import Cause, Fault
from collective.protocol.group import Group
from collective.protocol.messages import Leaving, Left


class Departures:
    """The ranks that have left one group, and why."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self.why: dict[int, Leaving] = {}
        self._counts: dict[int, dict[str | None, int]] = {}

    def hear(self, left: Left) -> None:
        """A rank's first word counts, since later ones do not repeat its counts."""
        self.why.setdefault(left.rank, left.why)
        self._counts.setdefault(left.rank, dict(left.counts))

    def check_collective(self, call: CallView) -> Fault | None:
        """Return the fault if a rank left before it made this collective."""
        made = self._counts.items()
        absent = [rank for rank, counts in made if counts.get(call.name, 0) <= (call.sequence or 0)]
        return self.check(call, absent)

    def check(self, call: CallView, ranks: Sequence[int]) -> Fault | None:
        """Return the fault if the call needs one of these ranks, and all of them have left."""
        if not ranks or not all(rank in self.why for rank in ranks):
            return None
        return Fault(
            Cause.LEFT_WHILE_NEEDED,
            tuple(self._group.ranks[rank] for rank in ranks),
            f"{call.label} at {call.place}",
            self.why[ranks[0]],
            group=self._group.id,
        )


class Step(Enum):
    WAIT = auto()
    ANNOUNCE = auto()
    GIVE_UP = auto()
    FINISH = auto()


class Drain:
    """A local rank's way out of its groups.

    It announces its counts once they are final, and then waits for its calls. At the deadline it
    gives up, which breaks their groups. It still waits for them to fail, because until then the
    executor may touch their arrays.
    """

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._announced = self._gave_up = False

    def next(self, now: float, *, making: bool, in_flight: bool, requests: bool) -> Step:
        """Return what to do now.

        Args:
            now: The time, on the deadline's clock.
            making: A thread is in the middle of making a call, or a chain will make more.
            in_flight: A collective, a `send` or a `recv` has not ended.
            requests: A control request, or the node's part in a refused call, has not ended.
        """
        late = now >= self._deadline
        if not self._announced:
            self._announced = late or not making
            return Step.ANNOUNCE if self._announced else Step.WAIT
        if late and not self._gave_up:
            self._gave_up = True
            return Step.GIVE_UP
        return Step.WAIT if in_flight or (requests and not late) else Step.FINISH
