"""The callers' streams: which are current, and how far they had come at a call."""

import sys
from dataclasses import dataclass
from typing import Any

import cupy
from cupy.cuda import runtime

from collective.devices.base import DeviceError

# Stream handle to the object that keeps it alive; None where a handle may be destroyed under us.
Streams = dict[int, Any]


@dataclass(eq=False)
class Mark:
    """`events` is emptied once some work has been seen to finish after all of them."""

    events: tuple[Any, ...]
    failure: DeviceError | None = None  # what is to run after this mark fails with it instead


def current_streams(index: int) -> Streams:
    """The calling thread's streams on a GPU: CuPy's, and torch's if that has begun to use CUDA."""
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
    """Whether the stream records a CUDA graph, which the default stream never does."""
    return handle not in (0, runtime.streamLegacy) and bool(runtime.streamIsCapturing(handle))


def record(handle: int) -> Any:
    """A new event at the present end of a stream of the current GPU."""
    event = cupy.cuda.Event(block=True, disable_timing=True)
    runtime.eventRecord(event.ptr, handle)
    return event
