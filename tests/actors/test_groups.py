"""Starting, sub-groups and the store."""

import asyncio
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

import collective
from tests.jobs import cluster, each
from tests.model import assert_same


@pytest.fixture(scope="module", params=[[4], [1] * 4, [1, 3]], ids=str)
def clients(request):
    with cluster(request.param) as clients:
        yield clients


def test_run_gives_each_device_a_thread_and_opens_no_network_socket():
    before = psutil.Process().net_connections("inet")

    async def main(client, factor):
        assert psutil.Process().net_connections("inet") == before
        return await client.all_reduce(client.rank * factor), threading.get_ident()

    totals, threads = zip(*collective.run(main, 10, devices=3, environ=False), strict=True)
    assert totals == (30,) * 3 and len({*threads, threading.get_ident()}) == 4


def test_clients_know_their_place():
    with cluster([2, 1, 1], hosts="aba") as clients:
        places = [(c.rank, c.node_rank, c.local_rank, c.local_size, c.is_main) for c in clients]
        assert places == [(0, 0, 0, 3, 1), (1, 0, 1, 3, 0), (2, 1, 0, 1, 0), (3, 2, 2, 3, 0)]
        assert "world_size=4" in repr(clients[3]) and "num_nodes=3" in repr(clients[3])


def test_ten_thousand_calls_leave_memory_and_descriptors_flat():
    with cluster([1, 1], transport="tcp") as clients:
        x, marks = np.ones(4), []
        for count in (200, 10_000):
            for number in range(count):
                method = "all_reduce" if number % 20 else "broadcast"
                each(
                    clients,
                    lambda c, m=method: getattr(c, m)(
                        x if c.rank == 0 or m != "broadcast" else None
                    ),
                )
            marks.append((psutil.Process().memory_info().rss, psutil.Process().num_fds()))
        assert marks[1][0] - marks[0][0] < 4 << 20 and marks[1][1] <= marks[0][1]


def test_split_orders_by_key_then_rank_and_nests(clients):
    keys = [np.float32(0.5), 0.5, -1, 0]
    subs = each(clients, lambda c: c.split(None if c.rank == 3 else "x", keys[c.rank]))
    assert subs.pop() is None
    assert [(sub.rank, sub.world_size) for sub in subs] == [(1, 3), (2, 3), (0, 3)]
    inner = each(subs, lambda c: c.split(c.rank // 2))
    works = [client.all_gather(world) for world, client in enumerate(inner)]
    assert [work.wait(30).tolist() for work in works] == [[2, 0], [1], [2, 0]]
    subs[2].send("inner", 1), clients[2].send("world", 0)
    assert [clients[0].recv().wait(30), subs[0].recv().wait(30)] == ["world", "inner"]


def test_closing_a_sub_group_leaves_the_others_alone(clients):
    halves = each(clients, lambda c: c.split(c.rank // 2))
    each(halves[:2], lambda c: c.close())
    with pytest.raises(collective.ClosedError):
        halves[0].barrier().wait(30)
    assert each(halves[2:], lambda c: c.all_reduce(1)) == [2, 2]
    assert each(clients, lambda c: c.all_reduce(1)) == [4] * 4


def test_large_calls_in_opposite_orders_on_overlapping_groups(clients):
    left = each(clients, lambda c: c.split(None if c.rank == 3 else 0))
    right = each(clients, lambda c: c.split(None if c.rank == 0 else 0, -c.rank))
    x, works = np.arange(1 << 20), []
    for rank in range(4):
        calls = [(group[rank], n) for group in (left, right, clients) for n in (1, 2)]
        for client, n in calls[:: 1 if rank % 2 else -1]:
            if client is not None:
                works.append((client.all_reduce(x * n, name=str(n)), n * client.world_size))
    for work, factor in works:
        assert np.array_equal(work.wait(60), x * factor)


async def test_the_store_is_shared_and_get_waits(clients):
    a, b = clients[0].store, clients[3].store
    value = {"t": (1, 2.5, 1j), 7: [None, b"\xff", "é", True, -(10**40)]}
    waiting = [b.get("one"), b.wait(["one", "two"])]
    assert await b.check(["one"]) is False and not waiting[0].done()
    await a.set("one", value)
    assert_same(await waiting[0], value)
    assert not waiting[1].done()
    a.set("two", 0), a.set("two", None)
    assert await a.get("two") is None and await waiting[1] is None
    assert [await b.delete("one"), await b.delete("one"), await a.check(["one"])] == [1, 0, 0]


async def test_store_add_is_atomic_and_refuses_what_is_no_integer(clients):
    counts = await asyncio.gather(*(c.store.add("count", 1) for c in clients for _ in range(50)))
    assert sorted(counts) == list(range(1, 201)) and await clients[1].store.get("count") == 200
    clients[2].store.set("text", "5")
    with pytest.raises(collective.UsageError, match="not an integer") as info:
        await clients[2].store.add("text", 1)
    assert info.value.ranks == (2,)


def test_a_store_time_out_names_the_key_and_the_group_goes_on(clients):
    with pytest.raises(collective.CollectiveTimeoutError, match="'never' had not been set"):
        clients[1].store.get("never", timeout=0.01).wait(30)
    assert each(clients, lambda c: c.all_reduce(1)) == [4] * 4


def test_a_time_out_of_zero_still_finds_a_key_that_is_set():
    with cluster([1]) as (client,):
        client.store.set("there", 1).wait(30)
        assert client.store.get("there", timeout=0).wait(30) == 1


def test_the_store_takes_a_value_at_the_limit():
    with cluster([1, 1]) as (a, b):
        b.store.set("big", bytes(64 << 20))
        assert len(a.store.get("big").wait(60)) == 64 << 20


def test_the_weight_sync_example_runs_over_real_processes():
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, root / "examples/weight_sync.py"],
        capture_output=True,
        text=True,
        timeout=60,
        env={**os.environ, "PYTHONPATH": str(root)},
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("serves version 10") == done.stdout.count(", 0 wrong") == 2


def test_a_store_key_may_be_a_subclass_of_str():
    key = np.array(["best"])[0]
    with cluster([1, 1]) as (a, b):
        a.store.set(key, 7).wait(30)
        assert b.store.check([key]).wait(30) and b.store.get("best").wait(30) == 7
