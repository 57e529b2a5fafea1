"""All that training does to dense arrays, for host memory. `gpu_arrays` has it for a GPU's."""

import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from collective.actors.node import has_compiled_core
from collective.devices.base import Array, Device
from collective.devices.choice import open_devices
from collective.devices.cpu import CPU
from collective.formats import FORMATS, Format, Op

if has_compiled_core():
    from collective._core import reduce
else:
    from collective.numpy_kernels import reduce

Term = tuple[Array, float]  # an array and its factor

_DLPACK_GPU = (2, 13)


class Arrays:
    """`device` is where the user's arrays may lie, which can be a GPU though these stay here."""

    on_gpu = False

    def __init__(self, device: Device) -> None:
        self.device = device

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return np.empty(shape, dtype)

    def is_ready(self, array: Array) -> bool:
        """Whether `blend` can read it as it is."""
        here = isinstance(array, np.ndarray) != self.on_gpu
        return bool(here and array.flags.c_contiguous and array.dtype.isnative)

    def overlap(self, a: Array, b: Array) -> bool:
        """Of two that are ready."""
        return np.may_share_memory(a, b)

    def order(self) -> None:
        """Put this thread's streams after all that was queued before any earlier `order`."""

    def blend(self, target: Array, terms: Sequence[Term], divisor: float = 1.0) -> None:
        """`target = Σ factor · array / divisor`, in one pass, at float32's precision or more.

        All are ready and of one size. A factor of 0 leaves its array unread, and no terms give
        zeros. The target may be one of the arrays, and otherwise overlaps none.
        """
        sources = [(FORMATS[array.dtype], [_bytes(array)], factor) for array, factor in terms]
        formats = FORMATS[wide(target.dtype)], FORMATS[target.dtype]
        reduce(Op.SUM, formats[0], target.size, sources, formats[1], [[_bytes(target)]], divisor)

    def is_finite(self, flat: Array) -> bool:
        reals = flat.view(flat.real.dtype)
        return not reals.size or (math.isfinite(reals.min()) and math.isfinite(reals.max()))

    def copy(self, target: Array, source: Array) -> Array:
        """Between any strides, byte orders and memories. Blocks, and returns the target."""
        if isinstance(target, np.ndarray) and isinstance(source, np.ndarray):
            CPU.copy([(target, source)], None)
        else:
            self.order()
            self.device.copy([(target, source)], self.device.record_event())
        return target

    def ready(self, array: Array) -> Array:
        """The array if it is ready, or else a copy that is."""
        if self.is_ready(array):
            return array
        return self.copy(self.empty(array.shape, native(array.dtype)), array)

    def on_host(self, array: Array) -> Array:
        if isinstance(array, np.ndarray):
            return array
        return self.copy(np.empty(array.shape, array.dtype), array)


def arrays_for(device: Device, views: Iterable[Array]) -> Arrays:
    """On the GPU if any of these is."""
    if all(isinstance(view, np.ndarray) for view in views):
        return Arrays(device)
    from collective.train.gpu_arrays import GpuArrays

    return GpuArrays(device)


def device_named(name: str) -> Device:
    return open_devices([name])[0]


def device_of(value: Any) -> Device:
    if is_tensor(value):
        return device_named(str(value.device)) if value.is_cuda else CPU
    kind, index = value.__dlpack_device__() if hasattr(value, "__dlpack_device__") else (0, 0)
    return device_named(f"cuda:{index}") if kind in _DLPACK_GPU else CPU


def view(device: Device, value: Any) -> Array:
    """A user's array, without a copy, or a number as an array."""
    scalar = isinstance(value, np.generic | int | float | complex)
    return np.asarray(value) if scalar else device.view(value)


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_half(dtype: np.dtype[Any]) -> bool:
    return FORMATS.get(dtype) in (Format.FLOAT16, Format.BFLOAT16)


def wide(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype in which arrays of this one are added up."""
    return np.dtype(np.float32) if is_half(dtype) else dtype


def is_inexact(dtype: np.dtype[Any]) -> bool:
    return dtype in FORMATS and wide(dtype).kind in "fc"


def describe(dtype: np.dtype[Any], shape: Sequence[int]) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
