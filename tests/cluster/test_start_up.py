"""Start-up with a host that stalls, a MASTER_ADDR that means "here", and a forwarded address."""

import contextlib
import json
import os

import pytest

from collective.cluster.launch.master import bootstrap_host
from collective.cluster.orchestrator.locate import Site
from collective.config import Config
from collective.transport import sockets
from tests.cluster.test_launch import placement, variables
from tests.meeting import free_address, on_uvloop
from tests.network import network
from tests.processes import Forked, Job, script

# The process holds its GIL from the moment that the orchestrator's method is first called.
STALLING_HOST = """
import ctypes, json, sys, collective
from collective.cluster.orchestrator.server import Orchestrator

options, method, seconds = map(json.loads, sys.argv[1:])
original = getattr(Orchestrator, method)

def stall(self, *arguments, **more):
    if method == "attach" or sys._getframe(1).f_code.co_name != "attach":
        setattr(Orchestrator, method, original)
        ctypes.PyDLL(None).usleep(int(seconds * 1e6))
    return original(self, *arguments, **more)

setattr(Orchestrator, method, stall)
print(collective.run(lambda client: client.all_reduce(1).wait(), **options), flush=True)
"""


@pytest.mark.parametrize("seconds", [1, pytest.param(14, marks=pytest.mark.slow)])
@pytest.mark.parametrize("method", ["attach", "_open"], ids=["before", "after the handshake"])
def test_the_others_wait_for_a_node_0_that_holds_its_gil(monkeypatch, method, seconds):
    if seconds == 1:
        monkeypatch.setattr("collective.cluster.orchestrator.locate.FOREIGN_SECONDS", 0.1)
    with Job(num_nodes=2, peer_timeout=seconds / 2) as job:
        options = job.options | {"node_rank": 0}
        host = job.enter_context(Forked(STALLING_HOST, options, method, seconds))
        assert job.here(node_rank=1).client.all_reduce(1).wait() == 2
        assert host.stdout.readline() == "[2]\n"


HERE = "RANK=0 WORLD_SIZE=2 MASTER_PORT=7"


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("MASTER_ADDR=localhost COLLECTIVE_TOKEN=t", "[::]:7"),
        ("MASTER_ADDR=0.0.0.0 COLLECTIVE_TOKEN=t LOCAL_RANK=0 LOCAL_WORLD_SIZE=1", "[::]:7"),
        ("MASTER_ADDR=localhost", None),
        ("MASTER_ADDR=localhost COLLECTIVE_INSECURE=1", None),
        ("MASTER_ADDR=localhost COLLECTIVE_TOKEN=t LOCAL_RANK=0 LOCAL_WORLD_SIZE=2", None),
        ("MASTER_ADDR=0.0.0.0 COLLECTIVE_TOKEN=t LOCAL_RANK=0 LOCAL_WORLD_SIZE=2", None),
        ("MASTER_ADDR=localhost COLLECTIVE_TOKEN=t COLLECTIVE_ADDRESS=localhost:8", "localhost:8"),
    ],
)
def test_only_a_master_addr_with_a_token_opens_beyond_loopback(text, address):
    placed = placement(f"{HERE} {text}")
    assert placed.config.address == address
    assert address or placed.meeting.place == "on this host"


@pytest.mark.parametrize(
    ("text", "store", "near"),
    [
        (f"{HERE} MASTER_ADDR=localhost", "localhost", "::"),
        (f"{HERE} MASTER_ADDR=localhost LOCAL_RANK=0 LOCAL_WORLD_SIZE=2", "localhost", "localhost"),
        (f"{HERE} MASTER_ADDR=head", "localhost", "localhost"),
        (f"{HERE} MASTER_ADDR=head", "head", "head"),
        ("MASTER_ADDR=localhost", "localhost", "localhost"),
        ("", "0.0.0.0", "127.0.0.1"),
    ],
)
def test_a_store_opens_beyond_loopback_only_if_it_is_at_master_addr(text, store, near):
    with variables(text):
        assert bootstrap_host(store) == near


SUM = "import collective; print(collective.run(lambda c: c.all_reduce(1).wait())[0], flush=True)"
TORCH_SUM = """
import collective.torch, torch, torch.distributed as dist
dist.init_process_group("collective")
dist.all_reduce(x := torch.ones(1))
print(int(x), flush=True)
dist.destroy_process_group()
"""
BESIDE_GLOO = f"import torch.distributed as dist; dist.init_process_group('gloo'); {SUM}"


@pytest.mark.parametrize(
    ("code", "here", "there"),
    [
        pytest.param(SUM, "localhost", "10.9.0.1", id="localhost"),
        pytest.param(SUM, "0.0.0.0", "10.9.0.1", id="wildcard", marks=pytest.mark.slow),
        pytest.param(SUM, "127.0.0.1", "fd09::1", id="IPv6", marks=pytest.mark.slow),
        pytest.param(TORCH_SUM, "localhost", "10.9.0.1", id="torch", marks=pytest.mark.slow),
        pytest.param(TORCH_SUM, "0.0.0.0", "10.9.0.1", id="torch wildcard", marks=pytest.mark.slow),
        pytest.param(BESIDE_GLOO, "localhost", "10.9.0.1", id="gloo", marks=pytest.mark.slow),
    ],
)
def test_master_addr_may_be_local_on_the_first_host_and_real_elsewhere(code, here, there):
    shared = {"WORLD_SIZE": "3", "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "wire"}
    shared |= {"COLLECTIVE_TOKEN": "t", "COLLECTIVE_CONNECT_TIMEOUT": "60"}
    with network(2) as (first, second), contextlib.ExitStack() as stack:
        ranks = []
        for rank, (host, master) in enumerate([(first, here), (second, there), (first, here)]):
            env = os.environ | shared | {"RANK": str(rank), "MASTER_ADDR": master}
            ranks.append(stack.enter_context(script(code, prefix=host.prefix, env=env)))
        assert [rank.stdout.readline() for rank in ranks] == ["3\n"] * 3


WHERE_IT_LISTENS = """
import asyncio, json, sys
from collective.cluster.orchestrator.locate import Site
from collective.config import Config

for options in json.loads(sys.argv[1]):
    site = asyncio.run(Site.find(Config(address="192.0.2.7:29400", token="t", **options)))
    listeners = site.listen(insist=False)
    bound = [listener.getsockname()[0] for listener in listeners]
    print(json.dumps([bound, site.connection_hosts(bound or ["10.9.0.1"])]), flush=True)
    for listener in listeners:
        listener.close()
"""


def test_a_node_hosts_the_orchestrator_at_an_address_that_it_advertises():
    everywhere, wire = ["0.0.0.0", "::"], ["10.9.0.1"]
    cases = [
        ({"advertise": "192.0.2.7"}, [everywhere, everywhere]),
        ({"advertise": "192.0.2.7", "interface": "10.9.0.1"}, [wire, wire]),
        ({"advertise": "192.0.2.8"}, [[], everywhere]),
        ({}, [[], wire]),
    ]
    with (
        network(1) as (host,),
        script(WHERE_IT_LISTENS, [case[0] for case in cases], prefix=host.prefix) as child,
    ):
        assert [json.loads(line) for line in child.stdout] == [case[1] for case in cases]


@on_uvloop
async def test_advertising_opens_nothing_at_a_loopback_address():
    site = await Site.find(Config(address=free_address(), token="t", advertise="127.0.0.1"))
    (listener,) = site.listen(insist=False)
    with listener:
        assert sockets.local_address(listener).host == "127.0.0.1"
    assert site.connection_hosts(["127.0.0.1"]) == ["127.0.0.1"]
