"""Nodes that are no neighbours. Among six, these are each node and the one three places on."""

import asyncio
import socket
import threading
from collections import Counter
from contextlib import ExitStack, suppress

import numpy as np
import psutil
import pytest

from collective import CollectiveTimeoutError, ConfigError
from collective.actors.peers import PeerTable
from collective.protocol.fault import Cause
from collective.protocol.messages import News
from collective.transport import handshake, overlay, sharing, sockets
from collective.transport.connector import Connector, Outcome
from collective.transport.waiting import patience
from tests.inside import actor, departed, on_loop
from tests.jobs import cluster, each, nodes
from tests.meeting import lose_shared_memory_answers
from tests.processes import TRANSPORTS, Job, blamed, eventually, outcome, outcomes

SIX = [1] * 6
slow = pytest.mark.slow
STOP = pytest.param("stop", "went silent", marks=slow)
every_transport = pytest.mark.parametrize("transport", TRANSPORTS)


def network(client):
    return actor(client, "node")._network


def sockets_of(client):
    return {node: peer.socket for node, peer in network(client).peers.connected().items()}


def dialled(clients):
    """The connections that are not the overlay's, as pairs of node ranks."""
    count = clients[0].num_nodes
    return {
        (client.node_rank, node)
        for client in clients
        for node in sockets_of(client).keys() - overlay.neighbours(client.node_rank, count)
    }


def start(job, count=6):
    job.options["num_nodes"] = count
    return [node.client for node in [job.here(node_rank=rank) for rank in range(count)]]


def hold_dials(monkeypatch):
    """Dials on demand wait until the returned event is set."""
    go, dial = threading.Event(), Connector.dial

    async def held(self, *arguments):
        while not go.is_set():
            await asyncio.sleep(0.002)
        return await dial(self, *arguments)

    monkeypatch.setattr(Connector, "dial", held)
    return go


def close_all(clients):
    for closing in [client.close() for client in clients]:
        closing.wait(30)


@every_transport
def test_a_pair_is_connected_when_a_message_needs_it_and_stays_so_after_reform(transport):
    with Job(transport) as job:
        clients = start(job)
        assert not dialled(clients)
        clients[4].send(x := np.arange(300_000), 1)
        assert (outcome(clients[1].recv(4)) == x).all()
        assert dialled(clients) == {(1, 4), (4, 1)}
        assert network(clients[1]).peers.by_node[4].shares_memory == (transport == "shm")
        before = list(map(sockets_of, clients))
        for _ in range(2):
            clients = each(clients, lambda client: client.reform())
            assert list(map(sockets_of, clients)) == before
        each(clients, lambda client: client.send(client.rank, (client.rank + 3) % 6))
        assert each(clients, lambda client: client.recv()) == [3, 4, 5, 0, 1, 2]


def test_a_connection_on_demand_that_ends_while_it_is_probed_breaks_no_new_epoch(monkeypatch):
    probe = PeerTable.probe

    def end_first(table, asked, reply):
        peer = table.by_member[asked.member]
        if peer.is_connected and {peer.node, table._own_rank} == {0, 3}:
            with suppress(OSError):
                peer.socket.shutdown(socket.SHUT_RDWR)
        probe(table, asked, reply)

    with cluster(SIX, transport="tcp") as clients:
        monkeypatch.setattr(PeerTable, "probe", end_first)
        for _ in range(2):
            clients[0].send("over", 3)
            assert clients[3].recv(0).wait(30) == "over"
            clients = each(clients, lambda client: client.reform())


def test_all_reduces_need_only_the_overlay_at_one_descriptor_for_each_end_and_so_after_a_loss():
    def descriptors(count):
        """Besides its connections a node has 17, and the orchestrator one for each but its own."""
        return before + count * (17 + len(overlay.neighbours(0, count))) + count - 1

    # The first loop of a process opens some for good.
    with cluster([1]):
        pass
    own, before = psutil.Process(), psutil.Process().num_fds()
    with cluster([1] * 12, transport="shm") as clients:
        for size in 1, 30_000, 300_000:
            assert each(clients, lambda c, n=size: c.all_reduce(np.ones(n)))[0][0] == 12
        assert not dialled(clients) and own.num_fds() <= descriptors(12)
        clients.pop(5).close().wait(30)
        clients = each(clients, lambda client: client.reform())
        assert each(clients, lambda client: client.all_reduce(1)) == [11] * 11
        eventually(lambda: own.num_fds() <= descriptors(11))


@every_transport
def test_two_nodes_that_dial_each_other_at_once_keep_one_connection(transport, monkeypatch, caplog):
    with Job(transport) as job:
        clients = start(job)
        go, before = hold_dials(monkeypatch), psutil.Process().num_fds()
        for number in range(3):
            for client in clients:
                client.send((client.rank, number), (client.rank + 3) % 6)
        eventually(lambda: all(network(client)._dials.pending for client in clients))
        go.set()
        for number in range(3):
            expected = [((rank + 3) % 6, number) for rank in range(6)]
            assert each(clients, lambda client: client.recv()) == expected
        eventually(lambda: psutil.Process().num_fds() == before + 6)
        assert not caplog.records
        assert each(clients, lambda client: client.all_reduce(1)) == [6] * 6


@pytest.mark.parametrize("dialler", [0, 3])
def test_tcp_takes_over_on_demand_where_only_the_listener_could_share_memory(monkeypatch, dialler):
    with cluster(SIX) as clients:
        lose_shared_memory_answers(monkeypatch)
        clients[dialler].send("hello", 3 - dialler)
        assert outcome(clients[3 - dialler].recv()) == "hello"
        assert not network(clients[0]).peers.by_node[3].shares_memory


def test_shm_that_cannot_be_had_fails_at_start_up(monkeypatch):
    async def refuse(*_):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(sharing, "offer", refuse)
    with pytest.raises(ConfigError, match="cannot share memory"), nodes(SIX, transport="shm"):
        pass


@pytest.mark.parametrize(("leave", "text"), [("close", "closed"), ("reform", "called reform()")])
def test_a_departure_does_not_overtake_a_message_that_waits_for_its_dial(monkeypatch, leave, text):
    with cluster(SIX) as clients:
        go = hold_dials(monkeypatch)
        first, second = clients[3].recv(0), clients[3].recv(0)
        clients[0].send("last words", 3)
        getattr(clients[0], leave)()
        eventually(lambda: network(clients[3])._relay._gossip._held.get(0))
        assert not departed(clients[3])
        go.set()
        assert blamed([outcome(second)], text=text) == [(0,)]
        assert outcome(first) == "last words"


@pytest.mark.parametrize("without_core", [(), (0,)])
def test_no_send_ends_before_its_dial_and_a_close_then_loses_none(monkeypatch, without_core):
    values = [7, np.arange(3), {"a": np.ones(2)}, np.arange(100_000), *range(300)]
    with cluster(SIX, without_core=without_core) as clients:
        go = hold_dials(monkeypatch)
        receives = [clients[3].recv(0) for _ in values]
        sends, closing = [clients[0].send(value, 3) for value in values], clients[0].close()
        eventually(lambda: network(clients[3])._relay._gossip._held.get(0))
        assert not any(send.done() for send in sends)
        go.set()
        np.testing.assert_equal([outcome(receive) for receive in receives], values)
        closing.wait(30)


@every_transport
def test_messages_that_are_sent_just_before_a_close_all_arrive(transport):
    with Job(transport) as job:
        clients = start(job)
        for client in clients[:3]:
            client.send(client.rank, client.rank + 3).wait(30)
            client.close()
        eventually(lambda: all(len(departed(client)) == 3 for client in clients[3:]))
        assert each(clients[3:], lambda client: client.recv(client.rank - 3)) == [0, 1, 2]


@pytest.mark.parametrize(
    ("deed", "text"),
    [
        ("kill", "was lost"),
        STOP,
        ("raise OSError('disk full')", "raised OSError: disk full"),
        ("sys.exit(0)", "closed while"),
    ],
)
@pytest.mark.parametrize(
    "call", ["recv", *(pytest.param(c, marks=slow) for c in ("send", "barrier"))]
)
def test_a_node_with_no_connection_to_the_waiter_is_named_with_its_cause(deed, text, call):
    with Job("shm", peer_timeout=1 if deed == "stop" else 30) as job:
        clients, victim = job.start(SIX, away=3)
        victim.tell("client.split(0).wait()")
        pair = each(clients, lambda client: client.split(client.rank))[0]
        victim.answer()
        assert not dialled(clients)
        getattr(victim, deed)() if deed.isalpha() else victim.tell(deed)
        if call == "send":
            work, rank = clients[0].send(np.zeros(65 << 20, np.uint8), 3), 3
        else:
            work, rank = (clients[0].recv(3), 3) if call == "recv" else (pair.barrier(), 1)
        assert blamed([outcome(work)], text=text) == [(rank,)]


@pytest.mark.parametrize(("deed", "text"), [("kill", "was lost"), STOP])
@pytest.mark.parametrize("when", ["after they closed", "together with them"])
def test_a_node_whose_neighbours_are_all_gone_is_still_missed(deed, text, when):
    with Job(peer_timeout=0.6, num_nodes=6) as job:
        puppets = [job.away(node_rank=rank) for rank in range(1, 6)]
        client, victim = job.here(node_rank=0).client, puppets.pop(2)
        for puppet in [*puppets, victim]:
            puppet.tell(f"client.split({int(puppet is victim)}).wait()")
        pair = outcome(client.split(1))
        assert [puppet.answer() for puppet in [*puppets, victim]] == [None] * 5
        if when == "after they closed":
            for puppet in puppets:
                puppet.do("coordinator.close().wait()")
            puppets = []
        # None of them gets to tell of another's end.
        for step in dict.fromkeys(["stop", deed]):
            for puppet in [victim, *puppets]:
                getattr(puppet, step)()
        assert blamed([outcome(pair.recv())], text=text) == [(1,)]
        assert outcome(client.reform()).world_size == 1


@pytest.mark.parametrize("transport", ["tcp", pytest.param("shm", marks=slow)])
def test_two_that_stay_go_on_while_all_nodes_between_them_close_at_once(transport):
    with Job(transport) as job:
        clients = start(job, 10)
        a, b = clients.pop(5), clients.pop(0)
        close_all(clients)
        eventually(lambda: len(departed(a)) == len(departed(b)) == 8)
        a.send("still here", 0)
        assert outcome(b.recv(5)) == "still here"
        assert not actor(a, "coordinator")._faults.history
        a.close()
        assert blamed([outcome(b.recv(5))], text="closed") == [(5,)]


@pytest.mark.parametrize("how", ["is refused", pytest.param("hangs", marks=slow)])
def test_a_dial_that_keeps_failing_names_the_node_and_reform_parts_the_pair(monkeypatch, how):
    with cluster(SIX, transport="tcp", peer_timeout=0.6) as clients:
        if how == "hangs":
            monkeypatch.setattr(sockets, "dial", lambda _, **options: asyncio.Event().wait())
        else:
            on_loop(clients[3], network(clients[3])._mesh.connector.close)
        clients[0].send(1, 3)
        errors = outcomes(clients, lambda client: client.recv())
        assert blamed(errors, text="could not be reached for 0.6 s: 127.0.0.1:") == [(3,)] * 6
        assert ("no answer" if how == "hangs" else "connection refused") in str(errors[0])
        monkeypatch.undo()
        results = outcomes(clients, lambda client: client.reform())
        assert blamed([results.pop(3)], text="evicted") == [(3,)]
        assert each(results, lambda client: client.all_reduce(1)) == [5] * 5


def test_a_running_nodes_listener_admits_no_stranger_and_holds_only_so_many(monkeypatch):
    async def intrude(address, token, context, rank):
        with await sockets.dial(address) as sock:
            terms = handshake.Terms(token)
            await handshake.introduce(sock, handshake.Purpose.CONNECTION, terms, context, rank)
            await sockets.receive(sock, 1)

    with cluster(SIX, transport="tcp", token="right") as clients, ExitStack() as idle:
        monkeypatch.setattr(sockets, "MAX_STRANGERS", 4)
        monkeypatch.setattr(sockets, "_CROWDED_SECONDS", 0.05)
        earlier = network(clients[3])._mesh.spec
        clients = each(clients, lambda client: client.reform())
        mesh = network(clients[3])._mesh
        address, context = mesh.connector.endpoint.addresses[0], mesh.spec.context
        for attempt in [
            ("wrong", context(0, 3), 0),
            ("right", earlier.context(0, 3), 0),
            ("right", context(6, 3), 6),
            ("right", context(3, 3), 3),
            ("right", context(2, 3), 2),
        ]:
            with pytest.raises((handshake.ProofError, ConnectionError)):
                asyncio.run(intrude(address, *attempt))
        strangers = [idle.enter_context(socket.create_connection(address, 30)) for _ in range(8)]
        assert [stranger.recv(1) for stranger in strangers[:4]] == [b""] * 4
        assert len(mesh.connector.listener._acceptor._strangers) <= 4 and not dialled(clients)
        clients[0].send("welcome", 3)
        assert outcome(clients[3].recv()) == "welcome"
        assert each(clients, lambda client: client.all_reduce(1)) == [6] * 6


def test_a_dial_that_fails_for_a_while_costs_nothing(monkeypatch):
    failures, dial = iter(range(4)), sockets.dial

    async def flaky(where, **options):
        if next(failures, None) is not None:
            raise OSError(24, "Too many open files")
        return await dial(where, **options)

    with cluster(SIX, transport="tcp") as clients:
        monkeypatch.setattr(sockets, "dial", flaky)
        clients[5].send("at last", 2)
        assert outcome(clients[2].recv()) == "at last" and not list(failures)


@slow
def test_a_node_that_holds_the_gil_while_it_is_dialled_is_not_declared_dead():
    with Job("shm", peer_timeout=0.5) as job:
        clients, busy = job.start(SIX, away=3)
        busy.do("import ctypes")
        hold = "ctypes.PyDLL(None).usleep(1_400_000)"
        busy.do(f"print(pickle.dumps(0).hex(), flush=True); {hold}; answer = client.recv().wait()")
        clients[0].send("patience", 3)
        assert busy.answer() == "patience"


@every_transport
@pytest.mark.parametrize(
    ("limit", "hangs_up_after", "expected"),
    [(0.02, 0.02, Outcome.STALLED), (0.02, 0.015, Outcome.STALLED), (600, 0, Outcome.FAILED)],
    ids=["on time", "by a clock that runs fast", "at once"],
)
def test_a_listener_is_blamed_for_a_hang_up_unless_its_dialler_was_too_slow(
    transport, limit, hangs_up_after, expected, monkeypatch
):
    introduce = handshake.introduce

    async def after_the_hang_up(sock, *arguments):
        """A process whose GIL is held gets no further in that time."""
        await sockets.readable(sock)
        return await introduce(sock, *arguments)

    with Job(transport) as job:
        client = start(job)[0]
        monkeypatch.setattr(sockets, "STRANGER_SECONDS", limit)
        monkeypatch.setattr(sockets, "patience", lambda _: patience(hangs_up_after))
        monkeypatch.setattr(handshake, "introduce", after_the_hang_up)
        dial = network(client)._mesh.dial(3, 30)
        error = asyncio.run_coroutine_threadsafe(dial, client._system._runtime.loop).exception(30)
        assert error.outcome is expected


def test_a_node_that_was_given_up_blames_none_that_turns_its_dial_away(monkeypatch):
    with cluster(SIX) as clients:
        pairs = each(clients, lambda client: client.split(client.rank // 2))
        assert not dialled(clients)
        monkeypatch.setattr("collective.actors.network._NEWS_SECONDS", 0)
        go, watcher = hold_dials(monkeypatch), network(clients[4])
        sends = [clients[0].send(1, 3), clients[3].send(1, 0)]
        eventually(lambda: all(network(clients[node])._dials.pending for node in (0, 3)))
        on_loop(clients[4], lambda: watcher._losses.lose([watcher.peers.by_node[3]], Cause.SILENT))
        assert blamed([outcome(send) for send in sends], text="went silent") == [(3,)] * 2
        go.set()
        eventually(lambda: network(clients[3]).peers.by_node[0].excused)
        # The end of a connection follows whatever the node has told on it.
        clients[3].close()
        eventually(lambda: all(3 not in sockets_of(client) for client in clients[1:3]))
        assert each(pairs[:2], lambda pair: pair.all_reduce(1)) == [2, 2]


def test_a_connection_that_alone_ends_is_a_loss():
    with cluster(SIX, transport="tcp") as clients:
        clients[0].send(1, 3)
        assert outcome(clients[3].recv()) == 1
        sockets_of(clients[0])[3].shutdown(2)
        errors = outcomes(clients, lambda client: client.recv())
        assert set(blamed(errors, text="was lost")) <= {(0,), (3,)}


def test_the_first_cause_is_named_and_not_a_connected_node_that_dies_of_it():
    with Job(num_nodes=6) as job:
        victim, follower = job.away(node_rank=1), job.away(node_rank=3)
        clients = [node.client for node in [job.here(node_rank=n) for n in (0, 2, 4, 5)]]
        follower.tell("client.send(1, 0)\ntry: client.recv().wait()\nfinally: os._exit(1)")
        assert outcome(clients[0].recv(3)) == 1
        victim.kill()
        assert follower.child.wait() == 1
        assert blamed(outcomes(clients, lambda client: client.recv())) == [(1,)] * 4


def test_a_time_out_hears_from_nodes_with_no_connection_and_dials_none():
    with cluster(SIX) as clients:
        clients[3].barrier(name="other")
        errors = outcomes(clients[:3] + clients[4:], lambda client: client.barrier(timeout=0.1))
        assert blamed(errors, CollectiveTimeoutError, "waits in barrier 'other'") == [(3,)] * 5
        assert not dialled(clients)


def test_a_fault_costs_a_node_one_message_for_each_neighbour_even_if_all_are_connected():
    with cluster([1] * 10) as clients:
        each(clients, lambda client: client.all_to_all(np.arange(10)))
        assert len(sockets_of(clients[0])) == 9
        sent = Counter()
        for client in clients:
            table = network(client).peers

            def post(peers, content, post=table.post, rank=client.rank):
                sent.update((rank, peer.node) for peer in peers if isinstance(content, News))
                post(peers, content)

            table.post = post
        mailbox = actor(clients[4], "coordinator")
        on_loop(clients[4], lambda: mailbox._blame(mailbox._world.group, [4], OSError("once")))
        assert blamed(outcomes(clients, lambda client: client.recv()), text="once") == [(4,)] * 10
        assert set(sent.values()) == {1}
        assert all(node in overlay.neighbours(rank, 10) for rank, node in sent)
