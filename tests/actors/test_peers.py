"""A node keeps its executor and its healthy connections from one epoch to the next."""

import numpy as np
import psutil
import pytest

from collective import CollectiveTimeoutError
from collective.protocol.fault import Cause, Fault
from collective.protocol.messages import Item, News, Notice, Packet
from collective.transport.codec import encode
from tests.inside import actor, on_loop
from tests.jobs import each
from tests.processes import TRANSPORTS, Job, blamed, eventually, outcome, outcomes


@pytest.fixture(params=TRANSPORTS)
def job(request):
    with Job(request.param) as job:
        yield job


def start(job, count):
    job.options["num_nodes"] = count
    return [node.client for node in [job.here(node_rank=rank) for rank in range(count)]]


def table(client):
    return actor(client, "node")._network.peers


def connections(client):
    """The executor's slot and the socket for each peer, by node rank."""
    return {node: (peer.slot, peer.socket) for node, peer in table(client).by_node.items()}


def belongings(clients):
    return [(actor(client, "node")._executor, connections(client)) for client in clients]


def threads():
    return {thread.id for thread in psutil.Process().threads()}


def post(client, node, data):
    """Put these bytes on the connection to that node, as a control message."""
    executor, (slot, _) = actor(client, "node")._executor, connections(client)[node]
    on_loop(client, lambda: executor.post(slot, data))


def news(client, epoch, fault):
    """A packet in which this client's node tells of a fault, as its first news of that epoch."""
    item = Item(client.node_rank, 1, b"\xff", None, encode(Notice(fault)))
    return encode(Packet(epoch, News((item,), 0)))


def working(clients, size=50_000):
    """The clients, once they have reduced an array and passed a message round their ring."""
    count, x = len(clients), np.arange(size, dtype=np.float64) + clients[0].epoch
    for total in each(clients, lambda client: client.all_reduce(x * (client.rank + 1))):
        assert np.array_equal(total, x * sum(range(count + 1)))
    each(
        clients, lambda client: client.send((client.epoch, client.rank), (client.rank + 1) % count)
    )
    expected = [(client.epoch, (client.rank - 1) % count) for client in clients]
    assert each(clients, lambda client: client.recv()) == expected
    return clients


def reform(clients, **options):
    return each(clients, lambda client: client.reform(**options))


def test_reform_keeps_the_sockets_and_the_executor_and_starts_no_thread(job):
    clients = working(start(job, 3))
    before, running = belongings(clients), threads()
    shared = {peer.shares_memory for peer in table(clients[0]).by_node.values()}
    assert shared == {job.options["transport"] == "shm"}
    for _ in range(3):
        clients = working(reform(clients))
        assert belongings(clients) == before
        assert threads() <= running


def break_during_transfer(sender, receiver, out):
    """Break the group once the first bytes are in `out`. Control messages overtake the rest."""
    fault = Fault(Cause.UNFINISHED, group=sender._queue.group.id)
    works = [receiver.recv(0, out=out), sender.send(np.ones_like(out), 1)]
    eventually(out[:1].any)
    for client in sender, receiver:
        post(client, 1 - client.rank, news(client, client.epoch, fault))
    received, _ = map(outcome, works)
    return received


def test_connections_outlast_a_break_in_the_middle_of_a_large_transfer(job):
    clients = start(job, 2)
    before = belongings(clients)
    # The transfer may win its race with the fault, and then a larger one is tried.
    for mebibytes in (32, 64, 128, 256, 256, 256):
        out = np.zeros(mebibytes << 20, np.uint8)
        received = break_during_transfer(*clients, out)
        arrived = np.count_nonzero(out)
        clients = working(reform(clients))
        assert belongings(clients) == before
        assert np.count_nonzero(out) == arrived
        if arrived < out.size:
            break
    assert 0 < arrived < out.size and type(received) is CollectiveTimeoutError


@pytest.mark.slow
def test_connections_outlast_the_epochs_that_a_groups_id_can_count(job):
    clients = start(job, 2)
    before = belongings(clients)
    for _ in range(260):
        clients = working(reform(clients), size=4)
    assert clients[0].epoch == 260 and belongings(clients) == before


def test_a_joiner_adds_only_its_own_connections(job):
    clients = start(job, 2)
    before = belongings(clients)
    joiner = job.here(join=True)
    clients = working([*reform(clients, min_nodes=3), joiner.client])
    after = belongings(clients[:2])
    assert [peers.pop(2)[0] for _, peers in after] == [1, 1]
    assert after == before and list(connections(joiner.client)) == [0, 1]


def test_a_node_that_left_has_its_connection_closed_and_its_slot_reused(job):
    first, leaver, last = start(job, 3)
    before = connections(first), connections(last)
    leaver.close().wait(30)
    clients = working(reform([first, last]))
    eventually(lambda: all(peers[1][1].fileno() == -1 for peers in before))
    assert [connections(client) for client in clients] == [{1: before[0][2]}, {0: before[1][0]}]
    joiner = job.here(join=True)
    clients = working([*reform(clients, min_nodes=3), joiner.client])
    for client, peers in zip(clients, before, strict=False):
        assert connections(client)[2][0] == peers[1][0]
        assert len(table(client).by_slot) == len(table(client).by_member) == 2


def test_a_message_that_was_not_received_in_its_epoch_is_not_received_in_the_next(job):
    clients = start(job, 2)
    clients[0].send("old", 1).wait(30)
    sender, receiver = reform(clients)
    receiving = receiver.recv()
    sender.send("new", 1).wait(30)
    assert receiving.wait(30) == "new"


def test_a_fault_of_an_old_epoch_that_arrives_late_breaks_nothing(job):
    clients = reform(start(job, 2))
    post(clients[0], 1, news(clients[0], 0, Fault(Cause.RAISED, (0,), "OSError")))
    working(working(clients))


def test_a_fault_of_the_next_epoch_is_held_until_that_begins(job):
    clients = start(job, 2)
    post(clients[0], 1, news(clients[0], 1, Fault(Cause.RAISED, (0,), "EarlyError")))
    clients = reform(working(clients))
    assert blamed([outcome(clients[1].recv())], text="EarlyError") == [(0,)]


@pytest.mark.parametrize(
    "data",
    [
        b"\xc1",
        encode(Packet(0, ["Left", "x"])),
        encode(Packet(0, News((Item(2, 1, b"\xff", None, b"\xc1"),), 0))),
        encode(Packet(0, News((Item(3, 1, b"\xff", None, b""),), 0))),
    ],
    ids=["bytes", "types", "notice", "origin"],
)
def test_a_peer_that_sends_a_malformed_control_message_is_named_by_every_node(job, data):
    clients = start(job, 3)
    post(clients[2], 1, data)
    errors = outcomes(clients, lambda client: client.recv())
    assert blamed(errors, text="sent a message that makes no sense") == [(2,)] * 3
    assert all("node 2, pid" in str(error) for error in errors)
