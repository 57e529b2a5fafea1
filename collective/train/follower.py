"""What an elastic loop tells the helpers that were made with it."""

from typing import Any

from collective.annotations import Timeout
from collective.client import Client
from collective.train.driving import Routine


class Follower:
    """Holds state that must stay right when a step is repeated, or the ranks change.

    The loop calls these methods on its own thread. After a change they come in this order:
    `regroup`, then `roll_back` or `load` where they are due, and then `resume`.
    """

    @property
    def debts(self) -> int:
        """The count of committed steps' operations that a fault has kept from taking effect."""
        return 0

    def begin(self) -> None:
        """A step's block starts."""

    def is_loss(self, error: Exception) -> bool:
        """Return whether this error of a block's is a lost peer or a time-out in disguise."""
        return False

    def regroup(self, client: Client) -> None:
        """This is the client of a new epoch."""

    def roll_back(self) -> None:
        """No rank has committed the last block, so return to where it began."""

    def save(self) -> Any:
        """Return what a rank that is behind needs."""

    def load(self, saved: Any, is_new: bool) -> None:
        """Catch up with another rank. If this one `is_new`, nothing of its own is worth keeping."""

    def resume(self, client: Client, timeout: Timeout) -> Routine[None]:
        """All ranks are level, and run this before the next block."""
        yield from ()
