"""`parts`, the argument of `scatter` and `all_to_all`: one value for each rank.

Parts that are all bare arrays or scalars are described together, by one spec and one kind each.
*Nested* parts are each a value of their own. A signature has only their sizes, as specs of bytes.
"""

from collections.abc import Sequence
from operator import countOf
from typing import Any

from numpy import ndarray

from collective.devices.base import Array
from collective.formats import Format
from collective.requests.request import Description, Request
from collective.values.ties import tied
from collective.values.tree import (
    ARRAY,
    PLAIN,
    SEQUENCE,
    ArraySpec,
    Layout,
    TreeSpec,
    Value,
    alone,
    flatten,
    is_one_array,
)


class Parted(Request):
    """A call that deals out parts. If they are `nested`, its `value` only stands for their list."""

    nested: Sequence[Value] = ()

    def take_parts(self, parts: Any) -> Value:
        size, device = self.context.size, self.context.device
        wrong_length = f"parts must have length {size}, the world size"
        if not isinstance(parts, list | tuple):
            value = flatten(parts, device, "parts")
            if value.layout.structure != ARRAY:
                raise ValueError("parts must be an array, or a list with a value for each rank")
            if (shape := value.layout.arrays[0][1])[:1] != (size,):
                raise ValueError(f"{wrong_length}, not shape {shape}")
            return value
        if len(parts) != size:
            raise ValueError(f"{wrong_length}, not {len(parts)}")
        if countOf(map(type, parts), ndarray) == size or all(map(is_one_array, parts)):
            return flatten(parts, device, "parts", packs=False)
        self.nested = [
            tied(flatten(part, device, f"parts[{rank}]", carries=True), device)
            for rank, part in enumerate(parts)
        ]
        arrays = [array for part in self.nested for array in part.arrays + part.blob]
        return Value(Layout((SEQUENCE, (PLAIN,) * size), ()), TreeSpec(()), arrays)

    def buffer(self, values: Sequence[Value]) -> list[Array]:
        is_nested = self.nested and values and values[0] is self.value
        return super().buffer(self.nested if is_nested else values)

    def describe(self, site: str) -> Description:
        description = super().describe(site)
        if not self.nested:
            return description
        return description._replace(parts=tuple((p.layout, p.tree_spec) for p in self.nested))


def part_specs(layout: Layout) -> tuple[ArraySpec, ...]:
    """Return the specs of parts that are not nested."""
    if layout.structure != ARRAY:
        return layout.arrays
    format, shape = layout.arrays[0]
    return ((format, shape[1:]),) * shape[0]


def described_specs(sender: Description) -> tuple[ArraySpec, ...]:
    """Return a rank's parts as a signature has them."""
    if sender.parts:
        return tuple((int(Format.UINT8), (layout.wire_bytes,)) for layout, _ in sender.parts)
    assert sender.given is not None
    return part_specs(sender.given)


def part_layouts(sender: Description) -> list[Layout]:
    return [layout for layout, _ in sender.parts] or list(map(alone, described_specs(sender)))
