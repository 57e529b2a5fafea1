"""Data-parallel training of a small network on scikit-learn's handwritten digits.

    collective run --nodes 2 --devices 2 examples/train_digits.py
    python examples/train_digits.py --devices cuda:0,cuda:1

Every rank takes the gradient of its share of a batch, and all step along the mean, so their weights
stay equal to the last bit. GPUs compute only that mean; the small network stays in NumPy.
"""

import argparse
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from rich.progress import track
from sklearn.datasets import load_digits

import collective
from collective.annotations import Compression
from collective.train import GradientReducer, print_main, shard_batch

EPOCHS, BATCH, HIDDEN, LEARNING_RATE, HELD_OUT = 30, 64, 128, 0.3, 360

Array = NDArray[np.float32]
Labels = NDArray[np.int64]
Weights = dict[str, Array]


def forward(weights: Weights, x: Array) -> tuple[Array, Array]:
    hidden = np.maximum(x @ weights["w1"] + weights["b1"], 0)
    return hidden, hidden @ weights["w2"] + weights["b2"]


def backward(weights: Weights, x: Array, y: Labels, add: Callable[[str, Array], None]) -> None:
    """Gives `add` each gradient of the mean cross-entropy, as soon as it is known."""
    hidden, logits = forward(weights, x)
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    error: Array = odds / odds.sum(axis=1, keepdims=True) - np.eye(10, dtype=np.float32)[y]
    error /= len(y)
    back = (error @ weights["w2"].T) * (hidden > 0)
    for layer, inputs, errors in ("2", hidden, error), ("1", x, back):
        add("b" + layer, errors.sum(0))
        add("w" + layer, inputs.T @ errors)


async def train(
    client: collective.Client, images: Array, labels: Labels, compress: Compression | None
) -> None:
    rng = np.random.default_rng(0)  # the same on every rank, and so are the weights and batches
    held_out, training = np.split(rng.permutation(len(labels)), [HELD_OUT])
    shapes = {"w1": (64, HIDDEN), "b1": (HIDDEN,), "w2": (HIDDEN, 10), "b2": (10,)}
    weights = {name: rng.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}
    reducer = GradientReducer(client, weights, compress=compress)

    epochs = range(EPOCHS)
    for _ in track(epochs, f"Training on {client.world_size} ranks") if client.is_main else epochs:
        for batch in np.array_split(rng.permutation(training), len(training) // BATCH):
            x, y = shard_batch(client, (images[batch], labels[batch]))
            step = reducer.step(weight=len(y))
            backward(weights, x, y, step.add)
            for name, gradient in (await step.finish()).items():
                weights[name] -= LEARNING_RATE * gradient

    everyones = await client.all_gather(b"".join(map(bytes, weights.values())), ragged=True)
    if len(set(everyones)) != 1:
        raise SystemExit("The ranks hold different weights.")
    guesses = forward(weights, images[held_out])[1].argmax(axis=1)
    print_main(client, f"Held-out accuracy: {np.mean(guesses == labels[held_out]):.1%}")
    print_main(client, f"All {client.world_size} ranks hold identical weights, bit for bit.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--devices", help="a count of CPU clients, cuda, or cuda:0,cuda:1")
    parser.add_argument("--compress", choices=["float16", "bfloat16", "int8"], help="between nodes")
    options = parser.parse_args()
    images, labels = load_digits(return_X_y=True)
    devices = {"devices": options.devices} if options.devices else {}
    collective.run(train, (images / 16).astype(np.float32), labels, options.compress, **devices)
