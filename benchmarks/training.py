"""One node of the training layer's benchmarks: `training.py SCENARIO ROUNDS` prints its figures."""

import json
import math
import sys
import time
import tracemalloc
from collections.abc import Callable

import numpy as np

import collective
from benchmarks.timing import Contender, race, repeating, summing
from collective.train import GradientReducer

Gradients = dict[str, np.ndarray]
Figures = dict[str, float]


def resnet50() -> Gradients:
    """Its 161 parameters, in forward order."""
    shapes: list[tuple[int, ...]] = []

    def convolution(outputs: int, inputs: int, kernel: int) -> None:
        shapes.extend([(outputs, inputs, kernel, kernel), (outputs,), (outputs,)])  # and its norm

    convolution(channels := 64, 3, 7)
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(blocks):
            convolution(width, channels, 1)
            convolution(width, width, 3)
            convolution(4 * width, width, 1)
            if block == 0:
                convolution(4 * width, channels, 1)
            channels = 4 * width
    shapes += [(1000, channels), (1000,)]
    return {
        f"p{index}": np.resize(np.arange(index, index + 251, dtype=np.float32), shape)
        for index, shape in enumerate(shapes)
    }


def _stepping(
    client: collective.Client,
    grads: Gradients,
    compute: Callable[[np.ndarray], object] = id,
    compress: str | None = None,
) -> Contender:
    """A step whose backward is `compute`, for each gradient. All ranks give the same ones."""
    reducer = GradientReducer(client, grads, compress=compress)

    def step() -> Gradients:
        step = reducer.step()
        for name, grad in reversed(grads.items()):
            compute(grad)
            step.add(name, grad)
        return step.finish().wait()

    def check() -> bool:
        means, largest = step(), max(float(grad.max()) for grad in grads.values())
        allowed = largest / 100 if compress else 0
        return all(np.abs(means[name] - grad).max() <= allowed for name, grad in grads.items())

    return Contender(repeating(step), check)


def buckets(client: collective.Client, rounds: int) -> Figures:
    """The reducer against one all-reduce of as many bytes, and the most that a step allocates."""
    grads = resnet50()
    x = np.empty(sum(grad.size for grad in grads.values()), np.float32)
    flat = summing(lambda: client.all_reduce(x, out=x).wait(), [x], client.world_size)
    reducer = _stepping(client, grads)
    figures = race(client, {"reducer": reducer, "flat": flat}, rounds)
    tracemalloc.start()
    reducer.repeat(3)
    return figures | {"allocated": tracemalloc.get_traced_memory()[1]}


def overlap(client: collective.Client, rounds: int) -> Figures:
    """Backward is busy, for each gradient in proportion to its size, as long as the link is."""
    grads = resnet50()
    link = _stepping(client, grads)
    seconds = race(client, {"link": link}, 1)["link"] / sum(g.size for g in grads.values())
    matrix = np.ones((96, 96), np.float32)
    start = time.thread_time()
    for _ in range(2000):
        matrix @ matrix
    product = (time.thread_time() - start) / 2000

    def compute(grad: np.ndarray) -> None:
        for _ in range(math.ceil(grad.size * seconds / product)):
            matrix @ matrix

    backward = Contender(repeating(lambda: list(map(compute, grads.values()))), lambda: True)
    contenders = {"link": link, "backward": backward, "both": _stepping(client, grads, compute)}
    return race(client, contenders, rounds)


def compression(client: collective.Client, rounds: int) -> Figures:
    grads = resnet50()
    x = np.concatenate([grad.ravel() for grad in grads.values()])
    out = np.empty_like(x)

    def call(compress: str | None) -> Contender:
        def once() -> np.ndarray:
            return client.all_reduce(x, "mean", out=out, compress=compress).wait()

        allowed = float(x.max()) / 100 if compress else 0
        return Contender(repeating(once), lambda: bool(np.abs(once() - x).max() <= allowed))

    contenders = {f"all_reduce {name}": call(name) for name in (None, "int8")}
    contenders |= {f"reducer {n}": _stepping(client, grads, compress=n) for n in (None, "int8")}
    return race(client, contenders, rounds)


def main(scenario: str, rounds: str) -> None:
    with collective.connect() as coordinator:
        figures = globals()[scenario](coordinator.client, int(rounds))
        if coordinator.client.is_main:
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
