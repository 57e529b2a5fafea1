"""Results in memory that torch has allocated, since no other storage can be resized."""

import ctypes
import functools
import mmap
from typing import Any

import numpy as np

from collective.devices.base import Array
from collective.formats import native_format, numpy_dtype
from collective.signals import reraise_from_handler

# A result up to this size is copied into a tensor, if it has arrived in other memory.
# `core/matching.c` has the same number.
MAX_COPIED_BYTES = 4 << 20
# NumPy asks for huge pages from this size on. torch does not, and is far slower to fill.
_MIN_HUGE_BYTES = 4 << 20


class _Memory:
    """The base of an array that lies in a tensor of ours."""

    __slots__ = ("__array_interface__", "address", "dtype", "nbytes", "tensor")

    def __init__(self, tensor: Any, address: int, nbytes: int, dtype: np.dtype[Any]) -> None:
        self.tensor, self.address, self.nbytes, self.dtype = tensor, address, nbytes, dtype
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "typestr": dtype.str if dtype.isbuiltin == 1 else f"|V{dtype.itemsize}",
            "shape": tensor.shape,
        }


def new_tensor(shape: tuple[int, ...], format: int) -> tuple[Any, int, int] | None:
    """Return a new tensor, its address and its bytes, or None if torch cannot make such a one."""
    try:
        import torch

        dtype, cpu = _options(torch, format)
        # torch parses a shape sooner if it is given by name.
        tensor = torch.empty(size=shape, dtype=dtype, device=cpu)
    except (ImportError, RuntimeError, TypeError) as error:
        reraise_from_handler(error)
        if "DefaultCPUAllocator" in str(error):
            raise MemoryError(f"no memory for a tensor of shape {shape}") from None
        return None
    # One of torch's modes may have made a stand-in that has no memory.
    if type(tensor) is not torch.Tensor:
        return None
    address, nbytes = tensor.data_ptr(), tensor.nbytes
    if nbytes >= _MIN_HUGE_BYTES:
        _ask_for_huge_pages(address, nbytes)
    return tensor, address, nbytes


def tensor_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return a new array for `tensor_of` to find a tensor in, or without torch an ordinary one."""
    made = new_tensor(shape, native_format(dtype))
    if made is None or not made[2]:
        return np.ndarray(shape, dtype)
    array = np.asarray(_Memory(*made, dtype))
    return array if array.dtype is dtype else array.view(dtype)


def tensor_of(array: Array) -> Any:
    """Return a tensor on the storage that `tensor_array` gave this array, or else None."""
    memory = _memory_of(array)
    return None if memory is None else memory.tensor.detach()


def is_in_tensor(array: Array) -> bool:
    return _memory_of(array) is not None


def has_moved(array: Array) -> bool:
    """Return whether a user has resized the array's storage. Its old memory is then not ours."""
    if (memory := _memory_of(array)) is None:
        return False
    storage = memory.tensor.untyped_storage()
    return (storage.data_ptr(), storage.nbytes()) != (memory.address, memory.nbytes)


def copy_to_tensor(array: Array, address: int) -> Any:
    """Return a new tensor with the elements of the array at `address`, or else None."""
    is_plain = array.flags.c_contiguous and array.dtype.isnative
    if not is_plain or (made := new_tensor(array.shape, native_format(array.dtype))) is None:
        return None
    if made[2]:
        ctypes.memmove(made[1], address, made[2])
    return made[0]


def _memory_of(array: Array) -> _Memory | None:
    base = getattr(array, "base", None)
    memory = base.base if isinstance(base, np.ndarray) else base
    if not isinstance(memory, _Memory) or not array.flags.c_contiguous:
        return None
    return memory if (array.dtype, array.shape) == (memory.dtype, memory.tensor.shape) else None


@functools.cache
def _options(torch: Any, format: int) -> tuple[Any, Any]:
    """The device is named, because the user may have changed torch's default."""
    if format < 0:
        raise TypeError("torch has no such dtype")
    return torch_dtype(torch, numpy_dtype(format)), torch.device("cpu")


def torch_dtype(torch: Any, dtype: np.dtype[Any]) -> Any:
    """Return torch's dtype of the same name, or raise ImportError as if there were no torch."""
    if (found := getattr(torch, dtype.name, None)) is None:
        raise ImportError(f"this version of torch has no {dtype}")
    return found


def _ask_for_huge_pages(address: int, nbytes: int) -> None:
    if (advice := getattr(mmap, "MADV_HUGEPAGE", None)) is not None:
        skipped = -address % mmap.PAGESIZE
        _libc().madvise(
            ctypes.c_void_p(address + skipped), ctypes.c_size_t(nbytes - skipped), advice
        )


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
