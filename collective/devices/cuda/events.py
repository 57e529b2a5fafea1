"""The callers' streams: which are current, and how far they had come at a call."""

import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

import cupy
from cupy.cuda import runtime

from collective.devices.base import AbandonedError, DeviceError
from collective.devices.cuda.gpu import Gpu
from collective.signals import reraise_from_handler, start_thread

NOT_READY = 600

# A stream's handle maps to the object that keeps it alive, or to None if we cannot keep it alive.
Streams = dict[int, Any]


class Events:
    """A `StreamEvent`: an event on each of the caller's streams.

    They are waited for on the host, before anything is queued. A wait on one of our streams could
    not be taken back, so a caller's kernel that never ends would keep its call from timing out.
    """

    def __init__(self, gpu: Gpu, events: Sequence[Any], failure: DeviceError | None = None) -> None:
        self._gpu, self._events = gpu, events
        self._outcome: Future[DeviceError | None] = Future()
        self._watched = threading.Lock()
        if failure is not None:
            self._complete(failure)

    def reached(self) -> bool:
        with suppress(DeviceError), self._gpu.current():
            return all(runtime.eventQuery(event.ptr) != NOT_READY for event in self._events)
        # A dead GPU runs nothing more.
        return True

    def wait(self) -> None:
        if not self._outcome.done() and self._watched.acquire(blocking=False):
            # CUDA's wait cannot be interrupted either, so it gets a thread that may be left behind.
            try:
                self._watch() if self.reached() else start_thread(self._watch, "collective-cuda")
            except RuntimeError as error:
                reraise_from_handler(error)
                self._complete(self._gpu.failure(error))
        if failure := self._outcome.result():
            raise failure

    def abandon(self) -> None:
        self._complete(AbandonedError(self._gpu.name, "the work before the call had not ended"))

    def _watch(self) -> None:
        try:
            with self._gpu.current():
                for event in self._events:
                    event.synchronize()
        except DeviceError as error:
            self._complete(error)
        else:
            self._complete(None)

    def _complete(self, failure: DeviceError | None) -> None:
        with suppress(InvalidStateError):
            self._outcome.set_result(failure)


def current_streams(index: int) -> Streams:
    """Return this thread's streams on a GPU: CuPy's, and torch's if that has begun to use CUDA."""
    stream = cupy.cuda.get_current_stream(index)
    streams = {stream.ptr: None if isinstance(stream, cupy.cuda.ExternalStream) else stream}
    # Another thread may be half-way through importing torch.
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is not None and cuda.is_initialized():
        stream = cuda.current_stream(index)
        # torch never destroys its own streams. One that it has borrowed has its handle for an id.
        borrowed = stream.stream_id == stream.cuda_stream
        streams.setdefault(stream.cuda_stream, None if borrowed else stream)
    return streams


def capturing(handle: int) -> bool:
    """Return whether the stream records a CUDA graph, which the default stream never does."""
    return handle not in (0, runtime.streamLegacy) and bool(runtime.streamIsCapturing(handle))


def record(handle: int) -> Any:
    """Record a new event at the present end of a stream of the current GPU."""
    event = cupy.cuda.Event(block=True, disable_timing=True)
    runtime.eventRecord(event.ptr, handle)
    return event
