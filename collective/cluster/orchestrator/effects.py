"""The membership's decisions, which the orchestrator turns into messages."""

from dataclasses import dataclass, field
from typing import Literal

from collective.cluster.orchestrator.messages import Ask


@dataclass
class Proposal:
    epoch: int
    attempt: int
    asks: dict[int, Ask]  # by node, in the order of the node ranks
    patience: float
    made: float
    left_out: dict[int, str]  # whom its commit evicts, and why
    ready: set[int] = field(default_factory=set)


@dataclass(frozen=True)
class Propose:
    proposal: Proposal


@dataclass(frozen=True)
class Commit:
    proposal: Proposal


@dataclass(frozen=True)
class Recall:
    node: int
    ticket: int


@dataclass(frozen=True)
class Waitlist:
    """A joiner now waits for a job that is running."""

    node: int


@dataclass(frozen=True)
class Dismiss:
    """A node is refused or evicted, and is already forgotten."""

    node: int
    error: Literal["config", "lost", "evicted"]
    reason: str
    node_ranks: tuple[int, ...] = ()


Effect = Propose | Commit | Recall | Waitlist | Dismiss
