"""Mismatches, bad arguments and limits: each is named, changes nothing, and keeps the order."""

import functools
import inspect
import pickle
import re

import numpy as np
import pytest

from collective import MismatchError, UsageError
from tests.jobs import cluster, each, errors

X = np.arange(6, dtype=np.float32)
LAYOUTS = {"one node": ([3], {}), "shm": ([1] * 3, {}), "python": ([2, 1], {"without_core": [1]})}


@pytest.fixture(scope="module", params=LAYOUTS)
def clients(request):
    layout, options = LAYOUTS[request.param]
    with cluster(layout, **options) as clients:
        yield clients


def call(method, *args, **options):
    return lambda client: getattr(client, method)(*args, **options)


def nested(depth):
    return functools.reduce(lambda value, _: [value], range(depth), 1)


def assert_in_step(clients):
    assert each(clients, lambda c: c.all_reduce(c.rank)) == [sum(range(len(clients)))] * len(
        clients
    )


SUM = call("all_reduce", X)
MISMATCHES = [
    (call("all_reduce", X.reshape(2, 3)), call("all_reduce", X.reshape(3, 2)), r"shape.*\[3,2\]"),
    (SUM, call("all_reduce", X.astype("i4")), "dtype.*float32.*int32"),
    (SUM, call("all_reduce", X, "max"), "op.*sum.*max"),
    (call("all_reduce", np.ones(409_600)), call("all_reduce", np.ones(409_598)), "409598"),
    (call("all_reduce", np.ones(1)), call("all_reduce", np.ones(1 << 20)), "shape"),
    (SUM, call("broadcast", X), "collective.*all_reduce.*broadcast"),
    (SUM, call("barrier"), "collective.*barrier"),
    (call("barrier"), call("split", 0), "collective.*split"),
    (SUM, call("all_reduce", X, compress="int8"), "compress=int8"),
    (call("all_reduce", X, "mean"), call("all_reduce", X, "mean", weight=1), "weight"),
    (call("all_reduce", {"a": X}), call("all_reduce", {"b": X}), r"structure at \['a'\].*missing"),
    (call("all_reduce", [X, X]), call("all_reduce", [X, X[1:]]), r"shape at \[1\]"),
    (call("broadcast", X), call("broadcast", X, root=1), "root=0.*root=1"),
    (call("broadcast", X), call("broadcast", X[1:]), "shape"),
    (call("broadcast", X), call("broadcast", out=np.zeros(6)), "dtype.*float64"),
    (call("reduce", X), call("reduce", X, root=2), "root"),
    (call("all_gather", X), call("all_gather", X[1:]), "shape"),
    (call("all_gather", X), call("all_gather", X, ragged=True), "ragged"),
    (call("gather", X, ragged=True), call("gather", np.ones(2), ragged=True), "dtype"),
    (call("scatter", X[:3]), call("scatter", out=np.zeros(2)), "out is float64"),
    (call("reduce_scatter", X), call("reduce_scatter", X, "min"), "op"),
    (call("all_to_all", X[:3]), call("all_to_all", [X] * 3), "structure"),
]


@pytest.mark.parametrize(("usual", "odd", "words"), MISMATCHES)
def test_a_mismatch_is_told_to_every_rank_and_the_group_goes_on(clients, usual, odd, words):
    for error in errors(clients, lambda c: (odd if c.rank == 1 else usual)(c)):
        assert type(error) is MismatchError and error.ranks == (1,)
        assert re.search(words, str(error), re.DOTALL), str(error)
        assert re.search(r"\n  rank 1 .* at test_refusals.py:\d+\n", str(error))
    assert_in_step(clients)


def test_a_mismatch_gives_the_call_each_side_its_line_and_the_next_step(clients):
    line = inspect.currentframe().f_lineno + 1
    raised = errors(clients, lambda c: c.all_reduce(X.astype(f"f{4 - c.rank // 2 * 2}"), name="g"))
    assert {str(error) for error in raised} == {
        "all_reduce 'g' #1: the ranks disagree on dtype\n"
        f"  ranks 0-1  float32[6] sum  at test_refusals.py:{line}\n"
        f"  rank 2     float16[6] sum  at test_refusals.py:{line}\n"
        "No buffer was changed. Pass the same dtype on every rank."
    }


@pytest.mark.parametrize(("sizes", "ranks"), [((1, 2, 2), (0,)), ((1, 2, 3), (1, 2))])
@pytest.mark.parametrize("scale", [1, 200_000])
def test_a_mismatch_blames_the_minority_and_changes_no_buffer(clients, sizes, ranks, scale):
    xs = [np.ones(size * scale) for size in sizes]
    raised = errors(clients, lambda c: c.all_reduce(xs[c.rank], out=xs[c.rank]))
    assert [pickle.loads(pickle.dumps(error)).ranks for error in raised] == [ranks] * 3
    assert all((x == 1).all() for x in xs)


@pytest.mark.parametrize(
    ("values", "words"), [([None] * 3, "no rank"), ([1, None, 1], "ranks 0, 2")]
)
def test_a_broadcast_without_a_root_needs_exactly_one_value(clients, values, words):
    for error in errors(clients, lambda c: c.broadcast(values[c.rank], root=None)):
        assert type(error) is MismatchError and f"{words} passed a value" in str(error)


CYCLE = []
CYCLE.append(CYCLE)
BAD_COLLECTIVES = [
    (call("all_reduce", X, "median"), "op must be one of"),
    (call("all_reduce", X, ["sum"]), "op must be one of"),
    *((call("all_reduce", X > 0, op), "not defined on bool") for op in ("sum", "mean", "prod")),
    (call("all_reduce", X * 1j, "max"), "no order"),
    (call("all_reduce", X, "xor"), "bitwise"),
    *((call("all_reduce", X.astype(kind)), "dtype .* is not one of") for kind in ("O", "U3", "g")),
    (call("all_reduce", np.ma.array(X, mask=X > 2)), "lose meaning"),
    (call("all_reduce", {"a": [1, "text"]}), r"x\['a'\]\[1\]: 'text' is not a number"),
    (call("all_reduce", None), "not a number"),
    (call("all_reduce", 2**70), "not a number that fits"),
    (call("broadcast", {1, 2}), "set is not an array, and nothing is ever pickled"),
    (call("broadcast", {object(): 1}), "not plain data"),
    (call("all_reduce", X, out=np.zeros(5, "f4")), r"out is float32\[5\], but .* float32\[6\]"),
    (call("all_reduce", X.astype(int), "mean", out=np.zeros(6, int)), "result is float64"),
    (call("all_reduce", X, out=np.frombuffer(bytes(24), "f4")), "read-only"),
    (call("all_reduce", 1.0, out=2.0), "cannot be written"),
    (call("all_reduce", {"a": X}, out={"b": X.copy()}), "missing"),
    (call("all_reduce", X, weight=1), "weight goes with"),
    *((call("all_reduce", X, "mean", weight=w), "weight must") for w in (-1, np.nan, np.inf, "1")),
    (call("all_reduce", X, compress="zip"), "compress must"),
    (call("all_reduce", X, "max", compress="int8"), "compress goes with"),
    *((call("reduce", X, root=root), "root must be a rank") for root in (3, -1, 0.0, True, None)),
    (call("all_gather", [X]), "pass ragged=True"),
    (call("all_gather", X, ragged=True, out=[X.copy()]), "list of 3"),
    (call("scatter", root=1), "root must pass parts"),
    (call("scatter", [X], root=1), "length 3"),
    (call("all_to_all", X), "length 3"),
    (call("reduce_scatter", 1.0), "no axis"),
    *((call("split", color), "color must") for color in (0.5, "x" * 1025)),
    (call("split", 0, np.nan), "key must"),
    (call("barrier", name=5), "name must"),
    *((call("barrier", timeout=timeout), "timeout must") for timeout in (-1, np.nan, "5")),
    (call("all_reduce", nested(33)), "32 deep"),
    (call("broadcast", CYCLE), "32 deep"),
    (call("all_reduce", [X] * 65_537), "65,536 arrays"),
]


@pytest.mark.parametrize(("bad", "words"), BAD_COLLECTIVES)
def test_a_bad_argument_is_a_usage_error_there_and_a_mismatch_elsewhere(clients, bad, words):
    raised = errors(clients, lambda c: (bad if c.rank == 1 else SUM)(c))
    assert [type(error) for error in raised] == [MismatchError, UsageError, MismatchError]
    for error in raised:
        assert error.ranks == (1,) and re.search(words, str(error)), str(error)
    assert_in_step(clients)


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (call("send", X, 3), "dst must be a rank"),
        (call("send", X, 0, tag=1.5), "tag must"),
        (call("send", print, 0), "nothing is ever pickled"),
        (lambda c: c.send(bytes(65 << 20), 0), "limit of 64 MiB"),
        (lambda c: c.send([bytes(1 << 20)] * 100_000, 0), "limit of 64 MiB"),
        (lambda c: c.send([{bytes(1 << 20): 0}] * 100, 0), "limit of 64 MiB"),
        (call("recv", -1), "src must be a rank"),
        (call("recv", out=b"x"), "cannot be written"),
        (lambda c: c.store.set(1, 1), "key must be a string"),
        (lambda c: c.store.set("k", X), "not plain data"),
        (lambda c: c.store.set("k", nested(33)), "32 deep"),
        (lambda c: c.store.add("k", 0.5), "integer"),
        (call("empty", -1), "no array of shape"),
        (call("empty", 1, object), "no array of shape"),
    ],
)
def test_a_bad_call_outside_the_order_concerns_nobody_else(clients, bad, words):
    with pytest.raises(UsageError, match=words) as info:
        bad(clients[1]).wait(30)
    assert info.value.ranks == (1,)
    assert_in_step(clients)


def test_tensors_that_are_not_plain_host_arrays_are_refused():
    torch = pytest.importorskip("torch")
    with cluster([1]) as (client,):
        for x, words in [
            (torch.eye(2).to_sparse(), "lose meaning"),
            (torch.ones(2, device="meta"), "on meta, but the client's device is the CPU"),
            (torch.ones(1).expand(3), "share memory"),
        ]:
            with pytest.raises(UsageError, match=words):
                client.all_reduce(x, out=x).wait()


def test_reproducible_refuses_compression():
    with cluster([1], reproducible=True) as (client,), pytest.raises(UsageError, match="compress"):
        client.all_reduce(X, compress="float16").wait()


def test_values_at_the_limits_are_carried():
    with cluster([1, 1]) as (a, b):
        for value in (nested(32), list(range(65_536)), bytes(64 << 20)):
            a.broadcast(value)
            assert b.broadcast().wait(60) == value


@pytest.mark.parametrize("limit", [500, pytest.param(65_536, marks=pytest.mark.slow)])
def test_one_call_too_many_is_refused_and_keeps_its_place(limit, monkeypatch):
    if limit < 65_536:
        monkeypatch.setattr("collective.calls.queue.MAX_IN_FLIGHT", limit)
    with cluster([1, 1], timeout=100) as (a, b):
        works = [a.all_reduce(X) for _ in range(limit)]
        with pytest.raises(UsageError, match=f"{limit:,} calls are in flight"):
            a.all_reduce(X).wait(0)
        works += [b.all_reduce(X) for _ in range(limit)]
        assert all(work.wait()[1] == 2 for work in works)
        with pytest.raises(MismatchError, match="rank 0 passed invalid arguments"):
            b.all_reduce(X).wait(30)
        assert_in_step([a, b])
