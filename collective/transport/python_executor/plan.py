"""A program made ready to run, and the binding of a call's arguments to it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from collective.numpy_kernels import supports
from collective.program import TEMPORARY, Instruction, Kind, Program
from collective.transport.executor import MAX_SLOTS, Agreement, plan_epoch, slot_of
from collective.transport.python_executor.buffers import Buffer, Bytes, apart_or_same, flat
from collective.transport.python_executor.frames import MAX_EARLY_BYTES
from collective.transport.python_executor.ticket import PythonTicket


class Submission(NamedTuple):
    plan: "PythonPlan"
    call: int
    buffers: list[Buffer]
    weights: tuple[float, ...]
    divisor: float
    scratch: Bytes | None
    ticket: PythonTicket


class PythonPlan:
    def __init__(
        self,
        program: Program,
        agreement: Agreement,
        slots: Sequence[int],
        epoch: int,
        launch: Callable[[Submission], None],
    ) -> None:
        self.program = program
        self.group = agreement.group
        self.digest = agreement.digest
        self.recipients = agreement.recipients(slots)
        self.epoch = plan_epoch(agreement.group, epoch)
        self.slots = [slot_of(each.peer, slots) for each in program.instructions]
        self._launch = launch
        instructions = program.instructions
        self.successors: list[list[int]] = [[] for _ in instructions]
        self.readers = [0] * len(instructions)  # uses of each instruction's temporary
        self.receives: dict[int, list[int]] = {}  # by partner, then tag: the instruction
        self.steps_from: dict[int, int] = {}  # by partner: the steps in which it sends to this node
        self._sizes = [0, 0]  # by buffer: the bytes that the instructions reach
        self._written: set[int] = set()
        self._weights = 0
        for index, instruction in enumerate(instructions):
            if not self._valid(index, instruction):
                raise ValueError("the program is invalid")
            self._connect(index, instruction)
            self._measure(instruction)
        self.gated = [
            instruction.gated or _too_large_to_send_early(instruction)
            for instruction in instructions
        ]

    def _valid(self, index: int, instruction: Instruction) -> bool:
        if (
            instruction.count < 0
            or instruction.segment < 1
            or not all(0 <= k < index for k in instruction.after)
        ):
            return False
        shape = (not instruction.sources, not instruction.targets)
        if shape != (instruction.kind == Kind.RECV, instruction.kind == Kind.SEND):
            return False
        for place in instruction.sources:
            if place.buffer == TEMPORARY and not (
                place.offset in instruction.after
                and _holds(
                    self.program.instructions[place.offset], instruction, place.format.nbytes
                )
            ):
                return False
        if instruction.kind == Kind.REDUCE:
            return all(
                supports(instruction.op, instruction.accumulator, place.format)
                for place in instruction.sources
            )
        if instruction.kind == Kind.RECV and (
            instruction.after or instruction.tag != len(self.receives.get(self.slots[index], ()))
        ):
            return False
        return 0 <= self.slots[index] < MAX_SLOTS and instruction.tag >= 0

    def _connect(self, index: int, instruction: Instruction) -> None:
        for earlier in instruction.after:
            self.successors[earlier].append(index)
        for place in instruction.sources:
            if place.buffer == TEMPORARY:
                self.readers[place.offset] += 1
        if instruction.kind != Kind.REDUCE:
            receives = self.receives.setdefault(self.slots[index], [])
            if instruction.kind == Kind.RECV:
                receives.append(index)
                steps = -(-instruction.count // instruction.segment)
                self.steps_from[self.slots[index]] = max(
                    steps, self.steps_from.get(self.slots[index], 0)
                )

    def _measure(self, instruction: Instruction) -> None:
        self._written.update(place.buffer for place in instruction.targets)
        for place in instruction.sources + instruction.targets:
            self._weights = max(self._weights, place.weight + 1)
            if place.buffer != TEMPORARY:
                self._sizes += [0] * (place.buffer + 1 - len(self._sizes))
                end = place.offset + place.format.nbytes(instruction.count)
                self._sizes[place.buffer] = max(self._sizes[place.buffer], end)

    def submit(
        self,
        call: int,
        buffers: list[list[Any]],
        weights: tuple[float, ...],
        divisor: float,
        scratch: Any,
        latest: int,
        /,
    ) -> PythonTicket:
        delegated = self.program.delegated
        if len(weights) < self._weights or (not delegated and len(buffers) < len(self._sizes)):
            raise ValueError("too few buffers or weights")
        bound, memory = [], None
        if not delegated:
            bound = [self._bind(index, buffers[index]) for index in range(len(self._sizes))]
        elif (memory := flat(scratch, written=True)).size < self.program.scratch_bytes:
            raise ValueError("the scratch is too short")
        ticket = PythonTicket(latest)
        self._launch(Submission(self, call, bound, weights, divisor, memory, ticket))
        return ticket

    def _bind(self, index: int, arrays: list[Any]) -> Buffer:
        size, written = self._sizes[index], index in self._written
        buffer = Buffer(flat(array, written=written) for array in (arrays if size else ()))
        if buffer.size < size:
            raise ValueError(f"buffer {index} is too short")
        return buffer

    def submit_pair(
        self, call: int, source: Any, target: Any, divisor: float, latest: int, /
    ) -> PythonTicket | None:
        if len(self._sizes) != 2 or self._weights or self.program.delegated:
            raise TypeError("submit_pair takes a call, two arrays, a divisor and a rank")
        try:
            a, b = flat(source, written=0 in self._written), flat(target, written=True)
        except (TypeError, ValueError, BufferError):
            return None
        if a.size < self._sizes[0] or b.size < self._sizes[1] or not apart_or_same(a, b):
            return None
        return self.submit(call, [[a], [b]], (), divisor, None, latest)


def _too_large_to_send_early(instruction: Instruction) -> bool:
    if instruction.kind != Kind.SEND:
        return False
    return instruction.sources[0].format.nbytes(instruction.elements(0)) > MAX_EARLY_BYTES


def _holds(writer: Instruction, reader: Instruction, nbytes: Callable[[int], int]) -> bool:
    """Whether `writer` has a temporary with all the bytes that `reader` takes, in every step."""
    if not writer.targets or writer.targets[0].buffer != TEMPORARY:
        return False
    last = max(reader.count - 1, 0) // reader.segment
    return all(
        nbytes(reader.elements(step)) <= writer.targets[0].format.nbytes(writer.elements(step))
        for step in (0, max(last - 1, 0), last)
    )
