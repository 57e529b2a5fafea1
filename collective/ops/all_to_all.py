"""all_to_all: each rank gets its part of every rank's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from collective.formats import dtype_name
from collective.planning import schedules
from collective.planning.flow import Flow, Pairs
from collective.planning.tuning import Setting
from collective.requests.mismatch import agree, agree_on, fit_outs, givens
from collective.requests.parts import Parted, described_specs, part_layouts, part_specs
from collective.requests.request import Description, RankContext, Signature, with_shape
from collective.values.tree import ARRAY, ArraySpec, TreeSpec, Value, alone, spec_bytes


class Uneven(NamedTuple):
    """What one rank sends to each rank, and what its `out` is to receive from each."""

    rank: int
    sent: tuple[ArraySpec, ...]
    received: tuple[ArraySpec, ...]

    def nbytes(self, source: int, target: int) -> int:
        """Return the size of a part. One of its two ends must be this rank."""
        return spec_bytes(self.sent[target] if source == self.rank else self.received[source])

    def pattern(self) -> "Uneven":
        """Return it with one element in each part. The C core fits that plan to any parts."""
        parts = ((self.sent[0][0], (1,)),) * len(self.sent)
        return Uneven(self.rank, parts, parts)


class AllToAll(Parted):
    """Its signature is (whether they are lists, each rank's part specs or those of all).

    A rank that assumes uneven parts knows only its own, and has a signature of `Uneven`.
    """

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
            # The other ranks' shapes are free, but an `out` gives away those that matter here.
            if self.outs is None or any(out.layout.structure != ARRAY for out in self.outs):
                return None
            rank, received = self.context.rank, tuple(out.layout.arrays[0] for out in self.outs)
            if len(kinds := {*specs, *received}) > 1:
                is_plain = len({format for format, _ in kinds}) == 1 and self.context.is_alone
                fits = is_plain and specs[rank] == received[rank]
                return Uneven(rank, specs, received) if fits else None
        return self.listed, (specs,)

    @classmethod
    def claim(cls, signature: Signature) -> tuple[Signature, int | None]:
        if not isinstance(signature, Uneven):
            return signature, None
        rank, balance = signature.rank, 0
        parts = zip(signature.sent, signature.received, strict=True)
        for peer, (sent, received) in enumerate(parts):
            if peer != rank:
                balance ^= _hash(rank, peer, sent) ^ _hash(peer, rank, received)
        return ("uneven", signature.sent[0][0]), balance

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
        if isinstance(signature, Uneven):
            return list(self.outs or ())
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
        size = setting.topology.size
        if isinstance(signature, Uneven):
            return [Flow(Pairs(size, signature.nbytes, is_partial=True), schedules.Direct())]
        rows = signature[1]

        def nbytes(source: int, target: int) -> int:
            return spec_bytes(rows[source % len(rows)][target])

        return [Flow(Pairs(size, nbytes), schedules.Direct())]


def _hash(source: int, target: int, part: ArraySpec) -> int:
    return with_shape(with_shape(1, (source, target)), part[1])
