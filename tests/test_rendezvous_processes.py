"""The rendezvous between real processes, and between network namespaces made here."""

import asyncio
import contextlib
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from collective.transport import sockets
from tests.meeting import Node, check_mesh, free_address, on_uvloop, standalone

NODE = """
import asyncio, json, os, socket, sys, uvloop
from collective.config import Config
from collective.rendezvous import Rendezvous

async def main(fork=False, hostname=None, **options):
    if hostname:
        socket.sethostname(hostname)
    node = Rendezvous(Config(**options), arena=None, compiled=True, report=lambda: None)
    formation = await node.enter(["cpu"])
    if fork and os.fork() == 0:
        for lane in formation.lanes.values():
            os.write(lane.socket.fileno(), b"from the child")
        print("forked", flush=True)
        sys.stdin.read()
        os._exit(0)
    lanes = [lane.socket for lane in formation.lanes.values()]
    ends = ["shm" if s.family == socket.AF_UNIX else s.getpeername()[0] for s in lanes]
    hosts = [member.host for member in formation.members]
    if not fork:
        print(json.dumps([formation.node_rank, ends, hosts]), flush=True)
    sys.stdin.read()
    await node.close()

uvloop.run(main(**json.loads(sys.argv[1])))
"""


@contextlib.contextmanager
def process(command):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, cwd=Path(__file__).parents[1], **pipes) as child:
        try:
            yield child
        finally:
            child.kill()


def node_process(prefix=(), **options):
    return process([*prefix, sys.executable, "-c", NODE, json.dumps(options)])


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
            await sockets.receive(formation.lanes[1].socket, 1)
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
def test_32_processes_form_a_full_mesh(transport):
    options = {"address": free_address(), "num_nodes": 32, "transport": transport}
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(node_process(**options)) for _ in range(32)]
        reports = [json.loads(child.stdout.readline()) for child in children]
    assert sorted(rank for rank, _, _ in reports) == list(range(32))
    assert {len(ends) for _, ends, _ in reports} == {31}


@pytest.fixture
def two_hosts(tmp_path):
    """Command prefixes for hosts `alpha` and `beta`, which reach nothing but each other.

    Each maps its own name to 127.0.1.1, and has a bridge with the same address as the other's.
    """
    unshare = ["unshare", "--net", "--mount", "--uts"]
    try:
        subprocess.run([*unshare, "ip", "link", "add", "type", "veth"], check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs iproute2 and the right to make network namespaces")
    with contextlib.ExitStack() as stack:
        holders = [stack.enter_context(process([*unshare, "sh", "-c", "echo; cat"])) for _ in "ab"]
        assert [holder.stdout.readline() for holder in holders] == ["\n", "\n"]
        enter = [["nsenter", "-t", str(h.pid), "-n", "-m", "-u", "--wd=."] for h in holders]
        cable = f"ip link add wire type veth peer name wire netns {holders[1].pid}"
        subprocess.run([*enter[0], *cable.split()], check=True)
        for n, names in enumerate(["127.0.1.1 alpha\n", "127.0.1.1 beta\n10.9.0.1 alpha\n"]):
            (table := tmp_path / f"hosts{n}").write_text(names)
            script = f"""
                mount --bind {table} /etc/hosts
                ip link add docker0 type bridge
                ip address add 172.17.0.1/16 dev docker0
                ip address add 10.9.0.{n + 1}/24 dev wire
                ip address add fd09::{n + 1}/64 dev wire nodad
                for device in lo docker0 wire; do ip link set $device up; done
            """
            subprocess.run([*enter[n], "sh", "-ec", script], check=True)
        yield enter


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
