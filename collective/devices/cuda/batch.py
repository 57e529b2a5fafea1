"""A batch: work that one helper thread queues on some GPUs, and then waits for."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple, Self

import numpy as np
from cupy.cuda import runtime

from collective.devices.base import StreamEvent
from collective.devices.cuda.gpu import Gpu, Queue
from collective.devices.cuda.kernels import THREADS, Launch
from collective.devices.cuda.pinned import POOL, Block, Bytes

MAX_BLOCKS = 1 << 20
# A kernel that reads or writes host memory mostly waits for the bus. These few blocks keep enough
# bytes in flight for it, and leave the rest of the GPU to the user's kernels.
MAX_BLOCKS_ON_HOST_MEMORY = 32


class Stage(NamedTuple):
    """Pinned memory, as the host and as the GPUs see it."""

    bytes: Bytes
    address: int


class Batch:
    """A context that leaves only once nothing it queued is running, after a failure too.

    Entering it waits for `events`. Memory that it hands out is valid until it leaves, and if all
    went well it runs the `afterwards` actions on the host just before. It changes the thread's
    current GPU, and turns any error into a `DeviceError`.
    """

    def __init__(self, gpu: Gpu, events: Iterable[StreamEvent | None]) -> None:
        self._gpu = gpu
        self._events = [event for event in events if event is not None]
        self._queues: dict[Gpu, Queue] = {}
        self._pinned: list[Block] = []
        self._held: list[Any] = []
        self.afterwards: list[Callable[[], None]] = []

    def use(self, gpu: Gpu) -> None:
        self._gpu = gpu
        runtime.setDevice(gpu.index)

    def stream(self, gpu: Gpu) -> Any:
        self.use(gpu)
        if gpu not in self._queues:
            self._queues[gpu] = gpu.take_queue()
        return self._queues[gpu].stream

    def order(self, first: Gpu, then: Gpu) -> None:
        """What is queued on `then` from now on runs after what is queued on `first` so far."""
        stream = self.stream(first)
        event = stream.record(self._queues[first].event)
        self.stream(then).wait_event(event)

    def stage(self, nbytes: int) -> Stage:
        self.use(self._gpu)
        block = POOL.take(nbytes)
        self._pinned.append(block)
        return Stage(block.bytes[:nbytes], block.pin())

    def allocate(self, gpu: Gpu, nbytes: int) -> int:
        self.use(gpu)
        self._held.append(gpu.allocate(nbytes))
        return int(self._held[-1].ptr)

    def copy(self, gpu: Gpu, target: int, source: int, nbytes: int) -> None:
        runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, self.stream(gpu).ptr)

    def upload(self, gpu: Gpu, data: bytes) -> int:
        stage = self.stage(len(data))
        stage.bytes[:] = np.frombuffer(data, np.uint8)
        address = self.allocate(gpu, len(data))
        self.copy(gpu, address, stage.address, len(data))
        return address

    def launch(self, gpu: Gpu, launch: Launch, on_host_memory: bool) -> None:
        stream = self.stream(gpu)
        blocks = min(launch.tiles, MAX_BLOCKS_ON_HOST_MEMORY if on_host_memory else MAX_BLOCKS)
        argument = np.frombuffer(launch.argument, [("bytes", np.uint8, len(launch.argument))])
        gpu.function(launch.kernel)((blocks,), (THREADS,), (argument,), stream=stream)

    def __enter__(self) -> Self:
        for event in self._events:
            event.wait()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        failure = self._gpu.failure(error) if isinstance(error, Exception) else None
        for gpu, queue in self._queues.items():
            try:
                self.use(gpu)
                queue.stream.record(queue.event).synchronize()
                gpu.idle_queues.append(queue)
            except Exception as late:
                failure, error = failure or gpu.failure(late), error or late
                # If this fails too, the context is dead and runs nothing more.
                with suppress(runtime.CUDARuntimeError):
                    queue.stream.synchronize()
        try:
            if failure is not None and failure is not error:
                raise failure from error
            if error is None:
                for action in self.afterwards:
                    action()
        finally:
            self._held.clear()
            for block in self._pinned:
                POOL.give(block)
