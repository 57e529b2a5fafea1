"""What the reducing calls share: nested values, fused into one bucket for each dtype."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from collective.devices.base import Array
from collective.errors import brief, printable
from collective.formats import NAMES, Element, Format, dtype_name, format_of
from collective.planning.arithmetic import Arithmetic, arithmetic, op_name
from collective.planning.flow import Chunk
from collective.requests.mismatch import agree, givens
from collective.requests.request import Description, RankContext, Request, Signature
from collective.signals import reraise_from_handler
from collective.values.staging import paired
from collective.values.tree import Layout, Value, flatten


class Bucket(NamedTuple):
    """A value's arrays of one dtype, end to end, which are reduced as if they were one."""

    arithmetic: Arithmetic
    elements: int
    input_start: int
    output_start: int

    @property
    def nbytes(self) -> int:
        return self.arithmetic.given.nbytes(self.elements)

    def chunk(self, start: int, stop: int, sources: range, sinks: range, root: int) -> Chunk:
        """Return these elements as a chunk."""
        source = self.input_start + self.arithmetic.given.nbytes(start)
        sink = self.output_start + self.arithmetic.result.nbytes(start)
        return Chunk(stop - start, sources, sinks, source, sink, root)


def buckets(
    layout: Layout, op: str, weighted: bool = False, compress: str | None = None
) -> Iterator[Bucket]:
    elements: Counter[int] = Counter()
    for format, shape in layout.arrays:
        assert isinstance(format, int)
        elements[format] += math.prod(shape)
    input_start = output_start = 0
    for format, count in sorted(elements.items()):
        rules = arithmetic(op, Format(format), weighted, compress)
        yield Bucket(rules, count, input_start, output_start)
        input_start += rules.given.nbytes(count)
        output_start += rules.result.nbytes(count)


def checked_weight(weight: Any, earlier: float = 0.0) -> float:
    """Return a weight as a float. Its sum with the `earlier` ones must be finite too."""
    try:
        number = math.nan if isinstance(weight, str | bytes) else float(weight)
    except (TypeError, ValueError, OverflowError) as error:
        reraise_from_handler(error)
        number = math.nan
    if not (number >= 0 and math.isfinite(earlier + number)):
        raise ValueError(f"weight must be a finite number, 0 or more, not {brief(weight)}")
    return number


@cache
def _result_format(op: str, format: Element) -> int:
    if not isinstance(format, int) or format not in NAMES.values():
        raise ValueError(
            f"dtype {printable(dtype_name(format), 500)} is not one of those that can be reduced: "
            f"{', '.join(NAMES)}. Convert it, or move it with a call such as all_gather"
        )
    return arithmetic(op, Format(format)).result.value


class Reduction(Request):
    """A call that reduces. Its signature is (layout, *terms)."""

    value: Value

    def __init__(self, context: RankContext, x: Any, op: object, out: Any) -> None:
        super().__init__(context)
        self.terms["op"] = name = op_name(op)
        in_place = out is x and out is not None
        self.value = flatten(x, context.device, "out" if in_place else "x", writable=in_place)
        layout = self.value.layout
        results = {format: _result_format(name, format) for format, _ in layout.arrays}
        self.mixed = len(results) > 1
        self.produced = layout
        if list(results) != list(results.values()):
            specs = tuple((results[format], shape) for format, shape in layout.arrays)
            self.produced = Layout(layout.structure, specs)
        if in_place and self.produced is layout:
            self.outs = [self.value]
        else:
            self.take_out(out, self.produced)

    def assume(self) -> Signature | None:
        return self.signature()

    def signature(self) -> Signature:
        return self.value.layout, *self.terms.values()

    @classmethod
    def resolve(cls, descriptions: Sequence[Description]) -> Signature:
        agree(descriptions, givens(descriptions))
        return descriptions[0].given, *dict(descriptions[0].terms).values()

    def expect(self, signature: Signature, descriptions: Sequence[Description]) -> list[Value]:
        result = self.allocate(self.produced, self.value.tree_spec)
        result.types = self.value.types
        return [result]

    def shift(self) -> int | None:
        return 0

    def buffer(self, values: Sequence[Value]) -> list[Array]:
        if not self.mixed:
            return super().buffer(values)
        pairs = [pair for value in values for pair in paired(value.arrays, self.value.arrays)]
        return [array for array, _ in sorted(pairs, key=lambda pair: format_of(pair[1].dtype))]
