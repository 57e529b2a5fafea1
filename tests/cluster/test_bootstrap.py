"""Nodes that are given no address meet through a bootstrap."""

import contextlib
import json
import threading

import pytest

import collective
from collective.cluster.launch.torch_bootstrap import TorchBootstrap


class Store:
    def __init__(self):
        self.values, self.lock = {}, threading.Lock()

    def set(self, key, value):
        self.values[key] = value

    def get(self, key):
        return self.values[key]

    def add(self, key, amount):
        with self.lock:
            self.values[key] = self.values.get(key, 0) + amount
            return self.values[key]


def start(store, rank, size=2, **options):
    config = collective.Config(num_nodes=size, node_rank=rank, **{"connect_timeout": 30, **options})
    return collective.Coordinator(config, TorchBootstrap(lambda: store, "key", near="127.0.0.1"))


def sum_of_ranks(coordinators):
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(coordinator).client for coordinator in coordinators]
        return [work.wait(30) for work in [client.all_reduce(client.rank) for client in clients]]


def test_each_run_has_a_fresh_token_and_ignores_the_notice_of_the_last():
    store, tokens = Store(), set()
    for run in range(1, 4):
        guests = [start(store, rank, 3) for rank in (2, 1)]
        while store.add("key/taken", 0) < 2 * run:
            threading.Event().wait(0.001)
        assert sum_of_ranks([*guests, start(store, 0, 3)]) == [3, 3, 3]
        tokens.add(json.loads(store.get("key/notice"))["token"])
    assert len(tokens) == 3 and min(map(len, tokens)) >= 32


def test_a_token_of_the_users_is_required_and_never_shown():
    store = Store()
    host = start(store, 0, token="secret")
    with pytest.raises(collective.AuthError), start(store, 1):
        pass
    assert sum_of_ranks([host, start(store, 1, token="secret")]) == [1, 1]
    assert b"secret" not in store.get("key/notice")


@pytest.mark.parametrize("rank", [0, 1])
def test_the_absent_node_is_named(rank):
    with pytest.raises(collective.CollectiveTimeoutError, match=f"node {1 - rank}") as raised:
        start(Store(), rank, connect_timeout=0.1).__enter__()
    assert raised.value.ranks == (1 - rank,)


@pytest.mark.parametrize("rank", [0, 1])
def test_closing_does_not_wait_for_a_store_that_hangs(rank):
    store, asked, released = Store(), threading.Event(), threading.Event()
    store.add = lambda *_: (asked.set(), released.wait(), 0)[2]
    coordinator = start(store, rank)
    try:
        assert asked.wait(30)
        coordinator.close().wait(10)
    finally:
        released.set()


@pytest.mark.parametrize("rank", [0, 1])
def test_a_store_that_fails_gives_its_cause(rank):
    store = Store()
    store.add = lambda *_: 1 / 0
    with pytest.raises(collective.ConfigError, match="store: division by zero"), start(store, rank):
        pass


def test_one_node_never_touches_the_store():
    assert sum_of_ranks([start(None, 0, 1)]) == [0]
