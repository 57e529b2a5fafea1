"""Reused page-locked host memory, which the network and every GPU can both address."""

import mmap
import threading
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from cupy.cuda import runtime

Bytes = np.ndarray[Any, np.dtype[np.uint8]]

# Blocks below this size share a region.
REGION_BYTES = 2 << 20
# An idle process holds on to this much.
KEEP_BYTES = 512 << 20
PORTABLE_AND_MAPPED = 3


class Region:
    """A mapping that is locked on first use by a GPU: locking blocks, and mapping does not.

    It is a shared mapping, so that a fork never moves its pages from under a GPU.
    """

    def __init__(self, nbytes: int) -> None:
        self.bytes: Bytes = np.frombuffer(mmap.mmap(-1, nbytes), np.uint8)
        self._lock = threading.Lock()
        self._address = 0
        self._device = 0

    def pin(self) -> int:
        with self._lock:
            if not self._address:
                host = self.bytes.ctypes.data
                runtime.hostRegister(host, self.bytes.size, PORTABLE_AND_MAPPED)
                self._device = runtime.getDevice()
                self._address = runtime.pointerGetAttributes(host).devicePointer
            return self._address

    def unpin(self) -> None:
        if self._address:
            # This fails only once the context is dead, and that has unlocked the pages.
            with suppress(runtime.CUDARuntimeError):
                runtime.setDevice(self._device)
                runtime.hostUnregister(self.bytes.ctypes.data)


class Block(NamedTuple):
    region: Region
    offset: int
    bytes: Bytes

    def pin(self) -> int:
        """Return the address at which GPUs see it. This may block, and a GPU must be current."""
        return self.region.pin() + self.offset


class PinnedPool:
    def __init__(self) -> None:
        self._free: defaultdict[int, list[Block]] = defaultdict(list)
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> Block:
        """Take at least `nbytes`, aligned to 256, until `give`. This calls nothing of CUDA's."""
        size = _size_class(nbytes)
        with self._lock:
            free = self._free[size]
            if not free:
                region = Region(max(size, REGION_BYTES))
                starts = range(0, region.bytes.size - size + 1, size)
                free.extend(Block(region, at, region.bytes[at : at + size]) for at in starts)
            return free.pop()

    def give(self, block: Block) -> None:
        """Nothing may touch the block any more, on a GPU or on the host."""
        with self._lock:
            self._free[block.bytes.size].append(block)

    def trim(self) -> None:
        """Free what exceeds `KEEP_BYTES`, largest first. This may block."""
        surplus: list[Region] = []
        with self._lock:
            excess = sum(size * len(free) for size, free in self._free.items()) - KEEP_BYTES
            for size in sorted(self._free, reverse=True):
                if excess <= 0:
                    break
                free, going = self._free[size], set()
                # A region goes only with all of its blocks.
                for region, count in Counter(block.region for block in free).items():
                    if excess > 0 and count == region.bytes.size // size:
                        going.add(region)
                        excess -= count * size
                free[:] = [block for block in free if block.region not in going]
                surplus += going
        for region in surplus:
            region.unpin()


def _size_class(nbytes: int) -> int:
    """Round `nbytes` up by at most a quarter, or to a multiple of 1 KiB."""
    step = 1 << max(10, nbytes.bit_length() - 3)
    return max(1, -(-nbytes // step)) * step


POOL = PinnedPool()
