"""When a job that was restored from its nodes' word may go on. Nothing here does I/O.

A node that was evicted while it was cut off still believes in its old epoch. After a restart it may
be the first to return, or the only one, and it must not go on as if the others had died.
"""

from dataclasses import dataclass, field

# Any node that is running and has a path finds a restarted orchestrator within this long.
RETURN_SECONDS = 2.0


@dataclass
class Recovery:
    """It lasts from the first member's return until the next epoch.

    Attributes:
        patience: The job's `peer_timeout`.
        unseen: The members that have neither returned nor closed.
        certain: The nodes that would know if they had been evicted.
        closed: The nodes that have closed, which no later roster brings back.
    """

    began: float
    patience: float
    unseen: set[int] = field(default_factory=set)
    returned: set[int] = field(default_factory=set)
    certain: set[int] = field(default_factory=set)
    closed: set[int] = field(default_factory=set)

    def note_return(self, node: int) -> None:
        self.unseen.discard(node)
        self.returned.add(node)

    def note_close(self, node: int) -> None:
        self.unseen.discard(node)
        self.closed.add(node)

    def is_gathering(self, now: float) -> bool:
        """Return whether more members are likely to be on their way."""
        return bool(self.unseen) and now < self.began + RETURN_SECONDS

    def may_go_on(self, now: float) -> bool:
        """Return whether the unseen members may be left out like any others."""
        if self.is_gathering(now):
            return False
        if len(self.returned) > len(self.unseen) or not self.certain.isdisjoint(self.returned):
            return True
        return len(self.returned) == len(self.unseen) and self._is_late(now)

    def is_hopeless(self, now: float) -> bool:
        return self._is_late(now) and not self.may_go_on(now)

    def _is_late(self, now: float) -> bool:
        return now >= self.began + max(self.patience, RETURN_SECONDS)
