"""Adding up gradients on one rank, for a loop that makes its own calls."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from collective.extension import Arrays, arrays_for, wide
from collective.train.arguments import checking, integer, refusal
from collective.train.arrays import describe, device_of, is_inexact, is_tensor, native, view
from collective.train.nested import Path, map_leaves, subscripts
from collective.train.sparse import SparseRows, coalesce, dressed, host_rows, merge


class _Leaf(NamedTuple):
    arrays: Arrays
    data: Any  # an array, or coalesced rows
    dtype: np.dtype[Any]  # of the mean
    look: str  # what all gradients of one parameter have in common
    kind: Any  # "tensor", "scalar" or None


class GradientAccumulator:
    """The mean of several steps' gradients. It communicates nothing."""

    def __init__(self, steps: int) -> None:
        with checking("GradientAccumulator"):
            self._steps = integer(steps, "steps", 1)
        self.reset()

    @property
    def ready(self) -> bool:
        """Whether `steps` or more have been added."""
        return self._count >= self._steps

    def reset(self) -> None:
        """Forget what has been added."""
        self._count = 0
        self._outline: Any = None  # the containers, around each leaf's look
        self._sums: dict[Path, _Leaf] = {}

    def add(self, grads: Any) -> None:
        """Add an array, `SparseRows` or a nested value of them. It is neither changed nor kept.

        None, or a dict's missing key, counts as zero. After a `UsageError` nothing has been added.
        """
        leaves: dict[Path, _Leaf] = {}

        def take(path: Path, value: Any) -> str | None:
            try:
                if value is not None:
                    leaves[path] = _leaf(value)
            except (TypeError, ValueError) as error:
                raise ValueError(f"grads{subscripts(path)}: {error}") from None
            return None if value is None else leaves[path].look

        with checking("GradientAccumulator.add"):
            self._outline = _unite(self._outline, map_leaves(take, grads, SparseRows), ())
        self._count += 1
        for path, leaf in leaves.items():
            held = self._sums.get(path)
            terms = [(each.data, 1.0) for each in (held, leaf) if each is not None]
            if isinstance(leaf.data, SparseRows):
                total = merge(terms)
            else:
                total = held.data if held else leaf.arrays.empty(leaf.data.shape, wide(leaf.dtype))
                (held or leaf).arrays.blend(total, terms)
            self._sums[path] = (held or leaf)._replace(data=total)

    def finish(self) -> Any:
        """The mean of what has been added, however much that is, in new arrays. Then it resets."""
        if not self._count:
            raise refusal("GradientAccumulator.finish", None, "nothing has been added")
        means = {path: _mean(leaf, self._count) for path, leaf in self._sums.items()}
        result = map_leaves(lambda path, _: means.get(path), self._outline)
        self.reset()
        return result


def _leaf(value: Any) -> _Leaf:
    values = value.values if isinstance(value, SparseRows) else value
    device = device_of(values)
    array = view(device, values)
    arrays, given = arrays_for(device, [array]), native(array.dtype)
    dtype = np.dtype(np.float64) if given.kind in "iu" else given
    if not is_inexact(dtype):
        raise ValueError(f"{given} has no mean")
    where = "" if device.name == "cpu" else f" on {device.name}"
    scalar = isinstance(value, np.generic | int | float | complex)
    kind = "tensor" if is_tensor(values) else "scalar" if scalar else None
    if not isinstance(value, SparseRows):
        return _Leaf(arrays, arrays.ready(array), dtype, describe(dtype, array.shape) + where, kind)
    rows = host_rows(arrays, value)
    rows = coalesce(rows._replace(values=rows.values.astype(dtype, copy=False)))
    return _Leaf(arrays, rows, dtype, f"rows of {describe(dtype, array.shape[1:])}{where}", kind)


def _mean(leaf: _Leaf, count: int) -> Any:
    arrays, total, dtype, _, kind = leaf
    if isinstance(total, SparseRows):
        return dressed(arrays, merge([(total, 1.0)], count), dtype, kind == "tensor")
    mean = total if total.dtype == dtype else arrays.empty(total.shape, dtype)
    arrays.blend(mean, [(total, 1.0)], count)
    return arrays.device.to_torch(mean) if kind == "tensor" else mean[()] if kind else mean


def _unite(earlier: Any, new: Any, path: Path) -> Any:
    """The outline that holds both. Raises ValueError."""
    if earlier is None or new is None:
        return new if earlier is None else earlier
    if isinstance(earlier, Mapping) and isinstance(new, Mapping):
        keys = {**earlier, **new}
        return {key: _unite(earlier.get(key), new.get(key), (*path, key)) for key in keys}
    if (before := _words(earlier)) != (now := _words(new)):
        raise ValueError(f"grads{subscripts(path)} is {now}, but was {before} before")
    if isinstance(earlier, str):
        return earlier
    pairs = enumerate(zip(earlier, new, strict=True))
    make = getattr(earlier, "_make", type(earlier))
    return make([_unite(a, b, (*path, index)) for index, (a, b) in pairs])


def _words(outline: Any) -> str:
    if isinstance(outline, str):
        return outline
    return "a dict" if isinstance(outline, Mapping) else f"a list of {len(outline)}"
