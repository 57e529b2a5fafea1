"""A program made ready to run, and the binding of a call's arguments to it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from collective.buffers import Buffer, Bytes, flat
from collective.numpy_kernels import supports
from collective.program import TEMPORARY, Instruction, Kind, Place, Program
from collective.transport.executor import MAX_SLOTS, Ballot, plan_epoch, slot_of
from collective.transport.frames import MAX_EARLY_BYTES
from collective.transport.python_executor.ticket import PythonTicket


class Submission(NamedTuple):
    """A call's arguments, checked on the caller's thread and on their way to the loop."""

    plan: "PythonPlan"
    call: int
    buffers: list[Buffer]
    weights: tuple[float, ...]
    divisor: float
    scratch: Bytes | None
    ticket: PythonTicket


class PythonPlan:
    """A program, with what every call of it would otherwise have to work out.

    Attributes:
        slots: For each instruction, the slot of its peer.
        gated: For each instruction, whether it must wait for the agreement.
        successors: For each instruction, those that come after it.
        readers: For each instruction, how often its temporary is read.
        receives: For each slot that the program names, its receive instructions in tag order.
        steps_from: For each slot that sends to this node, in how many steps it does.
        only_sends: Whether it sends to one peer and receives nothing, as a message's sender does.
    """

    def __init__(
        self,
        program: Program,
        ballot: Ballot,
        slots: Sequence[int],
        epoch: int,
        launch: Callable[[Submission], None],
    ) -> None:
        self.program, self._launch = program, launch
        self.group = ballot.group
        # This executor cannot check balances, so it votes against a call that has one.
        self.digest = ballot.digest if ballot.balance is None else None
        self.epoch = plan_epoch(ballot.group, epoch)
        self.recipients = ballot.recipients(slots)
        instructions = program.instructions
        self.slots = [slot_of(each.peer, slots) for each in instructions]
        self.successors: list[list[int]] = [[] for _ in instructions]
        self.readers = [0] * len(instructions)
        self.receives: dict[int, list[int]] = {}
        self.steps_from: dict[int, int] = {}
        # A call must bring buffers of these sizes, with these ones writable, and this many weights.
        self._sizes = [0, 0]
        self._written: set[int] = set()
        self._weights = 0
        for index, (instruction, slot) in enumerate(zip(instructions, self.slots, strict=True)):
            if not self._valid(index, instruction, slot):
                raise ValueError("the program is invalid")
            self._index(index, instruction, slot)
            self._measure(instruction)
        self.only_sends = len(self.receives) == 1 and not self.steps_from
        self.gated = [each.gated or _too_large_to_send_early(each) for each in instructions]

    def _valid(self, index: int, instruction: Instruction, slot: int) -> bool:
        kind, sources, after = instruction.kind, instruction.sources, instruction.after
        if (
            instruction.count < 0
            or instruction.segment < 1
            or any(not 0 <= k < index for k in after)
        ):
            return False
        if (not sources, not instruction.targets) != (kind == Kind.RECV, kind == Kind.SEND):
            return False
        if not all(_may_read(self.program, instruction, place) for place in sources):
            return False
        if kind == Kind.REDUCE:
            return all(supports(instruction.op, instruction.accumulator, s.format) for s in sources)
        if kind == Kind.RECV and (after or instruction.tag != len(self.receives.get(slot, ()))):
            return False
        return 0 <= slot < MAX_SLOTS and instruction.tag >= 0

    def _index(self, index: int, instruction: Instruction, slot: int) -> None:
        for earlier in instruction.after:
            self.successors[earlier].append(index)
        for place in instruction.sources:
            if place.buffer == TEMPORARY:
                self.readers[place.offset] += 1
        if instruction.kind == Kind.SEND:
            self.receives.setdefault(slot, [])
        elif instruction.kind == Kind.RECV:
            self.receives.setdefault(slot, []).append(index)
            self.steps_from[slot] = max(instruction.steps, self.steps_from.get(slot, 0))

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


def _too_large_to_send_early(send: Instruction) -> bool:
    return send.kind == Kind.SEND and send.nbytes(send.sources[0], 0) > MAX_EARLY_BYTES


def _may_read(program: Program, reader: Instruction, place: Place) -> bool:
    """Return whether a temporary's writer comes before its reader, and fills all that is read."""
    if place.buffer != TEMPORARY:
        return True
    if place.offset not in reader.after:
        return False
    writer, last = program.instructions[place.offset], max(reader.steps - 1, 0)
    return writer.has_temporary and all(
        reader.nbytes(place, step) <= writer.nbytes(writer.targets[0], step)
        for step in (0, max(last - 1, 0), last)
    )
