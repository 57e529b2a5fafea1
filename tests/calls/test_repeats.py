"""A call like an earlier one skips the checks that it has passed, and must behave the same."""

import contextlib
import gc
import sys
import weakref
from unittest import mock

import numpy as np
import pytest

from collective import MismatchError, UsageError
from collective.calls.call import LAUNCHED
from collective.values import inline
from tests.calls.kit import checked, exactly, in_core, needs_core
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


# Each of these makes a call whose value is a list by rank, and gives the right result.
BY_RANK = {
    "all_gather": (
        lambda c, xs, out: c.all_gather(xs[c.rank][0], ragged=True, out=out),
        lambda xs, rank: [x[0] for x in xs],
    ),
    "uneven all_gather": (
        lambda c, xs, out: c.all_gather(xs[c.rank][0][: c.rank], ragged=True, out=out),
        lambda xs, rank: [x[0][:r] for r, x in enumerate(xs)],
    ),
    "gather": (
        lambda c, xs, out: c.gather(xs[c.rank][0], ragged=True, out=out or ()),
        lambda xs, rank: None if rank else [x[0] for x in xs],
    ),
    "scatter": (
        lambda c, xs, out: c.scatter(None if c.rank else list(xs[0]), out=out),
        lambda xs, rank: xs[0][rank],
    ),
    "all_to_all": (
        lambda c, xs, out: c.all_to_all(list(xs[c.rank]), out=out),
        lambda xs, rank: [x[rank] for x in xs],
    ),
}


def blank(value):
    if isinstance(value, list):
        return list(map(blank, value))
    return None if value is None else np.zeros_like(value)


@needs_core
@pytest.mark.parametrize("width", [5, 100_003])
@pytest.mark.parametrize("method", BY_RANK)
def test_the_core_repeats_a_call_on_lists_by_rank_that_has_an_out(clients, method, width):
    call, right = BY_RANK[method]
    for seed in range(3):
        xs = fresh(seed, width)
        expected = [right(xs, rank) for rank in range(SIZE)]
        outs = list(map(blank, expected))
        with in_core() if seed else contextlib.nullcontext():
            results = [work.wait(30) for work in [call(c, xs, outs[c.rank]) for c in clients]]
        assert_same(results, expected)
        assert all(result is out for result, out in zip(results, outs, strict=True))


@pytest.mark.parametrize("method", ["gather", "all_gather"])
def test_a_ragged_gather_whose_ranks_assume_wrongly_is_still_right_or_a_mismatch(clients, method):
    def gather(xs, outs):
        return lambda c: getattr(c, method)(xs[c.rank], ragged=True, out=outs[c.rank])

    equal, uneven = [np.full(2, r) for r in range(SIZE)], [np.full(r, r) for r in range(SIZE)]
    for xs in equal, equal, uneven, uneven:
        for outs in [blank(xs) for _ in xs], [blank(xs), None, None]:
            assert_same(each(clients, gather(xs, outs))[0], xs)
    for odd in np.ones(3, int), np.ones(2, np.float64):
        outs = [blank(equal), blank(equal), blank([odd] * SIZE)]
        for _ in range(2):
            raised = errors(clients, gather([*equal[:2], odd], outs))
            assert [type(error) for error in raised] == [MismatchError] * SIZE
            assert not any(array.any() for out in outs for array in out)


@needs_core
def test_a_short_strided_input_is_copied_on_its_callers_thread(clients):
    xs = [np.arange(4.0) + rank for rank in range(SIZE)]
    for _ in range(2):
        works = [c.all_reduce(np.repeat(xs[c.rank], 2)[::2]) for c in clients[1:]]
        assert [work.state for work in works] == [LAUNCHED] * len(works)
        works.append(clients[0].all_reduce(xs[0]))
        assert_same([work.wait(30) for work in works], [sum(xs)] * SIZE)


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


@needs_core
@pytest.mark.parametrize("method", ["all_reduce", "reduce", "scan", "broadcast"])
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ([1, 2], {}),
        pytest.param([1] * 4, {"hosts": [0, 0, 1, 1]}, marks=pytest.mark.slow),
        pytest.param([1, 1], {"reproducible": True}, marks=pytest.mark.slow),
        *[
            pytest.param([1, 2, 1], {"global_strategy": strategy}, marks=pytest.mark.slow)
            for strategy in ("centralized", "tree", "ring", "halving_doubling")
        ],
    ],
    ids=str,
)
def test_a_resized_plan_gives_the_bits_of_the_exact_one(layout, options, method):
    """The last rank is on a node without the core, which plans each size anew."""
    numbers = np.random.default_rng(0).normal(size=(sum(layout), 1 << 18)).astype("f4")
    with (
        cluster(layout, without_core=[len(layout) - 1], **options) as mixed,
        cluster(layout, without_core=range(len(layout)), **options) as exact,
    ):
        resized = 0
        for most in (256, 512, 1 << 14, 1 << 15, 1 << 18):
            for size in (most - 2, most - 1, most, most // 2 + 1, 1 if most == 256 else most - 99):

                def call(client, size=size):
                    return getattr(client, method)(numbers[client.rank, :size])

                with checked() as ranks:
                    got = each(mixed, call)
                resized += 0 not in ranks
                assert exactly(got) == exactly(each(exact, call)), size
    divides = options.get("global_strategy") in ("ring", "halving_doubling")
    assert resized >= 6 or (divides and method == "all_reduce")


@needs_core
@pytest.mark.parametrize("odd", [(7,), (3, 2), (6, 1), (1, 2, 3)], ids=str)
def test_shapes_that_differ_within_a_size_class_are_a_mismatch(clients, odd):
    for size in (1, 2):
        each(clients, lambda c, size=size: c.all_reduce(np.ones(size, "i2")))
    with in_core():
        works = [c.all_reduce(np.ones((2, 3), "i2")) for c in clients[1:]]
        works.append(clients[0].all_reduce(np.ones((2, 3), "i2")))
        assert [work.wait(30).shape for work in works] == [(2, 3)] * SIZE
    raised = errors(clients, lambda c: c.all_reduce(np.ones((2, 3) if c.rank else odd, "i2")))
    assert [(type(error), error.ranks) for error in raised] == [(MismatchError, (0,))] * SIZE


@needs_core
def test_leaves_keep_their_places_whatever_the_order_of_keys_and_dtypes(clients):
    def value(rank):
        items = [("z", np.float32([1, 2])), (3, [4, 5]), ("a", (np.int8([6]), 7.0, np.float32(8)))]
        return dict(items[rank:] + items[:rank])

    def out():
        numbers = [np.zeros((), "i8"), np.zeros((), "i8")]
        last = np.zeros(1, "i1"), np.zeros(()), np.zeros((), "f4")
        return {"a": last, "z": np.zeros(2, "f4"), 3: numbers}

    for make in (lambda: None, out):
        first = each(clients, lambda c, make=make: c.all_reduce(value(c.rank), "max", out=make()))
        with in_core():
            got = each(clients, lambda c, make=make: c.all_reduce(value(c.rank), "max", out=make()))
        assert exactly(got) == exactly(first)
        assert [got[1][3], got[1]["a"], list(got[1]["z"])] == [[4, 5], (6, 7, 8), [1, 2]]


@needs_core
def test_a_repeat_takes_only_tensors_whose_memory_holds_their_elements(clients):
    torch = pytest.importorskip("torch")
    plain = torch.tensor([1 + 2j, 3 - 4j])
    each(clients, lambda c: c.all_reduce(plain))
    for x in (plain.clone().requires_grad_(), torch.nn.Parameter(plain), plain.repeat(2)[2:]):
        with in_core():
            got = each(clients, lambda c, x=x: c.all_reduce(x))
        assert exactly(got) == exactly([plain * SIZE] * SIZE)
    for x in (plain.conj(), plain._neg_view(), plain[:1].expand(2), plain.repeat(2)[::2]):
        got = each(clients, lambda c, x=x: c.all_reduce(x))
        assert exactly(got) == exactly([x * SIZE] * SIZE)
    freed = plain.repeat(2)[2:]
    freed.untyped_storage().resize_(0)
    for x in (freed, plain.to("meta"), plain.to_sparse()):
        raised = errors(clients, lambda c, x=x: c.all_reduce(x))
        assert {type(error) for error in raised} == {UsageError}


@needs_core
@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_what_a_signal_handler_raises_inside_a_hook_reaches_the_caller(clients, error):
    each(clients, lambda c: c.all_gather("a", ragged=True))
    with mock.patch.object(inline._Packer, "simplify", side_effect=error), pytest.raises(error):
        clients[0].all_gather("b", ragged=True)
    with in_core():
        assert each(clients, lambda c: c.all_gather("c", ragged=True)) == [["c"] * SIZE] * SIZE


@needs_core
@pytest.mark.parametrize("rounds", [200, pytest.param(20_000, marks=pytest.mark.slow)])
def test_repeats_keep_no_references_and_closed_clients_are_freed(rounds):
    x, name = np.ones(3), "".join(["a", " name"])
    calls = [
        lambda c: c.all_reduce(x, "mean", weight=2.5, name=name, timeout=20),
        lambda c: c.all_reduce({"x": x, "n": [1, np.float32(2)]}),
        lambda c: c.broadcast(x, out=np.empty(3)),
        lambda c: c.all_gather({"x": x}, ragged=True),
        lambda c: c.gather(x, ragged=True),
        lambda c: c.barrier(),
    ]

    def held(rounds):
        for call in calls * rounds:
            each(clients, call)
        gc.collect()
        return np.array([sys.getrefcount(x), sys.getrefcount(name), sys.getallocatedblocks()])

    with cluster([2, 1]) as clients:
        held(2)
        with in_core():
            before = held(2)
            # A leak in any one kind of call takes a block for each round and rank.
            assert np.all(held(rounds) - before < [3, 3, 2 * rounds])
        queues = [weakref.ref(client._queue) for client in clients]
    clients.clear()
    gc.collect()
    assert [queue() for queue in queues] == [None] * 3
