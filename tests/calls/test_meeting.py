"""A node's ranks launch a call together, or else all go to the coordinator."""

import asyncio
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from collective import ClosedError, CollectiveError, MismatchError, UsageError
from collective.ops.all_reduce import AllReduce
from tests.calls.kit import in_core, needs_core
from tests.jobs import cluster, each, nodes

pytestmark = needs_core
X = np.ones(4)


@pytest.fixture
def clients():
    with cluster([3, 1]) as clients:
        each(clients, lambda c: c.all_reduce(X))
        yield clients


@pytest.mark.parametrize("place", range(3))
def test_a_rank_that_cannot_join_takes_back_those_before_and_after_it(clients, place):
    xs = [np.ones(8)[::2] if rank == place else X for rank in range(4)]
    for _ in range(2):
        assert np.all(np.array(each(clients, lambda c: c.all_reduce(xs[c.rank]))) == 4)
        with in_core():
            assert np.all(np.array(each(clients, lambda c: c.all_reduce(X))) == 4)


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize(("op", "own"), [("max", MismatchError), ("mode", UsageError)])
def test_a_local_rank_that_differs_is_named_and_nothing_is_written(clients, place, op, own):
    outs = [np.zeros(4) for _ in clients]
    for taught in ("sum", "max"):
        each(clients, lambda c, taught=taught: c.all_reduce(X, taught, out=np.empty(4)))
    works = [c.all_reduce(X, op if c.rank == place else "sum", out=outs[c.rank]) for c in clients]
    for rank, work in enumerate(works):
        with pytest.raises(own if rank == place else MismatchError) as raised:
            work.wait(30)
        assert raised.value.ranks == (place,)
        assert rank == place or "test_meeting.py:" in str(raised.value)
    assert not np.any(outs)


def test_named_calls_meet_in_any_order(clients):
    with in_core():
        works = [
            (name, client.all_reduce(X * len(name), name=name))
            for client in clients
            for name in np.roll(["a", "bb", "ccc"], client.rank).tolist()
        ]
        assert all(work.wait(30)[0] == 4 * len(name) for name, work in works)


@pytest.mark.parametrize("leaver", [2, 3])
def test_those_who_wait_hear_of_a_rank_that_closes_without_the_call(clients, leaver):
    with in_core():
        works = [client.all_reduce(X) for client in clients[:2]]
    clients[leaver].close().wait(30)
    for work in works:
        with pytest.raises(CollectiveError) as raised:
            work.wait(30)
        assert raised.value.ranks == (leaver,)


def test_a_rank_that_closes_while_it_waits_still_takes_part(clients):
    with in_core():
        first = clients[0].all_reduce(X)
    closing = clients[0].close()
    while not clients[0]._queue.announced:
        time.sleep(0.001)
    assert [result[0] for result in each(clients[1:], lambda c: c.all_reduce(X))] == [4] * 3
    assert first.wait(30)[0] == 4
    closing.wait(30)


def test_closing_the_node_ends_the_calls_that_wait():
    with nodes([2]) as (coordinator,):
        each(coordinator.clients, lambda c: c.barrier())
        with in_core():
            work = coordinator.clients[0].barrier()
    with pytest.raises(CollectiveError):
        work.wait(30)


def test_a_time_out_names_the_local_rank_that_never_came(clients):
    with in_core():
        works = [clients[rank].all_reduce(X, timeout=0.05) for rank in (0, 2, 3)]
    for work in works:
        with pytest.raises(TimeoutError) as raised:
            work.wait(30)
        assert raised.value.ranks == (1,)


def test_a_late_local_rank_is_everybodys_straggler(clients):
    for client in clients:
        client._queue.stats.waited_for.clear()
    with in_core():
        works = [clients[rank].all_reduce(X) for rank in (0, 2, 3)]
        time.sleep(0.05)
        for work in [clients[1].all_reduce(X), *works]:
            work.wait(30)
    waits = [clients[rank].stats.waited_for for rank in (0, 2, 3)]
    assert [list(waited) for waited in waits] == [[1]] * 3
    assert all(0.04 < waited[1] < 30 for waited in waits[:2])


async def test_local_ranks_may_be_tasks_of_one_loop(clients):
    async def train(client):
        return [(await client.all_reduce(X * step))[0] for step in range(20)]

    with in_core():
        assert await asyncio.gather(*map(train, clients)) == [list(range(0, 80, 4))] * 4


def test_threads_that_share_clients_count_each_call_once(clients):
    rounds, start = 100, threading.Barrier(8)

    def train(client, name):
        start.wait(30)
        for step in range(rounds):
            strided = (step + client.rank) % 17 == 0
            x = np.full(8, float(step))[::2] if strided else X * step
            work = client.all_reduce(x, name=name)
            client._queue.calls()
            assert work.wait(30)[0] == 4 * step

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(train, clients * 2, "aaaabbbb"))
    finally:
        sys.setswitchinterval(interval)
    assert [client.stats.calls for client in clients] == [1 + 2 * rounds] * 4


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_neither_joins_nor_disturbs_a_call_that_waits(clients):
    with in_core():
        first = clients[0].all_reduce(X)
    if (child := os.fork()) == 0:
        refused = 0
        try:
            for work in (first, clients[1].all_reduce(X)):
                with pytest.raises(ClosedError):
                    work.wait(30)
                refused += 1
        finally:
            os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    with in_core():
        assert [result[0] for result in each(clients[1:], lambda c: c.all_reduce(X))] == [4] * 3
        assert first.wait(30)[0] == 4


def test_a_rank_that_is_interrupted_on_its_way_is_named_to_those_who_wait(clients):
    with in_core():
        works = [client.all_reduce(X) for client in clients[:2]]
    interrupt = mock.patch.object(AllReduce, "assume", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        clients[2].all_reduce(np.ones(5))
    for work in works:
        with pytest.raises(CollectiveError) as raised:
            work.wait(30)
        assert raised.value.ranks == (2,)
