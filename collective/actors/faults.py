"""A fault: why a group is broken. It travels between nodes, so it counts in world ranks."""

from collections.abc import Sequence
from typing import NamedTuple

from collective.errors import (
    CollectiveError,
    CollectiveTimeoutError,
    PeerLostError,
    name_all,
    printable,
)

_MAX_DETAILS = 16


class Fault(NamedTuple):
    ranks: tuple[int, ...]
    reason: str  # what those ranks did; a whole clause if there are none
    timed_out: bool = False
    only: int | None = None  # the one group that it breaks; else it breaks all that hold its ranks
    details: tuple[tuple[int, str], ...] = ()  # a line for each of some ranks

    def breaks(self, group: int, ranks: Sequence[int]) -> bool:
        return not set(self.ranks).isdisjoint(ranks) if self.only is None else self.only == group

    def error(self, label: str, ranks: Sequence[int]) -> CollectiveError:
        """The error of the call `label`, in the group of these world ranks."""
        numbers = {world: rank for rank, world in enumerate(ranks)}
        at_fault = [numbers[world] for world in self.ranks if world in numbers]
        who = f"{name_all(at_fault)} " if at_fault else ""
        sides: dict[str, list[int]] = {}
        for world, line in self.details:
            if world in numbers:
                sides.setdefault(printable(line), []).append(numbers[world])
        lines = [f"{label}: {who}{printable(self.reason)}"]
        lines += [f"  {name_all(side)}: {line}" for line, side in sides.items()][:_MAX_DETAILS]
        lines.append("The group is broken. Its survivors can go on after reform().")
        kind = CollectiveTimeoutError if self.timed_out else PeerLostError
        return kind("\n".join(lines), at_fault)


def error_text(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text[:2000]}" if text else type(error).__name__
