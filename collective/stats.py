"""A client's counters."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Stats:
    """Totals over a client's successful collectives, sends and receives."""

    calls: int = 0
    bytes: int = 0  # of the values that it gave or, where it gave none, got
    waited_for: dict[int, float] = field(default_factory=dict)  # seconds, by the last to arrive

    @property
    def wait_seconds(self) -> float:
        """How long its collectives stood waiting for other ranks to make the call."""
        return sum(self.waited_for.copy().values())

    @property
    def straggler(self) -> int | None:
        """The rank that it has waited for longest."""
        waits = self.waited_for.copy()
        return max(waits, key=waits.__getitem__, default=None)
