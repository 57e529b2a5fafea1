"""reduce_scatter: each rank gets its piece of the reduction."""

import math
from collections.abc import Sequence
from typing import Any

from collective.formats import Format
from collective.planning import schedules
from collective.planning.arithmetic import arithmetic, op_name
from collective.planning.flow import Chunk, Flow, split
from collective.planning.tuning import Setting
from collective.requests.mismatch import agree, givens
from collective.requests.request import Description, RankContext, Request, Signature
from collective.values.tree import ARRAY, Layout, Value, allocate, spec_bytes


class ReduceScatter(Request):
    """Its signature is (the array's spec, op)."""

    call = "reduce_scatter"
    value: Value

    def __init__(self, context: RankContext, x: Any, op: object, out: Any) -> None:
        super().__init__(context)
        self.terms["op"] = op_name(op)
        self.value = self.take_array(x, "x")
        format, shape = self.value.layout.arrays[0]
        if not shape:
            raise ValueError("x has no axis to cut")
        result = arithmetic(self.terms["op"], Format(format)).result.value
        start, stop = split(shape[0], context.size)[context.rank]
        self.piece = Layout(ARRAY, ((result, (stop - start, *shape[1:])),))
        self.piece_start = spec_bytes((format, (start, *shape[1:])))
        self.take_out(out, self.piece)

    def assume(self) -> Signature | None:
        return self.value.layout.arrays[0], self.terms["op"]

    @classmethod
    def resolve(cls, descriptions: Sequence[Description]) -> Signature:
        layouts = givens(descriptions)
        agree(descriptions, layouts)
        return layouts[0].arrays[0], dict(descriptions[0].terms)["op"]

    def expect(self, signature: Signature, descriptions: Sequence[Description]) -> list[Value]:
        return [allocate(self.piece, self.value.tree_spec, self.context.device, self.out())]

    def shift(self) -> int | None:
        return self.piece_start

    @classmethod
    def flows(cls, signature: Signature, setting: Setting) -> list[Flow]:
        (format, shape), op = signature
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
            schedules.reduce_in_order(topology.size, rank, rank)
            if setting.reproducible
            else schedules.reduce(topology, shapes, rank, rank)
            for rank in ranks
        )
        return [Flow(chunks, schedule, rules)]
