"""Mappings in huge pages. Fresh memory in small ones costs five times the copy that fills it."""

import contextlib
import ctypes
import mmap
import os

import numpy as np

from collective.buffers import Bytes

HUGE = 2 << 20
# These come from linux/mman.h. A kernel that lacks an advice refuses it, which only costs time.
_MAP_FIXED, _POPULATE_WRITE, _COLLAPSE = 0x10, 23, 25

# Unlike the mmap module, ctypes can choose an address, and gives up the GIL while it advises.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def map_aligned(size: int, descriptor: int | None, *, writable: bool = True) -> memoryview:
    """Map a file, or else private memory, at the start of a huge page. Raises OSError."""
    room = mmap.mmap(-1, size + HUGE, mmap.MAP_PRIVATE)
    address = np.frombuffer(room, np.uint8).ctypes.data
    start, protection = -address % HUGE, mmap.PROT_READ | mmap.PROT_WRITE * writable
    if descriptor is not None:
        # The file takes the place of a part of the room, and is unmapped with that.
        how = protection, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0
        if _libc.mmap(address + start, size, *how) != address + start:
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code))
    with contextlib.suppress(OSError):
        room.madvise(mmap.MADV_HUGEPAGE, start, size)
    view = memoryview(room)[start : start + size]
    return view if writable else view.toreadonly()


def populate(data: Bytes, is_file: bool) -> None:
    """Give an aligned range its pages now. Its bytes stay, so others may write them meanwhile."""
    if is_file:
        # Few hosts give a file huge pages unasked, but one small page can be made into one. Reading
        # a byte takes that page.
        data[::HUGE].max()
        _libc.madvise(data.ctypes.data, data.size // HUGE * HUGE, _COLLAPSE)
    _libc.madvise(data.ctypes.data, data.size, _POPULATE_WRITE)
