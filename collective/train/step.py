"""One step of a reducer: gradients come in in any order, and buckets leave in one."""

import hashlib
import math
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from collective.client import Client
from collective.errors import CollectiveError, MismatchError, brief, is_quotable, name_all
from collective.extension import (
    Arrays,
    Steps,
    break_group,
    chain,
    hurry,
    reraise_from_handler,
    reserved,
)
from collective.train.arguments import refusal
from collective.train.dense import DenseBucket
from collective.train.driving import outcome_of
from collective.train.feedback import Feedback
from collective.train.parameters import Parameter, compare
from collective.train.sparse import SparseBucket
from collective.train.weights import Weights
from collective.work import Work

Bucket = DenseBucket | SparseBucket
Gradients = dict[Any, Any]

_LOCK_SECONDS = 0.01


@dataclass(eq=False)
class Model:
    """What a reducer keeps from step to step.

    Attributes:
        kind: It tells this reducer's calls from those of the client's others.
        places: Each name, in forward order, has its parameter and the number of its bucket.
        buckets: They start in this order.
        weight: The steps since the last sync weigh this much.
        used: Those steps have added the parameters with these indices.
        failure: Because of this error, this rank's calls no longer match the others'.
    """

    client: Client
    kind: str
    arrays: Arrays
    places: dict[Hashable, tuple[Parameter, int]]
    buckets: list[Bucket]
    feedback: Feedback | None
    manifest: str
    site: str
    weight: float = 0.0
    used: set[int] = field(default_factory=set)
    failure: Exception | None = None

    def __post_init__(self) -> None:
        # The digest travels as a float, which holds 48 bits exactly.
        self.digest = int.from_bytes(hashlib.sha256(self.manifest.encode()).digest()[:6])

    def accumulated(self) -> "Accumulated":
        """Return a copy of what the steps since the last sync have added up."""
        sums = [bucket.accumulated() for bucket in self.buckets] if self.weight else []
        return Accumulated(self.weight, self.used, sums)

    def restore(self, accumulated: "Accumulated") -> None:
        """A new model takes over from one of the same parameters."""
        self.weight, self.used, sums = accumulated
        for bucket, its in zip(self.buckets, sums, strict=False):
            bucket.restore(its)


class Accumulated(NamedTuple):
    weight: float
    used: set[int]
    sums: list[Any]


class Step:
    """One step of a `GradientReducer`. Any thread may call its methods, and none of them waits.

        step = reducer.step()
        step.add("w", gradient)
        means = await step.finish()

    A step that syncs opens by gathering the ranks' weights, and a digest of their parameters. No
    bucket starts, and nothing of the model changes, until those are in and agree.
    """

    def __init__(self, model: Model, weight: float, sync: bool) -> None:
        """A weight of NaN tells the other ranks that this one was refused."""
        self._model, self._weight = model, weight
        self._lock = threading.RLock()
        self._given: dict[Parameter, Any] = {}
        # Unlike `_given`, this also holds the parameters that were given None.
        self._added: set[Parameter] = set()
        self._missing = [len(bucket.parameters) for bucket in model.buckets]
        self._weights: Weights | None = None
        self._correction: Work[Any] | None = None
        self._calls: list[Work[Any]] = []
        self._watching = False
        self._finished: Work[Any] | None = None
        self._opening: Work[Any] | None = None
        model.arrays.order()
        if sync:
            spoiled = model.feedback is not None and model.feedback.spoiled
            offer = np.array([model.weight + weight, model.digest, spoiled], np.float64)
            offers, name = np.empty((model.client.world_size, 3)), reserved(model.kind, first=True)
            self._opening = model.client.all_gather(offer, out=offers, name=name)

    def add(self, name: Hashable, grad: object) -> None:
        """Give this step's gradient of one parameter. A bucket that it fills starts at once.

            step.add("w", x.T @ error / len(x))

        Args:
            name: A key of the reducer's `params`.
            grad: An array like the parameter, `SparseRows`, or None to say that there will be none.
                It is read where it lies and never changed, so leave it alone until the Work of
                `finish` is done. On a GPU, a step without `sync` only queues that read on the
                current streams.

        Raises:
            UsageError: The name is unknown or has been added, `grad` does not fit the parameter, or
                the step has been finished. The step goes on without this gradient.
        """
        model = self._model
        self._refuse_reentry("add")
        with self._lock:
            try:
                if self._finished is not None:
                    raise ValueError("this step has been finished")
                is_name = type(name) is not tuple or is_quotable(name)
                if not is_name or (place := model.places.get(name)) is None:
                    raise ValueError("the reducer has no parameter of that name")
                parameter, number = place
                if parameter in self._added:
                    raise ValueError("it has been added to this step already")
                gradient = None if grad is None else model.buckets[number].take(parameter, grad)
            except (TypeError, ValueError) as error:
                reraise_from_handler(error)
                raise refusal(f"the gradient of {brief(name, 200)}", model.client, error) from None
            self._added.add(parameter)
            if self._opening is not None:
                if gradient is not None:
                    self._given[parameter] = gradient
                self._missing[number] -= 1
                self._advance(self._opening)
            elif gradient is not None:
                total = model.weight + self._weight
                model.buckets[number].accumulate(parameter, gradient, self._weight, total)
                self._given[parameter] = None

    # `| Any` admits the None of a step without `sync`, and asks no other caller to check for it.
    def finish(self) -> Work[Gradients | Any]:
        """End the step. The Work gives each parameter's mean gradient, or None without `sync`.

            for name, mean in (await step.finish()).items():
                params[name] -= rate * mean

        A gradient that was not added counts as zero, and its mean is None if no rank added it. The
        arrays are the reducer's, and the caller may read and change them until the next step.
        Cancelling an await ends only that await: the step goes on, still reads the gradients, and
        must be done before the next begins. `finish()` returns the same Work again.

        Raises:
            MismatchError: The ranks' reducers differ, or a rank's weight was invalid.
            CollectiveTimeoutError: A rank did not take this step in time. The group is broken.
            PeerLostError: A rank has gone. The group is broken.
        """
        model = self._model
        self._refuse_reentry("finish")
        with self._lock:
            if self._finished is None:
                self._missing = [0] * len(self._missing)
                model.arrays.order()
                self._finished = chain(model.client, model.kind, self._finish())
            return self._finished

    def _why_unfinished(self) -> str | None:
        """Return why no other step may begin, or None if one may."""
        if self._finished is None:
            return "the last step is still open; call its finish()"
        return None if self._finished.done() else "the last step's finish() is not done; await it"

    def _advance(self, opening: Work[Any]) -> None:
        """Start the buckets that are due. Errors are left for `finish`."""
        if len(self._calls) == len(self._missing) or self._missing[len(self._calls)]:
            return
        if self._weights is None and not (opening.done() if self._watching else hurry(opening)):
            # The next gradient may be a long time coming, so the buckets cannot wait for it.
            if not self._watching:
                self._watching = True
                chain(self._model.client, self._model.kind, self._advance_later(opening))
            return
        try:
            self._start_if_open(opening.wait())
        except CollectiveError as error:
            reraise_from_handler(error)

    def _advance_later(self, opening: Work[Any]) -> Steps[None]:
        yield opening
        yield from self._locked(opening, lambda: None if self._finished else self._advance(opening))

    def _locked(self, opening: Work[Any], job: Callable[[], object]) -> Steps[None]:
        """Run a job under the lock, and let the node's other chains run while that is taken.

        A signal handler may have interrupted `add`, and wait for one of those.
        """
        if self._is_held_here():
            job()
            return
        while not self._lock.acquire(timeout=_LOCK_SECONDS):
            yield opening
        try:
            job()
        finally:
            self._lock.release()

    def _is_held_here(self) -> bool:
        return bool(self._lock._is_owned())  # type: ignore[attr-defined]

    def _refuse_reentry(self, method: str) -> None:
        if self._is_held_here():
            complaint = "a signal handler cannot use a step that it has interrupted"
            raise refusal(f"Step.{method}", self._model.client, complaint)

    def _start_if_open(self, offers: Any) -> None:
        if self._weights is not None or self._open(offers):
            self._start_due()

    def _open(self, offers: Any) -> bool:
        """Take the ranks' offers, and return whether the ranks can go on together."""
        model = self._model
        totals, digests, self._spoiled = zip(*offers.tolist(), strict=True)
        if len(set(digests)) == 1 and not any(map(math.isnan, totals)):
            self._weights = Weights.among(totals, self._weight, totals[model.client.rank])
        return self._weights is not None

    def _start_due(self) -> None:
        model, calls, name = self._model, self._calls, reserved(self._model.kind)
        assert self._weights is not None
        if model.failure is not None:
            return
        try:
            model.arrays.order()
            if model.feedback and self._weights.mean and not calls:
                if any(self._spoiled):
                    model.feedback.forget()
                self._correction = model.feedback.start(name)
            while len(calls) < len(self._missing) and not self._missing[len(calls)]:
                calls.append(model.buckets[len(calls)].start(self._given, self._weights, name))
        except Exception as error:
            model.failure = error
            break_group(model.client, error)
            reraise_from_handler(error)

    def _finish(self) -> Steps[Gradients | None]:
        model, opening = self._model, self._opening
        used = model.used | {parameter.index for parameter in self._given}
        if opening is None:
            model.weight, model.used = model.weight + self._weight, used
            return None
        try:
            offers = yield from outcome_of(opening)
            yield from self._locked(opening, lambda: self._start_if_open(offers))
            if self._weights is None:
                yield from self._raise_mismatch(offers)
            model.weight, model.used = 0.0, set()
            return (yield from self._collect(used))
        except Exception as error:
            reraise_from_handler(error)
            # Until every call has ended, the gradients are not the user's again.
            for call in filter(None, [self._correction, *self._calls]):
                try:
                    yield from outcome_of(call)
                except Exception as later:
                    reraise_from_handler(later)
            raise
        finally:
            self._given, self._calls = {}, []

    def _collect(self, own: set[int]) -> Steps[Gradients]:
        model = self._model
        if model.failure is not None:
            raise model.failure
        flags = np.zeros(len(model.places), bool)
        flags[list(own)] = True
        census = model.client.all_reduce(flags, "or", out=flags, name=reserved(model.kind))
        used = (yield from outcome_of(census)).tolist()
        feedback = None
        if self._correction is not None:
            yield from outcome_of(self._correction)
            feedback = model.feedback
        results: dict[Parameter, Any] = {}
        for bucket, call in zip(model.buckets, self._calls, strict=True):
            results |= bucket.results((yield from outcome_of(call)))
            if feedback and isinstance(bucket, DenseBucket):
                feedback.correct(bucket, used)
            elif feedback and isinstance(bucket, SparseBucket):
                feedback.spoiled |= not bucket.is_finite
        return {p.name: results[p] if used[p.index] else None for p, _ in model.places.values()}

    def _raise_mismatch(self, offers: Any) -> Steps[None]:
        model = self._model
        if refused := np.flatnonzero(np.isnan(offers[:, 0])).tolist():
            complaint = f"{name_all(refused)} passed an invalid weight"
            raise MismatchError(f"GradientReducer.step: {complaint}; the step is void.", refused)
        own, name = (model.manifest, model.site), reserved(model.kind)
        everyones = yield model.client.all_gather(own, ragged=True, name=name)
        compare("GradientReducer", *zip(*everyones, strict=True))
