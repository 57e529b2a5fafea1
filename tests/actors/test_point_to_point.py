import asyncio
import contextlib
import itertools
import random
import threading

import numpy as np
import pytest

from collective import CollectiveTimeoutError, UsageError
from collective.devices.cpu import CPU
from tests.jobs import cluster, each
from tests.processes import eventually, outcome

MIB = 1 << 20
LAYOUTS = {
    "one node": ([3], {}),
    "shm": ([1, 1, 1], {}),
    "tcp and python": ([1, 2], {"transport": "tcp", "without_core": [1]}),
}


@pytest.fixture(scope="module", params=LAYOUTS)
def clients(request):
    layout, options = LAYOUTS[request.param]
    with cluster(layout, **options) as clients:
        yield clients


def flush(sender, receiver):
    """Afterwards the receiver has seen every offer that the sender has made."""
    sender.send(None, receiver.rank, tag="flush")
    receiver.recv(sender.rank, tag="flush").wait(30)


async def cancel_an_await(work):
    task = asyncio.create_task(work)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


def test_messages_keep_their_order_for_each_source_and_tag(clients):
    a, b, c = clients
    sizes = [200_000, 1, 0, 70_000, 3]
    sends = [
        sender.send(np.arange(size) + sender.rank + tag, 1, tag=tag)
        for size in sizes
        for sender in (a, c)
        for tag in (5, -7)
    ]
    for tag in (-7, 5):
        for source in (2, 0):
            for size in sizes:
                work = b.recv(source, tag=tag)
                assert np.array_equal(work.wait(30), np.arange(size) + source + tag)
                assert work.source == source
    assert [send.wait(30) for send in sends] == [None] * len(sends)


def test_receives_are_served_oldest_first_whether_or_not_they_name_a_source(clients):
    a, b, _ = clients
    works = [b.recv(), b.recv(0), b.recv(), b.recv(0)]
    for number in range(4):
        a.send(number, 1)
    assert [(work.wait(30), work.source) for work in works] == [(n, 0) for n in range(4)]


def test_any_source_takes_the_earliest_and_names_it(clients):
    a, b, c = clients
    c.send("first", 1).wait(30)
    flush(c, b)
    a.send("second", 1).wait(30)
    works = [b.recv(), b.recv()]
    assert [(work.wait(30), work.source) for work in works] == [("first", 2), ("second", 0)]


def test_a_rank_can_send_to_itself(clients):
    clients[1].send({"z": [b"x", None], "a": (1.5, "é")}, 1, tag="me").wait(30)
    got = clients[1].recv(1, tag="me").wait(30)
    assert list(got.items()) == [("z", [b"x", None]), ("a", (1.5, "é"))]


def test_the_input_is_free_once_the_send_is_done(clients):
    x = np.arange(MIB)
    clients[0].send(x, 2).wait(30)
    x[:] = -1
    assert np.array_equal(clients[2].recv(0).wait(30), np.arange(MIB))


@pytest.mark.parametrize("early", [False, True])
def test_a_nested_strided_out_is_filled_and_returned(clients, early):
    a, b, _ = clients
    whole = np.zeros(10, ">f8")
    out = {"step": 0, "note": None, "w": whole[::2]}
    work = b.recv(0, out=out) if early else None
    a.send({"w": np.arange(5.0)[::-1], "note": "hi", "step": 7}, 1).wait(30)
    assert (work or b.recv(0, out=out)).wait(30) is out
    assert (out["step"], out["note"], whole.tolist()) == (7, "hi", [4, 0, 3, 0, 2, 0, 1, 0, 0, 0])


@pytest.mark.parametrize("early", [False, True])
def test_an_out_that_does_not_fit_loses_no_message(clients, early):
    a, b, _ = clients
    out = np.zeros(2)
    work = b.recv(0, out=out) if early else None
    a.send(np.arange(3.0), 1).wait(30)
    with pytest.raises(UsageError, match=r"float64\[2\].*float64\[3\].*can still be received"):
        (work or b.recv(0, out=out)).wait(30)
    assert not out.any() and b.recv(0).wait(30).tolist() == [0, 1, 2]


def test_sends_wait_past_64_mib_and_block_nothing_else(clients):
    a, b, _ = clients
    x = np.zeros(30 * MIB, np.uint8)
    first, second, third = (a.send(x, 1) for _ in range(3))
    first.wait(30), second.wait(30)
    flush(a, b)
    assert each(clients, lambda c: c.all_reduce(1)) == [3] * 3
    assert not third.done()
    b.recv(0).wait(30)
    third.wait(30)
    assert [b.recv(0).wait(30).nbytes for _ in range(2)] == [x.nbytes] * 2


def test_a_timed_out_recv_names_the_sender_and_loses_nothing(clients):
    a, b, _ = clients
    with pytest.raises(CollectiveTimeoutError, match="rank 0 had sent nothing with tag 3") as info:
        b.recv(0, tag=3, timeout=0.01).wait(30)
    assert info.value.ranks == (0,)
    a.send("late", 1, tag=3)
    assert b.recv(0, tag=3).wait(30) == "late"


async def test_cancelling_withdraws_an_unmatched_recv(clients):
    a, b, _ = clients
    out = np.zeros(1)
    work = b.recv(0, out=out)
    await cancel_an_await(work)
    with pytest.raises(UsageError, match="withdrawn"):
        await work
    await a.send(np.ones(1), 1)
    assert (await b.recv(0))[0] == 1 and out[0] == 0


async def test_a_matched_recv_can_be_awaited_again_and_is_delivered_once(clients):
    a, b, _ = clients
    await a.send("one", 1), await a.send("two", 1)
    flush(a, b)
    work = b.recv(0)
    await cancel_an_await(work)
    assert [await work, await work, await b.recv(0)] == ["one", "one", "two"]


async def test_a_cancelled_recv_gives_its_message_to_one_that_already_waits(clients):
    a, b, _ = clients
    first, second = b.recv(0), b.recv(0)
    await a.send("only", 1)
    flush(a, b)
    await cancel_an_await(first)
    assert await second == "only"
    with pytest.raises(UsageError, match="withdrawn"):
        await first


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
async def test_the_messages_of_cancelled_recvs_keep_their_order(clients, order):
    a, b, _ = clients
    for number in range(4):
        await a.send(number, 1)
    works = [b.recv(0) for _ in range(3)]
    flush(a, b)
    for index in order:
        await cancel_an_await(works[index])
    assert [await b.recv(0) for _ in range(4)] == [0, 1, 2, 3]


async def test_cancelling_more_recvs_than_have_messages_keeps_their_order(clients):
    a, b, _ = clients
    works = [b.recv(0) for _ in range(5)]
    for number in range(3):
        await a.send(number, 1)
    flush(a, b)
    for work in works:
        await cancel_an_await(work)
    assert [await b.recv() for _ in range(3)] == [0, 1, 2]


async def test_a_message_survives_the_reuse_of_a_cancelled_recvs_out(clients):
    a, b, _ = clients
    out = np.zeros(MIB, np.int64)
    work = b.recv(0, out=out)
    await a.send(np.arange(MIB), 1)
    while not work.done():
        await asyncio.sleep(0)
    await cancel_an_await(work)
    out[:] = -1
    assert np.array_equal(await b.recv(0), np.arange(MIB))


@pytest.mark.parametrize("with_out", [False, True])
@pytest.mark.parametrize("size", [12_000, 40_000], ids=["eager", "long"])
async def test_polling_with_wait_for_gets_every_message_once_and_in_order(clients, size, with_out):
    a, b, _ = clients
    rng, count = random.Random(1), 100

    async def produce():
        for number in range(count):
            await a.send(np.full(size, number), 1)
            await asyncio.sleep(rng.choice([0, 0.001]))

    producer, got = asyncio.create_task(produce()), []
    out = np.empty(size, np.int64) if with_out else None
    while len(got) < count:
        with contextlib.suppress(TimeoutError):
            x = await asyncio.wait_for(b.recv(0, out=out), rng.choice([0, 1e-4, 1e-3, 1e-2]))
            got.append((x.min(), x.max()))
    await producer
    assert got == [(number, number) for number in range(count)]


async def test_polling_through_one_slow_copy_builds_up_no_calls_and_no_copies(monkeypatch):
    copies, allowed, copy = [], threading.Event(), CPU.copy

    def slow_copy(pairs, after):
        copies.append(len(pairs))
        assert allowed.wait(60)
        copy(pairs, after)

    with cluster([1, 1]) as (a, b):
        out = np.zeros(MIB, np.int64)
        await a.send(np.arange(MIB), 1)
        flush(a, b)
        monkeypatch.setattr(CPU, "copy", slow_copy)
        polls = []
        for _ in range(600):
            polls.append(b.recv(0, out=out[:]))
            await cancel_an_await(polls[-1])
        last = b.recv(0, out=out)
        eventually(lambda: all(work.done() for work in polls[1:]))
        allowed.set()
        assert np.array_equal(last.wait(30), np.arange(MIB)) and copies == [1]
        assert {type(outcome(work)) for work in polls} == {UsageError}


def test_thousands_of_unreceived_messages_are_kept_in_order():
    with cluster([1, 1]) as (a, b):
        for send in [a.send(number, 1) for number in range(3000)]:
            send.wait(60)
        assert [work.wait(60) for work in [b.recv() for _ in range(3000)]] == list(range(3000))


def test_a_message_outlives_its_sender():
    with cluster([1, 1]) as (a, b):
        a.send("farewell", 1).wait(30)
        closing = a.close()
        assert b.recv(0).wait(30) == "farewell"
        closing.wait(30)
