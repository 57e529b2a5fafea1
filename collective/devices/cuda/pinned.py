"""Reused page-locked host memory, which the network and every GPU can both address."""

import mmap
import threading
from collections import Counter, deque
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from cupy.cuda import runtime

from collective.signals import reraise_from_handler, unless_main

Bytes = np.ndarray[Any, np.dtype[np.uint8]]

# Blocks below this size share a region.
REGION_BYTES = 2 << 20
# An idle process holds on to this much.
KEEP_BYTES = 512 << 20
PORTABLE_AND_MAPPED = 3
ALREADY_REGISTERED = 712

# CUDA knows pinned memory by its address. If a region were unmapped while pinned, the next mapping
# at that address would pass for pinned, and GPUs would see the old pages. So a region that may be
# pinned is held here until `unpin`, even if none of its blocks is ever given back.
_PINNED: set["Region"] = set()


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
        with unless_main(self._lock):
            if not self._address:
                host, self._device = self.bytes.ctypes.data, runtime.getDevice()
                _PINNED.add(self)
                try:
                    runtime.hostRegister(host, self.bytes.size, PORTABLE_AND_MAPPED)
                except runtime.CUDARuntimeError as error:
                    if error.status != ALREADY_REGISTERED:
                        raise
                self._address = runtime.pointerGetAttributes(host).devicePointer
            return self._address

    def unpin(self) -> None:
        if self in _PINNED:
            # This fails only if `pin` did, or if the context is dead and has released the pages.
            with suppress(runtime.CUDARuntimeError):
                runtime.setDevice(self._device)
                runtime.hostUnregister(self.bytes.ctypes.data)
            _PINNED.remove(self)


class Block(NamedTuple):
    region: Region
    offset: int
    bytes: Bytes

    def pin(self) -> int:
        """Return the address at which GPUs see it. This may block, and a GPU must be current."""
        return self.region.pin() + self.offset


class PinnedPool:
    """It takes no lock, since a signal handler may interrupt a caller in here."""

    def __init__(self) -> None:
        self._free: dict[int, deque[Block]] = {}

    def take(self, nbytes: int) -> Block:
        """Take at least `nbytes`, aligned to 256, until `give`. This calls nothing of CUDA's."""
        size = _size_class(nbytes)
        free = self._free.setdefault(size, deque())
        if (block := _pop(free)) is None:
            region = Region(max(size, REGION_BYTES))
            starts = range(0, region.bytes.size - size + 1, size)
            *others, block = [Block(region, at, region.bytes[at : at + size]) for at in starts]
            free.extend(others)
        return block

    def give(self, block: Block) -> None:
        """Nothing may touch the block any more, on a GPU or on the host."""
        self._free[block.bytes.size].append(block)

    def trim(self) -> None:
        """Free what exceeds `KEEP_BYTES`, largest first. This may block."""
        classes = self._free.copy()
        excess = sum(size * len(free) for size, free in classes.items()) - KEEP_BYTES
        for size in sorted(classes, reverse=True):
            if excess <= 0:
                break
            blocks, going = list(iter(partial(_pop, classes[size]), None)), set()
            # A region goes only with all of its blocks.
            for region, count in Counter(block.region for block in blocks).items():
                if excess > 0 and count == region.bytes.size // size:
                    going.add(region)
                    excess -= count * size
            classes[size].extend([block for block in blocks if block.region not in going])
            for region in going:
                region.unpin()


def _pop(free: deque[Block]) -> Block | None:
    try:
        return free.pop()
    except IndexError as error:
        reraise_from_handler(error)
        return None


def _size_class(nbytes: int) -> int:
    """Round `nbytes` up by at most a quarter, or to a multiple of 1 KiB."""
    step = 1 << max(10, nbytes.bit_length() - 3)
    return max(1, -(-nbytes // step)) * step


POOL = PinnedPool()
