"""The versions and the items. Each says which it is, so that a copy can be judged."""

import numpy as np

from collective.channels.shards import Box

# These are the shares of the elements that a version changes, with their weights.
_SHARES = {0.0: 1, 0.03: 12, 0.3: 1, 1.0: 3}
_RESHAPES = 0.05
_ROWS, _COLUMNS = (8, 20), 64
_ITEM_BYTES = 8, 8, 8, 200, 700, 3000


class Model:
    """The job's weights, as they go on from one publication to the next, whoever makes it.

    `values` has each by its mark. In some jobs they hold text, so that no two manifests are alike.
    """

    def __init__(self, job):
        self.values, self.must_reshape = {}, False
        self._job, self._has_text = job, job.random.random() < 0.5
        self._numbers = np.random.default_rng(job.random.getrandbits(32))
        self._weights = None

    def advance(self):
        """Make the next value, and return its mark."""
        job, numbers, weights = self._job, self._numbers, self._weights
        if weights is None or self.must_reshape or job.random.random() < _RESHAPES:
            weights = numbers.random((job.random.randint(*_ROWS), _COLUMNS), np.float32)
            job.history.counts["version: of a new shape"] += 1
        else:
            weights = weights + (numbers.random(weights.shape) < job.draw(_SHARES))
        self._weights, self.must_reshape, mark = weights, False, len(self.values) + 1
        value = {"mark": np.array([mark]), "weights": weights, "tied": weights}
        self.values[mark] = value | {"text": f"mark {mark}"} if self._has_text else value
        return mark

    def copy(self, mark, rows=slice(None)):
        value = self.values[mark]
        weights = value["weights"][rows].copy()
        return value | {"mark": value["mark"].copy(), "weights": weights, "tied": weights}

    def identify(self, value):
        """Return the mark of the value that this is exactly, or None."""
        mark = int(value["mark"][0])
        original = self.values.get(mark, {})
        is_same = value.keys() == original.keys() and all(
            np.array_equal(value[key], original[key]) for key in value
        )
        return mark if is_same and np.shares_memory(value["weights"], value["tied"]) else None


class Sharded:
    """Rank `index` of `count` has some rows of the weights, which it publishes in this `turn`."""

    def __init__(self, model, mark, index, count, turn):
        self.index, self.count, self._turn, self.mesh_id = index, count, turn, 1 + index
        self.shape = model.values[mark]["weights"].shape
        self._start, end = (self.shape[0] * place // count for place in (index, index + 1))
        self.local = model.copy(mark, slice(self._start, end))

    def next_turn(self, topic):
        return self._turn

    def boxes(self, tensor):
        return [Box((self._start, 0), (0, 0), self.local["weights"].shape)]


def item(pid, serial):
    size = _ITEM_BYTES[(pid + serial * serial // 3) % len(_ITEM_BYTES)]
    return {"pid": pid, "serial": serial, "data": np.full(size, serial % 251, np.uint8)}


def identify_item(value):
    """Return the putter's pid and the item's serial, or None if no such item can have been put."""
    key = value["pid"], value["serial"]
    return key if np.array_equal(value["data"], item(*key)["data"]) else None
