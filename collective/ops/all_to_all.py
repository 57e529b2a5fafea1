"""all_to_all: each rank gets its part of every rank's."""

from collections.abc import Sequence
from typing import Any

from collective.formats import numpy_dtype
from collective.planning import schedules
from collective.planning.flow import Flow, Pairs
from collective.planning.tuning import Setting
from collective.requests.mismatch import agree, agree_on, fit_outs, givens
from collective.requests.parts import part_specs, take_parts
from collective.requests.request import Description, RankContext, Request, Signature
from collective.values.tree import ARRAY, TreeSpec, Value, alone, spec_bytes


class AllToAll(Request):
    """Its signature is (whether they are lists, each rank's part specs or those of all)."""

    call = "all_to_all"
    value: Value

    def __init__(self, context: RankContext, parts: Any, out: Any) -> None:
        super().__init__(context)
        self.value = take_parts(parts, context)
        if self.value.layout.structure != ARRAY:
            self.take_outs(out)
        else:
            self.take_out(out, self.value.layout)

    def assume(self) -> Signature | None:
        specs = part_specs(self.value.layout)
        if self.listed:
            # The other ranks' shapes are free, but an `out` of equal parts gives them away.
            layouts = {alone(spec) for spec in specs} | {out.layout for out in self.outs or ()}
            if self.outs is None or len(layouts) > 1:
                return None
        return self.listed, (specs,)

    @classmethod
    def resolve(cls, descriptions: Sequence[Description]) -> Signature:
        layouts = givens(descriptions)
        rows = tuple(part_specs(layout) for layout in layouts)
        if any(layout.structure == ARRAY for layout in layouts):
            agree(descriptions, layouts)
            return False, rows[:1]
        dtypes = [sorted({str(numpy_dtype(format)) for format, _ in row}) for row in rows]
        agree_on(descriptions, "dtype", [" and ".join(names) for names in dtypes])
        columns = zip(*rows, strict=True)
        fit_outs(descriptions, [[alone(spec) for spec in column] for column in columns])
        return True, rows

    def expect(self, signature: Signature, descriptions: Sequence[Description]) -> list[Value]:
        rank, size, own = self.context.rank, self.context.size, self.value.tree_spec
        if not self.listed:
            return [self.allocate(self.value.layout, own)]
        rows = signature[1] * (size // len(signature[1]))
        tree_specs = [each.tree_spec for each in descriptions if each.tree_spec] or [own] * size
        return [
            self.allocate(alone(row[rank]), TreeSpec((tree_spec.kinds[rank],)), source)
            for source, (row, tree_spec) in enumerate(zip(rows, tree_specs, strict=True))
        ]

    @classmethod
    def flows(cls, signature: Signature, setting: Setting) -> list[Flow]:
        rows = signature[1]

        def nbytes(source: int, target: int) -> int:
            return spec_bytes(rows[source % len(rows)][target])

        return [Flow(Pairs(setting.topology.size, nbytes), schedules.Direct())]
