"""DiLoCo on scikit-learn's handwritten digits: the ranks talk once in 20 steps, and never wait.

    collective run --nodes 2 examples/diloco.py

Each rank trains on its own share of the data. The means of two fragments travel in turn, each
during the next 5 steps.
"""

import numpy as np
from sklearn.datasets import load_digits
from train_digits import HELD_OUT, HIDDEN, LEARNING_RATE, Array, Labels, Weights, backward, forward

import collective
from collective import train

STEPS, BATCH = 600, 32


def fit(client: collective.Client, images: Array, labels: Labels) -> None:
    rng = np.random.default_rng(0)  # All ranks must begin with the same weights.
    held_out, training = np.split(rng.permutation(len(labels)), [HELD_OUT])
    shapes = {"w1": (64, HIDDEN), "b1": (HIDDEN,), "w2": (HIDDEN, 10), "b2": (10,)}
    weights = {name: rng.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}
    diloco = train.DiLoCo(client, weights, sync_every=20, fragments=2, delay=5)

    own = train.shard_batch(client, training)
    rng = np.random.default_rng(train.rank_seed(client, 0))
    for _ in range(STEPS):
        batch, gradients = rng.choice(own, BATCH), Weights()
        backward(weights, images[batch], labels[batch], gradients.__setitem__)
        for name, gradient in gradients.items():
            weights[name] -= LEARNING_RATE * gradient
        diloco.step().wait()

    # The outer weights are the model that the ranks have in common.
    guesses = forward(diloco.state_dict()["outer"], images[held_out])[1].argmax(axis=1)
    train.print_main(client, f"Held-out accuracy: {np.mean(guesses == labels[held_out]):.1%}")


if __name__ == "__main__":
    images, labels = load_digits(return_X_y=True)
    collective.run(fit, (images / 16).astype(np.float32), labels)
