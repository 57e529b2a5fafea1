"""scatter: each rank gets its part of the root's."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from collective.planning import schedules
from collective.planning.flow import Chunk, Flow, only
from collective.planning.tuning import Setting
from collective.requests.mismatch import agree, fit_outs
from collective.requests.parts import Parted, described_specs, part_layouts, part_specs
from collective.requests.request import Description, RankContext, Signature
from collective.values.tree import ARRAY, NATIVE, NUMPY_SCALAR, TreeSpec, Value, alone, spec_bytes


class Scatter(Parted):
    """Its signature is (root, each part's spec)."""

    call = "scatter"

    def __init__(self, context: RankContext, parts: Any, root: object, out: Any) -> None:
        super().__init__(context)
        self.terms["root"] = self.take_rank(root, "root")
        if self.terms["root"] == context.rank:
            if parts is None:
                raise ValueError("the root must pass parts")
            self.value = self.take_parts(parts)
        part = None
        if self.nested:
            part = self.nested[context.rank].layout
        elif self.value:
            part = alone(part_specs(self.value.layout)[context.rank])
        self.take_out(out, part, carries=True)

    def assume(self) -> Signature | None:
        if self.nested:
            return None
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
        fit_outs(descriptions, [[layout] for layout in part_layouts(descriptions[root])])
        return root, described_specs(descriptions[root])

    def expect(self, signature: Signature, descriptions: Sequence[Description]) -> list[Value]:
        root, specs = signature
        if descriptions and descriptions[root].parts:
            return [self.allocate(*descriptions[root].parts[self.context.rank])]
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
