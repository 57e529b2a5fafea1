"""The memory behind `client.empty`: a sparse anonymous file that a host's other nodes can read."""

import logging
import mmap
import os
from typing import Any

import numpy as np

from collective import limits
from collective.transport import memfd

log = logging.getLogger("collective")


class Arena:
    """Pages are taken when first written, and given back when their array is collected.

    The file and its mappings grow with use. The C core's allocator is the `memory`.
    """

    def __init__(self) -> None:
        from collective._core import Arena as Allocator

        most = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        self.descriptor = memfd.create("collective-arena")
        self.memory = Allocator(self.descriptor, most, limits.commits_strictly())
        self._has_warned = False

    def allocate(self, nbytes: int) -> np.ndarray[Any, np.dtype[np.uint8]] | None:
        """Return an array of `nbytes` bytes, at least one, or None if there is no room."""
        try:
            extent = self.memory.allocate(nbytes)
        except OSError as error:
            # Any other error has come from a signal handler.
            if (limit := limits.limit_met(error)) is None:
                raise
            if not self._has_warned:
                self._has_warned = True
                log.warning("client.empty() falls back on ordinary memory, as %s", limit)
            return None
        return None if extent is None else np.frombuffer(extent, np.uint8)

    def close(self) -> None:
        """Close the file. The arrays stay valid, and each mapping goes with its last array."""
        self.memory.close()
        os.close(self.descriptor)
