"""The errors that users catch, and the wording that they share."""

from collections import deque
from collections.abc import Iterable, Mapping
from itertools import chain, groupby

from collective.signals import reraise_from_handler

# An error quotes no argument that holds more items than this.
_QUOTED_ITEMS = 10_000


class CollectiveError(Exception):
    """The base of every error raised here.

        try:
            await client.barrier()
        except collective.CollectiveError as error:
            print("at fault:", error.ranks)

    Attributes:
        ranks: The ranks at fault, sorted, and numbered as in the group of the call that raised.
    """

    def __init__(self, message: str = "", ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks: tuple[int, ...] = tuple(sorted(set(ranks)))


class ConfigError(CollectiveError, ValueError):
    """The options are bad or conflict with another node's. Nothing was started."""


class AuthError(CollectiveError):
    """The token is wrong or missing. The job is unharmed."""


class UsageError(CollectiveError, ValueError):
    """This rank's arguments are invalid. The call kept its place, and the group goes on."""


class MismatchError(CollectiveError):
    """The ranks made different calls. No buffer was changed, and the group goes on."""


class CollectiveTimeoutError(CollectiveError, TimeoutError):
    """A deadline passed. After a collective or a `send`, the group is broken."""


class PeerLostError(CollectiveError):
    """A rank died, raised, went silent or closed while it was needed. The group is broken."""


class ClosedError(CollectiveError):
    """The client was used after it closed, or in a forked child."""


def name_all(numbers: Iterable[int], noun: str = "rank") -> str:
    """Return words for a set of ranks or nodes: `rank 3`, `ranks 0-2, 5`."""
    ordered = sorted(set(numbers))
    runs = ([n for _, n in run] for _, run in groupby(enumerate(ordered), lambda p: p[1] - p[0]))
    text = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"{noun} {text}" if len(ordered) == 1 else f"{noun}s {text}"


def is_quotable(value: object) -> bool:
    """Return whether `repr` and `hash` are quick. They visit an item each time that it is held."""
    left = [value]
    for item in left:
        if isinstance(item, list | tuple | set | frozenset | deque | Mapping):
            if len(left) + len(item) > _QUOTED_ITEMS:
                return False
            left += chain(item, item.values()) if isinstance(item, Mapping) else item
    return True


def brief(value: object, limit: int = 60) -> str:
    """Return the start of an argument's `repr`, or its type if that would take long or fail."""
    try:
        if is_quotable(value):
            return repr(value)[:limit]
    except (ValueError, RecursionError) as error:
        reraise_from_handler(error)
    return f"a huge {type(value).__name__}"


def printable(text: object, limit: int = 2000) -> str:
    """Return a peer's text, bounded and with its control characters escaped."""
    whole = str(text)
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in whole[:limit])
    return shown + "..." if len(whole) > limit else shown
