"""What `gather` and `all_gather` share: every rank's value, side by side in rank order."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from collective.formats import dtype_name
from collective.planning.flow import Chunk, only
from collective.requests.mismatch import agree, agree_on, fit_outs, givens
from collective.requests.request import Description, Request, Signature, only_array
from collective.values.ties import tied
from collective.values.tree import ARRAY, NATIVE, TENSOR, Layout, TreeSpec, Value, alone, flatten


class Gathering(Request):
    """A call that gathers. Its signature is (each rank's layout or the one of all, *terms)."""

    value: Value

    def take(self, x: Any, ragged: object, out: Any) -> None:
        """Take the arguments. A rank that does not receive ignores `out`."""
        self.terms["ragged"], self._has_out = bool(ragged), out is not None
        if not ragged and (isinstance(x, dict | list | tuple | str | bytes) or x is None):
            raise _not_one_array(x)
        device = self.context.device
        self.value = tied(flatten(x, device, "x", carries=bool(ragged)), device)
        if not ragged and self.value.layout.structure != ARRAY:
            raise _not_one_array(x)
        if self.receives and ragged:
            self.take_outs(out, carries=True)
        elif self.receives:
            format, shape = only_array(self.value)
            self.stacked = alone((format, (self.context.size, *shape)))
            self.take_out(out, self.stacked)

    def assume(self) -> Signature | None:
        own = self.value.layout
        if not self.terms["ragged"]:
            return (own,), *self.terms.values()
        if not self._has_out:
            return None
        # An `out` of bare arrays gives the ranks' shapes away. Most often they are all alike.
        layouts = (
            tuple(out.layout for out in self.outs) if self.outs else (own,) * self.context.size
        )
        formats = {each.arrays[0][0] if each.structure == ARRAY else None for each in layouts}
        if len(formats) > 1 or None in formats or layouts[self.context.rank] != own:
            return None
        return layouts, *self.terms.values()

    def note_terms(self) -> Signature:
        """Return what the ranks must share for their ragged values to ride in the votes."""
        own = self.describe("")
        format = self.value.layout.arrays[0][0] if _is_bare_array(own) else None
        return format, *self.terms.values()

    @classmethod
    def resolve(cls, descriptions: Sequence[Description]) -> Signature:
        layouts, terms = givens(descriptions), dict(descriptions[0].terms)
        if not all(dict(each.terms)["ragged"] for each in descriptions):
            agree(descriptions, layouts)
            return (layouts[0],), *terms.values()
        agree(descriptions)
        if all(_is_bare_array(each) for each in descriptions):
            agree_on(descriptions, "dtype", [dtype_name(x.arrays[0][0]) for x in layouts])
        fit_outs(descriptions, [layouts] * len(layouts))
        return tuple(layouts), *terms.values()

    def expect(self, signature: Signature, descriptions: Sequence[Description]) -> list[Value]:
        if not self.terms["ragged"]:
            kind = TENSOR if self.value.tree_spec.kinds[0] == TENSOR else NATIVE
            return [self.allocate(self.stacked, TreeSpec((kind,)))]
        if not descriptions:
            return list(self.outs or ())
        return [
            self.allocate(each.given, each.tree_spec, rank)
            for rank, each in enumerate(descriptions)
            if each.given and each.tree_spec
        ]

    def shift(self) -> int | None:
        return None if self.terms["ragged"] else -self.context.rank * self.value.layout.nbytes


def _not_one_array(x: Any) -> ValueError:
    return ValueError(f"x must be one array; to gather a {type(x).__name__}, pass ragged=True")


def _is_bare_array(description: Description) -> bool:
    given, spec = description.given, description.tree_spec
    return bool(given and spec and given.structure == ARRAY and spec.kinds[0] in (NATIVE, TENSOR))


def gathered(layouts: Sequence[Layout], size: int, sinks: range) -> list[Chunk]:
    """Return one chunk for each rank, end to end in every sink's output."""
    sizes = [layout.wire_bytes for layout in layouts] * (size // len(layouts))
    starts = accumulate(sizes, initial=0)
    return [Chunk(n, only(rank), sinks, 0, next(starts), rank) for rank, n in enumerate(sizes)]
