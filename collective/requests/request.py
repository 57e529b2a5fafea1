"""What every collective has in common: one rank's checked arguments, and the steps to a result.

A call's signature is all that its plan depends on. Where a rank can tell the signature from its own
arguments it `assume`s it, and the agreement round shows whether all assumed the same. Otherwise,
or if they did not, the ranks share their descriptions, and each one `resolve`s them alike: into the
signature, or into the same Mismatch.
"""

import operator
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from collective.devices.base import Array, Device, StreamEvent
from collective.planning.flow import Flow
from collective.planning.tuning import Setting
from collective.values.staging import Staging, stage
from collective.values.tree import ARRAY, Layout, TreeSpec, Value, flatten, rebuild
from collective.values.wording import contrast

# Nested tuples of plain data.
Signature = tuple[Any, ...]


class RankContext(NamedTuple):
    """Who makes a call."""

    rank: int
    size: int
    device: Device
    reproducible: bool = False


class Description(NamedTuple):
    """One rank's call, as the other ranks get to see it."""

    call: str
    terms: tuple[tuple[str, Any], ...] = ()  # the arguments that must be equal on all ranks
    given: Layout | None = None
    tree_spec: TreeSpec | None = None
    expected: tuple[Layout, ...] | None = None  # its `out`, where only others can check that
    own: Any = None  # the arguments that may differ
    site: str = ""
    error: str | None = None  # why its arguments were refused


class Request:
    """A constructor raises ValueError for arguments that are wrong whatever the others pass."""

    call: ClassVar[str]

    def __init__(self, context: RankContext) -> None:
        self.context = context
        self.terms: dict[str, Any] = {}
        self.value: Value | None = None
        self.outs: list[Value] | None = None
        self.own: Any = None
        self.results: list[Value] = []
        self.event: StreamEvent | None = None  # the device's work that its arrays are ready after

    def assume(self) -> Signature | None:
        """The signature, if this rank's arguments are enough to guess it."""
        return None

    @classmethod
    def resolve(cls, descriptions: Sequence[Description]) -> Signature:
        """The signature of calls that are all of this kind. Raises Mismatch."""
        raise NotImplementedError

    @classmethod
    def flows(cls, signature: Signature, setting: Setting) -> list[Flow]:
        return []

    def expect(self, signature: Signature, descriptions: Sequence[Description]) -> list[Value]:
        """The values that this rank receives into. There are no descriptions if it assumed."""
        return []

    def shift(self) -> int | None:
        """How many bytes after its input an output may start, for the call to work in place."""
        return None

    def buffer(self, values: Sequence[Value]) -> list[Array]:
        """The values' arrays, in the order that the flows count their bytes in."""
        return [array for value in values for array in value.arrays + value.blob]

    def factors(self, descriptions: Sequence[Description]) -> tuple[tuple[float, ...], float]:
        """The weights by rank, and the divisor."""
        return (), float(self.context.size)

    def result(self) -> Any:
        return rebuild(self.results[0], self.context.device) if self.results else None

    def describe(self, site: str) -> Description:
        value = self.value
        expected = None if self.outs is None else tuple(out.layout for out in self.outs)
        given, tree_spec = (None, None) if value is None else (value.layout, value.tree_spec)
        return Description(
            self.call, tuple(self.terms.items()), given, tree_spec, expected, self.own, site
        )

    def stage(self, signature: Signature, descriptions: Sequence[Description] = ()) -> Staging:
        self.results = self.expect(signature, descriptions)
        inputs = self.buffer([self.value] if self.value else [])
        own = self.outs is None
        return stage(inputs, self.buffer(self.results), self.context.device, self.shift(), own)

    @property
    def nbytes(self) -> int:
        """The size of what this rank gives or, if it gives nothing, gets."""
        values = [self.value] if self.value else self.results
        return sum([array.nbytes for value in values for array in value.arrays + value.blob])

    def take_rank(self, rank: object, name: str) -> int:
        try:
            number = -1 if isinstance(rank, bool) else operator.index(rank)  # type: ignore[arg-type]
        except TypeError:
            number = -1
        if not 0 <= number < self.context.size:
            raise ValueError(
                f"{name} must be a rank from 0 to {self.context.size - 1}, not {rank!r:.60}"
            )
        return number

    def take_array(self, given: Any, name: str) -> Value:
        value = flatten(given, self.context.device, name)
        if value.layout.structure != ARRAY:
            raise ValueError(f"{name} must be one array, not a {type(given).__name__}")
        return value

    def take_out(self, out: Any, needed: Layout | None = None, *, carries: bool = False) -> None:
        """Take `out`, and check it now if the result's layout is known."""
        if out is None:
            return
        value = flatten(out, self.context.device, "out", carries=carries, writable=True)
        if needed is not None:
            check_out(value, needed)
        self.outs = [value]

    def take_outs(self, out: Any, *, carries: bool = False) -> None:
        """Take an `out` that is a list by rank."""
        if out is None:
            return
        if not isinstance(out, list | tuple) or len(out) != self.context.size:
            raise ValueError(f"out must be a list of {self.context.size}, one for each rank")
        device = self.context.device
        self.outs = [
            flatten(part, device, f"out[{rank}]", carries=carries, writable=True)
            for rank, part in enumerate(out)
        ]

    def out(self, index: int = 0) -> Value | None:
        return None if self.outs is None else self.outs[index]


def check_out(out: Value, needed: Layout) -> None:
    if out.layout[:2] != needed[:2]:
        _, where, (found, wanted) = contrast([out.layout, needed])
        raise ValueError(f"out{where} is {found}, but the result{where} is {wanted}")
