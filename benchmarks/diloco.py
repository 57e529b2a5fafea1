"""One node of DiLoCo's benchmark, on handwritten digits: `diloco.py SCENARIO ARGUMENTS`."""

import contextlib
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import numpy as np
from sklearn.datasets import load_digits

import collective
from benchmarks.timing import run_scenario
from collective import train

Arrays = dict[int, np.ndarray]
Figures = dict[str, float]

WIDTHS, BATCH, RATE, HELD_OUT = (64, 512, 512, 512, 10), 128, 0.1, 360
STEPS, SYNC_EVERY, FRAGMENTS, DELAY = 1200, 100, 2, 50


class Learner:
    """A perceptron of 2.3 MB, and this rank's share of the data.

    Attributes:
        computing: This thread has spent so many seconds on a core in `gradients` and `descend`.
        working: This is the same on the clock, which also counts what others took of the core.
    """

    def __init__(self, client: collective.Client, seed: int) -> None:
        images, self._labels = load_digits(return_X_y=True)
        self._images, rng = (images / 16).astype(np.float32), np.random.default_rng(seed)
        self._held_out, training = np.split(rng.permutation(len(images)), [HELD_OUT])
        self._own = train.shard_batch(client, training)
        self.weights: Arrays = {
            layer: rng.normal(0, (2 / shape[0]) ** 0.5, shape).astype(np.float32)
            for layer, shape in enumerate(itertools.pairwise(WIDTHS))
        }
        self._rng, self.computing = np.random.default_rng(train.rank_seed(client, seed)), 0.0
        self.working = 0.0

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        on_core, on_clock = time.thread_time(), time.perf_counter()
        yield
        self.computing += time.thread_time() - on_core
        self.working += time.perf_counter() - on_clock

    def gradients(self) -> Arrays:
        with self._timed():
            batch, gradients = self._rng.choice(self._own, BATCH), {}
            *inputs, logits = _forward(self.weights, self._images[batch])
            error = np.exp(logits - logits.max(1, keepdims=True))
            error /= error.sum(1, keepdims=True)
            error[np.arange(BATCH), self._labels[batch]] -= 1
            for layer in reversed(self.weights):
                gradients[layer] = inputs[layer].T @ error
                error = (error @ self.weights[layer].T) * (inputs[layer] > 0)
        return gradients

    def descend(self, gradients: Arrays) -> None:
        with self._timed():
            for layer, gradient in gradients.items():
                self.weights[layer] -= RATE / BATCH * gradient

    def accuracy(self, weights: Arrays) -> float:
        guesses = _forward(weights, self._images[self._held_out])[-1].argmax(1)
        return float(np.mean(guesses == self._labels[self._held_out]))


def _forward(weights: Arrays, x: np.ndarray) -> list[np.ndarray]:
    values = [x]
    for layer, matrix in weights.items():
        y = values[-1] @ matrix
        values.append(y if layer == len(weights) - 1 else np.maximum(y, 0))
    return values


def _measure(
    client: collective.Client, seeds: int, fit: Callable[[Learner], Arrays], steps: int = STEPS
) -> Figures:
    """Return the means over the ranks and the seeds."""
    runs = []
    for seed in range(seeds):
        learner = Learner(client, seed)
        client.barrier().wait()
        start = time.perf_counter()
        weights = fit(learner)
        seconds = time.perf_counter() - start
        shares = client.all_reduce([learner.computing / seconds, learner.working / seconds], "mean")
        runs.append([*shares.wait(), seconds / steps, learner.accuracy(weights)])
    means = map(statistics.mean, zip(*runs, strict=True))
    return dict(zip(("computing", "working", "step", "accuracy"), means, strict=True))


def lockstep(client: collective.Client, seeds: int, steps: int) -> Figures:
    def fit(learner: Learner) -> Arrays:
        for _ in range(steps):
            gradients = learner.gradients()
            learner.descend(client.all_reduce(gradients, "mean", out=gradients).wait())
        return learner.weights

    return _measure(client, seeds, fit, steps)


def diloco(client: collective.Client, seeds: int, delay: int, is_elastic: int) -> Figures:
    """In an elastic loop, a block holds `SYNC_EVERY` local steps."""

    def fit(learner: Learner) -> Arrays:
        elastic = train.Elastic(client, save=dict, load=id) if is_elastic else None
        options = {"sync_every": SYNC_EVERY, "fragments": FRAGMENTS, "delay": delay}
        outer = train.DiLoCo(elastic or client, learner.weights, **options)

        def take(steps: int) -> None:
            for _ in range(steps):
                learner.descend(learner.gradients())
                outer.step().wait()

        for step in elastic.steps(STEPS // SYNC_EVERY) if elastic else ():
            with step:
                take(SYNC_EVERY)
        take(0 if elastic else STEPS)
        return outer.state_dict()["outer"]

    barriers = [_timed(client.barrier) for _ in range(11)]
    return _measure(client, seeds, fit) | {"barrier": statistics.mean(barriers[1:])}


def _timed(call: Callable[[], collective.Work[None]]) -> float:
    start = time.perf_counter()
    call().wait()
    return time.perf_counter() - start


if __name__ == "__main__":
    run_scenario(globals()[sys.argv[1]], sys.argv[2:])
