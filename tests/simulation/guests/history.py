"""What happened in one job with guests, as its programs saw it and as it was inflicted."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

CANCELLED = "cancelled"


@dataclass
class Call:
    """One call of the process `pid`. With a `timeout` of its own, it may time out.

    Attributes:
        about: A publication's `Publication`, the serial of an item that is put, how many had been
            put before a flush or a close, or the step that the ranks take together.
        error: What it raised, or `CANCELLED` if its await was.
        value: What it returned, where that is plain data.
    """

    pid: int
    verb: str
    made: float
    timeout: float | None
    about: object = None
    ended: float | None = None
    error: object = None
    value: object = None

    def __str__(self):
        about = "" if self.about is None else f" {self.about}"
        return f"{self.verb}{about} of pid {self.pid}"

    @property
    def succeeded(self):
        return self.ended is not None and self.error is None


class Publication(NamedTuple):
    """One of the `parts` of the value with this mark, under `version` if the program gave one."""

    mark: int
    version: int | None
    parts: int


class Got(NamedTuple):
    """An update that had to be above `after`. It has no `mark` if nobody published that value."""

    when: float
    pid: int
    after: int
    version: int
    mark: int | None


class Take(NamedTuple):
    """`item` is its putter's pid with its serial, or None if nobody put it."""

    when: float
    pid: int
    item: tuple[int, int] | None


class May(Enum):
    """What an incident excuses, for some processes."""

    # Their calls wait for the orchestrator, or for the other ranks.
    WAIT = auto()
    # Their calls raise that the orchestrator is lost.
    LOSE_ORCHESTRATOR = auto()
    # Their collectives and reforms fail.
    BREAK_GROUP = auto()
    # As getters they count as lost, or as putters they count their getters as lost.
    BE_LOST = auto()
    LOSE_GETTERS = auto()
    # As getters that close they go unheard, or as putters they do not hear of such a getter.
    MISS_GOODBYE = auto()
    # The orchestrator does not know which numbers were used.
    REUSE_NUMBERS = auto()


@dataclass
class Excuse:
    """Without `pids` it is for all processes."""

    what: tuple[May, ...]
    pids: set[int] | None
    since: float
    until: float = math.inf


@dataclass
class History:
    """`calls`, `updates` and `takes` are in the order of time.

    Attributes:
        touched: A sentence for each value that changed while it should not have.
        lags: A sentence for each time that the subscribers did not catch up.
        holders: What `holders()` gave once all was calm, and what the subscribers had by then.
        drained: The putters that lived to the end, when there was a getter and time enough.
        closing: When each process began to close.
        pauses: The spans in which each process could not run.
        counts: How often each incident, outcome and way of travelling occurred.
    """

    calls: list[Call] = field(default_factory=list)
    updates: list[Got] = field(default_factory=list)
    takes: list[Take] = field(default_factory=list)
    touched: list[str] = field(default_factory=list)
    lags: list[str] = field(default_factory=list)
    holders: list[tuple[dict, dict]] = field(default_factory=list)
    drained: set[int] = field(default_factory=set)
    closing: dict[int, float] = field(default_factory=dict)
    excuses: list[Excuse] = field(default_factory=list)
    pauses: dict[int, list[list[float]]] = field(default_factory=lambda: defaultdict(list))
    counts: Counter = field(default_factory=Counter)

    def of(self, *verbs):
        return [call for call in self.calls if call.verb in verbs]

    def flushed(self):
        """Return the putters that have put their last item, and have seen all taken."""
        return {call.pid for call in self.of("last flush") if call.succeeded}

    def may(self, what, pid, since, until):
        """Return whether that is excused for the process at some time in the span."""
        return any(
            what in each.what and (each.pids is None or pid in each.pids)
            for each in self.excuses
            if each.since <= until and since <= each.until
        )

    def running_time(self, pid, since, until):
        paused = sum(max(0, min(end, until) - max(start, since)) for start, end in self.pauses[pid])
        return until - since - paused
