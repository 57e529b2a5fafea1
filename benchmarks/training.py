"""One node of the training layer's benchmarks: `training.py SCENARIO ROUNDS` prints its figures."""

import math
import sys
import time
import tracemalloc
from collections.abc import Callable

import numpy as np

import collective
from benchmarks.timing import Contender, race, repeating, run_scenario, summing
from collective.train import GradientReducer

Gradients = dict[str, np.ndarray]
Figures = dict[str, float]


def _layers() -> list[tuple[tuple[int, ...], int]]:
    """ResNet-50's 161 parameters in forward order: each shape, and how often an image uses it."""
    layers: list[tuple[tuple[int, ...], int]] = []

    def convolution(outputs: int, inputs: int, kernel: int, side: int) -> None:
        shapes = (outputs, inputs, kernel, kernel), (outputs,), (outputs,)  # and its norm
        layers.extend((shape, side * side) for shape in shapes)

    convolution(channels := 64, 3, 7, 112)
    for width, blocks, side in (64, 3, 56), (128, 4, 28), (256, 6, 14), (512, 3, 7):
        for block in range(blocks):
            convolution(width, channels, 1, side if block or width == 64 else 2 * side)
            convolution(width, width, 3, side)
            convolution(4 * width, width, 1, side)
            if block == 0:
                convolution(4 * width, channels, 1, side)
            channels = 4 * width
    return [*layers, ((1000, channels), 1), ((1000,), 1)]


def resnet50() -> Gradients:
    return {
        f"p{index}": np.resize(np.arange(index, index + 251, dtype=np.float32), shape)
        for index, (shape, _) in enumerate(_layers())
    }


def _stepping(
    client: collective.Client,
    grads: Gradients,
    compute: Callable[[str], object] = id,
    compress: str | None = None,
) -> Contender:
    """A step whose backward is `compute`, for each gradient. All ranks give the same ones."""
    reducer = GradientReducer(client, grads, compress=compress)

    def step() -> Gradients:
        step = reducer.step()
        for name, grad in reversed(grads.items()):
            compute(name)
            step.add(name, grad)
        return step.finish().wait()

    def check() -> bool:
        means, largest = step(), max(float(grad.max()) for grad in grads.values())
        allowed = largest / 100 if compress else 0
        return all(np.abs(means[name] - grad).max() <= allowed for name, grad in grads.items())

    return Contender(repeating(step), check)


def _flat(client: collective.Client, grads: Gradients, compress: str | None = None) -> Contender:
    """One all-reduce of all the gradients, end to end, into a second array."""
    x = np.concatenate([grad.ravel() for grad in grads.values()])
    out, allowed = np.empty_like(x), float(x.max()) / 100 if compress else 0

    def mean() -> np.ndarray:
        return client.all_reduce(x, "mean", out=out, compress=compress).wait()

    return Contender(repeating(mean), lambda: bool(np.abs(mean() - x).max() <= allowed))


def buckets(client: collective.Client, rounds: int) -> Figures:
    """The reducer against one all-reduce of as many bytes, and the most that a step allocates."""
    grads = resnet50()
    x = np.empty(sum(grad.size for grad in grads.values()), np.float32)
    in_place = summing(lambda: client.all_reduce(x, out=x).wait(), [x], client)
    apart = _flat(client, grads)
    reducer = _stepping(client, grads)
    figures = race(client, {"reducer": reducer, "in place": in_place, "apart": apart}, rounds)
    tracemalloc.start()
    reducer.repeat(3)
    return figures | {"allocated": tracemalloc.get_traced_memory()[1]}


def overlap(client: collective.Client, rounds: int) -> Figures:
    """Backward keeps a core busy for as long as the link is.

    Its time is spread over the gradients by their arithmetic, as in the real network, or by their
    size, which starts the buckets later.
    """
    grads = resnet50()
    contenders = {"link": _stepping(client, grads)}
    seconds = race(client, contenders, 1)["link"]
    matrix = np.ones((96, 96), np.float32)

    def computing(shares: list[int]) -> Callable[[str], None]:
        budgets = dict(zip(grads, np.multiply(shares, seconds / sum(shares)), strict=True))

        def compute(name: str) -> None:
            end = time.thread_time() + budgets[name]  # so what others take of the core delays it
            while time.thread_time() < end:
                matrix @ matrix

        return compute

    by_size = computing([math.prod(shape) for shape, _ in _layers()])
    by_arithmetic = computing([math.prod(shape) * uses for shape, uses in _layers()])
    contenders |= {
        "backward": Contender(repeating(lambda: list(map(by_size, grads))), lambda: True),
        "arithmetic": _stepping(client, grads, by_arithmetic),
        "size": _stepping(client, grads, by_size),
    }
    return race(client, contenders, rounds)


def compression(client: collective.Client, rounds: int) -> Figures:
    grads = resnet50()
    contenders = {f"all_reduce {n}": _flat(client, grads, n) for n in (None, "int8")}
    contenders |= {f"reducer {n}": _stepping(client, grads, compress=n) for n in (None, "int8")}
    return race(client, contenders, rounds)


if __name__ == "__main__":
    run_scenario(globals()[sys.argv[1]], sys.argv[2:])
