import array
import collections
import gc
import time
import weakref

import numpy as np
import pytest

from collective import UsageError
from collective.devices.dlpack import from_dlpack
from tests.jobs import cluster, each
from tests.model import BFLOAT16, assert_same

Point = collections.namedtuple("Point", "x y")


@pytest.fixture(scope="module", params=[[3], [1, 1, 1], [2, 1]], ids=str)
def clients(request):
    with cluster(request.param) as clients:
        yield clients


class Exported:
    """An array that offers nothing but DLPack."""

    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


@pytest.mark.parametrize(
    "x", [2, 0.5, 1j, np.float16(2), np.uint8(3), BFLOAT16.type(1), np.array(2.0), {}, [], [[], ()]]
)
def test_scalars_and_empty_containers_come_back_as_they_were(clients, x):
    total = x if isinstance(x, dict | list) else x + x + x
    total = np.array(total) if isinstance(x, np.ndarray) else total
    assert_same(each(clients, lambda c: c.all_reduce(x)), [total] * 3)
    assert_same(each(clients, lambda c: c.broadcast(x if c.is_main else None)), [x] * 3)
    assert_same(each(clients, lambda c: c.all_gather(x, ragged=True)), [[x] * 3] * 3)


def test_dicts_match_by_key_and_a_reduction_keeps_each_callers_order(clients):
    def value(rank, times):
        items = [("a", Point(times, np.arange(2.0) * times)), ((1, "k"), np.float32(2 * times))]
        return collections.OrderedDict(items[::-1]) if rank else dict(items)

    got = each(clients, lambda c: c.all_reduce(value(c.rank, 1)))
    assert_same(got, [value(rank, 3) for rank in range(3)])


def test_a_broadcast_arrives_in_the_senders_order_with_its_plain_data(clients):
    sent = {"z": np.arange(3), "a": ["é\ud800", b"\0", None, 10**30, True], 5: (0.5,)}
    own = {5: [0.0], "a": ["", "", "", "", False], "z": np.zeros(3, int)}
    assert_same(each(clients, lambda c: c.broadcast([own, sent, None][c.rank], root=1)), [sent] * 3)
    assert not own["z"].any()
    got = each(clients, lambda c: c.broadcast(sent if c.rank == 2 else None, root=None))
    assert_same(got, [sent] * 3)


def test_a_nested_value_reduces_in_place_with_its_scalars_and_tied_arrays(clients):
    xs = [{"loss": 1.0, "w": (w := np.arange(70_000.0)), "tied": w} for _ in clients]
    got = each(clients, lambda c: c.all_reduce(xs[c.rank], out=xs[c.rank]))
    for result, x in zip(got, xs, strict=True):
        assert result is x and x["loss"] == 3 and np.array_equal(x["w"], np.arange(70_000.0) * 3)


@pytest.mark.parametrize("side", [4, 400])
@pytest.mark.parametrize(
    "view", [lambda a: a[:, 0], lambda a: a[::2], lambda a: a[::-1], np.transpose]
)
def test_a_strided_view_on_one_rank_works_in_place_and_spares_its_neighbours(clients, view, side):
    whole = np.arange(side * side).reshape(side, side)
    expected = whole.copy()
    view(expected)[...] *= 3
    xs = [view(whole).copy(), view(whole), view(whole).copy()]
    # Repeating the call opens the fast path.
    for x in (xs[0].copy(), xs[0].copy()):
        each(clients, lambda c, x=x: c.all_reduce(x))
    each(clients, lambda c: c.all_reduce(xs[c.rank], out=xs[c.rank]))
    assert_same([whole, xs[0]], [expected, view(expected)])


@pytest.mark.parametrize("size", [6, 300_000])
@pytest.mark.parametrize("offset", [-1, 0, 1])
def test_an_overlapping_out_gets_the_right_answer(clients, size, offset):
    x, third = np.arange(size), size // 3
    cases = {
        "all_reduce": lambda rank: (3 * x + 3, 0),
        "broadcast": lambda rank: (x, 0),
        "reduce_scatter": lambda rank: (np.split(3 * x + 3, 3)[rank], rank * third),
        "all_gather": lambda rank: (np.stack([x, x + 1, x + 2]), -rank * size),
    }
    for method, case in [*cases.items()] * 2:
        works = []
        for client in clients:
            (expected, shift), memory = case(client.rank), np.zeros(7 * size, int)
            given = memory[3 * size : 4 * size]
            given[:] = x + client.rank
            out = memory[3 * size + shift + offset :][: expected.size].reshape(expected.shape)
            works.append((getattr(client, method)(given, out=out), expected))
        for work, expected in works:
            assert_same(work.wait(30), expected)


def test_a_wider_out_may_start_where_its_input_does(clients):
    for _ in range(2):
        outs = [np.zeros(300_000) for _ in clients]
        xs = [out.view(np.int32)[:300_000] for out in outs]
        for x in xs:
            x[:] = np.arange(300_000)
        each(
            clients, lambda c, xs=xs, outs=outs: c.all_reduce(xs[c.rank], "mean", out=outs[c.rank])
        )
        assert_same(outs, [np.arange(300_000.0)] * 3)


def test_buffers_and_odd_arrays_give_native_results(clients):
    x = np.arange(100.0)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), offset=1)
    for given in [array.array("d", x), memoryview(x), x.astype(">f8"), unaligned, Exported(x)]:
        assert_same(each(clients, lambda c, given=given: c.all_reduce(given)), [3 * x] * 3)


def test_a_dlpack_out_is_written_unless_it_is_read_only(clients):
    x, outs = np.arange(4.0), [np.zeros(8)[::2] for _ in clients]
    each(clients, lambda c: c.all_reduce(x, out=Exported(outs[c.rank])))
    assert_same(outs, [3 * x] * 3)
    outs[0].flags.writeable = False
    assert not from_dlpack(Exported(outs[0])).flags.writeable


def test_a_result_belongs_to_its_caller_alone(clients):
    x = np.arange(4.0)
    for method in ("all_reduce", "broadcast", "all_gather"):
        got = each(clients, lambda c, method=method: getattr(c, method)(x))
        for number, result in enumerate(got):
            assert result.flags.writeable
            assert not any(np.shares_memory(result, other) for other in [x, *got[:number]])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
def test_tensors_come_back_as_tensors_and_are_seen_without_a_copy(clients, dtype):
    torch = pytest.importorskip("torch")
    x = torch.arange(6).reshape(3, 2).to(getattr(torch, dtype))
    for call, expected in [
        (lambda c: c.all_reduce(x.T), 3 * x.T),
        (lambda c: c.broadcast(x if c.is_main else None), x),
        (lambda c: c.all_gather(x), torch.stack([x] * 3)),
        (lambda c: c.scatter(x if c.is_main else None), x[1]),
        (lambda c: c.all_to_all(x), x[[1, 1, 1]]),
        (lambda c: c.reduce_scatter(x), 3 * x[1:2]),
    ]:
        torch.testing.assert_close(each(clients, call)[1], expected, rtol=0, atol=0)
    outs = [x.clone() for _ in clients]
    given = [outs[0], Exported(outs[1]), outs[2]]
    got = each(clients, lambda c: c.all_reduce(given[c.rank], out=given[c.rank]))
    assert got[1] is given[1] and all(torch.equal(out, 3 * x) for out in outs)


@pytest.mark.parametrize("method", ["all_reduce", "broadcast", "all_to_all", "scatter", "send"])
def test_a_finished_call_keeps_no_array_alive_until_a_collection(clients, method):
    gc.disable()
    try:
        for _ in range(2):
            x = np.ones((3, 50_000))
            if method == "send":
                clients[0].send(x, 2).wait(30)
                got = [clients[2].recv().wait(30)]
            else:
                got = each(clients, lambda c, x=x: getattr(c, method)(x))
            arrays = [weakref.ref(array) for array in (x, *got)]
            del x, got
            deadline = time.monotonic() + 10
            while any(array() is not None for array in arrays):
                assert time.monotonic() < deadline
                time.sleep(0.001)
    finally:
        gc.enable()


def test_empty_gives_arrays_that_work_in_calls_and_outlive_the_job():
    with cluster([1, 1]) as clients:
        xs = [client.empty((3, 100_000), "float64") for client in clients]
        for x in xs:
            x.flat = np.arange(x.size)
        each(clients, lambda c: c.all_reduce(xs[c.rank], out=xs[c.rank]))
        assert clients[0].empty(0, BFLOAT16).shape == (0,) and clients[0].empty((), int).ndim == 0
    assert_same(xs, [np.arange(300_000.0).reshape(3, -1) * 2] * 2)


@pytest.mark.slow
def test_a_reduction_of_more_than_2_gib():
    with cluster([1, 1], transport="tcp", timeout=100) as clients:
        # Pages that are only read take no memory.
        x = np.zeros(2**31 + 1, np.uint8)
        x[[0, 2**31 - 1, 2**31]] = 1, 2, 3
        got = each(clients, lambda c: c.reduce(x))[0]
        assert got[[0, 2**31 - 1, 2**31]].tolist() == [2, 4, 6] and np.count_nonzero(got) == 3


@pytest.mark.slow
def test_a_transfer_of_more_than_4_gib():
    with cluster([1, 1], timeout=100) as (a, b):
        x, probes = np.zeros(2**32 + 9, np.uint8), [0, 2**31, 2**32 - 1, 2**32 + 8]
        x[probes] = 1, 2, 3, 4
        a.send(x, 1)
        got = b.recv(0).wait(100)
        assert got[probes].tolist() == [1, 2, 3, 4] and np.count_nonzero(got) == 4


def test_keys_that_are_equal_but_of_other_types_come_back_as_they_were(clients):
    for x in ({1: 0, "a": 1}, {True: 0, "a": 1}, {1.0: 0, "a": 1}, {"a": 1, 1: 0}):
        assert repr(each(clients, lambda c, x=x: c.broadcast(None if c.rank else x))) == repr(
            [x] * 3
        )


@pytest.mark.parametrize("x", [[], [None], {"a": "b"}], ids=repr)
def test_a_list_that_doubles_at_every_level_is_refused_without_being_walked(clients, x):
    for _ in range(30):
        x = [x, x]
    for work in (clients[0].send(x, 1), clients[0].store.set("key", x)):
        with pytest.raises(UsageError, match="items, where a container counts each time"):
            work.wait(30)
