"""`parts`, the argument of `scatter` and `all_to_all`: one array for each rank."""

from typing import Any

from collective.ops.request import Seat
from collective.ops.values import ARRAY, SEQUENCE, Layout, Spec, Value, flatten


def take_parts(parts: Any, seat: Seat) -> Value:
    value = flatten(parts, seat.device, "parts")
    structure = value.layout.structure
    if structure == ARRAY:
        shape = value.layout.arrays[0][1]
        if shape[:1] != (seat.size,):
            raise ValueError(
                f"parts must have length {seat.size}, the world size, not shape {shape}"
            )
    elif structure[0] != SEQUENCE or any(child != ARRAY for child in structure[1]):
        raise ValueError("parts must be an array, or a list of arrays")
    elif len(parts) != seat.size:
        raise ValueError(f"parts must have length {seat.size}, the world size, not {len(parts)}")
    return value


def part_specs(layout: Layout) -> tuple[Spec, ...]:
    if layout.structure != ARRAY:
        return layout.arrays
    format, shape = layout.arrays[0]
    return ((format, shape[1:]),) * shape[0]


def alone(spec: Spec) -> Layout:
    return Layout(ARRAY, (spec,))
