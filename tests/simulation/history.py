"""What happened in one job, as the ranks saw it and as it was inflicted. `checks.py` judges it."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple


class Who(NamedTuple):
    """A rank's identity in all epochs: its process, and which of that one's clients it is."""

    pid: int
    device: int

    def __repr__(self):
        return f"pid {self.pid}.{self.device}"


@dataclass
class Part:
    """One rank's part in a call. `members` are its group's world ranks, by rank.

    `expected` is the right value, or the class of the error that the call must raise in a healthy
    group, or `ALIKE`. `outcome` is the value as plain data, or the error. A call `is_request` if
    the orchestrator answers it.
    """

    who: Who
    epoch: int
    rank: int
    members: tuple[int, ...]
    label: str
    expected: object
    made: float
    deadline: float
    is_request: bool
    ended: float | None = None
    outcome: object = None

    def __str__(self):
        return f"{self.label} on world rank {self.rank} of epoch {self.epoch} ({self.who})"


# Any value is right, if all ranks that make the call together get the same.
ALIKE = object()


def says_keys_are_gone(error):
    return "the store's old keys are gone" in str(error)


@dataclass
class Excuse:
    """An incident that may break groups from the time `since`, in the epochs up to `last_epoch`.

    Errors may name the ranks in `named`, and those in `lost` may drop out of the job. Only with
    `times_out` may a call wait until its deadline. One that only `empties_store` breaks no group.
    """

    since: float
    named: set[Who]
    lost: set[Who]
    times_out: bool = False
    empties_store: bool = False
    last_epoch: float = math.inf


@dataclass
class History:
    """`calls` has the parts of each call that the ranks make together, and `alone` the others.

    Attributes:
        rosters: For each epoch, the ranks by world rank, as each of its processes was told.
        ranks: For each epoch, who had each world rank, if it lived to hear of that.
        left: When and why each rank stopped making calls in an epoch, and after which error.
        ends: How each rank's program ended, unless it was killed or never did.
        pauses: The spans in which each process could not run.
        counts: How often each incident, step and outcome occurred.
    """

    calls: dict[tuple, list[Part]] = field(default_factory=lambda: defaultdict(list))
    alone: list[Part] = field(default_factory=list)
    rosters: dict[int, dict[int, tuple]] = field(default_factory=lambda: defaultdict(dict))
    ranks: dict[int, dict[int, Who]] = field(default_factory=lambda: defaultdict(dict))
    left: dict[tuple[int, Who], tuple[float, Exception | None]] = field(default_factory=dict)
    ends: dict[Who, object] = field(default_factory=dict)
    excuses: list[Excuse] = field(default_factory=list)
    pauses: dict[int, list[list[float]]] = field(default_factory=lambda: defaultdict(list))
    counts: Counter = field(default_factory=Counter)

    def parts(self):
        return [*(part for parts in self.calls.values() for part in parts), *self.alone]

    def roster(self, epoch):
        return next(iter(self.rosters[epoch].values()))
