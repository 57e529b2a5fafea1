"""A bucket of dense gradients: one all-reduce, from the user's arrays into a flat buffer."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from collective.annotations import Compression
from collective.client import Client
from collective.extension import Array, Arrays, Term, cached_property, native, wide
from collective.train.arrays import describe, view
from collective.train.parameters import Parameter
from collective.train.sparse import SparseRows
from collective.train.weights import Weights, unit
from collective.work import Work


class Flat(dict[Parameter, Array]):
    """A view for each parameter, end to end in one array."""

    def __init__(self, whole: Array, starts: Mapping[Parameter, int]) -> None:
        super().__init__({p: whole[at : at + p.size].reshape(p.shape) for p, at in starts.items()})
        self.whole = whole


class DenseBucket:
    def __init__(
        self,
        client: Client,
        arrays: Arrays,
        parameters: Sequence[Parameter],
        compress: Compression | None,
    ) -> None:
        self._client, self._arrays, self._compress = client, arrays, compress
        self.parameters = parameters
        self.dtype = parameters[0].dtype
        *starts, self.size = accumulate((p.size for p in parameters), initial=0)
        self.starts = dict(zip(parameters, starts, strict=True))
        self.means = self.flat(self.dtype)
        # Error feedback compares what was sent with the mean, so neither may replace the other.
        self._outbox = self._spare if compress else self.means
        self._results = {
            p: arrays.device.to_torch(mean) if p.tensor else mean for p, mean in self.means.items()
        }
        # Each parameter that has a sum in `_sums` has its weights counted in this unit.
        self._units: dict[Parameter, float] = {}
        self._sent: dict[Parameter, Term] = {}

    def flat(self, dtype: np.dtype[Any]) -> Flat:
        empty = self._client.empty if self._client.device == "cpu" else self._arrays.empty
        return Flat(empty((self.size,), dtype), self.starts)

    @cached_property
    def _spare(self) -> Flat:
        """This holds copies of the gradients that cannot be read where they lie."""
        return self.flat(self.dtype)

    @cached_property
    def _sums(self) -> Flat:
        """This holds Σ weight · gradient over the steps that only accumulated."""
        return self.flat(wide(self.dtype))

    def take(self, parameter: Parameter, gradient: Any) -> Array:
        """Return the gradient as the other methods want it, or raise ValueError or TypeError."""
        arrays = self._arrays
        if isinstance(gradient, SparseRows):
            raise ValueError("it is SparseRows, but the reducer's `sparse` does not name it")
        array = view(arrays.device, gradient)
        if array.shape != parameter.shape or native(array.dtype) != self.dtype:
            found, wanted = (describe(each.dtype, each.shape) for each in (array, parameter))
            raise ValueError(f"it is {found}, but the parameter is {wanted}")
        if arrays.is_ready(array) and not arrays.overlap(array, self.means.whole):
            arrays.order()
            return array
        return arrays.copy(self._spare[parameter], array)

    def accumulate(self, parameter: Parameter, array: Array, weight: float, total: float) -> None:
        """`total` is the weight since the last sync, this step's included."""
        if weight:
            terms = self._terms(parameter, array, weight, unit(total))
            self._arrays.blend(self._sums[parameter], terms)
            self._units[parameter] = unit(total)

    def accumulated(self) -> Any:
        if not self._units:
            return None
        copy = self._arrays.empty((self.size,), wide(self.dtype))
        return self._arrays.copy(copy, self._sums.whole), dict(self._units)

    def restore(self, accumulated: Any) -> None:
        if accumulated is not None:
            self._arrays.copy(self._sums.whole, accumulated[0])
            self._units = dict(accumulated[1])

    def start(self, given: Mapping[Parameter, Array], weights: Weights, name: str) -> Work[Any]:
        """Reduce all since the last sync. `given` is read until `finish`."""
        # 16-bit values have no precision or range to spare for a factor, so the call applies it.
        weighted = wide(self.dtype) != self.dtype and not weights.equal
        divisor = weights.own if weighted else weights.mean
        share = weights.own / weights.mean if weighted and weights.mean else 1.0
        inputs = []
        for parameter in self.parameters:
            array = given.get(parameter)
            if array is None or parameter in self._units or not 0 < weights.step == divisor:
                terms = self._terms(parameter, array, weights.step, unit(divisor))
                array = self._outbox[parameter]
                self._arrays.blend(array, terms if divisor else [], divisor / unit(divisor))
            inputs.append(array)
            if self._compress:
                self._sent[parameter] = array, share
        self._units.clear()
        return self._client.all_reduce(
            inputs,
            "mean",
            out=list(self.means.values()),
            weight=weights.own if weighted else None,
            compress=self._compress,
            name=name,
        )

    def sent(self) -> dict[Parameter, Term]:
        """Hand over, once, what this rank contributed to the last compressed call."""
        sent, self._sent = self._sent, {}
        return sent

    def results(self, outcome: Any) -> Mapping[Parameter, Any]:
        return self._results

    def _terms(self, parameter: Parameter, array: Array, weight: float, by: float) -> list[Term]:
        terms = [] if array is None else [(array, weight / by)]
        if parameter in self._units:
            terms.insert(0, (self._sums[parameter], self._units[parameter] / by))
        return terms
