"""all_to_all: each rank gets its part of every rank's."""

from collections.abc import Sequence
from typing import Any

from collective.formats import dtype_name
from collective.planning import schedules
from collective.planning.flow import Flow, Pairs
from collective.planning.tuning import Setting
from collective.requests.mismatch import agree, agree_on, fit_outs, givens
from collective.requests.parts import Parted, described_specs, part_layouts, part_specs
from collective.requests.request import Description, RankContext, Signature
from collective.values.tree import ARRAY, TreeSpec, Value, alone, spec_bytes


class AllToAll(Parted):
    """Its signature is (whether they are lists, each rank's part specs or those of all)."""

    call = "all_to_all"
    value: Value

    def __init__(self, context: RankContext, parts: Any, out: Any) -> None:
        super().__init__(context)
        self.value = self.take_parts(parts)
        if self.value.layout.structure != ARRAY:
            self.take_outs(out, carries=True)
        else:
            self.take_out(out, self.value.layout)

    def assume(self) -> Signature | None:
        if self.nested:
            return None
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
        rows = tuple(map(described_specs, descriptions))
        if any(layout.structure == ARRAY for layout in layouts):
            agree(descriptions, layouts)
            return False, rows[:1]
        if not any(each.parts for each in descriptions):
            dtypes = [sorted(map(dtype_name, {format for format, _ in row})) for row in rows]
            agree_on(descriptions, "dtype", [" and ".join(names) for names in dtypes])
        fit_outs(descriptions, list(zip(*map(part_layouts, descriptions), strict=True)))
        return True, rows

    def expect(self, signature: Signature, descriptions: Sequence[Description]) -> list[Value]:
        rank, size, own = self.context.rank, self.context.size, self.value.tree_spec
        if not self.listed:
            return [self.allocate(self.value.layout, own)]
        rows = signature[1] * (size // len(signature[1]))
        tree_specs = [each.tree_spec for each in descriptions if each.tree_spec] or [own] * size
        results = []
        for source, (row, tree_spec) in enumerate(zip(rows, tree_specs, strict=True)):
            if descriptions and (parts := descriptions[source].parts):
                part = parts[rank]
            else:
                part = alone(row[rank]), TreeSpec((tree_spec.kinds[rank],))
            results.append(self.allocate(*part, source))
        return results

    @classmethod
    def flows(cls, signature: Signature, setting: Setting) -> list[Flow]:
        rows = signature[1]

        def nbytes(source: int, target: int) -> int:
            return spec_bytes(rows[source % len(rows)][target])

        return [Flow(Pairs(setting.topology.size, nbytes), schedules.Direct())]
