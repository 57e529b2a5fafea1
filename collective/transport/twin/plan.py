"""A program made ready to run, and the binding of a call's arguments to it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from collective.devices.fold import supports
from collective.transport.executor import Agreement
from collective.transport.program import TEMPORARY, Kind, Program, Step
from collective.transport.twin.buffers import Buffer, Bytes, apart_or_same, flat
from collective.transport.twin.frames import MAX_EARLY_BYTES
from collective.transport.twin.ticket import TwinTicket


class Submission(NamedTuple):
    plan: "TwinPlan"
    call: int
    buffers: list[Buffer]
    weights: tuple[float, ...]
    divisor: float
    scratch: Bytes | None
    ticket: TwinTicket


class TwinPlan:
    def __init__(
        self,
        program: Program,
        agreement: Agreement,
        node_rank: int,
        num_nodes: int,
        launch: Callable[[Submission], None],
    ) -> None:
        self.program = program
        self.group = agreement.group
        self.digest = agreement.digest
        self.recipients = agreement.recipients(node_rank)
        self._launch = launch
        steps = program.steps
        self.successors: list[list[int]] = [[] for _ in steps]
        self.readers = [0] * len(steps)  # uses of each step's temporary
        self.receives: dict[int, list[int]] = {}  # by partner, then tag: the step
        self.laps_from: dict[int, int] = {}  # by partner: the laps in which it sends to this node
        self._sizes = [0, 0]  # by buffer: the bytes that the steps reach
        self._written: set[int] = set()
        self._weights = 0
        for index, step in enumerate(steps):
            if not self._valid(index, step, num_nodes):
                raise ValueError("the program is invalid")
            self._connect(index, step)
            self._measure(step)
        self.gated = [step.gated or _too_large_to_send_early(step) for step in steps]

    def _valid(self, index: int, step: Step, num_nodes: int) -> bool:
        if step.count < 0 or step.segment < 1 or not all(0 <= k < index for k in step.after):
            return False
        shape = (not step.sources, not step.targets)
        if shape != (step.kind == Kind.RECV, step.kind == Kind.SEND):
            return False
        for place in step.sources:
            if place.buffer == TEMPORARY and not (
                place.offset in step.after
                and _holds(self.program.steps[place.offset], step, place.format.nbytes)
            ):
                return False
        if step.kind == Kind.FOLD:
            return all(supports(step.op, step.accumulator, place.format) for place in step.sources)
        if step.kind == Kind.RECV and (
            step.after or step.tag != len(self.receives.get(step.peer, ()))
        ):
            return False
        return 0 <= step.peer < num_nodes and step.tag >= 0

    def _connect(self, index: int, step: Step) -> None:
        for earlier in step.after:
            self.successors[earlier].append(index)
        for place in step.sources:
            if place.buffer == TEMPORARY:
                self.readers[place.offset] += 1
        if step.kind != Kind.FOLD:
            receives = self.receives.setdefault(step.peer, [])
            if step.kind == Kind.RECV:
                receives.append(index)
                laps = -(-step.count // step.segment)
                self.laps_from[step.peer] = max(laps, self.laps_from.get(step.peer, 0))

    def _measure(self, step: Step) -> None:
        self._written.update(place.buffer for place in step.targets)
        for place in step.sources + step.targets:
            self._weights = max(self._weights, place.weight + 1)
            if place.buffer != TEMPORARY:
                self._sizes += [0] * (place.buffer + 1 - len(self._sizes))
                end = place.offset + place.format.nbytes(step.count)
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
    ) -> TwinTicket:
        delegated = self.program.delegated
        if len(weights) < self._weights or (not delegated and len(buffers) < len(self._sizes)):
            raise ValueError("too few buffers or weights")
        bound, memory = [], None
        if not delegated:
            bound = [self._bind(index, buffers[index]) for index in range(len(self._sizes))]
        elif (memory := flat(scratch, written=True)).size < self.program.scratch_bytes:
            raise ValueError("the scratch is too short")
        ticket = TwinTicket(latest)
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
    ) -> TwinTicket | None:
        if len(self._sizes) != 2 or self._weights or self.program.delegated:
            raise TypeError("submit_pair takes a call, two arrays, a divisor and a rank")
        try:
            a, b = flat(source, written=0 in self._written), flat(target, written=True)
        except (TypeError, ValueError, BufferError):
            return None
        if a.size < self._sizes[0] or b.size < self._sizes[1] or not apart_or_same(a, b):
            return None
        return self.submit(call, [[a], [b]], (), divisor, None, latest)


def _too_large_to_send_early(step: Step) -> bool:
    if step.kind != Kind.SEND:
        return False
    return step.sources[0].format.nbytes(step.elements(0)) > MAX_EARLY_BYTES


def _holds(writer: Step, reader: Step, nbytes: Callable[[int], int]) -> bool:
    """Whether `writer` has a temporary with all the bytes that `reader` takes, in every lap."""
    if not writer.targets or writer.targets[0].buffer != TEMPORARY:
        return False
    last = max(reader.count - 1, 0) // reader.segment
    return all(
        nbytes(reader.elements(lap)) <= writer.targets[0].format.nbytes(writer.elements(lap))
        for lap in (0, max(last - 1, 0), last)
    )
