"""Random programs of calls, on random layouts, against NumPy."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.jobs import cluster, each
from tests.model import DTYPES, STRATEGIES, assert_same, exact, ops_of, reduced, scanned

REDUCING = ["all_reduce", "reduce", "reduce_scatter", "scan"]
METHODS = [*REDUCING, "broadcast", "all_gather", "gather", "scatter", "all_to_all", "send"]
SHAPES = [(0,), (1,), (5,), (3, 0, 2), (13, 7), (40_001,), (3, 50_000)]
STEPS = st.tuples(st.sampled_from(METHODS), st.integers(0, 2**32))


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def relaid(rng, value, blank=False):
    """A copy with other strides or byte order."""
    if isinstance(value, dict):
        return {key: relaid(rng, item, blank) for key, item in value.items()}
    if isinstance(value, list):
        return [relaid(rng, item, blank) for item in value]
    if value is None:
        return None
    copy = pick(
        rng,
        [
            *[np.zeros(value.shape, value.dtype)] * 3,
            np.zeros(value.shape[::-1], value.dtype).T,
            np.zeros((*value.shape, 2), value.dtype)[::-1, ..., 1],
            np.zeros(
                value.shape,
                value.dtype.newbyteorder() if value.dtype.kind in "iufc" else value.dtype,
            ),
        ],
    )
    if not blank:
        copy[...] = value
    return copy


def native(value):
    if isinstance(value, dict):
        return {key: native(item) for key, item in value.items()}
    if isinstance(value, list):
        return [native(item) for item in value]
    return value if value is None or value.dtype.isnative else value.astype(value.dtype.name)


def step(rng, method, n):
    """Each rank's first argument, the arguments that they share, and each rank's result."""
    dtype, shape, root = pick(rng, DTYPES), pick(rng, SHAPES), int(rng.integers(n))
    op, other = pick(rng, ops_of(dtype)), rng.random() < 0.4

    def arrays(ragged=False):
        return [exact(rng, pick(rng, SHAPES) if ragged else shape, dtype) for _ in range(n)]

    def at_root(result):
        return [result if rank == root else None for rank in range(n)]

    xs = arrays(other and method in ("all_gather", "gather", "scatter", "send"))
    if method == "reduce_scatter":
        return xs, {"op": op}, np.array_split(reduced(xs, op), n)
    if method == "scan":
        return xs, {"op": op, "exclusive": other}, scanned(xs, op, other)
    if method in ("all_reduce", "reduce"):
        total = reduced(xs, op)
        if other:
            ys = [exact(rng, 300, np.dtype("i2")) for _ in range(n)]
            xs = [{"x": x, "more": [y, x]} for x, y in zip(xs, ys, strict=True)]
            total = {"x": total, "more": [reduced(ys, op), total]}
        if method == "reduce":
            return xs, {"op": op, "root": root}, at_root(total)
        return xs, {"op": op}, [total] * n
    if method == "broadcast":
        return at_root(xs[root]) if other else xs, {"root": root}, [xs[root]] * n
    if method == "all_gather":
        return xs, {"ragged": other}, [xs if other else np.stack(xs)] * n
    if method == "gather":
        return xs, {"ragged": other, "root": root}, at_root(xs if other else np.stack(xs))
    if method == "scatter":
        return at_root(xs if other else np.stack(xs)), {"root": root}, xs
    if method == "send":
        return xs, {"shift": root}, [xs[rank - root] for rank in range(n)]
    rows, join = [arrays(other) for _ in range(n)], list if other else np.stack
    return [join(row) for row in rows], {}, [join(column) for column in zip(*rows, strict=True)]


def start(rng, client, method, x, options, expected):
    x, out = relaid(rng, x), relaid(rng, expected, blank=True) if rng.random() < 0.5 else None
    fits = method in ("all_reduce", "scan") and options["op"] != "mean" and expected is not None
    if fits and rng.random() < 0.5:
        out = x
    if method == "send":
        client.send(x, (client.rank + options["shift"]) % client.world_size)
        return client.recv((client.rank - options["shift"]) % client.world_size, out=out), out
    return getattr(client, method)(x, out=out, **options), out


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.lists(STEPS, min_size=4, max_size=10))
def test_random_programs_match_numpy(seed, program):
    rng = np.random.default_rng(seed)
    layout = rng.integers(1, 3, rng.integers(1, 5)).tolist()
    with cluster(
        layout,
        without_core=[node for node in range(len(layout)) if rng.random() < 0.2],
        hosts=rng.integers(pick(rng, [1, 3]), size=len(layout)).tolist(),
        transport=pick(rng, ["auto", "tcp"]),
        local_strategy=pick(rng, STRATEGIES),
        global_strategy=pick(rng, ["auto"] * 3 + STRATEGIES),
        reproducible=rng.random() < 0.2,
    ) as world:
        keys = rng.permutation(len(world))
        shuffled = each(world, lambda c: c.split(0 if keys[c.rank] < 5 else None, keys[c.rank]))
        groups = [world, sorted(filter(None, shuffled), key=lambda client: client.rank)]
        started = []
        for method, step_seed in program:
            rng = np.random.default_rng([seed, step_seed])
            clients = pick(rng, groups)
            xs, options, results = step(rng, method, len(clients))
            for rank in rng.permutation(len(clients)):
                call = start(rng, clients[rank], method, xs[rank], options, results[rank])
                started.append((*call, results[rank]))
        for work, out, expected in started:
            got = work.wait(60)
            assert out is None or got is out
            assert_same(got if out is None else native(got), expected)
