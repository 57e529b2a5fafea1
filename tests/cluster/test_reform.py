"""A running job's dealings with the orchestrator: reform, joiners, the store and status."""

import asyncio
import socket
import time

import msgpack
import pytest

from collective.cluster.orchestrator import client, reports, server, suspicions
from collective.cluster.orchestrator.service import query_status
from collective.config import Config
from collective.errors import ClosedError, CollectiveTimeoutError, PeerLostError, UsageError
from collective.transport import mesh, sockets
from tests.meeting import (
    Node,
    background,
    check_mesh,
    free_address,
    job_status,
    on_uvloop,
    standalone,
    start,
)


async def reform(*nodes, **options):
    await asyncio.gather(*(node.reform(**options) for node in nodes))
    await check_mesh(*nodes)


def deafen(node):
    """The orchestrator that `node` hosts stays connected, and answers nothing."""
    node._seeker.orchestrator._receive = lambda *_: None


@on_uvloop
async def test_survivors_keep_their_order_and_ids_and_joiners_follow():
    async with standalone() as address:
        a, b, c = await start(3, address)
        ids, joiner = [b.id, c.id], Node(address=address, join=True)
        await b.store("set", "key", b"\7")
        assert await b.joiners(0, 0) == 0
        async with background(joiner.enter(["cpu"] * 2)) as entry:
            await job_status(address, lambda job: job["joiners"] and job["joiners"][0]["waiting"])
            answers = [await c.joiners(0, 0), await c.joiners(0, 1), await c.joiners(9, 0)]
            assert answers == [0, 1, 1]
            a.crash()
            await asyncio.gather(c.reform(), b.reform(), entry)
        await check_mesh(b, c, joiner)
        assert ([b.id, c.id], b.formation.epoch) == (ids, 1)
        assert await joiner.store("get", "key") == b"\7"
        assert await joiner.joiners(0, 1) == 0


@on_uvloop
async def test_an_evicted_node_is_told_so_and_why(monkeypatch):
    monkeypatch.setattr(suspicions, "GRACE", 0.2)
    a, b, c = await start(3, devices=["cpu"] * 2)
    async with background(reform(a, c)) as reformed:
        await job_status(a.address, lambda job: job["phase"] == "reforming")
        c.suspect(1, unreachable=True)
        await reformed
    with pytest.raises(PeerLostError, match=r"evicted.*node 2 .* lost its connection") as caught:
        await b.reform()
    assert caught.value.ranks == (2, 3)


@on_uvloop
async def test_of_a_partition_only_the_larger_side_goes_on():
    async with standalone() as address:
        nodes = await start(5, address)
        for a in (0, 1):
            for b in (2, 3, 4):
                nodes[a].suspect(b, unreachable=True)
                nodes[b].suspect(a, unreachable=True)
        outcomes = await asyncio.gather(*(n.reform() for n in nodes), return_exceptions=True)
        await check_mesh(*nodes[2:])
        assert all(isinstance(o, PeerLostError) and "evicted" in str(o) for o in outcomes[:2])


@on_uvloop
async def test_reform_times_out_naming_the_absent_ranks_and_can_be_tried_again():
    a, b, c = await start(3, devices=["cpu"] * 2)
    calls = a.reform(timeout=0.1), c.reform(timeout=0.15)
    for error in await asyncio.gather(*calls, return_exceptions=True):
        assert isinstance(error, CollectiveTimeoutError)
        assert error.ranks == (2, 3) and "ranks 2-3 had not called reform()" in str(error)
    async with background(b.reform()):
        await job_status(a.address, lambda job: job["phase"] == "reforming")
    await job_status(a.address, lambda job: job["phase"] == "running")
    await reform(a, b, c)


@on_uvloop
async def test_reform_times_out_naming_the_ranks_that_have_not_connected():
    a, b = await start(2)
    b.probes[a.id] = a.probes[b.id] = asyncio.Event().wait
    async with background(b.reform()):
        with pytest.raises(CollectiveTimeoutError, match="rank 1 had not connected") as caught:
            await a.reform(timeout=0.3)
    assert caught.value.ranks == (1,)


@on_uvloop
async def test_too_few_survivors_wait_for_joiners():
    a, b = await start(2)
    await b.close()
    with pytest.raises(CollectiveTimeoutError, match="min_nodes=2") as caught:
        await a.reform(min_nodes=2, timeout=0.05)
    assert caught.value.ranks == (1,)
    joiner = Node(address=a.address, join=True)
    await asyncio.gather(a.reform(min_nodes=2), joiner.enter())
    await check_mesh(a, joiner)


@pytest.mark.parametrize("fault", ["crashes", "refuses connections"])
@on_uvloop
async def test_a_failure_during_reform_leads_to_an_epoch_without_the_culprit(monkeypatch, fault):
    nodes = await start(3, transport="tcp")
    original = mesh.Mesh.build

    async def build(self, spec, *more):
        if self is nodes[2]._mesh:
            nodes[2].crash() if fault == "crashes" else self.connector.close()
        return await original(self, spec, *more)

    monkeypatch.setattr(mesh.Mesh, "build", build)
    outcomes = await asyncio.gather(*(node.reform() for node in nodes), return_exceptions=True)
    await check_mesh(*nodes[:2])
    assert outcomes[0].epoch == 1
    assert isinstance(outcomes[2], ClosedError if fault == "crashes" else PeerLostError)


@on_uvloop
async def test_a_joiner_may_come_first_and_hears_if_the_job_ends():
    address = free_address()
    async with background(Node(address=address, join=True).enter()) as entry:
        (node,) = await start(1, address)
        await job_status(address, lambda job: job["joiners"])
        with pytest.raises(CollectiveTimeoutError, match="did not call reform"):
            await Node(address=address, join=True, connect_timeout=0.2).enter()
        await node.close()
        with pytest.raises(PeerLostError, match="job ended"):
            await entry


@on_uvloop
async def test_a_lost_orchestrator_is_named_with_the_ranks_that_hosted_it():
    a, b = await start(2, devices=["cpu"] * 2)
    async with background(b.store("get", "never")) as pending:
        await b.store("check", [])
        a.crash()
        for call in (pending, b.reform(), b.joiners(0, 0)):
            with pytest.raises(PeerLostError, match=f"at {a.address}.*ranks 0-1") as caught:
                await call
            assert caught.value.ranks == (0, 1)


@on_uvloop
async def test_a_silent_orchestrator_is_lost_but_a_members_only_once_it_is_suspected(monkeypatch):
    monkeypatch.setattr(client, "_DOUBTED_SECONDS", 0.1)
    a, b = await start(2, peer_timeout=0.2)
    (outsider,) = await start(1, a.address, job="other", peer_timeout=0.2)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(outsider.store("get", "never"), 0.4)
    deafen(a)
    async with background(b.store("get", "never")) as pending:
        with pytest.raises(PeerLostError, match="silent") as caught:
            await outsider.store("get", "never")
        assert caught.value.ranks == ()
        assert not (await asyncio.wait([pending], timeout=0.2))[0]
        b.suspect(0, unreachable=True)
        with pytest.raises(PeerLostError, match="silent") as caught:
            await pending
        assert caught.value.ranks == (0,)
    a.crash()


@on_uvloop
async def test_a_stall_of_this_process_is_not_taken_for_the_orchestrators():
    async with standalone() as address:
        (node,) = await start(1, address, peer_timeout=0.2)
        async with background(node.store("get", "key")) as pending:
            await node.store("check", [])
            time.sleep(0.4)
            await node.store("set", "key", b"\1")
            assert await pending == b"\1"


@on_uvloop
async def test_the_store_waits_adds_and_keeps_each_nodes_order():
    a, b = await start(2)
    waits = asyncio.gather(a.store("get", "x"), a.store("wait", ["x", "y\ud800"]))
    totals = await asyncio.gather(*(node.store("add", "n", 1) for node in [a, b] * 200))
    assert sorted(totals) == list(range(1, 401)) and totals[1::2] == sorted(totals[1::2])
    assert msgpack.unpackb(await b.store("get", "n")) == 400
    await b.store("set", "x", b"\xa1x")
    assert not waits.done() and not await a.store("check", ["x", "y\ud800"])
    await b.store("add", "y\ud800", -5)
    assert await waits == [b"\xa1x", None]
    assert [await a.store("delete", "x"), await b.store("delete", "x")] == [True, False]


@pytest.mark.parametrize(
    ("value", "amount"), [("1", 1), (1.0, 1), (True, 1), (2**64 - 1, 1), (0, 2**70), (0, 1.5)]
)
@on_uvloop
async def test_a_bad_add_changes_nothing(value, amount):
    node = Node()
    await node.enter()
    await node.store("set", "key", msgpack.packb(value))
    with pytest.raises(UsageError, match=r"store\.add"):
        await node.store("add", "key", amount)
    assert await node.store("get", "key") == msgpack.packb(value)


@on_uvloop
async def test_the_store_takes_64_mib_and_refuses_more():
    _, node = await start(2)
    value = msgpack.packb(bytes(range(256)) * (1 << 18))
    _, back = await asyncio.gather(node.store("set", "big", value), node.store("get", "big"))
    assert back == value
    with pytest.raises(UsageError, match="64 MiB"):
        await node.store("set", "big", bytes(65 << 20))


@on_uvloop
async def test_a_cancelled_or_orphaned_wait_is_withdrawn():
    a, b = await start(2)
    store = a._seeker.orchestrator._jobs["default"]._store
    async with background(b.store("wait", ["x", "y"])):
        await asyncio.sleep(0)
        await b.store("check", [])
        assert set(store._waiters) == {"x", "y"}
    async with background(b.store("get", "z")):
        await asyncio.sleep(0)
        await b.store("check", [])
        assert set(store._waiters) == {"z"}
        await b.close()
    assert not store._waiters


@on_uvloop
async def test_the_store_dies_with_its_run_though_the_next_is_waiting():
    async with standalone() as address:
        a, b = await start(2, address)
        await a.store("set", "key", b"\1")
        await a.close()
        again = [Node(address=address, num_nodes=2, node_rank=rank) for rank in range(2)]
        async with background(again[0].enter()) as entry:
            await job_status(address, lambda job: job["next_run"])
            await b.close()
            await asyncio.gather(entry, again[1].enter())
        assert not await again[0].store("check", ["key"])


@on_uvloop
async def test_a_closing_host_lingers_for_members_that_use_the_store(monkeypatch):
    monkeypatch.setattr(server, "LINGER_SECONDS", 600)
    a, b = await start(2)
    await a.store("set", "key", b"\1")
    async with background(a.close()) as closing:
        assert not (await asyncio.wait([closing], timeout=0.05))[0]
        assert await b.store("get", "key") == b"\1"
        await b.close()
        await closing


@on_uvloop
async def test_status_shows_members_and_their_reports_as_plain_text(monkeypatch, caplog):
    monkeypatch.setattr(reports, "REPORT_SECONDS", 0.25)
    monkeypatch.setattr(socket, "gethostname", lambda: "host\x1b[2J")
    address = free_address()
    answers = [lambda _: {0: ["wait\n"]}, lambda _: 1 / 0, lambda _: {(1, 2): 3}, lambda _: "no"]
    nodes = [
        Node(address=address, num_nodes=4, node_rank=rank, report=report)
        for rank, report in enumerate(answers)
    ]
    await asyncio.gather(*(node.enter(["cpu"] * 2) for node in nodes))
    nodes[3]._client.receive = lambda *_: None
    job = await job_status(address)
    assert (job["phase"], job["epoch"], job["joiners"]) == ("running", 0, [])
    assert [member["report"] for member in job["members"]] == [{0: ["wait\\n"]}, None, None, None]
    assert job["members"][1]["ranks"] == [2, 3]
    assert job["members"][1]["hostname"] == "host\\x1b[2J"
    assert "cannot report this node's status" in caplog.messages
    caplog.clear()
    nodes[3].crash()
    with pytest.raises(PeerLostError, match="no orchestrator"):
        await query_status(Config(address=free_address()))


@on_uvloop
async def test_closing_ends_pending_calls():
    a, _ = await start(2)
    calls = asyncio.gather(a.reform(), a.joiners(0, 0), return_exceptions=True)
    await job_status(a.address, lambda job: job["phase"] == "reforming")
    await a.close()
    assert isinstance((await calls)[0], ClosedError)
    with pytest.raises(ConnectionRefusedError):
        await sockets.dial(sockets.Address("127.0.0.1", int(a.address.partition(":")[2])))
