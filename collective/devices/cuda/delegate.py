"""Runs the reductions of a call in which a GPU takes part."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from collective.devices.base import Array, Device, Done, StreamEvent
from collective.devices.cuda import reductions
from collective.devices.cuda.batch import Batch
from collective.devices.cuda.gpu import Gpu
from collective.devices.cuda.pinned import POOL, Bytes
from collective.devices.cuda.reductions import Segment, Source
from collective.devices.cuda.spans import Buffer, Piece, Span
from collective.devices.cuda.threads import Helpers
from collective.program import TEMPORARY, Instruction, Kind, Place, Program

HELPERS = Helpers(when_idle=POOL.trim)


@dataclass(eq=False)
class CudaDelegate:
    """A `Delegate`. Each reduction is one helper thread's job, from staging to `done`.

    It takes the arguments of `Device.make_delegate`, and holds the call's arrays and stream events
    until `close`.
    """

    _program: Program
    _devices: Sequence[Device]
    _events: Sequence[StreamEvent | None]
    _arrays: Sequence[Sequence[Array]]
    _weights: Sequence[float]
    _divisor: float

    def __post_init__(self) -> None:
        program = self._program
        # A client on the CPU has no GPU.
        self._owners: list[Gpu | None] = [getattr(each, "gpu", None) for each in self._devices]
        self._gpus = list(dict.fromkeys(gpu for gpu in self._owners if gpu is not None))
        self._lock = threading.Lock()
        self._buffers: dict[int, Buffer] = {}
        # The temporaries that stay on a GPU are kept with their memory, by writer and open step.
        self._temporaries: dict[tuple[int, int], tuple[Buffer, Any]] = {}
        transfers = (each for each in program.instructions if each.kind is not Kind.REDUCE)
        self._on_wire = {p.offset for each in transfers for p in each.sources + each.targets}
        self._block = POOL.take(program.scratch_bytes)
        self._closed = False
        self.scratch: Bytes = self._block.bytes[: program.scratch_bytes]

    def reduce(self, instruction: int, step: int, done: Done) -> None:
        try:
            HELPERS.submit(partial(self._job, instruction, step, done))
        except RuntimeError as error:
            done(self._gpus[0].failure(error))

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            POOL.give(self._block)
        self._arrays = self._events = ()
        self._buffers.clear()
        self._temporaries.clear()

    def _job(self, index: int, step: int, done: Done) -> None:
        try:
            if self._program.instructions[index].elements(step):
                self._run(index, step)
        except Exception as error:
            done(self._gpus[0].failure(error))
        else:
            done(None)

    def _run(self, index: int, step: int) -> None:
        instruction = self._program.instructions[index]
        places = (*instruction.sources, *instruction.targets)
        clients = {place.buffer // 2 for place in places if place.buffer != TEMPORARY}
        kept = [self._kept(p, step) for p in instruction.sources if self._stays_on_gpu(p)]
        involved = {self._owners[client] for client in clients} | {buffer.gpu for buffer in kept}
        gpus = [gpu for gpu in self._gpus if gpu in involved]
        keeps = self._stays_on_gpu(instruction.targets[0])
        if not gpus and not keeps:
            segment = self._describe(instruction, step, self.scratch)
            if segment.copies:
                return reductions.copy_on_host(segment)
        # The GPUs take turns at going first, and so at the reductions that are too small to share.
        gpus = gpus or self._gpus
        turn = (index + step) % len(gpus)
        gpus = gpus[turn:] + gpus[:turn]
        with Batch(gpus[0], (self._events[client] for client in clients)) as batch:
            batch.use(gpus[0])
            if keeps:
                self._keep(instruction.targets[0], step, gpus[0], instruction.elements(step))
            on_wire = any(p.buffer == TEMPORARY and not self._stays_on_gpu(p) for p in places)
            scratch = self._block.pin() if on_wire else 0
            reductions.queue(batch, self._describe(instruction, step, scratch), gpus)

    def _describe(self, instruction: Instruction, step: int, scratch: Bytes | int) -> Segment:
        """Describe a segment. `scratch` is the scratch as the host sees it, or as the GPUs do."""
        count = instruction.elements(step)
        wire = Buffer(None, [(scratch, self.scratch.size)])

        def span(place: Place) -> Span:
            nbytes = place.format.nbytes(count)
            if place.buffer != TEMPORARY:
                return self._buffer(place.buffer).span(instruction.start(place, step), nbytes)
            if self._stays_on_gpu(place):
                return self._kept(place, step).span(0, nbytes)
            return wire.span(self._program.scratch_start(place.offset, step), nbytes)

        sources = [
            Source(span(p), p.format, self._weights[p.weight] if p.weight >= 0 else 1.0)
            for p in instruction.sources
        ]
        return Segment(
            instruction.op,
            instruction.accumulator,
            count,
            reductions.live(sources, instruction.accumulator),
            instruction.targets[0].format,
            [span(place) for place in instruction.targets],
            instruction.divisor or self._divisor,
        )

    def _stays_on_gpu(self, place: Place) -> bool:
        return place.buffer == TEMPORARY and place.offset not in self._on_wire

    def _keep(self, place: Place, step: int, gpu: Gpu, count: int) -> None:
        # The step that had this slot is over, so its memory is idle.
        slot = place.offset, step % self._program.window
        self._temporaries.pop(slot, None)
        nbytes = place.format.nbytes(count)
        memory = gpu.allocate(nbytes)
        self._temporaries[slot] = Buffer(gpu, [(memory.ptr, nbytes)]), memory

    def _kept(self, place: Place, step: int) -> Buffer:
        return self._temporaries[place.offset, step % self._program.window][0]

    def _buffer(self, index: int) -> Buffer:
        with self._lock:
            if index not in self._buffers:
                pieces = [_piece(array) for array in self._arrays[index]]
                self._buffers[index] = Buffer(self._owners[index // 2], pieces)
            return self._buffers[index]


def _piece(array: Array) -> Piece:
    if isinstance(array, np.ndarray):
        return array.reshape(-1, copy=False).view(np.uint8), array.nbytes
    return array.data.ptr, array.nbytes
