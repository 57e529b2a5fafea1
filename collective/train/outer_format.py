"""DiLoCo's state, and the form that it has in checkpoints.

Version 1 is a dict of:

    version     1
    count       the steps so far
    outer       each parameter's name, and its outer value
    momentum    the same for the momentum
    pending     the syncs that have started and not finished, oldest first. Each is a dict of its
                `fragment`, the count at which it `started`, and this rank's `delta` by name or None

The arrays are float32 where the parameters have 16 bits, and otherwise of their dtype.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from collective.errors import brief
from collective.extension import wide
from collective.train.arguments import integer
from collective.train.parameters import Parameter
from collective.train.replica import Replica, Table

VERSION = 1


@dataclass(frozen=True, eq=False)
class Sync:
    """`delta` is this rank's outer - local as it `started`, or None if it has no part in it."""

    fragment: int
    started: int
    delta: Table | None


class State(NamedTuple):
    """Neither it nor its arrays ever change, so keeping it is enough to return to it."""

    steps: int
    outer: Table
    momentum: Table
    pending: tuple[Sync, ...] = ()


def write(replica: Replica, state: State, copies: bool = True) -> dict[str, Any]:
    arrays = replica.arrays

    def copy(parameter: Parameter, array: Any) -> Any:
        if not parameter.tensor:
            return replica.sum(parameter, [(array, 1.0)])
        return arrays.as_tensor(arrays.copy(arrays.empty_tensor(array.shape, array.dtype), array))

    def by_name(table: Table) -> dict[Any, Any]:
        return {p.name: copy(p, array) if copies else array for p, array in table.items()}

    return {
        "version": VERSION,
        "count": state.steps,
        "outer": by_name(state.outer),
        "momentum": by_name(state.momentum),
        "pending": [
            {"fragment": s.fragment, "started": s.started, "delta": s.delta and by_name(s.delta)}
            for s in state.pending
        ],
    }


def read(replica: Replica, stored: Any) -> State:
    """Return a copy, or raise ValueError."""
    if (version := _field(stored, "version")) != VERSION:
        raise ValueError(f"it has version {brief(version)}, and this release reads {VERSION}")

    def table(holder: Any, key: str, parameters: Sequence[Parameter]) -> Table:
        given = _field(holder, key)
        if not isinstance(given, Mapping) or set(given) != {p.name for p in parameters}:
            raise ValueError(f"its {key} is not of these parameters and fragments")
        names = {p: f"its {key}[{brief(p.name, 200)}]" for p in parameters}
        views = {p: replica.fitting(given[p.name], p, wide(p.dtype), names[p]) for p in parameters}
        return {p: replica.sum(p, [(array, 1.0)]) for p, array in views.items()}

    def sync(entry: Any) -> Sync:
        if (index := integer(_field(entry, "fragment"), "a fragment", 0)) >= len(replica.fragments):
            raise ValueError("it has more fragments than this DiLoCo")
        has_delta = _field(entry, "delta") is not None
        delta = table(entry, "delta", replica.fragments[index]) if has_delta else None
        return Sync(index, integer(_field(entry, "started"), "a start", 0), delta)

    return State(
        integer(_field(stored, "count"), "its count", 0),
        table(stored, "outer", replica.parameters),
        table(stored, "momentum", replica.parameters),
        tuple(map(sync, _field(stored, "pending"))),
    )


def _field(holder: Any, key: str) -> Any:
    if not isinstance(holder, Mapping) or key not in holder:
        raise ValueError(f"it is no state_dict() of a DiLoCo, since it lacks {key!r}")
    return holder[key]
