"""Turns flows into one node's program.

The schedule is followed for all ranks at once. Within the node a transfer moves nothing: the target
just refers to the source's value, and a reduction stays a list of operands until the value must
cross a connection or reach its sinks. So however a schedule takes a chunk through the local ranks,
it costs one fused pass.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from collective.formats import BLOCK, Format, Op
from collective.planning.flow import Chunk, Flow
from collective.planning.schedules import Transfer
from collective.planning.tuning import EARLY_BYTES, Setting
from collective.program import CALL_DIVISOR, TEMPORARY, Instruction, Kind, Place, Program


@dataclass(eq=False, slots=True)
class _Value:
    """What a rank holds of a chunk. Of another node's value only the first two are known."""

    contributors: int
    lowest: int
    operands: list["_Value"] = field(default_factory=list)  # while it has not been computed
    place: Place | None = None
    instruction: int | None = None  # the one that fills `place`


@dataclass
class _Writer:
    """Collects the instructions of all the flows."""

    node: int
    node_of: Sequence[int]
    inputs: Mapping[int, int]
    outputs: Mapping[int, int]
    delegated: bool
    instructions: list[Instruction] = field(default_factory=list)
    tags: Counter[tuple[Kind, int]] = field(default_factory=Counter)


def lower(
    flows: Sequence[Flow],
    setting: Setting,
    node: int,
    inputs: Mapping[int, int],
    outputs: Mapping[int, int],
    delegated: bool = False,
) -> Program:
    """`inputs` and `outputs` give the buffers of this node's ranks."""
    writer = _Writer(node, setting.topology.node_of, inputs, outputs, delegated)
    step_bytes = 0.0
    for flow in flows:
        rounds: defaultdict[int, defaultdict[int, list[Transfer]]]
        rounds = defaultdict(lambda: defaultdict(list))
        for number, transfers in enumerate(flow.schedule):
            for transfer in transfers:
                rounds[transfer.chunk][number].append(transfer)
        width = flow.arithmetic.accumulator.nbytes(1)
        segment_bytes = setting.segment_bytes(reduced=flow.arithmetic.op is not None)
        segment = segment_bytes // width // BLOCK * BLOCK
        for index, chunk in enumerate(flow.chunks):
            if chunk.elements:
                _Route(writer, flow, chunk, segment).follow(list(rounds[index].values()))
                share = len(chunk.sources) + len(chunk.sinks) - 1  # the ranks that it passes
                step_bytes += (
                    min(segment, chunk.elements) * width * min(share / len(writer.node_of), 1)
                )
    return Program(_ungate(writer), setting.window(int(step_bytes)), delegated)


def _ungate(writer: _Writer) -> tuple[Instruction, ...]:
    """In a small call, all that leaves the users' arrays unchanged runs beside the agreement."""
    instructions = writer.instructions
    sent = sum(s.sources[0].format.nbytes(s.count) for s in instructions if s.kind is Kind.SEND)
    if writer.delegated or sent > EARLY_BYTES or any(s.count > s.segment for s in instructions):
        return tuple(instructions)
    return tuple(
        s._replace(gated=any(t.buffer != TEMPORARY for t in s.targets)) for s in instructions
    )


class _Route:
    """One chunk's way through its transfers."""

    def __init__(self, writer: _Writer, flow: Flow, chunk: Chunk, segment: int) -> None:
        self.writer, self.chunk, self.segment = writer, chunk, segment
        self.arithmetic = arithmetic = flow.arithmetic
        self.sinks = [
            Place(buffer, chunk.sinks[rank], arithmetic.result)
            for rank, buffer in writer.outputs.items()
            if rank in chunk.sinks
        ]
        self.delivered = not self.sinks
        self.input_readers: list[int] = []
        self.held = {rank: _Value(1, rank) for rank in chunk.sources}
        for rank, buffer in writer.inputs.items():
            if rank in chunk.sources:
                weight = rank if arithmetic.weighted else -1
                self.held[rank].place = Place(buffer, chunk.sources[rank], arithmetic.given, weight)

    def follow(self, rounds: Sequence[Sequence[Transfer]]) -> None:
        for transfers in rounds:
            arrivals = [(transfer, self.carry(transfer)) for transfer in transfers]
            operands: dict[int, list[_Value]] = {}
            for transfer, value in arrivals:
                if transfer.reduce:
                    operands.setdefault(transfer.target, [self.held[transfer.target]]).append(value)
                else:
                    self.held[transfer.target] = value
            for rank, values in operands.items():
                self.held[rank] = _reduction(values)
        if not self.delivered:
            sink = next(rank for rank in self.writer.outputs if rank in self.chunk.sinks)
            self.deliver(self.held[sink])

    def carry(self, transfer: Transfer) -> _Value:
        """The value as the transfer's target sees it."""
        writer, value = self.writer, self.held[transfer.source]
        origin, destination = writer.node_of[transfer.source], writer.node_of[transfer.target]
        if origin == destination:
            return value
        arrival = _Value(value.contributors, value.lowest)
        if origin == writer.node:
            sent = self.for_the_wire(value)
            self.emit(Kind.SEND, [sent], [], peer=destination)
        elif destination == writer.node:
            self.receive(arrival, origin)
        return arrival

    def is_final(self, value: _Value) -> bool:
        return value.contributors == len(self.chunk.sources)

    def format_of(self, value: _Value) -> Format:
        """The format in which it travels."""
        arithmetic = self.arithmetic
        if arithmetic.compressed is not None:
            return arithmetic.compressed
        if self.is_final(value):
            return arithmetic.result
        return arithmetic.given if value.contributors == 1 else arithmetic.accumulator

    def is_due(self, value: _Value) -> bool:
        """Whether this is what the sinks still wait for, in the format that they want."""
        return self.is_final(value) and not self.delivered and self.arithmetic.compressed is None

    def temporary(self, value: _Value) -> Place:
        """A place for the next instruction to put the value in. An input keeps its weight until
        reduced."""
        weighted = self.arithmetic.weighted and value.contributors == 1
        weight = value.lowest if weighted else -1
        return Place(TEMPORARY, len(self.writer.instructions), self.format_of(value), weight)

    def receive(self, value: _Value, peer: int) -> None:
        # In place this overwrites an input, but one that has been read: the result contains it.
        direct = self.is_due(value) and not self.writer.delegated
        value.place = self.sinks[0] if direct else self.temporary(value)
        value.instruction = self.emit(Kind.RECV, [], [value.place], peer=peer)
        if direct:
            self.delivered = True
            if self.sinks[1:]:
                self.convert(value, self.sinks[1:])

    def for_the_wire(self, value: _Value) -> _Value:
        if self.is_due(value):
            self.deliver(value)
        elif value.operands:
            self.compute(value, self.format_of(value))
        assert value.place is not None
        on_host = value.place.buffer == TEMPORARY or not self.writer.delegated
        if not on_host or value.place.format is not self.format_of(value):
            place = self.temporary(value)
            value.place, value.instruction = place, self.convert(value, [place])
        return value

    def compute(self, value: _Value, format: Format) -> None:
        self.compute_operands(value)
        self.reduce(value, [Place(TEMPORARY, len(self.writer.instructions), format)])

    def compute_operands(self, value: _Value) -> None:
        # A first operand that is itself waiting joins this reduction: the accumulator is the same.
        while value.operands[0].operands:
            value.operands[:1] = value.operands[0].operands
        for operand in value.operands:
            if operand.operands:
                self.compute(operand, self.arithmetic.accumulator)

    def deliver(self, value: _Value) -> None:
        self.delivered = True
        if self.arithmetic.op is not None and len(self.chunk.sources) == 1:
            value = _Value(1, value.lowest, [value])  # alone, it is still weighted and divided
        if value.operands:
            self.compute_operands(value)
            self.reduce(value, self.sinks)
        else:
            self.convert(value, self.sinks)

    def reduce(self, value: _Value, targets: list[Place]) -> None:
        arithmetic, divisor = self.arithmetic, 1
        if arithmetic.mean and self.is_final(value):
            divisor = CALL_DIVISOR if arithmetic.weighted else value.contributors
        value.instruction = self.emit(
            Kind.REDUCE,
            value.operands,
            targets,
            op=arithmetic.op or Op.SUM,
            accumulator=arithmetic.accumulator,
            divisor=divisor,
        )
        value.place, value.operands = targets[0], []

    def convert(self, value: _Value, targets: list[Place]) -> int:
        """Copy the value as it is, or change its format."""
        assert value.place is not None
        unweighted = _Value(0, 0, [], value.place._replace(weight=-1), value.instruction)
        if value.place.format is not targets[0].format:
            return self.emit(
                Kind.REDUCE, [unweighted], targets, accumulator=self.arithmetic.accumulator
            )
        return self.emit(Kind.REDUCE, [unweighted], targets, as_bytes=True)

    def emit(
        self,
        kind: Kind,
        values: Sequence[_Value],
        targets: Sequence[Place],
        *,
        peer: int = -1,
        op: Op = Op.SUM,
        accumulator: Format = Format.UINT8,
        divisor: int = 1,
        as_bytes: bool = False,
    ) -> int:
        writer, index = self.writer, len(self.writer.instructions)
        sources = [value.place for value in values if value.place is not None]
        after = {value.instruction for value in values if value.instruction is not None}
        reduces = self.arithmetic.op is not None
        if kind is Kind.REDUCE and reduces and targets[0].buffer != TEMPORARY:
            after.update(self.input_readers)  # a sink may be an input
        if any(value.instruction is None for value in values):
            self.input_readers.append(index)
        count, segment = self.chunk.elements, self.segment
        if as_bytes:
            count, segment = targets[0].format.nbytes(count), targets[0].format.nbytes(segment)
            sources = [place._replace(format=Format.UINT8) for place in sources]
            targets = [place._replace(format=Format.UINT8) for place in targets]
        tag = -1
        if kind is not Kind.REDUCE:
            tag = writer.tags[kind, peer]
            writer.tags[kind, peer] += 1
        places = tuple(sources), tuple(targets), tuple(sorted(after))
        writer.instructions.append(
            Instruction(kind, count, segment, *places, True, peer, tag, op, accumulator, divisor)
        )
        return index


def _reduction(values: list[_Value]) -> _Value:
    """Operands in an order that every node arrives at, and that keeps a chain's rank order."""
    values.sort(key=lambda value: (-value.contributors, value.lowest))
    return _Value(sum(v.contributors for v in values), min(v.lowest for v in values), values)
