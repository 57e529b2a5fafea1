"""Arrays that a value holds more than once, as a model does its tied weights."""

from collections.abc import Sequence
from typing import Any

from numpy import ndarray

from collective.devices.base import Array, Device


def first_places(arrays: Sequence[Array], device: Device) -> list[int]:
    """Return, for each array, the index of the first that is the same view of the same memory.

    An empty array has no memory, and so is tied to no other.
    """
    seen: dict[Any, int] = {}
    return [
        seen.setdefault(_view(array, device), index) if array.nbytes else index
        for index, array in enumerate(arrays)
    ]


def _view(array: Array, device: Device) -> tuple[Any, ...]:
    # Dense arrays may differ in the strides of their axes of length 1, which mean nothing.
    strides = None if array.flags.c_contiguous else array.strides
    return isinstance(array, ndarray), device.address(array), array.shape, strides, array.dtype
