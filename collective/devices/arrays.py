"""Weighted sums and copies of arrays in host memory. `cuda.arrays` does the same on a GPU."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from collective.devices.base import Array, Device
from collective.devices.cpu import CPU, resizable_tensor
from collective.devices.tensors import tensor_array
from collective.formats import Op, format_of, is_bfloat16, native

try:
    from collective._core import reduce
except ImportError:
    from collective.numpy_kernels import reduce

# A term of a sum is an array and its factor.
Term = tuple[Array, float]


class Arrays:
    """Computes in host memory, even if the user's arrays lie on a `device` that is a GPU.

    An array is *ready* if it is dense, in native byte order, and lies where the results do.
    """

    on_gpu = False

    def __init__(self, device: Device) -> None:
        self.device = device
        self.empty = (device if self.on_gpu else CPU).empty
        # This makes an array for which `as_tensor` needs no copy.
        self.empty_tensor = self.empty if self.on_gpu else tensor_array

    def as_tensor(self, array: Array) -> Any:
        """Return a result as a tensor. On the host it can be resized, so let go of the array."""
        tensor = resizable_tensor(array)
        return self.device.to_torch(array) if tensor is None else tensor

    def is_ready(self, array: Array) -> bool:
        """Return whether `blend` can read the array as it is."""
        here = isinstance(array, np.ndarray) != self.on_gpu
        return bool(here and array.flags.c_contiguous and array.dtype.isnative)

    def overlap(self, a: Array, b: Array) -> bool:
        """Return whether two ready arrays share memory."""
        return bool(-b.nbytes < self.device.address(b) - self.device.address(a) < a.nbytes)

    def order(self) -> None:
        """Make this thread's streams wait for all work that was queued before earlier calls."""

    def blend(self, target: Array, terms: Sequence[Term], divisor: float = 1.0) -> None:
        """Set `target = Σ factor · array / divisor`, in one pass, at float32's precision or more.

        The arrays are ready and of one size. An array with a factor of 0 is not read, and with no
        terms the result is zero. The target may be one of the arrays, and otherwise overlaps none.
        """
        sources = [(format_of(array.dtype), [_bytes(array)], factor) for array, factor in terms]
        formats = format_of(wide(target.dtype)), format_of(target.dtype)
        reduce(Op.SUM, formats[0], target.size, sources, formats[1], [[_bytes(target)]], divisor)

    def is_finite(self, flat: Array) -> bool:
        reals = flat.view(flat.real.dtype)
        return not reals.size or (math.isfinite(reals.min()) and math.isfinite(reals.max()))

    def copy(self, target: Array, source: Array) -> Array:
        """Return the target once it is filled. Strides, byte orders and devices may differ."""
        if isinstance(target, np.ndarray) and isinstance(source, np.ndarray):
            CPU.copy([(target, source)], None)
        else:
            self.order()
            self.device.copy([(target, source)], self.device.record_event())
        return target

    def ready(self, array: Array) -> Array:
        """Return the array if it is ready, or else a copy that is."""
        if self.is_ready(array):
            return array
        return self.copy(self.empty(array.shape, native(array.dtype)), array)

    def on_host(self, array: Array) -> Array:
        if isinstance(array, np.ndarray):
            return array
        return self.copy(np.empty(array.shape, array.dtype), array)


def wide(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype in which arrays of this one are added up."""
    return np.dtype(np.float32) if dtype == np.float16 or is_bfloat16(dtype) else dtype


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
