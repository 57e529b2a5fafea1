"""Drives the reducers of a whole group from one thread."""

import numpy as np

from collective.train import GradientReducer


def reducers(clients, params, **options):
    return [GradientReducer(client, params, **options) for client in clients]


def begin(reducer, grads, weight=1, sync=True):
    step = reducer.step(weight, sync)
    for name, grad in grads.items():
        step.add(name, grad)
    return step.finish()


def reduce(group, grads, weights=None, sync=True):
    """Every rank's result of one step. `grads` and `weights` go by rank."""
    rows = zip(group, grads, weights or [1] * len(group), strict=True)
    return [work.wait(60) for work in [begin(*row, sync) for row in rows]]


def draw(rng, params):
    return {name: rng.normal(size=p.shape).astype(p.dtype) for name, p in params.items()}


def same_bits(results):
    """Rank 0's dict of arrays, which all the others equal."""
    bits = [{name: np.asarray(x).tobytes() for name, x in each.items()} for each in results]
    assert all(each == bits[0] for each in bits)
    return results[0]
