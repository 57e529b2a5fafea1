"""A call like an earlier one skips the checks that it has passed, and must behave the same."""

import numpy as np
import pytest

from collective import MismatchError, UsageError
from tests.jobs import cluster, each, errors
from tests.model import assert_same

SIZE = 3
CALLS = {
    "all_reduce": lambda xs, rank: sum(xs),
    "reduce": lambda xs, rank: None if rank else sum(xs),
    "broadcast": lambda xs, rank: xs[0],
    "all_gather": lambda xs, rank: np.stack(xs),
    "gather": lambda xs, rank: None if rank else np.stack(xs),
    "scatter": lambda xs, rank: xs[0][rank],
    "reduce_scatter": lambda xs, rank: sum(xs)[rank : rank + 1],
    "all_to_all": lambda xs, rank: np.stack([x[rank] for x in xs]),
}


@pytest.fixture(scope="module", params=["tcp", "shm"])
def clients(request):
    with cluster([1] * SIZE, transport=request.param) as clients:
        yield clients


def fresh(seed, width):
    return list(np.random.default_rng(seed).integers(0, 99, (SIZE, SIZE, width)).astype("f4"))


@pytest.mark.parametrize("width", [5, 100_003])
@pytest.mark.parametrize("method", CALLS)
def test_repeats_are_right_whatever_the_strides_of_the_same_shape(clients, method, width):
    for seed, layout in enumerate([np.array, np.array, np.asfortranarray, np.array]):
        xs = [layout(x) for x in fresh(seed, width)]
        expected = [CALLS[method](xs, rank) for rank in range(SIZE)]
        outs = [None if right is None else layout(np.zeros_like(right)) for right in expected]
        for out in ([None] * SIZE, outs):
            works = [getattr(c, method)(xs[c.rank], out=out[c.rank]) for c in clients]
            results = [work.wait(30) for work in works]
            assert_same(results, expected)
        assert all(result is out for result, out in zip(results, outs, strict=True))


@pytest.mark.parametrize("method", ["all_reduce", "broadcast", "all_to_all"])
@pytest.mark.parametrize("shift", [0, 1])
def test_a_repeat_notices_that_out_now_overlaps_its_input(clients, method, shift):
    width = 100_003
    for seed, overlaps in enumerate([False, False, True]):
        xs = fresh(seed, width)
        expected = [CALLS[method](xs, rank).copy() for rank in range(SIZE)]
        works = []
        for client, x in zip(clients, xs, strict=True):
            memory = np.append(x, np.float32(0))
            given = memory[:-1].reshape(x.shape)
            out = memory[shift:][: x.size].reshape(x.shape) if overlaps else np.empty_like(x)
            works.append(getattr(client, method)(given, out=out))
        assert_same([work.wait(30) for work in works], expected)


def test_repeats_that_differ_between_ranks_are_a_mismatch_and_change_nothing(clients):
    for op in ("sum", "max"):
        each(clients, lambda c, op=op: c.all_reduce(x := np.ones(4), op, out=x))
    xs = [np.full(4, rank + 1.0) for rank in range(SIZE)]
    ops = ["sum", "sum", "max"]
    raised = errors(clients, lambda c: c.all_reduce(xs[c.rank], ops[c.rank], out=xs[c.rank]))
    assert [(type(error), error.ranks) for error in raised] == [(MismatchError, (2,))] * SIZE
    assert [x[0] for x in xs] == [1, 2, 3]


def test_a_repeat_still_refuses_what_only_equals_a_valid_argument(clients):
    x, out = np.ones(4), np.ones(4)
    each(clients, lambda c: c.broadcast(x, root=1, out=np.empty(4)))
    for root in (True, 1.0):
        raised = errors(clients, lambda c, root=root: c.broadcast(x, root=root, out=out))
        assert {type(error) for error in raised} == {UsageError}
    out.flags.writeable = False
    raised = errors(clients, lambda c: c.broadcast(x, root=1, out=out))
    assert {type(error) for error in raised} == {UsageError}
