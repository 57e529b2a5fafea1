"""Data-parallel training of a small network on scikit-learn's handwritten digits.

    collective run --nodes 2 --devices 2 examples/train_digits.py
    python examples/train_digits.py --devices cuda:0,cuda:1

Every rank takes the gradient of its share of a batch. An all-reduce sums the gradients, so
all ranks take the same step, and their weights stay the same to the last bit. With GPUs, the
sums are computed there; the network is so small that it stays in NumPy.
"""

import argparse

import numpy as np
from rich.progress import track
from sklearn.datasets import load_digits

import collective

EPOCHS, BATCH, HIDDEN, LEARNING_RATE = 30, 64, 128, 0.3
HELD_OUT = 360


def forward(weights, x):
    hidden = np.maximum(x @ weights["w1"] + weights["b1"], 0)
    return hidden, hidden @ weights["w2"] + weights["b2"]


def gradients(weights, x, y):
    """Of the cross-entropy, summed over the samples."""
    hidden, logits = forward(weights, x)
    error = np.exp(logits - logits.max(axis=1, keepdims=True))
    error /= error.sum(axis=1, keepdims=True)
    error[np.arange(len(y)), y] -= 1
    back = (error @ weights["w2"].T) * (hidden > 0)
    return {"w1": x.T @ back, "b1": back.sum(0), "w2": hidden.T @ error, "b2": error.sum(0)}


def on_host(array):
    """A GPU client's results are CuPy arrays."""
    return array if isinstance(array, np.ndarray) else array.get()


async def train(client, images, labels):
    rng = np.random.default_rng(0)  # the same on every rank, and so are the weights and batches
    held_out, training = np.split(rng.permutation(len(labels)), [HELD_OUT])
    shapes = {"w1": (64, HIDDEN), "b1": HIDDEN, "w2": (HIDDEN, 10), "b2": 10}
    weights = {name: rng.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}

    epochs = range(EPOCHS)
    for _ in track(epochs, f"Training on {client.world_size} ranks") if client.is_main else epochs:
        for batch in np.array_split(rng.permutation(training), len(training) // BATCH):
            mine = batch[client.rank :: client.world_size]
            total = await client.all_reduce(gradients(weights, images[mine], labels[mine]))
            for name in weights:
                weights[name] -= LEARNING_RATE / len(batch) * on_host(total[name])

    everyones = await client.all_gather(np.concatenate([w.ravel() for w in weights.values()]))
    if len({row.tobytes() for row in on_host(everyones)}) != 1:
        raise SystemExit("The ranks hold different weights.")
    if client.is_main:
        _, logits = forward(weights, images[held_out])
        print(f"Held-out accuracy: {np.mean(logits.argmax(axis=1) == labels[held_out]):.1%}")
        print(f"All {client.world_size} ranks hold identical weights, bit for bit.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__.partition("\n")[0], argument_default=argparse.SUPPRESS
    )
    parser.add_argument("--devices", help="a count of CPU clients, cuda, or cuda:0,cuda:1")
    options = vars(parser.parse_args())
    images, labels = load_digits(return_X_y=True)
    collective.run(train, (images / 16).astype(np.float32), labels, **options)
