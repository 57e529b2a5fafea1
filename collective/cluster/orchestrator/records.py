"""What the membership knows of its nodes, and of the next epoch."""

from dataclasses import dataclass, field

from collective.cluster.orchestrator.messages import Ask, Profile


@dataclass
class NodeRecord:
    """What is known of a starter, a member or a joiner.

    Attributes:
        hosts: The orchestrator lives in its process.
        since: When it began to want the next epoch. A recall keeps this.
        recalled: When it was recalled, until it asks again.
        waitlisted: It is a joiner that has seen the job running.
    """

    id: int
    profile: Profile
    hosts: bool
    ask: Ask | None = None
    since: float | None = None
    recalled: float | None = None
    patience: float = 0.0
    waitlisted: bool = False


@dataclass(frozen=True)
class Absence:
    """A node has had no connection `since` then, and is waited for so many `seconds`."""

    since: float
    seconds: float
    closed: bool = False

    def is_over(self, now: float) -> bool:
        return now >= self.since + self.seconds


@dataclass
class Proposal:
    """The next epoch. `asks` is in the order of node ranks, and its commit evicts `left_out`."""

    asks: dict[int, Ask]
    patience: float
    made: float
    left_out: dict[int, str]
    ready: set[int] = field(default_factory=set)
    key: str = ""
