"""`compress`: its error bound, non-finite values, and the reducer's error feedback."""

import ml_dtypes
import numpy as np
import pytest

from collective.train import SparseRows
from collective.train.feedback import PERIOD
from tests.jobs import cluster, each
from tests.training import reduce, reducers, same_bits

ROUNDING = {"float16": 2**-11, "bfloat16": 2**-8, "int8": 1 / 254}
JOBS = {
    "2 nodes": ([1, 1], {}),
    "5 ranks on 3 nodes": ([2, 1, 2], {"without_core": [1]}),
    "ring": ([1] * 4, {"global_strategy": "ring", "transport": "tcp"}),
    "tree over hosts": ([1] * 4, {"global_strategy": "tree", "hosts": "aabb"}),
}

compressions = pytest.mark.parametrize("compress", ROUNDING)


@pytest.fixture(scope="module", params=JOBS)
def job(request):
    layout, options = JOBS[request.param]
    with cluster(layout, **options) as clients:
        yield clients


@pytest.fixture(scope="module")
def trio():
    with cluster([1, 2]) as clients:
        yield clients


def bound(inputs, compress, nodes):
    """Return the bound on a sum's error, as docs/training.md states it."""
    magnitude = np.abs(np.array(inputs, np.float64)).sum(0)
    if compress == "int8":
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(magnitude, 255), 511)
        magnitude = windows.max(1)
    relative = (1 + ROUNDING[compress]) ** nodes - 1
    return relative * magnitude + (nodes * len(inputs) * 2**-25 if compress == "float16" else 0)


@compressions
@pytest.mark.parametrize("size", [1, 700, 70_001])
def test_all_ranks_get_the_same_bits_within_the_bound(job, compress, size):
    rng = np.random.default_rng(size)
    scales = 10 ** np.linspace(2, -9, size)
    inputs = [(rng.uniform(-0.3, 1, size) * scales).astype(np.float32) for _ in job]
    exact, allowed = np.sum(inputs, 0, np.float64), bound(inputs, compress, job[0].num_nodes)
    for op, divisor in ("sum", 1), ("mean", len(job)):
        results = each(job, lambda c, op=op: c.all_reduce(inputs[c.rank], op, compress=compress))
        assert len({result.tobytes() for result in results}) == 1
        share = np.abs(results[0] - exact / divisor) / (allowed / divisor)
        assert share.max() <= 1 and (size == 1 or share.max() > 0.05)


@compressions
@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_a_non_finite_value_reaches_every_rank_and_stays_near(job, compress, bad):
    inputs = np.ones((len(job), 2000), np.float32)
    places = np.linspace(0, 600, len(job), dtype=int)
    inputs[range(len(job)), places] = bad
    for result in each(job, lambda c: c.all_reduce(inputs[c.rank], compress=compress)):
        np.testing.assert_equal(result[places], np.nan if compress == "int8" else bad)
        assert np.isfinite(result[600 + 256 :]).all()


def test_one_node_compresses_nothing():
    x = np.random.default_rng(0).normal(size=999).astype(np.float32)
    with cluster([2]) as clients:
        (result, _) = reduce(reducers(clients, {"w": x}, compress="int8"), [{"w": x}] * 2)
        np.testing.assert_array_equal(result["w"], x)


def drowned(rank, dtype=np.float32):
    """Small steady values that int8 rounds to 0 beside the large ones, and that differ by rank."""
    x = np.linspace(0.001, 0.003, 600) * (1 + rank / 9)
    x[::100] = 1 + rank
    return x.astype(dtype)


@pytest.mark.parametrize(
    ("compress", "dtype", "weights"),
    [
        ("int8", np.float32, [1, 1, 1]),
        ("int8", np.float64, [1, 2, 5]),
        ("int8", ml_dtypes.bfloat16, [1, 2, 5]),
        ("bfloat16", np.float32, [1, 2, 0]),
    ],
)
def test_with_feedback_the_error_does_not_grow_with_the_steps(trio, compress, dtype, weights):
    inputs, steps = [drowned(client.rank, dtype) for client in trio], 4 * PERIOD
    exact = np.average(np.array(inputs, np.float64), 0, weights)
    grads = [{"a": x[:250], "b": x[250:]} for x in inputs]
    group = reducers(trio, grads[0], compress=compress)
    errors, total = [], 0
    for _ in range(steps):
        result = same_bits(reduce(group, grads, weights))
        total += np.concatenate([result["a"], result["b"]]).astype(np.float64) - exact
        errors.append(np.abs(total).mean())
    plain = each(
        trio,
        lambda c: c.all_reduce(inputs[c.rank], "mean", weight=weights[c.rank], compress=compress),
    )
    without = steps * np.abs(plain[0].astype(np.float64) - exact).mean()
    assert errors[-1] < 1.1 * errors[PERIOD - 1] and errors[-1] < without / 6
    if compress == "int8":
        assert plain[0][1] == 0 and abs(total[1]) < exact[1] * PERIOD


@compressions
@pytest.mark.parametrize("culprit", ["near", "far", "table"])
def test_a_non_finite_step_is_visible_and_leaves_nothing_behind(trio, compress, culprit):
    def grads(rank, scale=1):
        dense = {name: drowned(rank) * scale for name in ("near", "far")}
        return dense | {"table": SparseRows([0], np.ones(1, np.float32))}

    params = dict.fromkeys(["table", "near", "far"], drowned(0))
    group = reducers(trio, params, bucket_bytes=1, sparse=["table"], compress=compress)
    overflowed = [grads(rank, 1e4) for rank in range(3)]
    spot = overflowed[1][culprit]
    (spot.values if culprit == "table" else spot)[0] = np.inf
    for result in reduce(group, overflowed):
        assert not np.isfinite(result["table"].values if culprit == "table" else result[culprit])[0]
    exact = np.mean([drowned(rank) for rank in range(3)], 0)
    for _ in range(PERIOD + 1):
        result = reduce(group, [grads(rank) for rank in range(3)])[0]
        assert np.abs([result["near"] - exact, result["far"] - exact]).max() < 0.2


def test_what_is_owed_waits_for_a_step_that_has_a_result(trio):
    group = reducers(trio, {"w": drowned(0)}, compress="int8")
    grads, zeros = [{"w": drowned(rank)} for rank in range(3)], [{"w": 0 * drowned(0)}] * 3
    total = reduce(group, grads)[0]["w"].copy()
    for _ in range(PERIOD):
        assert reduce(group, [{}] * 3)[0] == {"w": None}
    assert not reduce(group, grads, [0, 0, 0])[0]["w"].any()
    for _ in range(PERIOD):
        total += reduce(group, zeros)[0]["w"]
    np.testing.assert_allclose(total, np.mean([each["w"] for each in grads], 0), atol=1e-6)
