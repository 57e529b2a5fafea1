"""Adding up gradients on one rank, for a loop that makes its own calls."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from collective.extension import BY_TYPE, Arrays, arrays_for, device_of, is_tensor, native, wide
from collective.train.arguments import checking, integer, refusal
from collective.train.arrays import describe, is_inexact, view
from collective.train.nested import Path, map_leaves, subscripts
from collective.train.sparse import SparseRows, as_result, coalesce, host_rows, merge


class _Leaf(NamedTuple):
    """One parameter's gradient, or the sum of its gradients.

    Attributes:
        data: It is an array, or coalesced rows.
        dtype: The mean has this dtype.
        summary: All gradients of one parameter have these words in common.
        kind: The mean is a "tensor", a "scalar", or for None an array.
    """

    arrays: Arrays
    data: Any
    dtype: np.dtype[Any]
    summary: str
    kind: str | None


class GradientAccumulator:
    """Takes the mean of several steps' gradients on one rank. It communicates nothing.

        accumulator = train.GradientAccumulator(4)
        for batch in batches:
            accumulator.add(gradients(batch))
            if accumulator.ready:
                apply(await client.all_reduce(accumulator.finish(), "mean"))

    Args:
        steps: How many additions make it `ready`.

    Raises:
        UsageError: `steps` is not an integer of 1 or more.
    """

    def __init__(self, steps: int) -> None:
        with checking("GradientAccumulator"):
            self._steps = integer(steps, "steps", 1)
        self.reset()

    @property
    def ready(self) -> bool:
        """Whether `steps` or more have been added.

        if accumulator.ready:
            means = accumulator.finish()
        """
        return self._count >= self._steps

    def reset(self) -> None:
        """Forget what has been added.

            if not math.isfinite(loss):
                accumulator.reset()

        The next gradients may have other shapes.
        """
        self._count = 0
        # The outline is the gradients' containers around each leaf's summary.
        self._outline: Any = None
        self._sums: dict[Path, _Leaf] = {}

    def add(self, grads: object) -> None:
        """Add one step's gradients. They are neither changed nor kept.

            accumulator.add({"w": w_gradient, "table": train.SparseRows(indices, rows)})

        Args:
            grads: An array, `SparseRows`, or dicts, lists and tuples of them. None, or a dict's
                missing key, counts as zero.

        Raises:
            UsageError: A gradient has no mean, or is unlike the earlier ones. Nothing was added.
        """
        leaves: dict[Path, _Leaf] = {}

        def take(path: Path, value: Any) -> str | None:
            try:
                if value is not None:
                    leaves[path] = _leaf(value)
            except (TypeError, ValueError) as error:
                raise ValueError(f"grads{subscripts(path)}: {error}") from None
            return None if value is None else leaves[path].summary

        with checking("GradientAccumulator.add"):
            outline = map_leaves(take, grads, lambda _, value: isinstance(value, SparseRows))
            self._outline = _unite(self._outline, outline, ())
        self._count += 1
        for path, leaf in leaves.items():
            held = self._sums.get(path)
            terms = [(each.data, 1.0) for each in (held, leaf) if each is not None]
            if isinstance(leaf.data, SparseRows):
                total = merge(terms)
            else:
                total = held.data if held else _empty(leaf, wide(leaf.dtype))
                (held or leaf).arrays.blend(total, terms)
            self._sums[path] = (held or leaf)._replace(data=total)

    def finish(self) -> Any:
        """Return the mean of what has been added, however much that is, in new arrays, and reset.

            means = accumulator.finish()

        Raises:
            UsageError: Nothing has been added.
        """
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


def _empty(leaf: _Leaf, dtype: np.dtype[Any]) -> Any:
    empty = leaf.arrays.empty_tensor if leaf.kind == "tensor" else leaf.arrays.empty
    return empty(leaf.data.shape, dtype)


def _mean(leaf: _Leaf, count: int) -> Any:
    arrays, total, dtype, _, kind = leaf
    if isinstance(total, SparseRows):
        rows = merge([(total, 1.0)], count, for_torch=arrays if kind == "tensor" else None)
        return as_result(arrays, rows, dtype, kind == "tensor")
    mean = total if total.dtype == dtype else _empty(leaf, dtype)
    arrays.blend(mean, [(total, 1.0)], count)
    return arrays.as_tensor(mean) if kind == "tensor" else mean[()] if kind else mean


def _unite(earlier: Any, new: Any, path: Path) -> Any:
    """Return the outline that holds both, or raise ValueError."""
    if earlier is None or new is None:
        return new if earlier is None else earlier
    if isinstance(earlier, Mapping) and isinstance(new, Mapping):
        keys = {**earlier, **new}
        return {key: _unite(earlier.get(key), new.get(key), (*path, key)) for key in keys}
    if (before := _words(earlier)) != (now := _words(new)):
        raise ValueError(f"grads{subscripts(path)} is {now}, but was {before} before")
    if isinstance(earlier, str):
        return earlier
    if (registered := BY_TYPE.get(type(earlier))) and registered.is_dataclass:
        return registered.make(
            _unite(getattr(earlier, name), getattr(new, name), (*path, name))
            for name in registered.fields
        )
    pairs = enumerate(zip(earlier, new, strict=True))
    make = getattr(earlier, "_make", type(earlier))
    return make([_unite(a, b, (*path, index)) for index, (a, b) in pairs])


def _words(outline: Any) -> str:
    if isinstance(outline, str):
        return outline
    if (registered := BY_TYPE.get(type(outline))) and registered.is_dataclass:
        return f"a {registered.name}"
    return "a dict" if isinstance(outline, Mapping) else f"a list of {len(outline)}"
