"""scatter: each rank gets its part of the root's."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from collective.ops import schedules
from collective.ops.flow import Chunk, Flow
from collective.ops.mismatch import agree, fit_outs
from collective.ops.parts import alone, part_specs, take_parts
from collective.ops.request import Contract, Description, Request, Seat
from collective.ops.tuning import Setting
from collective.ops.values import ARRAY, NATIVE, NUMPY_SCALAR, Dress, Value, allocate, spec_bytes


class Scatter(Request):
    """Its contract is (root, each part's spec)."""

    call = "scatter"

    def __init__(self, seat: Seat, parts: Any, root: object, out: Any) -> None:
        super().__init__(seat)
        self.terms["root"] = self.take_rank(root, "root")
        if self.terms["root"] == seat.rank:
            if parts is None:
                raise ValueError("the root must pass parts")
            self.value = take_parts(parts, seat)
        self.take_out(out, alone(part_specs(self.value.layout)[seat.rank]) if self.value else None)

    def assume(self) -> Contract | None:
        if self.value:
            return self.terms["root"], part_specs(self.value.layout)
        if self.outs and self.outs[0].layout.structure == ARRAY:  # most often all parts are alike
            return self.terms["root"], self.outs[0].layout.arrays * self.seat.size
        return None

    @classmethod
    def settle(cls, descriptions: Sequence[Description]) -> Contract:
        agree(descriptions)
        root = dict(descriptions[0].terms)["root"]
        specs = part_specs(descriptions[root].given)
        fit_outs(descriptions, [[alone(spec)] for spec in specs])
        return root, specs

    def expect(self, contract: Contract, descriptions: Sequence[Description]) -> list[Value]:
        root, specs = contract
        spec, kind = specs[self.seat.rank], NATIVE
        if self.outs is None:
            sent = descriptions[root] if descriptions else self.describe("")
            assert sent.given is not None and sent.dress is not None
            listed = sent.given.structure != ARRAY
            kind = sent.dress.kinds[self.seat.rank if listed else 0]
            if not listed and kind == NATIVE and not spec[1] and self.seat.device.name == "cpu":
                kind = NUMPY_SCALAR  # as indexing a NumPy array gives
        return [allocate(alone(spec), Dress((kind,)), self.seat.device, self.out())]

    @classmethod
    def flows(cls, contract: Contract, setting: Setting) -> list[Flow]:
        root, specs = contract
        sizes = [spec_bytes(spec) for spec in specs]
        starts = accumulate(sizes, initial=0)
        chunks = [Chunk(n, {root: next(starts)}, {rank: 0}) for rank, n in enumerate(sizes)]
        return [Flow(chunks, schedules.direct((root, rank) for rank in range(len(sizes))))]
