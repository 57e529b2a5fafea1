import numpy as np
import pytest

from tests.jobs import cluster, each
from tests.model import BFLOAT16, DTYPES, FLOATS, STRATEGIES, assert_same, exact, ops_of, reduced

# Each has four ranks.
LAYOUTS = {
    "one node": ([4], {}),
    "shm": ([1, 1, 1, 1], {}),
    "python": ([1, 3], {"without_core": [0, 1]}),
    "two hosts": ([1, 2, 1], {"hosts": "aba", "without_core": [1], "global_strategy": "ring"}),
}


@pytest.fixture(scope="module", params=LAYOUTS)
def clients(request):
    layout, options = LAYOUTS[request.param]
    with cluster(layout, **options) as clients:
        yield clients


def agreed(clients, xs, *args, weights=None, **options):
    """The all-reduce of `xs`, which must have the same bits on every rank."""
    weights = weights or [None] * len(xs)
    got = each(
        clients, lambda c: c.all_reduce(xs[c.rank], *args, weight=weights[c.rank], **options)
    )
    assert len({np.asarray(result).tobytes() for result in got}) == 1
    return got[0]


def noise(ranks, size, dtype="f4"):
    return list(np.random.default_rng(size).standard_normal((ranks, size)).astype(dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_op_in_every_reducing_call(clients, dtype):
    rng = np.random.default_rng(0)
    for op in ops_of(dtype):
        xs = [exact(rng, (7, 11), dtype) for _ in clients]
        expected = reduced(xs, op)
        assert_same(agreed(clients, xs, op), expected)
        got = each(clients, lambda c, xs=xs, op=op: c.reduce(xs[c.rank], op, root=2))
        assert_same(got, [None, None, expected, None])
        got = each(clients, lambda c, xs=xs, op=op: c.reduce_scatter(xs[c.rank], op))
        assert_same(got, np.array_split(expected, 4))


@pytest.mark.parametrize("size", [1, 100_000])
@pytest.mark.parametrize(
    ("dtype", "op", "values", "expected"),
    [
        ("f2", "mean", [60000] * 4, 60000),
        ("f2", "AVG", [6e-8] * 4, 6e-8),
        ("f2", "sum", [2048, 1, 1, 0], 2050),
        (BFLOAT16, "Sum", [256, 1, 1, 0], 258),
        ("f4", "sum", [2.0**-149] * 4, 2.0**-147),
        ("f4", "min", [0.0, 0.0, -0.0, 0.0], -0.0),
        ("f8", "max", [-0.0, 0.0, -0.0, -0.0], 0.0),
        ("i1", "sum", [127, 1, 0, 0], -128),
        ("u1", "product", [16, 16, 1, 1], 0),
        ("c8", "prod", [1j, 1j, 1, 1], -1),
    ],
)
def test_corners_of_arithmetic(clients, size, dtype, op, values, expected):
    got = agreed(clients, [np.full(size, value, dtype) for value in values], op)
    assert got.tobytes() == np.full(size, expected, dtype).tobytes()


@pytest.mark.parametrize("op", ["min", "max"])
def test_nan_wins_from_any_rank(clients, op):
    for dtype in FLOATS:
        xs = np.where(np.eye(4), np.nan, np.arange(4.0)[:, None]).astype(dtype)
        assert np.isnan(agreed(clients, list(xs), op).astype("f8")).all()


def test_the_mean_of_integers_is_float64_and_does_not_overflow(clients):
    assert_same(agreed(clients, [1, 2, 1, 2], "mean"), 1.5)
    assert_same(agreed(clients, [np.full(2, 2**63 - 1)] * 4, "mean"), np.full(2, 2.0**63))


@pytest.mark.parametrize("dtype", ["f2", BFLOAT16, "f4", "f8", "c8", "i4"], ids=str)
@pytest.mark.parametrize("size", [3, 100_000])
def test_a_weighted_mean_leaves_out_weight_zero(clients, dtype, size):
    xs = [exact(np.random.default_rng(rank), size, np.dtype(dtype)) for rank in range(4)]
    expected = reduced([xs[0], xs[2], xs[2], xs[2]], "mean")
    if dtype != "i4":
        xs[1][:] = np.nan
    assert_same(agreed(clients, xs, "mean", weights=[100, 0, 300, 0.0]), expected)
    assert_same(agreed(clients, xs, "mean", weights=[0] * 4), np.zeros_like(expected))


@pytest.mark.parametrize("weight", [1e-300, 1e300])
def test_extreme_weights_neither_overflow_nor_vanish(clients, weight):
    got = agreed(clients, [np.float32(3e38)] * 4, "mean", weights=[weight] * 4)
    assert got == pytest.approx(3e38, rel=1e-6)


def test_the_same_inputs_give_the_same_bits_in_any_order_of_arrival(clients):
    xs = noise(4, 100_003)
    assert_same(agreed(clients, xs), agreed(clients[::-1], xs))


@pytest.mark.parametrize("name", LAYOUTS)
def test_reproducible_reduces_in_rank_order_whatever_the_layout_size_or_fusion(name):
    layout, options = LAYOUTS[name]
    with cluster(layout, reproducible=True, **options) as clients:
        for dtype, size in [("f4", 256), ("f4", 200_001), ("f2", 999), (BFLOAT16, 9), ("f8", 9)]:
            xs = noise(4, size, dtype)
            expected = reduced(xs, "mean")
            assert_same(agreed(clients, xs, "mean"), expected)
            got = each(clients, lambda c, xs=xs: c.reduce([1.0, xs[c.rank]], "mean", root=1))
            assert_same(got[1], [1.0, expected])
            got = each(clients, lambda c, xs=xs: c.reduce_scatter(xs[c.rank], "mean"))
            assert_same(np.concatenate(got), expected)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("layout", "options"), [([1, 1, 1], {}), ([2, 1, 2], {"hosts": "aab", "without_core": [2]})]
)
def test_compression_is_close_and_gives_every_rank_the_same_bits(layout, options, strategy):
    with cluster(layout, global_strategy=strategy, local_strategy=strategy, **options) as clients:
        ranks = len(clients)
        for compress, step in [("float16", 2**-11), ("bfloat16", 2**-8), ("int8", 1 / 254)]:
            for size, dtype, weights in [(5, "f8", range(ranks)), (70_001, "f4", None)]:
                xs = noise(ranks, size, dtype)
                got = agreed(clients, xs, "mean", compress=compress, weights=weights)
                error = np.abs(got - np.average(xs, axis=0, weights=weights)).max()
                assert got.dtype == dtype and 0 < error <= len(layout) * step * np.abs(xs).max()


@pytest.mark.parametrize("strategy", ["centralized", "tree:2", "tree:5", "ring"])
@pytest.mark.parametrize("layout", [[4], [3], [1] * 4], ids=str)
def test_few_peers_with_few_elements(layout, strategy):
    with cluster(layout, local_strategy=strategy, global_strategy=strategy) as clients:
        for op, shape in [("sum", 4), ("mean", 4), ("sum", 3), ("mean", 5), ("sum", (1, 0, 2))]:
            xs = [exact(np.random.default_rng(c.rank), shape, FLOATS[2]) for c in clients]
            assert_same(agreed(clients, xs, op), reduced(xs, op))
            got = each(clients, lambda c, xs=xs, op=op: c.reduce(xs[c.rank], op, root=1))
            assert_same(got[1], reduced(xs, op))
            got = each(clients, lambda c, xs=xs: c.broadcast(xs[c.rank], root=2))
            assert_same(got, [xs[2]] * len(xs))
        assert_same(agreed(clients, [0.5] * len(clients), "mean"), 0.5)


def test_a_ring_of_eight_cuts_lengths_that_it_does_not_divide():
    with cluster([2, 1, 3, 2], local_strategy="ring", global_strategy="ring") as clients:
        for length in range(9, 14):
            xs = [np.arange(length) * (rank + 1) for rank in range(8)]
            assert_same(agreed(clients, xs), np.arange(length) * 36)


@pytest.mark.parametrize(
    ("local", "across"), [("tree", "tree"), ("tree", "ring"), ("centralized", "centralized")]
)
def test_four_nodes_of_four_devices(local, across):
    xs = [x.reshape(4, 64, 512) for x in noise(16, 4 * 64 * 512)]
    with cluster([4] * 4, local_strategy=local, global_strategy=across) as clients:
        assert np.allclose(agreed(clients, xs, "mean"), np.mean(xs, axis=0), atol=1e-6)
