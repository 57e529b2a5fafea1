"""scatter: each rank gets its part of the root's."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from collective.planning import schedules
from collective.planning.flow import Chunk, Flow, only
from collective.planning.tuning import Setting
from collective.requests.mismatch import agree, fit_outs
from collective.requests.parts import part_specs, take_parts
from collective.requests.request import Description, RankContext, Request, Signature
from collective.values.tree import ARRAY, NATIVE, NUMPY_SCALAR, TreeSpec, Value, alone, spec_bytes


class Scatter(Request):
    """Its signature is (root, each part's spec)."""

    call = "scatter"

    def __init__(self, context: RankContext, parts: Any, root: object, out: Any) -> None:
        super().__init__(context)
        self.terms["root"] = self.take_rank(root, "root")
        if self.terms["root"] == context.rank:
            if parts is None:
                raise ValueError("the root must pass parts")
            self.value = take_parts(parts, context)
        part = alone(part_specs(self.value.layout)[context.rank]) if self.value else None
        self.take_out(out, part)

    def assume(self) -> Signature | None:
        if self.value:
            return self.terms["root"], part_specs(self.value.layout)
        if self.outs and self.outs[0].layout.structure == ARRAY:
            # Most often all parts are alike.
            return self.terms["root"], self.outs[0].layout.arrays * self.context.size
        return None

    @classmethod
    def resolve(cls, descriptions: Sequence[Description]) -> Signature:
        agree(descriptions)
        root = dict(descriptions[0].terms)["root"]
        specs = part_specs(descriptions[root].given)
        fit_outs(descriptions, [[alone(spec)] for spec in specs])
        return root, specs

    def expect(self, signature: Signature, descriptions: Sequence[Description]) -> list[Value]:
        root, specs = signature
        spec = specs[self.context.rank]
        kind: int | tuple[int, ...] = NATIVE
        if self.outs is None:
            sent = descriptions[root] if descriptions else self.describe("")
            assert sent.given is not None and sent.tree_spec is not None
            listed = sent.given.structure != ARRAY
            kind = sent.tree_spec.kinds[self.context.rank if listed else 0]
            if not listed and kind == NATIVE and not spec[1] and self.context.device.name == "cpu":
                # Indexing a NumPy array gives a scalar too.
                kind = NUMPY_SCALAR
        return [self.allocate(alone(spec), TreeSpec((kind,)))]

    @classmethod
    def flows(cls, signature: Signature, setting: Setting) -> list[Flow]:
        root, specs = signature
        sizes = [spec_bytes(spec) for spec in specs]
        starts = accumulate(sizes, initial=0)
        chunks = [Chunk(n, only(root), only(rank), next(starts)) for rank, n in enumerate(sizes)]
        return [Flow(chunks, schedules.Direct())]
