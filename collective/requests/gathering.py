"""What `gather` and `all_gather` share: every rank's value, side by side in rank order."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from collective.formats import DTYPES, Format
from collective.planning.flow import Chunk
from collective.requests.mismatch import agree, agree_on, fit_outs, givens
from collective.requests.request import Description, Request, Signature
from collective.values.tree import (
    ARRAY,
    NATIVE,
    NUMPY_SCALAR,
    TENSOR,
    Layout,
    TreeSpec,
    Value,
    allocate,
    flatten,
    rebuild,
)


class Gathering(Request):
    """Its signature is (each rank's layout, or the one that all have, *terms)."""

    value: Value

    def take(self, x: Any, ragged: object, out: Any, *, receives: bool) -> None:
        context, self.receives, self.list = self.context, receives, out if receives else None
        self.terms["ragged"] = bool(ragged)
        if ragged:
            self.value = flatten(x, context.device, "x", carries=True)
            self.take_outs(self.list, carries=True)
            return
        if isinstance(x, dict | list | tuple | str | bytes) or x is None:
            raise ValueError(
                f"x must be one array; to gather a {type(x).__name__}, pass ragged=True"
            )
        self.value = self.take_array(x, "x")
        format, shape = self.value.layout.arrays[0]
        self.stacked = Layout(ARRAY, ((format, (context.size, *shape)),))
        self.take_out(out if receives else None, self.stacked)

    def assume(self) -> Signature | None:
        return None if self.terms["ragged"] else ((self.value.layout,), *self.terms.values())

    @classmethod
    def resolve(cls, descriptions: Sequence[Description]) -> Signature:
        layouts, terms = givens(descriptions), dict(descriptions[0].terms)
        if not all(dict(each.terms)["ragged"] for each in descriptions):
            agree(descriptions, layouts)
            return (layouts[0],), *terms.values()
        agree(descriptions)
        if all(_is_bare_array(each) for each in descriptions):
            agree_on(descriptions, "dtype", [str(DTYPES[Format(x.arrays[0][0])]) for x in layouts])
        fit_outs(descriptions, [layouts] * len(layouts))
        return tuple(layouts), *terms.values()

    def expect(self, signature: Signature, descriptions: Sequence[Description]) -> list[Value]:
        device = self.context.device
        if not self.receives:
            return []
        if not self.terms["ragged"]:
            tree_spec = TreeSpec((TENSOR if self.value.tree_spec.kinds[0] == TENSOR else NATIVE,))
            return [allocate(self.stacked, tree_spec, device, self.out())]
        return [
            allocate(each.given, each.tree_spec, device, self.out(rank))
            for rank, each in enumerate(descriptions)
            if each.given and each.tree_spec
        ]

    def shift(self) -> int | None:
        return None if self.terms["ragged"] else -self.context.rank * self.value.layout.nbytes

    def result(self) -> Any:
        if not (self.receives and self.terms["ragged"]):
            return super().result()
        parts = [rebuild(value, self.context.device) for value in self.results]
        return parts if self.list is None else self.list


def _is_bare_array(description: Description) -> bool:
    given, tree_spec = description.given, description.tree_spec
    return bool(
        given and tree_spec and given.structure == ARRAY and tree_spec.kinds[0] < NUMPY_SCALAR
    )


def gathered(layouts: Sequence[Layout], size: int, sinks: Sequence[int]) -> list[Chunk]:
    """One chunk for each rank."""
    sizes = [layout.nbytes for layout in layouts] * (size // len(layouts))
    starts = accumulate(sizes, initial=0)
    return [Chunk(n, {rank: 0}, dict.fromkeys(sinks, next(starts))) for rank, n in enumerate(sizes)]
