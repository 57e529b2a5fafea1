"""Telling what a user's array is, and where it lies."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from collective.extension import CPU, FORMATS, Array, Device, device_named, wide

# These are DLPack's codes for a GPU's plain and managed memory.
_DLPACK_GPU = (2, 13)


def device_of(value: Any) -> Device:
    if is_tensor(value):
        return device_named(str(value.device)) if value.is_cuda else CPU
    kind, index = value.__dlpack_device__() if hasattr(value, "__dlpack_device__") else (0, 0)
    return device_named(f"cuda:{index}") if kind in _DLPACK_GPU else CPU


def view(device: Device, value: Any) -> Array:
    """Return a user's array without a copy, or a number as an array."""
    scalar = isinstance(value, np.generic | int | float | complex)
    return np.asarray(value) if scalar else device.view(value)


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_inexact(dtype: np.dtype[Any]) -> bool:
    return dtype in FORMATS and wide(dtype).kind in "fc"


def describe(dtype: np.dtype[Any], shape: Sequence[int]) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"
