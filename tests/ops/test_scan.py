"""scan, against the left-to-right reduction in NumPy."""

import functools

import numpy as np
import pytest

from collective import MismatchError, UsageError
from tests.jobs import cluster, each, errors
from tests.model import DTYPES, FLOATS, assert_same, exact, ops_of, scanned

# Each has five ranks.
LAYOUTS = {
    "one node": ([5], {}),
    "shm": ([1] * 5, {}),
    "python": ([2, 3], {"without_core": [0, 1]}),
    "two hosts": ([1, 3, 1], {"hosts": "aba", "without_core": [2], "global_strategy": "tree:2"}),
}
both_kinds = pytest.mark.parametrize("exclusive", [False, True], ids=["inclusive", "exclusive"])


@pytest.fixture(scope="module", params=LAYOUTS)
def clients(request):
    layout, options = LAYOUTS[request.param]
    with cluster(layout, **options) as clients:
        yield clients


def scan(clients, xs, op="sum", outs=None, **options):
    outs = outs or [None] * len(xs)
    return each(clients, lambda c: c.scan(xs[c.rank], op, out=outs[c.rank], **options))


@functools.lru_cache(maxsize=8)
def _noise(size, dtype, ranks):
    return np.random.default_rng(size).standard_normal((ranks, size)).astype(dtype)


def noise(size, dtype, ranks=5):
    return list(_noise(size, dtype, ranks).copy())


def bits(arrays):
    return [None if array is None else (array.dtype, array.tobytes()) for array in arrays]


@both_kinds
def test_every_op_and_dtype(clients, exclusive):
    rng = np.random.default_rng(0)
    for dtype in DTYPES:
        for op in ops_of(dtype):
            xs = [exact(rng, (7, 11), dtype) for _ in clients]
            assert_same(scan(clients, xs, op, exclusive=exclusive), scanned(xs, op, exclusive))


@both_kinds
@pytest.mark.parametrize("op", ["sum", "mean"])
def test_the_bits_are_those_of_the_left_to_right_reduction_in_place_too(clients, op, exclusive):
    for dtype in FLOATS:
        for size in (1000, 700_001):
            xs = noise(size, dtype)
            expected, untouched = scanned(xs, op, exclusive), xs[0].copy()
            assert bits(scan(clients, xs, op, exclusive=exclusive)) == bits(expected)
            got = scan(clients, xs, op, xs, exclusive=exclusive)
            assert bits(got) == bits(expected) and bits(xs[:1]) == bits([untouched])
            assert all(result is x for result, x in zip(got[1:], xs[1:], strict=True))


def test_halves_are_accumulated_in_float32_and_rounded_once(clients):
    xs = [np.float16(value) for value in (2048, 1, 1, 60000, 60000)]
    assert scan(clients, xs) == [2048, 2048, 2050, np.float16(62050), np.inf]
    assert scan(clients, xs, "mean")[-1] == np.float16(122050 / 5)


@both_kinds
def test_nested_values_keep_their_structure_and_kinds(clients, exclusive):
    def value(number, x):
        return {"count": number, "parts": (np.full(3, x, np.float32), [np.empty((2, 0))])}

    got = scan(clients, [value(2 * r, r) for r in range(5)], "mean", exclusive=exclusive)
    means = [value(float(r), r / 2) for r in range(5)]
    assert_same(got, [None, *means[:-1]] if exclusive else means)


def test_rank_0_of_an_exclusive_scan_keeps_its_out_however_often_it_is_repeated(clients):
    for _ in range(3):
        xs, outs = [np.ones(4) for _ in clients], [np.full(4, -1.0) for _ in clients]
        assert scan(clients, xs, "sum", outs, exclusive=True)[0] is None
        assert [out[0] for out in outs] == [-1, 1, 2, 3, 4]
        assert_same(scan(clients, xs, exclusive=True), [None, *outs[1:]])
        assert [total[0] for total in scan(clients, xs)] == [1, 2, 3, 4, 5]


@both_kinds
def test_a_group_that_is_reordered_scans_in_its_own_order(clients, exclusive):
    group = each(clients, lambda c: c.split(0, [2, 0, 4, 1, 3][c.rank]))
    group, xs = sorted(group, key=lambda client: client.rank), noise(300_000, "f4")
    expected = bits(scanned(xs, "sum", exclusive))
    assert bits(scan(group, xs, "sum", xs, exclusive=exclusive, name="named")) == expected


@pytest.mark.parametrize("layout", [[1], [2], [1, 1]], ids=str)
@both_kinds
def test_the_smallest_groups(layout, exclusive):
    with cluster(layout) as clients:
        xs = [np.arange(3) + client.rank for client in clients]
        for op in ("mean", "max"):
            assert_same(scan(clients, xs, op, exclusive=exclusive), scanned(xs, op, exclusive))


@pytest.mark.parametrize(
    ("what", "odd"),
    [
        ("op", lambda c, x: c.scan(x, "max", out=x)),
        ("shape", lambda c, x: c.scan(x[:2], out=x[:2])),
        ("dtype", lambda c, x: c.scan(x.astype("f4"))),
        ("exclusive", lambda c, x: c.scan(x, exclusive=True, out=x)),
        ("the collective", lambda c, x: c.all_reduce(x, out=x)),
    ],
)
def test_a_mismatch_names_the_odd_rank_and_changes_nothing(clients, what, odd):
    xs = [np.ones(3) for _ in clients]
    raised = errors(
        clients, lambda c: odd(c, xs[3]) if c.rank == 3 else c.scan(xs[c.rank], out=xs[c.rank])
    )
    for error in raised:
        assert isinstance(error, MismatchError) and error.ranks == (3,)
        assert f"disagree on {what}" in str(error)
    assert all((x == 1).all() for x in xs) and scan(clients, [1] * 5) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("complaint", "call"),
    [
        ("op must be one of", lambda c: c.scan(1, "total")),
        ("sum is not defined on bool", lambda c: c.scan(True)),
        ("is not a number", lambda c: c.scan({"text": "a"})),
        ("but the result is", lambda c: c.scan(np.ones(2), exclusive=True, out=np.ones(3))),
    ],
)
def test_wrong_arguments_are_usage_errors(clients, complaint, call):
    for error in errors(clients, call):
        assert isinstance(error, UsageError) and complaint in str(error)
