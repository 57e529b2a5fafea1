"""Nodes that are given no address meet through a bootstrap."""

import contextlib
import json
import secrets
import threading

import pytest

import collective
from collective.cluster.launch.host_bootstrap import HostBootstrap
from collective.cluster.launch.torch_bootstrap import TorchBootstrap
from tests.processes import eventually
from tests.relay import Relay
from tests.variant import ENCRYPTED, TOKEN, needs_tls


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


def start(store, rank, size=2, near="127.0.0.1", **options):
    config = collective.Config(num_nodes=size, node_rank=rank, **{"connect_timeout": 30, **options})
    return collective.Coordinator(config, TorchBootstrap(lambda: store, "key", near=near))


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


@needs_tls
@pytest.mark.parametrize(
    ("near", "options"),
    [
        ("127.0.0.1", {}),
        ("0.0.0.0", {}),
        ("127.0.0.1", {"insecure": True}),
        ("127.0.0.1", {"interface": "127.0.0.2"}),
    ],
)
def test_a_fresh_token_is_the_key_of_a_job_that_then_stays_on_loopback(near, options):
    store, options = Store(), {"encrypt": True, "transport": "tcp", **options}
    with Relay() as relay:
        assert sum_of_ranks([start(store, rank, near=near, **options) for rank in (0, 1)]) == [1, 1]
    notice = json.loads(store.get("key/notice"))
    assert notice["address"].startswith("127.0.0.1:") and len(notice["token"]) >= 32
    assert relay.between_peers() and all(flow.encrypts for flow in relay.flows() if flow.pieces)


@needs_tls
def test_nodes_that_meet_at_this_hosts_socket_encrypt_with_a_fresh_token():
    key, options = secrets.token_hex(), {"num_nodes": 2, "encrypt": True, "transport": "tcp"}
    with Relay() as relay:
        configs = [collective.Config(node_rank=rank, **options) for rank in (0, 1)]
        nodes = [collective.Coordinator(config, HostBootstrap(key)) for config in configs]
        assert sum_of_ranks(nodes) == [1, 1]
    assert relay.between_peers() and all(flow.encrypts for flow in relay.flows() if flow.pieces)


@needs_tls
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("near", [None, "192.0.2.1"])
@pytest.mark.parametrize("insecure", [False, True])
def test_no_key_is_put_in_a_store_that_other_hosts_read(rank, near, insecure):
    """Each node is refused alone, so none of them has waited for another or dialled anybody."""
    store = Store()
    refusal = pytest.raises(collective.AuthError, match=r"needs a token of your own.*in the clear")
    with refusal, start(store, rank, near=near, encrypt=True, insecure=insecure):
        pass
    assert store.values == {}


@needs_tls
def test_a_launcher_that_shows_every_rank_on_this_host_allows_a_fresh_key(monkeypatch):
    variables = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    store, options = Store(), {"near": "the-stores-host.invalid", "encrypt": True}
    assert sum_of_ranks([start(store, rank, **options) for rank in (0, 1)]) == [1, 1]
    assert json.loads(store.get("key/notice"))["address"].startswith("127.0.0.1:")


@needs_tls
def test_a_launcher_of_fewer_ranks_than_the_job_has_allows_no_fresh_key(monkeypatch):
    """This is what an actor sees whose host's part of Ray was started by `srun -N1 -n1`."""
    variables = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    refusal = pytest.raises(collective.AuthError, match="needs a token of your own")
    with refusal, start(store := Store(), 0, near="192.0.2.1", encrypt=True, connect_timeout=5):
        pass
    assert store.values == {}


@needs_tls
def test_a_reader_on_another_host_takes_no_key_from_the_store(monkeypatch):
    store = Store()
    host = start(store, 0, encrypt=True)
    try:
        eventually(lambda: "key/notice" in store.values)
        monkeypatch.setattr("collective.transport.hosts.host_identity", lambda: "another host")
        refusal = pytest.raises(collective.AuthError, match="needs a token of your own")
        with Relay() as relay, refusal, start(store, 1, encrypt=True):
            pass
        assert relay.links == []
    finally:
        host.close().wait(30)


@needs_tls
def test_a_key_of_the_users_own_is_never_put_in_the_store():
    store = Store()
    assert sum_of_ranks([start(store, rank, **ENCRYPTED) for rank in (0, 1)]) == [1, 1]
    assert json.loads(store.get("key/notice"))["token"] is None and TOKEN not in str(store.values)
