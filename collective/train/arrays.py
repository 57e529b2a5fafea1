"""Telling what a user's array is."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from collective.extension import NAMES, Array, Device, wide


def view(device: Device, value: Any) -> Array:
    """Return a user's array without a copy, or a number as an array."""
    scalar = isinstance(value, np.generic | int | float | complex)
    return np.asarray(value) if scalar else device.view(value)


def is_inexact(dtype: np.dtype[Any]) -> bool:
    return dtype.name in NAMES and wide(dtype).kind in "fc"


def describe(dtype: np.dtype[Any], shape: Sequence[int]) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"
