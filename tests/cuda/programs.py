"""Runs hand-made programs through the CUDA delegate, in place of an executor."""

from concurrent.futures import Future
from itertools import pairwise

import numpy as np

from collective.devices import cuda
from collective.devices.cpu import CPU
from collective.formats import Format
from collective.program import CALL_DIVISOR, TEMPORARY, Instruction, Kind, Place, Program
from tests.cuda.gpus import PATIENCE, get, put
from tests.formats import FORMATS
from tests.reduce_cases import GUARD, GUARD_BYTE


def open_all(names):
    return [CPU if name == "cpu" else cuda.open_device(int(name[5:])) for name in names]


def start(delegate, instruction, step=0):
    future = Future()
    delegate.reduce(
        instruction, step, lambda e: future.set_exception(e) if e else future.set_result(None)
    )
    return future


def delegate_for(program, names, buffers, weights=(), divisor=1.0):
    devices = open_all(names)
    events = [device.record_event() for device in devices]
    gpu = next(device for device in devices if device.name != "cpu")
    return gpu.make_delegate(program, devices, events, buffers, weights, divisor)


def run(program, names, buffers, weights=(), divisor=1.0, arriving=None):
    """`arriving` has the bytes of each RECV instruction. Gives those of each SEND instruction."""
    delegate = delegate_for(program, names, buffers, weights, divisor)
    sent = {
        i: [] for i, instruction in enumerate(program.instructions) if instruction.kind is Kind.SEND
    }
    try:
        for first in range(0, program.steps, program.window):
            steps = range(first, min(first + program.window, program.steps))
            for index, instruction in enumerate(program.instructions):
                if instruction.kind is Kind.REDUCE:
                    futures = [start(delegate, index, step) for step in steps]
                    for error in [future.exception(PATIENCE) for future in futures]:
                        if error:
                            raise error
                    continue
                (place,) = instruction.sources + instruction.targets
                for step in steps:
                    size = place.format.nbytes(instruction.elements(step))
                    slot = delegate.scratch[program.scratch_start(place.offset, step) :][:size]
                    if instruction.kind is Kind.SEND:
                        sent[index].append(slot.copy())
                    else:
                        slot[:] = arriving[index][
                            place.format.nbytes(step * instruction.segment) :
                        ][:size]
    finally:
        delegate.close()
    return {index: np.concatenate(parts) for index, parts in sent.items()}


def sum_program(dtype, count, clients, segment=None):
    """Every client's output is the sum of all their inputs."""
    format = FORMATS[np.dtype(dtype)]
    sources, targets = (tuple(Place(2 * i + k, 0, format) for i in range(clients)) for k in (0, 1))
    instruction = Instruction(
        Kind.REDUCE, count, segment or count, sources, targets, accumulator=format
    )
    return Program((instruction,), 2, delegated=True)


class Pieces:
    """`data` in guarded pieces on a device; with `mixed`, every other one is on the host."""

    def __init__(self, rng, data, device, cuts, mixed):
        edges = [0, *sorted(rng.integers(0, data.size + 1, cuts)), data.size]
        self.pieces, self._whole = [], []
        for i, (first, end) in enumerate(pairwise(edges)):
            lead = GUARD + (int(rng.integers(16)) if cuts else 0)
            memory = np.full(lead + end - first + GUARD, GUARD_BYTE, np.uint8)
            memory[lead:-GUARD] = data[first:end]
            self._whole.append((put(memory, "cpu" if mixed and i % 2 else device), lead))
            self.pieces.append(self._whole[-1][0][lead:-GUARD])

    def read(self):
        parts = [(get(memory), lead) for memory, lead in self._whole]
        for memory, lead in parts:
            assert set(memory[:lead]) == set(memory[-GUARD:]) == {GUARD_BYTE}, "wrote outside"
        return np.concatenate([memory[lead:-GUARD] for memory, lead in parts])


def run_case(rng, case, homes, segment):
    """The case's result in each of its targets, its operands placed at random over `homes`.

    A home is a device's name, or "wire". A result goes directly to two buffers, or by way of a
    temporary, which is either sent or stays on a GPU.
    """
    names, buffers, instructions, arriving, sources = [], [], [], {}, []

    def add_buffer(data, home, role):
        pieces = Pieces(rng, data, home, rng.choice([0, 0, 1, 4]), rng.random() < 0.3)
        names.append(home)
        buffers.extend([pieces.pieces, []] if role == 0 else [[], pieces.pieces])
        return pieces, len(buffers) - 2 + role

    def add_instruction(kind, sources=(), targets=(), **more):
        instructions.append(
            Instruction(kind, case.count, segment, tuple(sources), tuple(targets), **more)
        )

    for k, (format, data, _) in enumerate(case.sources):
        home = str(rng.choice(homes))
        if home == "wire":
            arriving[len(instructions)] = data
            sources.append(Place(TEMPORARY, len(instructions), format, k))
            add_instruction(Kind.RECV, targets=[sources[-1]._replace(weight=-1)])
        else:
            sources.append(Place(add_buffer(data, home, 0)[1], 0, format, k))
    blank = np.zeros(case.format.nbytes(case.count), np.uint8)
    devices = [home for home in homes if home != "wire"]
    outputs, indices = zip(
        *(add_buffer(blank, str(h), 1) for h in rng.choice(devices, 2)), strict=True
    )
    arithmetic = {"op": case.op, "accumulator": case.accumulator, "divisor": CALL_DIVISOR}
    route = rng.choice(["direct", "direct", "sent", "kept"])
    if route == "direct":
        add_instruction(
            Kind.REDUCE, sources, [Place(i, 0, case.format) for i in indices], **arithmetic
        )
    else:
        temporary = Place(TEMPORARY, len(instructions), case.format)
        add_instruction(Kind.REDUCE, sources, [temporary], **arithmetic)
        if route == "sent":
            add_instruction(Kind.SEND, [temporary])
        as_bytes = (temporary._replace(format=Format.UINT8),)
        targets = tuple(Place(i, 0, Format.UINT8) for i in indices)
        instructions.append(
            Instruction(Kind.REDUCE, blank.size, case.format.nbytes(segment), as_bytes, targets)
        )
    names.append(devices[0])
    weights = [weight for _, _, weight in case.sources]
    program = Program(tuple(instructions), 2, delegated=True)
    sent = run(program, names, [*buffers, [], []], weights, case.divisor, arriving)
    return [*(pieces.read() for pieces in outputs), *sent.values()]
