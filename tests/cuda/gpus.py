"""Arrays and streams for tests, on real or simulated GPUs. They use no kernel of CuPy's."""

import threading
import time
from contextlib import contextmanager

import cupy
import numpy as np
from cupy.cuda import runtime

from collective.devices import cuda

PATIENCE = 60


def indices(n):
    """`n` GPUs, which repeat where the machine has fewer."""
    return [i % cuda.device_count() for i in range(n)]


def names(n):
    return [f"cuda:{index}" for index in indices(n)]


def put(array, device):
    """A dense copy on the device, given by name or index, that any stream can use."""
    if device == "cpu":
        return np.array(array, order="C")
    with cupy.cuda.Device(int(str(device).removeprefix("cuda:"))):
        copy = cupy.empty(array.shape, array.dtype)
        if array.size:
            with cupy.cuda.Stream(non_blocking=True) as stream:
                copy.set(np.array(array, order="C"))
            stream.synchronize()
    return copy


def get(array):
    """The array's present contents, whatever its strides. It waits for no other stream."""
    if not isinstance(array, cupy.ndarray):
        return array
    if not array.size:
        return np.empty(array.shape, array.dtype)
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    before = -sum(min(reach, 0) for reach in reaches)
    memory = np.empty(sum(map(abs, reaches)) + array.itemsize, np.uint8)
    with array.device:
        stream = cupy.cuda.Stream(non_blocking=True)
        first = array.data.ptr - before
        runtime.memcpyAsync(
            memory.ctypes.data, first, memory.size, runtime.memcpyDefault, stream.ptr
        )
        stream.synchronize()
    return np.ndarray(array.shape, array.dtype, memory, before, array.strides).copy()


def assign(target, source):
    """Queue a copy between dense GPU arrays on the current stream: a stand-in for user's work."""
    stream = cupy.cuda.get_current_stream()
    target.data.copy_from_device_async(source.data, source.nbytes, stream)


@contextmanager
def held_stream(index=0):
    """A current stream that runs nothing until the block ends or the yielded function is called."""
    gate = threading.Event()
    with cupy.cuda.Device(index), cupy.cuda.Stream(non_blocking=True) as stream:
        stream.launch_host_func(lambda _: gate.wait(PATIENCE), None)
        try:
            yield gate.set
        finally:
            gate.set()
            stream.synchronize()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def helper_threads():
    return [thread for thread in threading.enumerate() if thread.name == "collective-cuda"]
