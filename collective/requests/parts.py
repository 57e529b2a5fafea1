"""`parts`, the argument of `scatter` and `all_to_all`: one array for each rank."""

from typing import Any

from collective.requests.request import RankContext
from collective.values.tree import ARRAY, SEQUENCE, ArraySpec, Layout, Value, flatten


def take_parts(parts: Any, context: RankContext) -> Value:
    value = flatten(parts, context.device, "parts", packs=False)
    structure, wrong_length = value.layout.structure, f"parts must have length {context.size}"
    if structure == ARRAY:
        if (shape := value.layout.arrays[0][1])[:1] != (context.size,):
            raise ValueError(f"{wrong_length}, the world size, not shape {shape}")
    elif structure[0] != SEQUENCE or any(child != ARRAY for child in structure[1]):
        raise ValueError("parts must be an array, or a list of arrays")
    elif len(parts) != context.size:
        raise ValueError(f"{wrong_length}, the world size, not {len(parts)}")
    return value


def part_specs(layout: Layout) -> tuple[ArraySpec, ...]:
    if layout.structure != ARRAY:
        return layout.arrays
    format, shape = layout.arrays[0]
    return ((format, shape[1:]),) * shape[0]
