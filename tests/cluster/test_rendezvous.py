"""Start-up, with real sockets on loopback."""

import asyncio
import logging
import mmap
import os
import pickle
import random
import socket
import struct

import psutil
import pytest

from collective.address import parse_address
from collective.cluster.orchestrator import locate, messages
from collective.errors import (
    AuthError,
    ClosedError,
    CollectiveTimeoutError,
    ConfigError,
    PeerLostError,
)
from collective.transport import channel, handshake, hosts, memfd, mesh, sharing, sockets
from collective.transport.connection import RINGS_FILE_BYTES
from collective.transport.listener import Endpoint, Listener
from collective.transport.waiting import Tasks
from tests.meeting import (
    Node,
    background,
    check_mesh,
    descriptors,
    free_address,
    job_status,
    on_uvloop,
    standalone,
    start,
)


def listening():
    found = psutil.Process().net_connections("tcp")
    return {sockets.Address(*c.laddr) for c in found if c.status == psutil.CONN_LISTEN}


async def dropped(sock):
    with sock, pytest.raises(ConnectionError):
        while True:
            await sockets.receive_some(sock, 999)


@on_uvloop
async def test_one_node_without_an_address_opens_no_socket():
    before = descriptors()
    node = Node()
    first = await node.enter(["cpu", "cpu"])
    assert (first.epoch, first.connections, first.members[0].devices) == (0, {}, ("cpu", "cpu"))
    assert await node.store("add", "n", 2) == 2
    assert await node.joiners(0, 0) == 0
    second = await node.reform()
    assert (second.epoch, second.members[0].id) == (1, first.members[0].id)
    assert second.key != first.key
    assert descriptors() == before
    await node.close()
    with pytest.raises(ClosedError):
        await node.store("get", "n")


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "localhost"])
@on_uvloop
async def test_nodes_start_in_any_order_with_ranks_given_or_assigned(host):
    address = free_address().replace("127.0.0.1", host) if host != "::1" else free_address(host)
    nodes = [
        Node(address=address, num_nodes=4, node_rank=rank, transport="tcp", token="t")
        for rank in (3, 1, None, None)
    ]
    await asyncio.gather(*(node.enter(["cpu"] * (i + 1)) for i, node in enumerate(nodes)))
    await check_mesh(nodes[2], nodes[1], nodes[3], nodes[0])
    assert [len(member.devices) for member in nodes[0].formation.members] == [3, 2, 4, 1]
    for connection in nodes[0].formation.connections.values():
        assert connection.rings is None and not connection.socket.getblocking()
        assert connection.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


@on_uvloop
async def test_every_address_of_a_name_is_tried():
    async with standalone("[::1]:0") as address:
        await check_mesh(*await start(2, address.replace("[::1]", "localhost"), serve=False))


@on_uvloop
async def test_node_0_can_bind_port_0_and_publish_the_address():
    first = Node(address="127.0.0.1:0", num_nodes=2, node_rank=0)
    second = Node(address=await first.host(), num_nodes=2, node_rank=1)
    await asyncio.gather(second.enter(), first.enter())
    await check_mesh(first, second)


@on_uvloop
async def test_nodes_of_one_host_share_sealed_rings_and_their_arenas():
    address, arenas = free_address(), [memfd.create("arena") for _ in range(2)]
    nodes = [
        Node(address=address, num_nodes=3, node_rank=0, arena=arenas[0]),
        Node(address=address, num_nodes=3, node_rank=1, arena=arenas[1]),
        Node(address=address, num_nodes=3, node_rank=2, compiled=False),
    ]
    a, b, c = await asyncio.gather(*(node.enter() for node in nodes))
    await check_mesh(*nodes)
    with (
        mmap.mmap(a.connections[1].rings, 0) as ours,
        mmap.mmap(b.connections[0].rings, 0) as theirs,
    ):
        ours[-1] = 7
        assert (len(theirs), theirs[-1]) == (RINGS_FILE_BYTES, 7)
    with pytest.raises(PermissionError):
        os.ftruncate(a.connections[1].rings, 0)
    assert os.path.sameopenfile(a.connections[1].arena, arenas[1])
    assert os.path.sameopenfile(b.connections[0].arena, arenas[0])
    assert [connection.rings for connection in c.connections.values()] == [None, None]
    for arena in arenas:
        os.close(arena)


@pytest.mark.parametrize("side", ["offer", "accept"])
@on_uvloop
async def test_without_shared_memory_auto_takes_tcp_and_shm_is_refused(monkeypatch, caplog, side):
    async def refuse(*_):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(sharing, side, refuse)
    nodes = await start(2)
    await check_mesh(*nodes)
    assert nodes[0].formation.connections[1].socket.family == socket.AF_INET
    assert "operation not permitted" in caplog.text
    options = {"address": free_address(), "num_nodes": 2, "transport": "shm"}
    entries = (Node(**options).enter() for _ in range(2))
    for error in await asyncio.gather(*entries, return_exceptions=True):
        assert isinstance(error, ConfigError) and "cannot share memory" in str(error)


@on_uvloop
async def test_shm_needs_the_core_and_one_host(monkeypatch):
    options = {"address": free_address(), "num_nodes": 2, "transport": "shm"}
    with pytest.raises(ConfigError, match="compiled core"):
        await Node(compiled=False, **options).enter()
    async with background(Node(**options).enter()):
        await job_status(options["address"])
        monkeypatch.setattr(hosts, "host_identity", lambda: "elsewhere")
        with pytest.raises(ConfigError, match="one host"):
            await Node(**options).enter()


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        pytest.param(
            {"node_rank": 0}, ConfigError, f"node_rank=0 .* taken by pid {os.getpid()}", id="taken"
        ),
        ({"num_nodes": 3}, ConfigError, "num_nodes=3, .* num_nodes=2"),
        ({"transport": "tcp"}, ConfigError, "transport='tcp', .* transport='auto'"),
        ({"local_strategy": "ring"}, ConfigError, "local_strategy='ring'"),
        ({"global_strategy": "tree", "join": True}, ConfigError, "global_strategy='tree:2'"),
        ({"reproducible": True}, ConfigError, "reproducible=True, .* reproducible=False"),
        ({"serve": True}, ConfigError, "already in use"),
        ({"token": "wrong"}, AuthError, "token differs"),
        ({"token": None}, AuthError, "this process has none"),
        ({"interface": "192.0.2.77"}, ConfigError, "neither an interface"),
    ],
)
@on_uvloop
async def test_a_newcomer_that_does_not_fit_is_refused_and_harms_nothing(change, error, text):
    address = free_address()
    options = {"address": address, "num_nodes": 2, "token": "t", "node_rank": 1}
    first, second = Node(**options | {"node_rank": 0}), Node(**options)
    async with background(first.enter()) as entry:
        await job_status(address, token="t")
        with pytest.raises(error, match=text):
            await Node(**options | change).enter()
        await asyncio.gather(entry, second.enter())
    with pytest.raises(error, match=text):
        await Node(**options | change).enter()
    await check_mesh(first, second)


@on_uvloop
async def test_a_node_too_many_is_pointed_to_join():
    first, _ = await start(2)
    with pytest.raises(ConfigError, match="join=True"):
        await Node(address=first.address, num_nodes=2).enter()


@on_uvloop
async def test_an_address_off_loopback_needs_a_token_before_any_socket_opens(monkeypatch):
    monkeypatch.setattr(sockets, "_open", None)
    with pytest.raises(AuthError, match="insecure=True") as caught:
        await Node(address="192.0.2.77:1", num_nodes=2).enter()
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), ConfigError)


@on_uvloop
async def test_a_time_out_names_the_missing_nodes_even_after_the_host_gave_up():
    address = free_address()
    nodes = [
        Node(address=address, num_nodes=5, node_rank=rank, connect_timeout=seconds)
        for rank, seconds in ((0, 0.4), (1, 0.3), (3, 0.5))
    ]
    for error in await asyncio.gather(*(n.enter() for n in nodes), return_exceptions=True):
        assert isinstance(error, CollectiveTimeoutError)
        assert error.ranks == (2, 4) and "nodes 2, 4 of 5 had not arrived" in str(error)
    with pytest.raises(CollectiveTimeoutError, match="connection refused") as caught:
        await Node(address=address, num_nodes=2, node_rank=1, connect_timeout=0.05).enter()
    assert caught.value.ranks == (0,)


@pytest.mark.parametrize("node_rank", [0, 1])
@pytest.mark.parametrize("manner", ["answers", "echoes", "hangs up"])
@on_uvloop
async def test_another_service_at_the_address_is_a_config_error(monkeypatch, manner, node_rank):
    monkeypatch.setattr(locate, "FOREIGN_SECONDS", 0.05)

    async def service(sock):
        request = await sockets.receive_some(sock, 999)
        if manner != "hangs up":
            await sockets.send(sock, b"\x1b[2J" if manner == "answers" else request)
            await sockets.readable(sock)
        sock.close()

    listener, tasks = sockets.listen(sockets.Address("127.0.0.1", 0)), Tasks()
    address = str(sockets.local_address(listener))
    acceptor = sockets.Acceptor([listener], service, tasks)
    with pytest.raises(ConfigError, match=f"another service holds {address}") as caught:
        await Node(address=address, num_nodes=2, node_rank=node_rank).enter()
    assert str(caught.value).isprintable()
    acceptor.close()
    await tasks.close()


@pytest.mark.parametrize("node_rank", [0, 1])
@on_uvloop
async def test_a_silent_listener_is_waited_for_until_the_time_out(monkeypatch, caplog, node_rank):
    monkeypatch.setattr(locate, "FOREIGN_SECONDS", 0.02)
    with sockets.listen(sockets.Address("127.0.0.1", 0)) as busy:
        options = {"address": str(sockets.local_address(busy)), "node_rank": node_rank}
        with pytest.raises(CollectiveTimeoutError, match="another service, or a stalled node 0"):
            await Node(num_nodes=2, connect_timeout=0.5, **options).enter()
    (warning,) = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert "says nothing" in warning.getMessage()
    caplog.clear()


@on_uvloop
async def test_strangers_at_every_port_are_dropped_and_all_ports_are_on_loopback(monkeypatch):
    monkeypatch.setattr(sockets, "STRANGER_SECONDS", 0.25)
    before, address = listening(), free_address()
    first, second = (Node(address=address, num_nodes=2, transport="tcp") for _ in range(2))
    async with background(first.enter()) as entry:
        await job_status(address)
        ports = listening() - before
        assert [port.host for port in ports] == ["127.0.0.1"] * 2
        strangers = []
        for port in ports:
            for words in (b"GET /healthz HTTP/1.1\r\n\r\n", b"", handshake.HELLO):
                strangers.append(await sockets.dial(port))
                await sockets.send(strangers[-1], words)
        await asyncio.gather(*map(dropped, strangers))
        await asyncio.gather(entry, second.enter())
    await check_mesh(first, second)
    own = {node.formation.mesh.connector.endpoint.addresses[0] for node in (first, second)}
    assert listening() - before == {parse_address(address), *own}
    assert {port.host for port in own} == {"127.0.0.1"}


@on_uvloop
async def test_a_crowd_of_strangers_is_bounded_and_keeps_no_node_out(monkeypatch):
    monkeypatch.setattr(sockets, "MAX_STRANGERS", 8)
    monkeypatch.setattr(sockets, "_CROWDED_SECONDS", 0.05)
    monkeypatch.setattr(sockets, "STRANGER_SECONDS", 600)
    async with standalone() as address:
        crowd = [await sockets.dial(parse_address(address)) for _ in range(24)]
        await check_mesh(*await start(1, address))
        await asyncio.gather(*map(dropped, crowd[:16]))
    await asyncio.gather(*map(dropped, crowd[16:]))


@pytest.mark.parametrize(
    "data",
    [
        struct.pack("!II", 1 << 31, 0),
        struct.pack("!II", 1, 0) + b"\xc1",
        channel.frame(["Profile", 1]),
        channel.frame(messages.Call(0, messages.Get("key"))),
        channel.frame(messages.Commit(0)),
        channel.frame([]),
    ],
)
@on_uvloop
async def test_a_malformed_message_costs_only_its_own_connection(data):
    (node,) = await start(1)
    sock = await sockets.dial(parse_address(node.address))
    await handshake.introduce(sock, handshake.Purpose.ORCHESTRATOR, handshake.Terms(None))
    await sockets.send(sock, data)
    await dropped(sock)
    assert await node.store("add", "key", 1) == 1


@on_uvloop
async def test_a_connection_reaches_only_the_expected_node(monkeypatch):
    """Node 2 advertises node 1's port first, as hosts with the same private address do."""
    made, original = [], Listener.__init__

    def advertise(self, config, *args, **kwargs):
        original(self, config, *args, **kwargs)
        made.append(self.endpoint)
        if config.node_rank == 2:
            addresses = made[1].addresses + self.endpoint.addresses
            self.endpoint = Endpoint(self.endpoint.host, addresses, None)

    monkeypatch.setattr(Listener, "__init__", advertise)
    options = {"address": free_address(), "num_nodes": 3, "transport": "tcp"}
    nodes = [Node(node_rank=rank, **options) for rank in range(3)]
    async with background(asyncio.gather(nodes[0].enter(), nodes[1].enter())) as entries:
        await job_status(options["address"], lambda job: job["missing"] == [2])
        await asyncio.gather(entries, nodes[2].enter())
    await check_mesh(*nodes)


@pytest.mark.parametrize("culprit", [0, 2])
@on_uvloop
async def test_a_crash_while_the_first_connections_are_made_is_named(monkeypatch, culprit):
    address, original = free_address(), mesh.Mesh.build
    nodes = [Node(address=address, num_nodes=3, node_rank=rank) for rank in range(3)]

    async def build(self, spec, *more):
        if spec.node_rank == culprit:
            return nodes[culprit].crash() or await asyncio.Event().wait()
        return await original(self, spec, *more)

    monkeypatch.setattr(mesh.Mesh, "build", build)
    errors = await asyncio.gather(*(node.enter() for node in nodes), return_exceptions=True)
    del errors[culprit]
    for error in errors:
        assert isinstance(error, PeerLostError)
        assert error.ranks == (culprit,) and f"node {culprit}" in str(error)


@on_uvloop
async def test_jobs_of_different_names_never_mix():
    async with standalone() as address:
        ours, theirs = await asyncio.gather(start(2, address, job="a"), start(3, address, job="b"))
        await check_mesh(*ours)
        await check_mesh(*theirs)
        await ours[0].store("set", "key", b"\1")
        assert not await theirs[0].store("check", ["key"])


@on_uvloop
async def test_a_host_name_may_hold_lone_surrogates_and_is_shown_escaped(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "host\udc80")
    async with standalone() as address:
        nodes = await start(2, address, job="größe")
        await check_mesh(*nodes)
        assert nodes[0].formation.members[1].hostname == "host\\udc80"
        job = await job_status(address, name="größe")
        assert [member["hostname"] for member in job["members"]] == ["host\\udc80"] * 2


@pytest.mark.parametrize("runs", [25, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("ranked", [True, False])
@pytest.mark.parametrize("embedded", [True, False])
@on_uvloop
async def test_programs_connect_and_close_again_and_again_while_racing(embedded, ranked, runs):
    async def program(address, rank):
        rng, keys = random.Random(rank), []
        for _ in range(runs):
            node = Node(address=address, num_nodes=3, node_rank=rank if ranked else None)
            keys.append((await node.enter()).key)
            await asyncio.sleep(rng.choice([0, 0, 0.003]))
            await node.close()
        return keys

    async with standalone() as served:
        address = free_address() if embedded else served
        a, b, c = await asyncio.gather(*(program(address, rank) for rank in range(3)))
    assert a == b == c and len(set(a)) == runs


@on_uvloop
async def test_cancelling_or_closing_at_any_step_of_entry_leaves_nothing(caplog):
    for steps in range(45):
        for by_closing in (False, True):
            address = free_address()
            nodes = [Node(address=address, num_nodes=2, node_rank=rank) for rank in range(2)]
            entries = [asyncio.create_task(node.enter()) for node in nodes]
            for _ in range(steps):
                await asyncio.sleep(0)
            for node, entry in zip(nodes, entries, strict=True):
                await node.close() if by_closing else entry.cancel()
            outcomes = await asyncio.gather(*entries, return_exceptions=True)
            expected = asyncio.CancelledError, ClosedError, PeerLostError
            assert all(isinstance(o, expected) or o.epoch == 0 for o in outcomes)
            for node in nodes:
                await node.close()
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
