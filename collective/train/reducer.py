"""The reducer: a model's gradients, averaged over the ranks while backward still runs."""

import itertools
import math
import os
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from collective.annotations import Compression
from collective.client import Client
from collective.errors import brief, is_quotable
from collective.extension import (
    Array,
    Device,
    arrays_for,
    checked_weight,
    compression_name,
    device_named,
    is_tensor,
    native,
    reraise_from_handler,
)
from collective.train.arguments import checking, refusal
from collective.train.arrays import is_inexact, view
from collective.train.assignment import assign_buckets, checked_limits
from collective.train.dense import DenseBucket
from collective.train.feedback import Feedback
from collective.train.parameters import Parameter, manifest
from collective.train.sparse import SparseBucket
from collective.train.step import Bucket, Model, Step

_numbers: WeakKeyDictionary[Client, Iterator[int]] = WeakKeyDictionary()


class GradientReducer:
    """Averages gradients over the ranks and over steps, in buckets that start as they fill.

        reducer = train.GradientReducer(client, params)
        step = reducer.step(weight=len(batch))
        for name, gradient in backward(params, batch):
            step.add(name, gradient)
        means = await step.finish()

    A client's k-th reducer works with the k-th on the other ranks. It lasts as long as its client:
    after `reform()`, make a new one.

    Args:
        client: Its group's ranks are averaged over.
        params: The arrays by name, in forward order. Only their shapes, dtypes and kinds are kept.
        bucket_bytes: The limits of the buckets, as in `assign_buckets`, of 1 byte or more.
        sparse: The names whose gradients come as `SparseRows`.
        compress: "float16", "bfloat16" or "int8" rounds what passes between nodes, and adds the
            error to later steps.

    Raises:
        UsageError: An argument is invalid, or a parameter is not floating-point or complex.
    """

    def __init__(
        self,
        client: Client,
        params: Mapping[Any, object],
        *,
        bucket_bytes: int | Sequence[int] = (1 << 20, 25 << 20),
        sparse: Iterable[Hashable] = (),
        compress: Compression | None = None,
    ) -> None:
        device = device_named(client.device)
        with checking("GradientReducer", client):
            limits = checked_limits(bucket_bytes, "bucket_bytes", 1)
            compress = compression_name(compress)
            parameters, views = _parameters(device, params, sparse)
        arrays = arrays_for(device, views)
        on_the_wire = compress if client.num_nodes > 1 else None
        alone = [parameter.index for parameter in parameters if parameter.sparse]
        buckets: list[Bucket] = []
        # Backward ends at the first parameters, whose small bucket is all that it cannot hide.
        for indices in reversed(assign_buckets(parameters, limits, sparse=alone)):
            members = [parameters[index] for index in indices]
            if members[0].sparse:
                buckets.append(SparseBucket(client, arrays, members[0]))
            else:
                buckets.append(DenseBucket(client, arrays, members, on_the_wire))
        numbers = {p: number for number, bucket in enumerate(buckets) for p in bucket.parameters}
        dense = [bucket for bucket in buckets if isinstance(bucket, DenseBucket)]
        caller = sys._getframe(1)
        self._step: Step | None = None
        self._model = Model(
            client,
            f"reducer {next(_numbers.setdefault(client, itertools.count(1)))}",
            arrays,
            {parameter.name: (parameter, numbers[parameter]) for parameter in parameters},
            buckets,
            Feedback(client, arrays, dense) if on_the_wire and dense else None,
            manifest(parameters, limits, compress),
            f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}",
        )

    def step(self, weight: float = 1, sync: bool = True) -> Step:
        """Begin a step, which voids the last one's results.

            step = reducer.step(weight=len(batch), sync=batch is batches[-1])

        Args:
            weight: The count of samples or tokens that the gradients are the mean of.
            sync: Whether the step ends by averaging over the ranks. Otherwise it only accumulates,
                so ranks may differ in how many such steps they take.

        Raises:
            UsageError: The last step's `finish()` is not done, or `weight` is not a finite number
                of 0 or more. With such a weight, the other ranks' step is a `MismatchError`.
        """
        model = self._model
        if model.failure is not None:
            raise model.failure
        if self._step is not None and (complaint := self._step._why_unfinished()):
            raise refusal("GradientReducer.step", model.client, complaint)
        try:
            weight = checked_weight(weight, model.weight)
        except ValueError as error:
            reraise_from_handler(error)
            # The refused step keeps its place among the other ranks' steps.
            Step(model, math.nan, bool(sync))
            raise refusal("GradientReducer.step", model.client, error) from None
        self._step = Step(model, weight, bool(sync))
        return self._step


def _parameters(
    device: Device, params: Mapping[Any, Any], sparse: Iterable[Hashable]
) -> tuple[list[Parameter], list[Array]]:
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be a dict of name to array, not a {type(params).__name__}")
    names = [sparse] if isinstance(sparse, str) else list(sparse)
    if not all(map(is_quotable, names)):
        raise ValueError("sparse holds a name that is too large")
    tables = set(names)
    if unknown := tables.difference(params):
        raise ValueError(f"sparse holds {brief(unknown.pop(), 200)}, which is not in params")
    parameters, views = [], []
    for index, (name, value) in enumerate(params.items()):
        try:
            array = view(device, value)
            if not is_inexact(dtype := native(array.dtype)):
                raise ValueError(f"it is {dtype}, but a gradient is floating-point or complex")
            if name in tables and not array.ndim:
                raise ValueError("it has no rows, so it cannot be sparse")
        except (TypeError, ValueError) as error:
            raise ValueError(f"params[{brief(name, 200)}]: {error}") from None
        tensor = is_tensor(value)
        parameters.append(Parameter(name, index, array.shape, dtype, name in tables, tensor))
        views.append(array)
    return parameters, views
