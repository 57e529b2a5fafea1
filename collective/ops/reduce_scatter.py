"""reduce_scatter: each rank gets its piece of the reduction."""

import math
from typing import Any

from collective.planning import schedules
from collective.planning.flow import Flow, only, split
from collective.planning.tuning import Setting
from collective.requests.reduction import Reduction, buckets
from collective.requests.request import RankContext, Signature, only_array
from collective.values.tree import alone


class ReduceScatter(Reduction):
    call = "reduce_scatter"

    def __init__(self, context: RankContext, x: Any, op: object, out: Any) -> None:
        super().__init__(context, x, op, None)
        _, shape = only_array(self.value)
        if not shape:
            raise ValueError("x has no axis to cut")
        start, stop = split(shape[0], context.size)[context.rank]
        self.produced = alone((self.produced.arrays[0][0], (stop - start, *shape[1:])))
        self.piece_start: int = start * math.prod(shape[1:]) * self.value.arrays[0].itemsize
        self.take_out(out, self.produced)

    def shift(self) -> int | None:
        return self.piece_start

    @classmethod
    def flows(cls, signature: Signature, setting: Setting) -> list[Flow]:
        layout, op = signature
        (bucket,), (_, shape) = buckets(layout, op), layout.arrays[0]
        everybody, row = range(setting.topology.size), math.prod(shape[1:])
        chunks = [
            bucket.chunk(start * row, stop * row, everybody, only(rank), rank)._replace(
                sink_offset=0
            )
            for rank, (start, stop) in enumerate(split(shape[0], len(everybody)))
        ]
        shapes = setting.shapes(bucket.nbytes, one_root=False)
        return [Flow(chunks, schedules.Reduce(shapes), bucket.arithmetic)]
