"""`collective.train` apart from the reducer and `sync_state`."""

import asyncio
import threading
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_equal

import collective
from collective import CollectiveError, UsageError, train
from collective.train import GradientAccumulator, SparseRows
from tests.jobs import cluster, each
from tests.processes import PROMPT, blamed, outcome

A = [np.zeros(50, np.float32), np.zeros(25)] * 3
Pair = namedtuple("Pair", "x y")


def floats(*sizes):
    return [np.zeros(size, np.float32) for size in sizes]


def ranks(count):
    return [SimpleNamespace(rank=rank, world_size=count) for rank in range(count)]


def run(main, devices=3):
    return collective.run(main, devices=devices, environ=False, timeout=30)


@pytest.fixture(scope="module")
def trio():
    with cluster([2, 1]) as clients:
        yield clients


@pytest.mark.parametrize(
    ("arrays", "limits", "options", "buckets"),
    [
        (floats(100, 200, 100, 50), [400], {}, [[0], [1], [2], [3]]),
        (A, [400], {}, [[0, 2], [1, 3], [4], [5]]),
        (floats(100, 100, 100, 100), [400, 800], {}, [[0], [1, 2], [3]]),
        (A, [200, 400], {}, [[0], [1], [2, 4], [3, 5]]),
        (A, 10000, {}, [[0, 2, 4], [1, 3, 5]]),
        (A, [400], {"sparse": [0, 5]}, [[0], [1, 3], [2, 4], [5]]),
        (floats(50, 200, 100, 50), [400], {"indices": [3, 0, 1, 2]}, [[3, 0], [1], [2]]),
        (floats(50, 200, 100), [400], {"indices": [2, 0, 1], "sparse": [0]}, [[0], [2, 1]]),
        ([], [400], {}, []),
        (A, [0], {}, [[0], [1], [2], [3], [4], [5]]),
        (floats(0, 0, 1), 0, {}, [[0], [1], [2]]),
        (floats(1, 1, 1), [0, 400], {}, [[0], [1, 2]]),
    ],
)
def test_buckets_follow_the_rule(arrays, limits, options, buckets):
    assert train.assign_buckets(arrays, limits, **options) == buckets


@pytest.mark.parametrize("total", [0, 1, 5, 64, 101])
@pytest.mark.parametrize("seed", [None, 0, -(1 << 70)])
def test_every_index_goes_to_one_rank_and_the_remainder_to_the_low_ones(total, seed):
    shards = [train.shard_indices(client, total, seed=seed) for client in ranks(4)]
    assert sorted(np.concatenate(shards)) == list(range(total))
    assert list(map(len, shards)) == list(map(len, np.array_split(range(total), 4)))
    assert {shard.dtype for shard in shards} == {np.dtype(np.int64)}


def test_each_seed_and_epoch_has_a_shuffle_of_its_own():
    def shuffle(seed, epoch):
        return tuple(train.shard_indices(ranks(2)[0], 100, seed=seed, epoch=epoch))

    assert len({shuffle(seed, epoch) for seed in range(4) for epoch in range(4)}) == 16
    assert shuffle(1, 2) == shuffle(np.int8(1), 2) and shuffle(None, 3) == tuple(range(50))


def test_seeds_do_not_collide_and_fit_the_generators():
    seeds = {train.rank_seed(client, base) for client in ranks(64) for base in range(-8, 56)}
    assert len(seeds) == 64 * 64 and all(type(s) is int and 0 <= s < 1 << 63 for s in seeds)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_a_batch_is_cut_into_views_and_keeps_its_form(axis):
    x = np.arange(25).reshape(5, 5)
    for client, part in zip(ranks(7), np.array_split(x, 7, axis), strict=True):
        shard = train.shard_batch(client, {"p": Pair(x, [-x]), "s": "s", "n": np.int8(3)}, axis)
        assert_equal(shard, {"p": (part, [-part]), "s": "s", "n": 3})
        assert shard["p"].x.base is x.base


@pytest.mark.parametrize(
    "column",
    [
        ["a", "b", "c", "d"],
        ("a", "b", "c", "d"),
        (b"a", b"b", b"c", b"d"),
        [0.5, None, np.int8(2), "d"],
        [[1], [2, 3, 4, 5], [], [6]],
        [{"id": n, "box": [0, 1, 2, 3]} for n in range(4)],
        [("question", str(n)) for n in range(4)],
    ],
)
@pytest.mark.parametrize("size", [2, 3, 5])
def test_a_column_is_cut_with_the_arrays(column, size):
    for client in ranks(size):
        shard = train.shard_batch(client, {"in": [{"column": column}], "label": np.arange(4)})
        assert shard["in"] == [{"column": type(column)(column[row] for row in shard["label"])}]


@pytest.mark.parametrize(
    "constant", [(0.485, 0.456, 0.406), "abc", ["a", "b"], (3, "a", None), dict.fromkeys("abc")]
)
def test_a_constant_is_passed_on_whole_even_if_it_is_as_long_as_the_batch(constant):
    for client in ranks(2):
        assert train.shard_batch(client, {"x": np.arange(3), "c": constant})["c"] == constant


def test_a_list_of_arrays_or_a_named_tuple_is_no_column():
    x = np.arange(2)
    shard = train.shard_batch(ranks(2)[1], [[x, {"y": -x}], Pair("a", "b")])
    assert_equal(shard, [[[1], {"y": [-1]}], ("a", "b")])


@pytest.mark.parametrize("rows", [2, 4])
def test_a_shard_of_torchs_batch_is_the_batch_of_its_samples(rows):
    torch = pytest.importorskip("torch", reason="needs the torch extra")
    collate = torch.utils.data.default_collate
    samples = [(n, f"t{n}", {"name": f"n{n}", "pair": [f"q{n}", f"a{n}"]}) for n in range(rows)]
    shard, expected = (
        train.shard_batch(ranks(2)[1], collate(samples)),
        collate(samples[rows // 2 :]),
    )
    assert shard[0].tolist() == expected[0].tolist() and shard[1:] == expected[1:]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda c: train.assign_buckets(A, []), "at least one"),
        (lambda c: train.assign_buckets(A, [-1]), "0 or more"),
        (lambda c: train.assign_buckets([3], 1), r"arrays\[0\] is a int"),
        (lambda c: train.assign_buckets(A, 1, indices=[0] * 6), "6 different labels"),
        (lambda c: train.assign_buckets(A, 1, sparse=[6]), "no array's label"),
        (lambda c: train.shard_indices(c, -1), "total must be 0 or more"),
        (lambda c: train.shard_indices(c, 5, seed=0.5), "seed must be an integer"),
        (lambda c: train.shard_batch(c, A), r"batch\[0\] has 50 but batch\[1\] has 25"),
        (lambda c: train.shard_batch(c, A, 1), "has no axis 1"),
        (lambda c: train.shard_batch(c, [1, 2, 3]), "holds no array"),
        (lambda c: train.rank_seed(c, None), "base must be an integer"),
        (lambda c: train.lockstep(c, 3), "not iterable"),
        (lambda c: next(train.lockstep(c, count_up(1))), "async for"),
        (lambda c: GradientAccumulator(0), "steps must be 1 or more"),
        (lambda c: GradientAccumulator(1).finish(), "nothing has been added"),
    ],
)
def test_bad_arguments_are_refused(call, words):
    with pytest.raises(UsageError, match=words):
        call(ranks(2)[0])


async def count_up(count):
    for number in range(count):
        yield number


def test_lockstep_gives_none_until_every_rank_has_run_out():
    def blocking(client):
        return [
            (b, client.all_reduce(1).wait()) for b in train.lockstep(client, range(client.rank))
        ]

    async def asynchronous(client):
        batches = count_up(2) if client.rank == 2 else range(client.rank)
        return [(b, await client.all_reduce(1)) async for b in train.lockstep(client, batches)]

    expected = [[(b, 3) for b in row] for row in ([None, None], [0, None], [0, 1])]
    assert run(blocking) == run(asynchronous) == expected
    assert run(lambda client: list(train.lockstep(client, []))) == [[]] * 3


async def test_a_cancelled_round_of_lockstep_loses_no_batch(trio):
    first, *others = [train.lockstep(client, "ab") for client in trio]
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(first), 0.01)
    for batch in "ab":
        assert await asyncio.gather(*map(anext, [first, *others])) == [batch] * 3


def test_on_main_waits_for_all_runs_once_and_then_releases_all(trio):
    entered, leave = threading.Event(), threading.Event()

    def checkpoint():
        assert len(works) >= 2 and not entered.is_set()
        entered.set()
        return leave.wait(PROMPT) and "saved"

    works = [train.on_main(client, checkpoint) for client in trio[:2]]
    assert each(trio, lambda client: client.all_reduce(1)) and not entered.is_set()
    works.append(train.on_main(trio[2], checkpoint))
    assert entered.wait(PROMPT)
    # The function holds up nothing else.
    assert each(trio, lambda client: train.sync_state(client, 0, 0))
    assert not any(work.done() for work in works)
    leave.set()
    assert list(map(outcome, works)) == ["saved", None, None]


@pytest.mark.parametrize(
    ("fn", "kind"), [(lambda: 1 / 0, ZeroDivisionError), (exit, SystemExit), (5, UsageError)]
)
def test_a_failure_on_main_reaches_every_rank_and_the_group_goes_on(trio, fn, kind):
    main, *others = [train.on_main(client, fn) for client in trio]
    with pytest.raises(kind):
        main.wait(PROMPT)
    assert blamed(list(map(outcome, others)), CollectiveError, kind.__name__) == [(0,)] * 2
    assert each(trio, lambda client: train.on_main(client, int)) == [0, None, None]


def test_an_async_fn_runs_on_the_callers_loop_or_else_on_its_own():
    async def loop():
        return asyncio.get_running_loop()

    async def main(client):
        return await train.on_main(client, loop) is await loop()

    assert run(main) == [True, False, False]
    assert run(lambda client: train.on_main(client, loop).wait(), 1)[0].is_closed()


def test_only_rank_0_prints(trio, capsys):
    for client in trio:
        train.print_main(client, client.rank, "x", sep="-")
    assert capsys.readouterr().out == "0-x\n"


def test_the_accumulator_gives_the_mean_of_what_was_added_and_resets():
    accumulator, x = GradientAccumulator(3), np.arange(6.0).reshape(2, 3)
    for _ in range(2):
        given = x.copy()
        accumulator.add({"a": Pair(given.T, None), "n": 1, "t": SparseRows([4, 1, 4], np.ones(3))})
        given[:] = -1
        accumulator.add(
            {"a": Pair(3 * x.T, None), "n": 2, "late": x, "t": SparseRows([1], x[1, :1])}
        )
        assert not accumulator.ready
        mean = accumulator.finish()
        assert_equal(mean, {"a": (2 * x.T, None), "n": 1.5, "t": ([1, 4], [2, 1]), "late": x / 2})
        assert type(mean["a"]) is Pair and type(mean["t"]) is SparseRows
    for _ in range(3):
        accumulator.add(np.full(2, 60000, np.float16))
    assert accumulator.ready
    assert accumulator.finish().tobytes() == np.full(2, 60000, np.float16).tobytes()
    accumulator.add(x)
    accumulator.reset()
    accumulator.add([x])
    assert_equal(accumulator.finish(), [x])


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ([np.ones(1)], r"grads\['b'\]\[0\] is float64\[1\], but was float64\[2\]"),
        ([np.ones(2, np.float32)], "is float32"),
        ([np.ones(2)] * 2, "a list of 2, but was a list of 1"),
        ([SparseRows([0, 1], np.ones(2))], "is rows of"),
        (["text"], r"grads\['b'\]\[0\]: a str is not an array"),
        ([np.ones(2, bool)], "bool has no mean"),
    ],
)
def test_a_refused_gradient_adds_nothing(bad, words):
    accumulator, good = GradientAccumulator(2), {"a": np.ones(2), "b": [np.ones(2)]}
    accumulator.add(good)
    with pytest.raises(UsageError, match=words):
        accumulator.add({"a": np.full(2, 9.0), "b": bad})
    assert_equal(accumulator.finish(), good)


def test_torch_tensors_are_bucketed_sharded_and_accumulated():
    torch = pytest.importorskip("torch", reason="needs the torch extra")
    x = torch.arange(4, dtype=torch.bfloat16, requires_grad=True)
    assert train.assign_buckets([x, x.float(), A[0], x], 1000) == [[0, 3], [1, 2]]
    accumulator = GradientAccumulator(2)
    for client in ranks(2):
        accumulator.add([train.shard_batch(client, x)])
    torch.testing.assert_close(accumulator.finish(), [x.detach()[1:3]], rtol=0, atol=0)
