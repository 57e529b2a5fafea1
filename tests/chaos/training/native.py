"""Regression with momentum in NumPy, whose gradients go through a reducer."""

import numpy as np

import collective
from collective import train

BATCH, INPUTS, OUTPUTS = 30, 64, 400
MOST_RANKS = 2


def connect(program, ranks, **options):
    collective.run(program, devices=ranks, **options)


class Model:
    """The rate is so low that no step's effect fades, and so a step too many shows at the end."""

    def __init__(self):
        shapes = {"w": (INPUTS, OUTPUTS), "b": (OUTPUTS,)}
        self.params = {name: np.zeros(shape) for name, shape in shapes.items()}
        self.velocity = {name: np.zeros(shape) for name, shape in shapes.items()}

    def state_dict(self):
        return {"params": self.params, "velocity": self.velocity}

    def load_state_dict(self, state):
        self.params, self.velocity = state["params"], state["velocity"]

    def elastic(self, client, first, last):
        things = first, self, last

        def load(states):
            for thing, state in zip(things, states, strict=True):
                thing.load_state_dict(state)

        self._elastic = elastic = train.Elastic(
            client, save=lambda: [thing.state_dict() for thing in things], load=load
        )
        self._reducer = train.GradientReducer(elastic, self.params, bucket_bytes=1)
        return elastic

    def backward(self, number, midway):
        x, y = train.shard_batch(self._elastic, _batch(number))
        gradients, step = self._gradients(x, y), self._reducer.step(weight=len(x))
        step.add("b", gradients["b"])
        midway()
        step.add("w", gradients["w"])
        self._means = step.finish().wait()

    def apply(self, midway):
        for name, mean in self._means.items():
            self.velocity[name] = 0.9 * self.velocity[name] + mean
            self.params[name] -= 1e-5 * self.velocity[name]
            midway()

    def step_alone(self, number):
        self._means = self._gradients(*_batch(number))
        self.apply(lambda: None)

    def weights(self):
        return np.concatenate([array.ravel() for array in self.params.values()])

    def _gradients(self, x, y):
        error = x @ self.params["w"] + self.params["b"] - y
        return {"w": x.T @ error / len(x), "b": error.mean(0)}


def _batch(number):
    rng = np.random.default_rng(number)
    return rng.normal(size=(BATCH, INPUTS)), rng.normal(size=(BATCH, OUTPUTS))
