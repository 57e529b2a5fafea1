"""What somebody on the path sees of a job, with `encrypt` and without."""

import io
import socket

import numpy as np
import pytest

from collective.transport.hosts import host_identity
from tests.channels.kit import Party, same
from tests.commands import invoke
from tests.jobs import cluster, each
from tests.relay import HANDSHAKE, RECORD_HEADER, SEALED, Relay
from tests.variant import ENCRYPTED, TOKEN, needs_tls

pytestmark = [needs_tls, pytest.mark.usefixtures("patient_streams")]

HOSTNAME = "the-name-of-the-host"
WAYS = [("tcp", 1), ("tcp", 3), ("python", 1)]
PRE_SHARED_KEY, EARLY_DATA, VERSIONS, KEY_MODES, KEY_SHARE = 41, 42, 43, 45, 51
TLS_1_3, WITH_KEY_EXCHANGE = b"\3\4", b"\1"


def array_of(text):
    return np.frombuffer(text.encode() * 20_000, np.uint8)


def between_nodes(party, clients, capsys):
    x = array_of("a large collective")
    results = each(clients, lambda c: c.broadcast(None if c.rank else x, name="the call's name"))
    assert all(same(result, x) for result in results)
    assert each(clients, lambda client: client.all_gather("a small one", ragged=True))[0][1]
    clients[1].send("a message", 0, tag="the message's tag")
    assert clients[0].recv(1, tag="the message's tag").wait() == "a message"
    return ["a large collective", "the call's name", "a small one", "a message", "message's tag"]


def with_a_guest(party, clients, capsys):
    guest, x = party.guest("the guest's name"), array_of("the topic's version")
    clients[1].topic("the topic's name").publish(x).wait()
    assert same(guest.topic("the topic's name").get().wait().value, x)
    guest.queue("the queue's name").put("the queue's item")
    assert clients[0].queue("the queue's name").get().wait() == "the queue's item"
    return ["guest's name", "topic's name", "topic's version", "queue's name", "queue's item"]


def in_the_store(party, clients, capsys):
    clients[1].store.set("the store's key", "the store's value").wait()
    assert clients[0].store.get("the store's key").wait() == "the store's value"
    return ["the store's key", "the store's value"]


def in_the_status(party, clients, capsys):
    waiting = clients[1].barrier(name="a call that waits")
    code, out, _ = invoke(capsys, "status", party.options["address"])
    assert code == 0 and "a call that waits" in out
    assert [clients[0].barrier(name="a call that waits").wait(), waiting.wait()] == [None, None]
    return ["a call that waits"]


@pytest.fixture
def watch(capsys, monkeypatch):
    """Returns the relay of a job that has used every kind of connection, and what the job said."""

    def watch(transport, streams, encrypt):
        monkeypatch.setattr(socket, "gethostname", lambda: HOSTNAME)
        monkeypatch.setenv("COLLECTIVE_TOKEN", TOKEN)
        monkeypatch.setenv("COLLECTIVE_ENCRYPT", str(encrypt))
        said = ["the-name-of-the-job", HOSTNAME, host_identity()]
        options = {"token": TOKEN, "encrypt": encrypt, "streams": streams, "job": said[0]}
        with Relay() as relay, Party(transport, served=False, num_nodes=2, **options) as party:
            clients = [node.client for node in [party.here(node_rank=rank) for rank in (0, 1)]]
            for use in between_nodes, with_a_guest, in_the_store, in_the_status:
                said += use(party, clients, capsys)
            assert relay.bypasses() == []
        return relay, said

    return watch


def seen(relay, texts):
    traffic = [bytes(flow) for flow in relay.flows()]
    return [text for text in texts if any(text.encode() in flow for flow in traffic)]


@pytest.mark.parametrize(("transport", "streams"), WAYS)
def test_without_encryption_all_but_the_token_can_be_seen(watch, transport, streams):
    relay, said = watch(transport, streams, encrypt=False)
    assert seen(relay, [*said, TOKEN]) == said


@pytest.mark.parametrize(("transport", "streams"), WAYS)
def test_with_encryption_nothing_but_tls_follows_the_openings(watch, transport, streams):
    relay, said = watch(transport, streams, encrypt=True)
    assert seen(relay, [*said, TOKEN]) == []
    # Node 1, the guest and `status` have dialled the orchestrator.
    assert len(relay.with_orchestrator()) >= 3 and len(relay.between_peers()) >= streams + 2
    for flow in relay.flows():
        kinds = [record[0] for record in flow.records]
        assert kinds == [HANDSHAKE, *[SEALED] * len(kinds)][: len(kinds)]
        assert flow.encrypts or not flow.pieces


def extensions_of(record, *, dials):
    """Read a ClientHello or a ServerHello, as RFC 8446 lays them out in section 4.1."""
    hello = io.BytesIO(record[RECORD_HEADER:])

    def vector(width):
        return hello.read(int.from_bytes(hello.read(width)))

    assert hello.read(38)[0] == (1 if dials else 2)
    vector(1)
    if dials:
        vector(2), vector(1)
    else:
        hello.read(3)
    hello.read(2)
    found = {}
    while kind := hello.read(2):
        found[int.from_bytes(kind)] = vector(2)
    return found


def test_every_connection_is_tls_1_3_with_the_shared_key_and_a_key_exchange_of_its_own():
    with Relay() as relay, cluster([1, 1], transport="tcp", streams=2, **ENCRYPTED) as clients:
        assert each(clients, lambda client: client.all_reduce(1)) == [2, 2]
        links = [link for link in relay.links if link.is_open and link.down.records]
    shares = set()
    for link in links:
        offer = extensions_of(link.up.records[0], dials=True)
        choice = extensions_of(link.down.records[0], dials=False)
        assert (offer[VERSIONS][1:], choice[VERSIONS]) == (TLS_1_3, TLS_1_3)
        assert offer[KEY_MODES][1:] == WITH_KEY_EXCHANGE and EARLY_DATA not in offer
        assert offer[PRE_SHARED_KEY][4:].startswith(b"collective")
        assert choice[PRE_SHARED_KEY] == b"\0\0" and len(choice[KEY_SHARE]) >= 4 + 32
        shares |= {offer[KEY_SHARE], choice[KEY_SHARE]}
    assert len(shares) == 2 * len(links) >= 6
