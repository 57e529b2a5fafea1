"""Random calls, each made several times, end alike in a job with the C core and in one without."""

import random

import numpy as np
import pytest

from collective.formats import dtype_of
from tests.calls.kit import checked, exactly, needs_core, outcome
from tests.jobs import cluster

pytestmark = needs_core

DTYPES = ["float32", "float64", "int64", "int32", "float16", "bfloat16", "uint8", "complex64"]
SHAPES = [(), (1,), (3,), (2, 3), (3, 2), (0,), (2, 0), (255,), (256,), (257,), (300,), (5, 100)]
KEYS = ["b", "a", "weight", "", 3, -1, 300, True, None]
METHODS = [
    *["all_reduce", "all_reduce", "weighted", "reduce", "scan", "broadcast", "broadcast"],
    *["all_gather", "gather", "ragged", "ragged", "scatter", "reduce_scatter", "all_to_all"],
]


class Maker:
    """Draws one call. Each repeat has other numbers, and now and then a rank has a quirk."""

    def __init__(self, seed, size, torch):
        self.seed, self.size, self.torch = seed, size, torch

    def arguments(self, rank, repeat):
        """Return the method and its arguments. All that the ranks share comes from `draw`."""
        draw = self.draw = random.Random(self.seed)
        self.numbers = np.random.default_rng([self.seed, rank, repeat])
        self.own = random.Random(f"{self.seed} {rank}")
        now = random.Random(f"{self.seed} at {repeat}")
        odd = repeat > 1 and now.random() < 0.4 and now.choice([rank == 0, rank > 0, True])
        self.quirk = odd and now.choice(["strided", "frozen", "dtype", "shape", "order", "overlap"])
        self.grown = repeat if draw.random() < 0.3 else 0
        method, root = draw.choice(METHODS), draw.randrange(self.size)
        op = draw.choice(["sum", "sum", "mean", "max", "prod"])
        options = {"name": draw.choice([None, "a", "b"]), "timeout": draw.choice([None, 20, 20.5])}
        if method == "ragged":
            method, options["ragged"] = (
                draw.choice(["all_gather", "gather"]),
                draw.choice([True, 1]),
            )
            self.grown = rank + repeat
            x = self.value(draw.random(), 2 * draw.randrange(2), carries=True)
            return method, x, options | ({"root": root} if method == "gather" else {})
        if method == "weighted":
            weight = float(self.numbers.choice([0, 1, 0.1, 7, 1e-320, 1e300]))
            method, op, options["weight"] = "all_reduce", "mean", weight
        if method in ("all_reduce", "reduce", "scan", "reduce_scatter"):
            options["op"] = op
        if method in ("reduce", "broadcast", "gather", "scatter"):
            options["root"] = root
        if method == "scan":
            options["exclusive"] = draw.choice([False, True, 1])
        if method == "all_reduce" and draw.random() < 0.15:
            options["compress"] = draw.choice(["float16", "int8"])
        mode, seed = draw.choice(["new", "new", "out", "in place", "only out"]), draw.random()
        if method in ("all_reduce", "reduce", "scan", "broadcast"):
            depth = draw.choice([0, 0, 1, 2])
            x = self.value(seed, depth)
            out = x if mode == "in place" else self.value(seed, depth, is_out=True)
        else:
            rows = {"all_gather": [(), (self.size,)], "gather": [(), (self.size,)]}.get(method)
            rows = rows or [(self.size,), {"scatter": (), "reduce_scatter": (1,)}.get(method)]
            x = self.array(random.Random(seed), rows[0])
            out = self.array(random.Random(seed), rows[0] if rows[1] is None else rows[1])
        if (
            self.quirk == "overlap"
            and type(x) is type(out) is np.ndarray
            and x.size == out.size > 0
        ):
            memory = np.append(x, x.flat[:1])
            x, out = memory[:-1].reshape(x.shape), memory[1:].reshape(out.shape)
        if mode == "only out" and method in ("broadcast", "scatter") and rank != root:
            x = None
        return method, x, options | {"out": None if mode == "new" else out}

    def value(self, seed, depth, *, is_out=False, carries=False):
        draw = random.Random(seed)
        if not depth or draw.random() < 0.2:
            return self.leaf(draw, carries)
        seeds = [draw.random() for _ in range(draw.randrange(5))]
        items = [self.value(each, depth - 1, is_out=is_out, carries=carries) for each in seeds]
        kind = draw.choice([dict, dict, list, tuple, "numbers"])
        if kind == "numbers":
            return [draw.choice([float, float, np.float64, int])(self.number()) for _ in items]
        if kind is not dict:
            return kind(items)
        pairs = list(zip(draw.sample(KEYS, len(items)), items, strict=True))
        turned = (is_out and draw.random() < 0.5) != (self.quirk == "order")
        return dict(pairs[::-1] if turned else pairs)

    def number(self):
        return self.numbers.uniform(0, 9)

    def leaf(self, draw, carries):
        if draw.random() < 0.65:
            return self.array(draw)
        kinds = [float, float, int, bool, np.float32, np.int64, np.float64, complex]
        return draw.choice(kinds + [str, lambda _: None] * carries)(self.number())

    def array(self, draw, rows=()):
        dtype, shape = draw.choice(DTYPES), draw.choice(SHAPES)
        tensors = draw.choice([0, 0, 0.5, 1]) if self.torch else 0
        more = self.grown + (self.quirk == "shape")
        shape = (*rows, *shape[:-1], *[n + more for n in shape[-1:]])
        dtype = "int16" if self.quirk == "dtype" else dtype
        array = np.array(self.numbers.uniform(0, 9, shape)).astype(dtype_of(dtype))
        if self.quirk == "strided" and shape:
            array = np.repeat(array, 2, -1)[..., ::2]
        if self.own.random() < tensors and dtype != "bfloat16":
            return self.torch.from_numpy(array)
        array.flags.writeable = self.quirk != "frozen"
        return array


def play(clients, maker, repeat):
    calls = [maker.arguments(client.rank, repeat) for client in clients]
    works = [
        getattr(client, method)(x, **options)
        for client, (method, x, options) in zip(clients, calls, strict=True)
    ]
    outcomes = [outcome(work) for work in works]
    left = [exactly([x, options.get("out")]) for _, x, options in calls]
    return outcomes, left, [(client.stats.calls, client.stats.bytes) for client in clients]


def compare(layout, without_core, seeds, torch=None):
    """Return the share of the calls that Python never saw."""
    unseen = 0
    with (
        cluster(layout, without_core=without_core) as fast,
        cluster(layout, without_core=range(len(layout))) as slow,
    ):
        for seed in seeds:
            maker = Maker(seed, len(fast), torch)
            for repeat in range(5):
                with checked() as ranks:
                    got = play(fast, maker, repeat)
                unseen += len(fast) - len(set(ranks))
                assert got == play(slow, maker, repeat), (seed, repeat, maker.arguments(0, repeat))
    return unseen / (5 * len(seeds) * len(fast))


JOBS = [([1, 1, 1], ()), ([2, 1], ()), ([3], ()), ([2, 1, 1], (1,))]


@pytest.mark.parametrize(("layout", "without_core"), JOBS, ids=str)
def test_repeats_end_as_they_do_in_python(layout, without_core):
    first = 100 * JOBS.index((layout, without_core))
    assert compare(layout, without_core, range(first, first + 12)) > 0.15


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "without_core"), [*JOBS, ([1], ()), ([1] * 5, ())], ids=str)
def test_many_repeats_with_tensors_end_as_they_do_in_python(layout, without_core):
    torch = pytest.importorskip("torch")
    first = 1000 * len(layout) + 500 * layout[0]
    assert compare(layout, without_core, range(first, first + 200), torch) > 0.15
