"""Gradients of a few rows of a table. They are merged on the host, wherever they come from."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from collective.client import Client
from collective.extension import Array, Arrays, check_expansion, native, wide
from collective.train.arrays import describe, view
from collective.train.parameters import Parameter
from collective.train.weights import Weights, unit
from collective.work import Work


class SparseRows(NamedTuple):
    """`values[i]` is a gradient of row `indices[i]`. Repeated indices add.

        step.add("embedding", train.SparseRows([7, 2], np.ones((2, width), "float32")))

    Args:
        indices: Integers along one axis. In a result they are int64, sorted and unique.
        values: An array with one row for each index.
    """

    indices: Any
    values: Any


def host_rows(arrays: Arrays, given: SparseRows) -> SparseRows:
    """Return the rows as NumPy arrays that fit each other, or raise ValueError or TypeError."""
    indices = given.indices
    if isinstance(indices, list | tuple | range):
        if not isinstance(indices, range) and check_expansion(indices).depth > 1:
            raise ValueError("its indices are nested, but must be integers along one axis")
        indices = np.array(indices, None if indices else np.int64)
    indices, values = (arrays.on_host(view(arrays.device, x)) for x in (indices, given.values))
    if indices.ndim != 1 or indices.dtype.kind not in "iu":
        found = describe(indices.dtype, indices.shape)
        raise ValueError(f"its indices are {found}, but must be integers along one axis")
    if values.shape[:1] != indices.shape:
        found = describe(values.dtype, values.shape)
        raise ValueError(f"it has {indices.size} indices, but its values are {found}")
    if indices.size and indices.min() < 0:
        raise ValueError(f"it has the negative index {indices.min()}")
    return SparseRows(indices, values)


@np.errstate(all="ignore")
def coalesce(rows: SparseRows) -> SparseRows:
    """Return new arrays, with sorted and unique indices and wide values."""
    order = np.argsort(rows.indices, kind="stable")
    indices, starts = np.unique(rows.indices[order].astype(np.int64), return_index=True)
    values = rows.values[order].astype(wide(native(rows.values.dtype)), copy=False)
    if indices.size < order.size:
        values = np.add.reduceat(values, starts, axis=0)
    return SparseRows(indices, values)


@np.errstate(all="ignore")
def merge(
    terms: Sequence[tuple[SparseRows, float]], divisor: float = 1.0, for_torch: Arrays | None = None
) -> SparseRows:
    """Return Σ factor · rows / divisor, added in order, of one or more coalesced terms.

    If the sum is to become a tensor, `for_torch` allocates it, which saves `as_result` a copy.
    """
    indices = np.unique(np.concatenate([rows.indices for rows, _ in terms]))
    first = terms[0][0].values
    shape = indices.size, *first.shape[1:]
    if for_torch is None or for_torch.on_gpu:
        total = np.zeros(shape, first.dtype)
    else:
        (total := for_torch.empty_tensor(shape, first.dtype)).fill(0)
    for rows, factor in terms:
        values = rows.values if factor == 1 else rows.values * factor
        total[np.searchsorted(indices, rows.indices)] += values
    if divisor != 1:
        total /= divisor
    return SparseRows(indices, total)


@np.errstate(all="ignore")
def as_result(arrays: Arrays, rows: SparseRows, dtype: np.dtype[Any], tensor: bool) -> SparseRows:
    """Return the rows in the dtype, memory and kind of array that the user gets."""
    indices, values = rows
    if tensor and not arrays.on_gpu:
        indices = arrays.copy(arrays.empty_tensor(indices.shape, indices.dtype), indices)
        if values.dtype != dtype:
            values = arrays.empty_tensor(values.shape, dtype)
            np.copyto(values, rows.values, "unsafe")
    parts = map(arrays.ready, (indices, values.astype(dtype, copy=False)))
    return SparseRows(*(map(arrays.as_tensor, parts) if tensor else parts))


class SparseBucket:
    """One table. Every rank gathers all ranks' rows, and adds them in rank order."""

    def __init__(self, client: Client, arrays: Arrays, parameter: Parameter) -> None:
        self._client, self._arrays = client, arrays
        self.parameters = [parameter]
        values = np.empty((0, *parameter.shape[1:]), wide(parameter.dtype))
        self._no_rows = self._sum = SparseRows(np.empty(0, np.int64), values)
        self._unit = 0.0
        # This says whether the last result was finite.
        self.is_finite = True

    def take(self, parameter: Parameter, gradient: Any) -> SparseRows:
        if not isinstance(gradient, SparseRows):
            found = type(gradient).__name__
            raise ValueError(f"the parameter is sparse, so it takes SparseRows, not a {found}")
        indices, values = rows = host_rows(self._arrays, gradient)
        if values.shape[1:] != parameter.shape[1:] or native(values.dtype) != parameter.dtype:
            found, wanted = (describe(each.dtype, each.shape) for each in (values, parameter))
            raise ValueError(f"its values are {found}, but the parameter is {wanted}")
        if indices.size and indices.max() >= parameter.shape[0]:
            raise ValueError(f"it has index {indices.max()}, in a table of {parameter.shape[0]}")
        return coalesce(rows)

    def accumulate(
        self, parameter: Parameter, rows: SparseRows, weight: float, total: float
    ) -> None:
        if weight:
            self._sum, self._unit = merge(self._terms(rows, weight, unit(total))), unit(total)

    def accumulated(self) -> Any:
        return self._sum, self._unit

    def restore(self, accumulated: Any) -> None:
        self._sum, self._unit = accumulated

    def start(self, given: Mapping[Parameter, Any], weights: Weights, name: str) -> Work[Any]:
        by = unit(weights.mean)
        terms = self._terms(given.get(self.parameters[0]), weights.step, by)
        self._sum, self._unit = self._no_rows, 0.0
        self._divisor = weights.mean / by * self._client.world_size or 1.0
        return self._client.all_gather(tuple(merge(terms)), ragged=True, name=name)

    def results(self, outcome: Sequence[Sequence[Array]]) -> Mapping[Parameter, Any]:
        (parameter,) = self.parameters
        by_rank = [(SparseRows(*map(self._arrays.on_host, rows)), 1.0) for rows in outcome]
        mean = merge(by_rank, self._divisor, self._arrays if parameter.tensor else None)
        self.is_finite = bool(np.isfinite(mean.values).all())
        return {parameter: as_result(self._arrays, mean, parameter.dtype, parameter.tensor)}

    def _terms(
        self, rows: SparseRows | None, weight: float, by: float
    ) -> list[tuple[SparseRows, float]]:
        held = self._sum, self._unit / by
        return [held, (rows, weight / by)] if rows is not None and weight else [held]
