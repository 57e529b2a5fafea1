"""The memory behind `client.empty`: a sparse anonymous file that a host's other nodes can read."""

import contextlib
import mmap
import os
import threading
import weakref
from collections import deque
from typing import Any

import numpy as np

from collective.transport import memfd

# Every peer maps the whole file, and address space is finite.
_MAX_BYTES = 256 << 30


class Arena:
    """Pages are taken when first written, and given back when their array is collected."""

    def __init__(self) -> None:
        size = min(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, _MAX_BYTES)
        self.descriptor = memfd.create("collective-arena")
        try:
            os.ftruncate(self.descriptor, size)
            self.memory = mmap.mmap(self.descriptor, size)
        except OSError:
            os.close(self.descriptor)
            raise
        self.memory.madvise(mmap.MADV_DONTDUMP)
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._free = [(0, size)]
        # Finalizers can run at any moment, so they take no lock and only append here.
        self._freed: deque[tuple[int, int]] = deque()

    def allocate(self, nbytes: int) -> np.ndarray[Any, np.dtype[np.uint8]] | None:
        """Return an array of `nbytes` bytes, at least one, or None if there is no room."""
        size = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        with self._lock:
            self._merge_freed()
            for index, (start, end) in enumerate(() if self.memory.closed else self._free):
                if end - start >= size:
                    self._free[index] = (start + size, end)
                    break
            else:
                return None
            block = np.frombuffer(self.memory, np.uint8, nbytes, start)
        weakref.finalize(block, self._release, start, size).atexit = False
        return block

    def close(self) -> None:
        """Close the file. The arrays stay valid, and the mapping goes with the last of them."""
        os.close(self.descriptor)
        with self._lock, contextlib.suppress(BufferError):
            self.memory.close()

    def _release(self, start: int, size: int) -> None:
        # In a forked child these pages are still the parent's.
        if os.getpid() == self._pid:
            self.memory.madvise(mmap.MADV_REMOVE, start, size)
            self._freed.append((start, start + size))

    def _merge_freed(self) -> None:
        freed = [self._freed.popleft() for _ in range(len(self._freed))]
        merged: list[tuple[int, int]] = []
        for start, end in sorted(self._free + freed):
            if merged and merged[-1][1] == start:
                start = merged.pop()[0]
            merged.append((start, end))
        self._free = merged
