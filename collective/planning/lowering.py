"""Turns flows into one node's program.

The schedule is followed for all ranks at once. Within the node a transfer moves nothing: the target
just refers to the source's value, and a reduction stays a list of operands until the value must
cross a connection or reach a sink. So however a schedule takes a chunk through the local ranks, it
costs one fused pass.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from collective.formats import BLOCK, Format
from collective.planning.flow import Chunk, Flow
from collective.planning.schedules import Transfer
from collective.planning.tuning import EARLY_BYTES, Setting
from collective.program import CALL_DIVISOR, TEMPORARY, Instruction, Kind, Place, Program


@dataclass(eq=False, slots=True)
class _Value:
    """What a rank holds of a chunk: the reduction of some `contributors`, from rank `lowest` up.

    That is all that is known of another node's value. A value of this node has `operands` until it
    is computed, and from then on a `place`, which `instruction` fills unless it is an input.
    """

    contributors: int
    lowest: int
    operands: list["_Value"] = field(default_factory=list)
    place: Place | None = None
    instruction: int | None = None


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
    """Return the node's program. `inputs` and `outputs` map its ranks to their buffers."""
    writer = _Writer(node, setting.topology.node_of, inputs, outputs, delegated)
    step_bytes = 0.0
    for flow in flows:
        rounds: dict[int, dict[int, list[Transfer]]] = defaultdict(lambda: defaultdict(list))
        for number, transfers in enumerate(flow.schedule):
            for transfer in transfers:
                rounds[transfer.chunk][number].append(transfer)
        width = flow.arithmetic.accumulator.nbytes(1)
        segment_bytes = setting.segment_bytes(reduced=flow.arithmetic.op is not None)
        segment = segment_bytes // width // BLOCK * BLOCK
        for index, chunk in enumerate(flow.chunks):
            if chunk.elements:
                _Route(writer, flow, chunk, segment).follow(list(rounds[index].values()))
                # All nodes must choose one window, so this counts the share of ranks involved.
                share = min((len(chunk.sources) + len(chunk.sinks) - 1) / len(writer.node_of), 1)
                step_bytes += min(segment, chunk.elements) * width * share
    return Program(_ungate(writer), setting.window(int(step_bytes)), delegated)


def _ungate(writer: _Writer) -> tuple[Instruction, ...]:
    """In a small call, all that leaves the users' arrays unchanged runs beside the agreement."""
    program = writer.instructions
    sent = sum(i.sources[0].format.nbytes(i.count) for i in program if i.kind is Kind.SEND)
    if writer.delegated or sent > EARLY_BYTES or any(i.count > i.segment for i in program):
        return tuple(program)
    return tuple(i._replace(gated=any(t.buffer != TEMPORARY for t in i.targets)) for i in program)


class _Route:
    """Follows one chunk through its transfers, and writes this node's instructions for it.

    A value is final once every source has contributed to it. `due` holds the local sinks that have
    no result yet, by the number of contributors to the result that they wait for.
    """

    def __init__(self, writer: _Writer, flow: Flow, chunk: Chunk, segment: int) -> None:
        self.writer, self.chunk, self.segment = writer, chunk, segment
        self.arithmetic = arithmetic = flow.arithmetic
        self.due: dict[int, list[int]] = {}
        for rank in writer.outputs:
            if rank in chunk.sinks:
                self.due.setdefault(chunk.prefixes.get(rank, len(chunk.sources)), []).append(rank)
        self.prefixes: dict[int, _Value] = {}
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
                if rank in self.chunk.prefixes and rank in self.writer.outputs:
                    self.keep_prefix(rank)
        # The longest goes first, because in place a shorter prefix may overwrite one of its inputs.
        for contributors, ranks in sorted(self.due.items(), reverse=True):
            self.deliver(self.prefixes.get(contributors) or self.held[ranks[0]])

    def keep_prefix(self, rank: int) -> None:
        """Compute the prefix that the rank has just formed or extended, before it is fused away.

        An output can stand in for the temporary if it keeps the accumulator's bits, and if the
        input that it may overwrite is part of the prefix, and so has been read.
        """
        arithmetic, held = self.arithmetic, self.held[rank]
        value = held if held.contributors == self.chunk.prefixes[rank] else held.operands[0]
        self.prefixes[value.contributors] = value
        if value is held and arithmetic.result is arithmetic.accumulator and not arithmetic.mean:
            self.deliver(value)
        elif value.operands and not self.is_final(value):
            self.compute(value, arithmetic.accumulator)

    def carry(self, transfer: Transfer) -> _Value:
        """Return the value as the transfer's target sees it."""
        writer, value = self.writer, self.held[transfer.source]
        origin, destination = writer.node_of[transfer.source], writer.node_of[transfer.target]
        if origin == destination:
            return value
        arrival = _Value(value.contributors, value.lowest)
        if origin == writer.node:
            self.send(value, destination)
        elif destination == writer.node:
            self.receive(arrival, origin)
        return arrival

    def is_final(self, value: _Value) -> bool:
        return value.contributors == len(self.chunk.sources)

    def wire_format(self, value: _Value) -> Format:
        arithmetic = self.arithmetic
        if arithmetic.compressed is not None:
            return arithmetic.compressed
        if self.is_final(value):
            return arithmetic.result
        return arithmetic.given if value.contributors == 1 else arithmetic.accumulator

    def travels_as_result(self, value: _Value) -> bool:
        """Return whether local sinks wait for the very bytes that cross the connection."""
        exact = self.arithmetic.compressed is None
        return exact and self.is_final(value) and value.contributors in self.due

    def take_sinks(self, value: _Value) -> list[Place]:
        """Return the outputs that wait for the value, which the caller must now fill."""
        outputs, offsets, format = self.writer.outputs, self.chunk.sinks, self.arithmetic.result
        return [Place(outputs[r], offsets[r], format) for r in self.due.pop(value.contributors)]

    def temporary(self, value: _Value, format: Format) -> Place:
        """Return the next instruction's temporary. An input keeps its weight until reduced."""
        weight = value.lowest if self.arithmetic.weighted and value.contributors == 1 else -1
        return Place(TEMPORARY, len(self.writer.instructions), format, weight)

    def receive(self, value: _Value, peer: int) -> None:
        # In place this overwrites an input, but one that has been read: the result contains it.
        direct = self.travels_as_result(value) and not self.writer.delegated
        value.place, *others = (
            self.take_sinks(value) if direct else [self.temporary(value, self.wire_format(value))]
        )
        value.instruction = self.emit(Kind.RECV, [], [value.place], peer=peer)
        if others:
            self.convert(value, others)

    def send(self, value: _Value, peer: int) -> None:
        format = self.wire_format(value)
        if self.travels_as_result(value):
            self.deliver(value)
        elif value.operands:
            self.compute(value, format)
        assert value.place is not None
        on_host = value.place.buffer == TEMPORARY or not self.writer.delegated
        if not on_host or value.place.format is not format:
            place = self.temporary(value, format)
            value.place, value.instruction = place, self.convert(value, [place])
        self.emit(Kind.SEND, [value], [], peer=peer)

    def compute(self, value: _Value, format: Format) -> None:
        self.compute_operands(value)
        self.reduce(value, [self.temporary(value, format)], divide=self.is_final(value))

    def compute_operands(self, value: _Value) -> None:
        # A first operand that is itself waiting joins this reduction: the accumulator is the same.
        while value.operands[0].operands:
            value.operands[:1] = value.operands[0].operands
        for operand in value.operands:
            if operand.operands:
                self.compute(operand, self.arithmetic.accumulator)

    def deliver(self, value: _Value) -> None:
        sinks = self.take_sinks(value)
        unfinished = value.contributors == 1 or not self.is_final(value)
        if self.arithmetic.op is not None and unfinished and not value.operands:
            # A lone input or a computed prefix must still be weighted, divided and rounded.
            value = _Value(value.contributors, value.lowest, [value])
        if value.operands:
            self.compute_operands(value)
            self.reduce(value, sinks, divide=True)
        else:
            self.convert(value, sinks)

    def reduce(self, value: _Value, targets: list[Place], *, divide: bool) -> None:
        arithmetic = self.arithmetic
        fields: dict[str, Any] = {"op": arithmetic.op, "accumulator": arithmetic.accumulator}
        if divide and arithmetic.mean:
            fields["divisor"] = CALL_DIVISOR if arithmetic.weighted else value.contributors
        value.instruction = self.emit(Kind.REDUCE, value.operands, targets, **fields)
        value.place, value.operands = targets[0], []

    def convert(self, value: _Value, targets: list[Place]) -> int:
        """Copy or cast a value without weighting it. A copy moves bytes, and so keeps every bit."""
        assert value.place is not None
        sources = [_Value(0, 0, [], value.place._replace(weight=-1), value.instruction)]
        if value.place.format is targets[0].format:
            return self.emit(Kind.REDUCE, sources, targets, as_bytes=True)
        return self.emit(Kind.REDUCE, sources, targets, accumulator=self.arithmetic.accumulator)

    def emit(self, kind: Kind, values: list[_Value], targets: list[Place], **fields: Any) -> int:
        """Add an instruction with these further `fields`, and return its index."""
        writer, index = self.writer, len(self.writer.instructions)
        sources = [value.place for value in values if value.place is not None]
        after = {value.instruction for value in values if value.instruction is not None}
        reduces = self.arithmetic.op is not None
        if kind is Kind.REDUCE and reduces and targets[0].buffer != TEMPORARY:
            # In place a sink is an input, which must have been read first.
            after.update(self.input_readers)
        if any(value.instruction is None for value in values):
            self.input_readers.append(index)
        count, segment = self.chunk.elements, self.segment
        if fields.pop("as_bytes", False):
            count, segment = targets[0].format.nbytes(count), targets[0].format.nbytes(segment)
            sources = [place._replace(format=Format.UINT8) for place in sources]
            targets = [place._replace(format=Format.UINT8) for place in targets]
        if kind is not Kind.REDUCE:
            fields["tag"] = writer.tags[kind, fields["peer"]]
            writer.tags[kind, fields["peer"]] += 1
        places = tuple(sources), tuple(targets), tuple(sorted(after))
        writer.instructions.append(Instruction(kind, count, segment, *places, **fields))
        return index


def _reduction(values: list[_Value]) -> _Value:
    """Order the operands as every node does, and so that a chain keeps its rank order."""
    values.sort(key=lambda value: (-value.contributors, value.lowest))
    return _Value(sum(v.contributors for v in values), min(v.lowest for v in values), values)
