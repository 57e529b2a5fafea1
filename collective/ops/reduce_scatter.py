"""reduce_scatter: each rank gets its piece of the reduction."""

import math
from collections.abc import Sequence
from typing import Any

from collective.devices.formats import Format
from collective.ops import schedules
from collective.ops.arithmetic import arithmetic, op_name
from collective.ops.flow import Chunk, Flow, split
from collective.ops.mismatch import agree, givens
from collective.ops.request import Contract, Description, Request, Seat
from collective.ops.tuning import Setting
from collective.ops.values import ARRAY, Layout, Value, allocate, spec_bytes


class ReduceScatter(Request):
    """Its contract is (the array's spec, op)."""

    call = "reduce_scatter"
    value: Value

    def __init__(self, seat: Seat, x: Any, op: object, out: Any) -> None:
        super().__init__(seat)
        self.terms["op"] = op_name(op)
        self.value = self.take_array(x, "x")
        format, shape = self.value.layout.arrays[0]
        if not shape:
            raise ValueError("x has no axis to cut")
        result = arithmetic(self.terms["op"], Format(format)).result.value
        start, stop = split(shape[0], seat.size)[seat.rank]
        self.piece = Layout(ARRAY, ((result, (stop - start, *shape[1:])),))
        self.piece_start = spec_bytes((format, (start, *shape[1:])))
        self.take_out(out, self.piece)

    def assume(self) -> Contract | None:
        return self.value.layout.arrays[0], self.terms["op"]

    @classmethod
    def settle(cls, descriptions: Sequence[Description]) -> Contract:
        layouts = givens(descriptions)
        agree(descriptions, layouts)
        return layouts[0].arrays[0], dict(descriptions[0].terms)["op"]

    def expect(self, contract: Contract, descriptions: Sequence[Description]) -> list[Value]:
        return [allocate(self.piece, self.value.dress, self.seat.device, self.out())]

    def shift(self) -> int | None:
        return self.piece_start

    @classmethod
    def flows(cls, contract: Contract, setting: Setting) -> list[Flow]:
        (format, shape), op = contract
        rules, row = arithmetic(op, Format(format)), math.prod(shape[1:])
        topology, ranks = setting.topology, range(setting.topology.size)
        chunks = [
            Chunk(
                (stop - start) * row,
                dict.fromkeys(ranks, rules.given.nbytes(start * row)),
                {rank: 0},
            )
            for rank, (start, stop) in enumerate(split(shape[0], topology.size))
        ]
        shapes = setting.shapes(spec_bytes((format, shape)), one_root=False)
        schedule = schedules.together(
            schedules.collect_in_order(topology.size, rank, rank)
            if setting.reproducible
            else schedules.collect(topology, shapes, rank, rank)
            for rank in ranks
        )
        return [Flow(chunks, schedule, rules)]
