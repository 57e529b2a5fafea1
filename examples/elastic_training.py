"""Training that loses a node to `kill -9`, gains another, and needs no checkpoint for either.

    python examples/elastic_training.py

That starts an orchestrator and three nodes on this host, and plays the part of fate. On a cluster,
run `collective serve` somewhere, and `elastic_training.py node` on each host, with
COLLECTIVE_ADDRESS, COLLECTIVE_TOKEN and COLLECTIVE_NUM_NODES set.
A latecomer adds COLLECTIVE_JOIN=1.
"""

import signal
import sys

import numpy as np
from fate import await_fate, stage
from numpy.typing import NDArray

import collective
from collective import train

STEPS, BATCH, FEATURES, RATE = 300, 64, 32, 0.02
TRUTH = np.linspace(-1, 1, FEATURES)

Array = NDArray[np.float64]


def batch(number: int) -> Array:
    """A step's batch depends on its number alone, so the ranks can divide it however they are."""
    return np.random.default_rng(number).normal(size=(BATCH, FEATURES))


def gradient(weights: Array, x: Array) -> Array:
    return 2 * x.T @ (x @ weights - x @ TRUTH) / len(x)


def fit(client: collective.Client) -> Array:
    state = {"weights": np.zeros(FEATURES)}
    elastic = train.Elastic(client, save=lambda: state, load=state.update)
    signal.signal(signal.SIGTERM, lambda *_: elastic.leave())
    for step in elastic.steps(STEPS):
        await_fate(step.client, step.number)
        with step:
            x = train.shard_batch(elastic, batch(step.number))
            own = gradient(state["weights"], x)
            mean = step.client.all_reduce(own, "mean", weight=len(x)).wait()
        if step.committed:
            state["weights"] -= RATE * mean
    return state["weights"]


def undisturbed() -> Array:
    weights = np.zeros(FEATURES)
    for number in range(STEPS):
        weights -= RATE * gradient(weights, batch(number))
    return weights


if __name__ == "__main__":
    if sys.argv[1:] == ["node"]:
        with collective.connect() as coordinator:
            print(fit(coordinator.client).tolist())
    else:
        stage(__file__, undisturbed().tolist())
