"""The rendezvous between real processes, and between network namespaces made here."""

import asyncio
import contextlib
import json
import signal

import pytest

from collective.transport import sockets
from tests.meeting import Node, check_mesh, free_address, on_uvloop, standalone
from tests.network import network
from tests.processes import script

NODE = """
import asyncio, json, os, socket, sys, uvloop
from collective.config import Config
from collective.cluster.rendezvous import Rendezvous

async def main(fork=False, hostname=None, **options):
    if hostname:
        socket.sethostname(hostname)
    hooks = {"report": lambda _: None, "probe": lambda _: asyncio.sleep(0, False)}
    node = Rendezvous(Config(**options), arena=None, compiled=True, **hooks)
    formation = await node.enter(["cpu"])
    if fork and os.fork() == 0:
        for connection in formation.connections.values():
            os.write(connection.socket.fileno(), b"from the child")
        print("forked", flush=True)
        sys.stdin.read()
        os._exit(0)
    connections = [connection.socket for connection in formation.connections.values()]
    ends = ["shm" if s.family == socket.AF_UNIX else s.getpeername()[0] for s in connections]
    hosts = [member.host for member in formation.members]
    if not fork:
        print(json.dumps([formation.node_rank, ends, hosts]), flush=True)
    sys.stdin.read()
    await node.close()

uvloop.run(main(**json.loads(sys.argv[1])))
"""


def node_process(prefix=(), **options):
    return script(NODE, options, prefix=prefix)


@pytest.mark.parametrize("transport", ["tcp", "shm"])
@on_uvloop
async def test_a_killed_nodes_forked_child_hides_nothing_and_harms_nothing(transport):
    options = {"address": free_address(), "num_nodes": 2, "transport": transport}
    with node_process(fork=True, node_rank=1, **options) as parent:
        node = Node(node_rank=0, **options)
        formation = await node.enter()
        assert parent.stdout.readline() == "forked\n"
        parent.kill()
        with pytest.raises(ConnectionResetError):
            await sockets.receive(formation.connections[1].socket, 1)
        assert len((await node.reform()).members) == 1


@on_uvloop
async def test_survivors_go_on_without_a_stopped_node_0():
    async with standalone() as address:
        options = {"address": address, "num_nodes": 3}
        nodes = [Node(node_rank=rank, **options) for rank in (1, 2)]
        with node_process(node_rank=0, **options) as stopped:
            await asyncio.gather(*(node.enter() for node in nodes))
            stopped.send_signal(signal.SIGSTOP)
            nodes[0].suspect(0, unreachable=True)
            await asyncio.gather(*(node.reform() for node in nodes))
        await check_mesh(*nodes)


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_32_processes_connect_to_their_neighbours(transport):
    options = {"address": free_address(), "num_nodes": 32, "transport": transport}
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(node_process(**options)) for _ in range(32)]
        reports = [json.loads(child.stdout.readline()) for child in children]
    assert sorted(rank for rank, _, _ in reports) == list(range(32))
    assert {len(ends) for _, ends, _ in reports} == {9}


@pytest.fixture
def two_hosts(tmp_path):
    """Command prefixes for hosts `alpha` and `beta`, which reach nothing but each other.

    Each maps its own name to 127.0.1.1, and has a bridge with the same address as the other's.
    """
    with network(2) as hosts:
        for host, names in zip(hosts, ["alpha\n", "beta\n10.9.0.1 alpha\n"], strict=True):
            (table := tmp_path / host.address).write_text(f"127.0.1.1 {names}")
            host.run(f"""
                mount --bind {table} /etc/hosts
                ip link add docker0 up type bridge
                ip address add 172.17.0.1/16 dev docker0
            """)
        yield [host.prefix for host in hosts]


@pytest.mark.parametrize(
    ("options", "peers"),
    [
        ({"address": "alpha:29400", "token": "t"}, ["10.9.0.2", "10.9.0.1"]),
        ({"address": "[fd09::1]:29400", "insecure": True}, ["fd09::2", "fd09::1"]),
        ({"address": "alpha:29400", "token": "t", "interface": "wire"}, ["10.9.0.2", "10.9.0.1"]),
    ],
)
def test_hosts_meet_at_their_routed_addresses(two_hosts, options, peers):
    alpha, beta = two_hosts
    options = options | {"num_nodes": 3, "connect_timeout": 30}
    with (
        node_process(alpha, hostname="alpha", node_rank=0, **options) as first,
        node_process(beta, hostname="beta", node_rank=1, **options) as second,
        node_process(alpha, hostname="alpha", node_rank=2, **options) as third,
    ):
        reports = [json.loads(child.stdout.readline()) for child in (first, second, third)]
    to_beta, to_alpha = peers
    expected = [[to_beta, "shm"], [to_alpha, to_alpha], ["shm", to_beta]]
    assert [ends for _, ends, _ in reports] == expected
    hosts = reports[0][2]
    assert hosts[0] == hosts[2] != hosts[1]
