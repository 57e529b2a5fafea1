"""Adding up gradients on one rank, for a loop that makes its own calls."""

from collections.abc import Mapping
from typing import Any, NamedTuple, overload

import numpy as np

from collective.annotations import Timeout
from collective.client import Client
from collective.errors import brief
from collective.extension import (
    BY_TYPE,
    CPU,
    Arrays,
    arrays_for,
    device_of,
    dtype_of,
    is_tensor,
    native,
    reserved,
    wide,
)
from collective.train.arguments import checking, integer, refusal
from collective.train.arrays import describe, is_inexact, view
from collective.train.driving import Routine
from collective.train.elastic import Elastic, progress_of
from collective.train.follower import Follower
from collective.train.nested import Path, map_leaves, subscripts
from collective.train.sparse import SparseRows, as_result, coalesce, host_rows, merge
from collective.train.transfer import checksum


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


class _Sums(Follower):
    """What has been added. The containers are replaced and never changed.

    Attributes:
        outline: This is the gradients' containers around each leaf's summary.
    """

    def __init__(self) -> None:
        self.count = 0
        self.outline: Any = None
        self.leaves: dict[Path, _Leaf] = {}
        # Between `load` and `resume`, this holds what is left of this rank's own sums.
        self._own: dict[Path, _Leaf] | None = None
        self.begin()

    def is_kept(self, path: Path) -> bool:
        """Return whether a repeat of the block needs this sum's array as it is."""
        return self._at_begin[2].get(path) is self.leaves[path]

    def begin(self) -> None:
        self._at_begin = self.count, self.outline, self.leaves

    def roll_back(self) -> None:
        self.count, self.outline, self.leaves = self._at_begin

    def save(self) -> Any:
        sums = {
            path: (leaf.dtype.name, _mean(leaf._replace(dtype=wide(leaf.dtype)), 1, True))
            for path, leaf in self.leaves.items()
        }
        return self.count, self.outline, list(sums.items())

    def load(self, saved: Any, is_new: bool) -> None:
        """A rank that has added as often as the others keeps its own gradients."""
        count, outline, sums = saved
        if is_new or count != self.count:
            self._own = {} if is_new or count < self.count else self.leaves
            self.count, self.leaves = (
                count,
                {
                    path: _leaf(SparseRows(*x) if isinstance(x, tuple) else x, dtype_of(name))
                    for path, (name, x) in sums
                },
            )
            self.outline = map_leaves(lambda path, old: old and self.leaves[path].summary, outline)

    def resume(self, client: Client, timeout: Timeout) -> Routine[None]:
        """Sums that differ among the ranks are each one's own, and must not be counted twice."""
        if self.count:
            sums = [
                data if isinstance(data, SparseRows) else arrays.on_host(data)
                for arrays, data, *_ in self.leaves.values()
            ]
            own = -1 if self._own is not None else checksum(CPU, sums, "the sums")
            everyones = yield client.all_gather(own, name=reserved("accumulator"), timeout=timeout)
            if self._own is not None and len(set(everyones.tolist()) - {-1}) > 1:
                self.leaves = {at: _zero(leaf) for at, leaf in self.leaves.items()} | self._own
        self._own = None


class GradientAccumulator:
    """Takes the mean of several steps' gradients on one rank. It communicates nothing.

        accumulator = train.GradientAccumulator(4)
        for batch in batches:
            accumulator.add(gradients(batch))
            if accumulator.ready:
                apply(await client.all_reduce(accumulator.finish(), "mean"))

    Args:
        steps: How many additions make it `ready`.
        client: With an `Elastic`, it forgets what a block that is repeated had added, and a joiner
            starts with the others' count. As with the other helpers, this may come first.

    Raises:
        UsageError: `steps` is not an integer of 1 or more.
    """

    @overload
    def __init__(self, steps: int, client: Client | Elastic | None = None) -> None: ...
    @overload
    def __init__(self, client: Client | Elastic, steps: int, /) -> None: ...
    def __init__(self, steps: Any, client: Any = None) -> None:
        if isinstance(steps, Client | Elastic):
            steps, client = client, steps
        with checking("GradientAccumulator"):
            self._steps = integer(steps, "steps", 1)
            if not isinstance(client, Client | Elastic | None):
                raise TypeError(f"client must be a client or an Elastic, not {brief(client)}")
        self._sums = _Sums()
        if progress := progress_of(client):
            progress.follow(self._sums, shares=True)

    @property
    def ready(self) -> bool:
        """Whether `steps` or more have been added.

        if accumulator.ready:
            means = accumulator.finish()
        """
        return self._sums.count >= self._steps

    def reset(self) -> None:
        """Forget what has been added.

            if not math.isfinite(loss):
                accumulator.reset()

        The next gradients may have other shapes.
        """
        self._sums.count, self._sums.outline, self._sums.leaves = 0, None, {}

    def add(self, grads: object) -> None:
        """Add one step's gradients. They are neither changed nor kept.

            accumulator.add({"w": w_gradient, "table": train.SparseRows(indices, rows)})

        Args:
            grads: An array, `SparseRows`, or dicts, lists and tuples of them. None, or a dict's
                missing key, counts as zero.

        Raises:
            UsageError: A gradient has no mean, or is unlike the earlier ones. Nothing was added.
        """
        sums, leaves = self._sums, dict[Path, _Leaf]()

        def take(path: Path, value: Any) -> str | None:
            try:
                if value is not None:
                    leaves[path] = _leaf(value)
            except (TypeError, ValueError) as error:
                raise ValueError(f"grads{subscripts(path)}: {error}") from None
            return None if value is None else leaves[path].summary

        with checking("GradientAccumulator.add"):
            outline = map_leaves(take, grads, lambda _, value: isinstance(value, SparseRows))
            sums.outline = _unite(sums.outline, outline, ())
        for path, leaf in leaves.items():
            held = sums.leaves.get(path)
            terms = [(each.data, 1.0) for each in (held, leaf) if each is not None]
            if isinstance(leaf.data, SparseRows):
                total = merge(terms)
            else:
                is_free = held and not sums.is_kept(path)
                total = held.data if held and is_free else _empty(held or leaf, wide(leaf.dtype))
                (held or leaf).arrays.blend(total, terms)
            leaves[path] = (held or leaf)._replace(data=total)
        sums.count, sums.leaves = sums.count + 1, sums.leaves | leaves

    def finish(self) -> Any:
        """Return the mean of what has been added, however much that is, in new arrays, and reset.

            means = accumulator.finish()

        Raises:
            UsageError: Nothing has been added.
        """
        sums = self._sums
        if not sums.count:
            raise refusal("GradientAccumulator.finish", None, "nothing has been added")
        means = {at: _mean(leaf, sums.count, sums.is_kept(at)) for at, leaf in sums.leaves.items()}
        result = map_leaves(lambda path, _: means.get(path), sums.outline)
        self.reset()
        return result


def _leaf(value: Any, of_sum: np.dtype[Any] | None = None) -> _Leaf:
    """If the value is a sum already, `of_sum` is the dtype of its gradients."""
    values = value.values if isinstance(value, SparseRows) else value
    device = device_of(values)
    array = view(device, values)
    arrays, given = arrays_for(device, [array]), native(array.dtype)
    stored = np.dtype(np.float64) if given.kind in "iu" else given
    dtype = stored if of_sum is None else of_sum
    if not is_inexact(dtype):
        raise ValueError(f"{given} has no mean")
    where = "" if device.name == "cpu" else f" on {device.name}"
    scalar = isinstance(value, np.generic | int | float | complex)
    kind = "tensor" if is_tensor(values) else "scalar" if scalar else None
    if not isinstance(value, SparseRows):
        return _Leaf(arrays, arrays.ready(array), dtype, describe(dtype, array.shape) + where, kind)
    rows = host_rows(arrays, value)
    rows = coalesce(rows._replace(values=rows.values.astype(stored, copy=False)))
    return _Leaf(arrays, rows, dtype, f"rows of {describe(dtype, array.shape[1:])}{where}", kind)


def _empty(leaf: _Leaf, dtype: np.dtype[Any]) -> Any:
    empty = leaf.arrays.empty_tensor if leaf.kind == "tensor" else leaf.arrays.empty
    return empty(leaf.data.shape, dtype)


def _zero(leaf: _Leaf) -> _Leaf:
    if isinstance(leaf.data, SparseRows):
        return leaf._replace(data=SparseRows(*(part[:0] for part in leaf.data)))
    leaf.arrays.blend(zeros := _empty(leaf, wide(leaf.dtype)), [])
    return leaf._replace(data=zeros)


def _mean(leaf: _Leaf, count: int, is_kept: bool) -> Any:
    arrays, total, dtype, _, kind = leaf
    if isinstance(total, SparseRows):
        rows = merge([(total, 1.0)], count, for_torch=arrays if kind == "tensor" else None)
        return as_result(arrays, rows, dtype, kind == "tensor")
    mean = total if total.dtype == dtype and not is_kept else _empty(leaf, dtype)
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
