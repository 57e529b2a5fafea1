"""Memory for the arrays that are handed to users.

A pool may reuse a dropped array at once on the stream that allocated it, because that stream runs
in order. A result is written on our streams and read on the user's, so neither side's reuse would
be in order. It therefore comes from memory that is wholly idle (`Gpu.allocate`), and goes back
only once the user's streams have passed the point at which it was dropped.
"""

import sys
import threading
from collections import deque
from typing import Any

import cupy
from cupy.cuda import runtime

from collective.devices.cuda.events import Streams, capturing, current_streams, record
from collective.devices.cuda.gpu import Gpu

REMEMBERED_STREAMS = 32


class Results:
    """Any thread may call its methods, with the GPU current."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.dropped: deque[tuple[Any, Streams]] = deque()
        # Each entry is some memory and the events that it awaits, and the oldest comes first.
        self._cooling: deque[tuple[list[Any], list[Any]]] = deque()
        self._callers: Streams = {}
        self._lock = threading.Lock()

    def remember(self, streams: Streams) -> None:
        """Calls were made on these streams, so results may be read there."""
        with self._lock:
            for handle, owner in streams.items():
                self._callers.pop(handle, None)
                self._callers[handle] = owner
            while len(self._callers) > REMEMBERED_STREAMS:
                del self._callers[next(iter(self._callers))]

    def allocate(self, nbytes: int) -> Any:
        """Return a `MemoryPointer`, blocking only if memory would otherwise run out."""
        self.reclaim()
        try:
            pointer = self.gpu.allocate(nbytes)
        except MemoryError:
            self.reclaim(wait=True)
            pointer = self.gpu.allocate(nbytes)
        memory = cupy.cuda.UnownedMemory(pointer.ptr, nbytes, _Lease(self, pointer), self.gpu.index)
        return cupy.cuda.MemoryPointer(memory, 0)

    def reclaim(self, wait: bool = False) -> None:
        """Return to CuPy's pool the dropped results that no stream can still be using."""
        if not (self.dropped or self._cooling):
            return
        with self._lock:
            self._fence()
            awaited = [event for _, events in self._cooling for event in events] if wait else []
        for event in awaited:
            event.synchronize()
        with self._lock:
            while self._cooling and all(event.done for event in self._cooling[0][1]):
                self._cooling.popleft()

    def _fence(self) -> None:
        dropped = [self.dropped.popleft() for _ in range(len(self.dropped))]
        if not dropped:
            return
        # The legacy default stream waits for every blocking stream, the per-thread ones included.
        handles = {runtime.streamLegacy}
        for streams in (self._callers, *(streams for _, streams in dropped)):
            handles.update(handle for handle, owner in streams.items() if owner is not None)
        handles -= {0, runtime.streamPerThread}
        if any(map(capturing, handles)):
            self.dropped.extend(dropped)
            return
        events = [record(handle) for handle in handles if runtime.streamQuery(handle) != 0]
        self._cooling.append(([pointer for pointer, _ in dropped], events))


class _Lease:
    """A lease lives as long as a result and its views. It may end anywhere, so it takes no lock."""

    def __init__(self, results: Results, pointer: Any) -> None:
        self._results = results
        self._pointer = pointer

    def __del__(self, finalizing: Any = sys.is_finalizing) -> None:
        if not finalizing():
            results = self._results
            results.dropped.append((self._pointer, current_streams(results.gpu.index)))
