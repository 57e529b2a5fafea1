"""The reducer: a model's gradients, averaged over the ranks while backward still runs."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from collective.annotations import Compression
from collective.client import Client
from collective.extension import (
    Arrays,
    arrays_for,
    checked_weight,
    compression_name,
    device_named,
    reraise_from_handler,
)
from collective.train.arguments import checking, refusal
from collective.train.assignment import assign_buckets, checked_limits
from collective.train.dense import DenseBucket
from collective.train.elastic import Elastic, current, progress_of
from collective.train.feedback import Feedback
from collective.train.follower import Follower
from collective.train.names import next_kind
from collective.train.parameters import Parameter, caller_site, manifest, read_parameters
from collective.train.sparse import SparseBucket
from collective.train.step import Accumulated, Bucket, Model, Step


class GradientReducer:
    """Averages gradients over the ranks and over steps, in buckets that start as they fill.

        reducer = train.GradientReducer(client, params)
        step = reducer.step(weight=len(batch))
        for name, gradient in backward(params, batch):
            step.add(name, gradient)
        means = await step.finish()

    A client's k-th reducer works with the k-th on the other ranks. It lasts as long as its client:
    after `reform()`, make a new one. With an `Elastic` it lasts for all epochs, and forgets what a
    block that is repeated had added.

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
        client: Client | Elastic,
        params: Mapping[Any, object],
        *,
        bucket_bytes: int | Sequence[int] = (1 << 20, 25 << 20),
        sparse: Iterable[Hashable] = (),
        compress: Compression | None = None,
    ) -> None:
        own = current(client)
        device = device_named(own.device)
        with checking("GradientReducer", own):
            limits = checked_limits(bucket_bytes, "bucket_bytes", 1)
            compress = compression_name(compress)
            parameters, views = read_parameters(device, params, sparse)
        arrays = arrays_for(device, views)
        build = partial(_model, arrays, parameters, limits, compress, caller_site())
        self._models = _Models(own, build)
        if progress := progress_of(client):
            progress.follow(self._models)
        else:
            self._models.current()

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
        models = self._models
        model = models.current()
        if model.failure is not None:
            raise model.failure
        if models.step is not None and (complaint := models.step._why_unfinished()):
            raise refusal("GradientReducer.step", model.client, complaint)
        try:
            weight = checked_weight(weight, model.weight)
        except ValueError as error:
            reraise_from_handler(error)
            # The refused step keeps its place among the other ranks' steps.
            Step(model, math.nan, bool(sync))
            raise refusal("GradientReducer.step", model.client, error) from None
        models.step = Step(model, weight, bool(sync))
        return models.step


class _Models(Follower):
    """A reducer's model for each epoch, built at its first step there, as a joiner's is.

    Attributes:
        step: The current model's latest.
    """

    def __init__(self, client: Client, build: Callable[[Client], Model]) -> None:
        self._client, self._build = client, build
        self._model: Model | None = None
        self.step: Step | None = None
        # The next model starts with `_carried`, and the current block started with `_at_begin`.
        self._carried = self._at_begin = Accumulated(0.0, set(), [])

    def current(self) -> Model:
        if self._model is None:
            self._model = self._build(self._client)
            self._model.restore(self._carried)
            self._carried = Accumulated(0.0, set(), [])
        return self._model

    def begin(self) -> None:
        self._at_begin = self._accumulated()

    def regroup(self, client: Client) -> None:
        self._client, self._carried = client, self._accumulated()
        self._model = self.step = None

    def roll_back(self) -> None:
        self._carried = self._at_begin

    def _accumulated(self) -> Accumulated:
        return self._carried if self._model is None else self._model.accumulated()


def _model(
    arrays: Arrays,
    parameters: list[Parameter],
    limits: list[int],
    compress: Compression | None,
    site: str,
    client: Client,
) -> Model:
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
    return Model(
        client,
        next_kind(client, "reducer"),
        arrays,
        {parameter.name: (parameter, numbers[parameter]) for parameter in parameters},
        buckets,
        Feedback(client, arrays, dense) if on_the_wire and dense else None,
        manifest(parameters, {"bucket_bytes": limits, "compress": compress}),
        site,
    )
