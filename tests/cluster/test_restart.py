"""A stand-alone orchestrator is restarted, and its jobs' nodes restore what it knew."""

import asyncio
import contextlib

import pytest

from collective import CollectiveTimeoutError, PeerLostError
from collective.cluster.orchestrator import recovery, restoration, suspicions
from tests.cluster.test_sessions import CHECK, Relay, reform
from tests.meeting import Node, background, check_mesh, job_status, on_uvloop, standalone, start
from tests.processes import Job, blamed, everywhere, orchestrator


@pytest.fixture
def quick_return(monkeypatch):
    for module in recovery, restoration:
        monkeypatch.setattr(module, "RETURN_SECONDS", 0.2)
    monkeypatch.setattr(suspicions, "CLOSED_GRACE", 0.2)


def test_nodes_find_a_restarted_orchestrator_reform_and_are_told_that_the_keys_are_gone():
    with Job(num_nodes=3) as job:
        address = job.options["address"]
        with orchestrator(address):
            nodes = [job.away(node_rank=rank) for rank in range(3)]
            assert everywhere(nodes, CHECK) == [3] * 3
            nodes[0].tell("client.store.get('never').wait()")
        nodes[1].tell("client.store.add('n', 1).wait()")
        nodes[2].tell("client.store.check('n').wait()")
        job.enter_context(orchestrator(address))
        assert blamed([node.answer() for node in nodes], text="old keys are gone") == [()] * 3
        nodes[0].do("client.store.set('new', 5).wait()")
        assert nodes[1].do("answer = client.store.get('new').wait()") == 5
        code = "client = client.reform().wait(); answer = client.all_reduce(1).wait()"
        assert everywhere(nodes, code) == [3] * 3
        late = nodes[2].do("client.store.get('n', timeout=0.1).wait()")
        assert blamed([late], CollectiveTimeoutError, "old keys are gone")


def test_nodes_that_closed_while_it_was_down_are_not_waited_for():
    with Job(num_nodes=3, peer_timeout=600) as job:
        with orchestrator(job.options["address"]):
            last, *others = [job.away(node_rank=rank) for rank in range(3)]
            assert everywhere([last, *others], CHECK) == [3] * 3
        everywhere(others, "coordinator.close().wait()")
        job.enter_context(orchestrator(job.options["address"]))
        assert last.do("answer = client.reform(timeout=15).wait().world_size") == 1


@on_uvloop
async def test_a_joiner_enters_a_restored_job_with_an_id_of_its_own():
    async with contextlib.AsyncExitStack() as stack:
        async with standalone() as address:
            a, b = await start(2, address)
            early, late = (Node(address=address, join=True) for _ in range(2))
            first = await stack.enter_async_context(background(early.enter()))
            await job_status(address, lambda job: job["joiners"] and job["joiners"][0]["waiting"])
            assert await a.joiners(0, 0) == 1
        async with standalone(address):
            await job_status(address, lambda job: job["joiners"] and len(job["members"]) == 2)
            second = await stack.enter_async_context(background(late.enter()))
            await job_status(address, lambda job: sum(j["waiting"] for j in job["joiners"]) == 2)
            assert [await b.joiners(0, 0), await b.joiners(0, 1)] == [1, 2]
            await asyncio.gather(a.reform(), b.reform(), first, second)
            await check_mesh(a, b, early, late)
            assert len({node.id for node in (a, b, early, late)}) == 4
            await asyncio.gather(*(node.close() for node in (a, b, early, late)))


@pytest.mark.parametrize("stride", [15, pytest.param(1, marks=pytest.mark.slow)])
@on_uvloop
async def test_a_restart_at_any_step_of_a_reform_leaves_all_in_one_epoch(quick_return, stride):
    async with contextlib.AsyncExitStack() as stack:
        address = await stack.enter_async_context(standalone())
        nodes = await start(3, address)
        for epoch, steps in enumerate(range(0, 45, stride), 1):
            reforming = asyncio.ensure_future(reform(*nodes))
            for _ in range(steps):
                await asyncio.sleep(0)
            await stack.aclose()
            await stack.enter_async_context(standalone(address))
            await reforming
            assert nodes[0].formation.epoch == epoch
        await asyncio.gather(*(node.close() for node in nodes))


@on_uvloop
async def test_a_start_up_goes_on_under_a_restarted_orchestrator():
    async with contextlib.AsyncExitStack() as stack:
        async with standalone() as address:
            a, b = (Node(address=address, num_nodes=2, serve=False) for _ in range(2))
            entry = await stack.enter_async_context(background(a.enter()))
            await job_status(address)
        async with standalone(address):
            await job_status(address)
            await asyncio.gather(entry, b.enter())
            await check_mesh(a, b)
            await asyncio.gather(a.close(), b.close())


@on_uvloop
async def test_a_node_that_was_killed_in_the_meantime_is_not_waited_for(quick_return):
    async with standalone() as address:
        a, b, c = await start(3, address, peer_timeout=600)
    c.crash()
    a.suspect(2, refused=True)
    async with standalone(address):
        await reform(a, b)
        await asyncio.gather(a.close(), b.close())


@pytest.mark.parametrize("others", ["return", "have finished"])
@on_uvloop
async def test_a_node_that_missed_its_eviction_cannot_go_on_after_a_restart(quick_return, others):
    async with contextlib.AsyncExitStack() as stack:
        async with standalone() as address:
            relay = await stack.enter_async_context(contextlib.aclosing(Relay(address)))
            a, b, stale = (
                Node(address=where, num_nodes=3, node_rank=rank, serve=False, peer_timeout=0.5)
                for rank, where in enumerate([address, address, relay.address])
            )
            await asyncio.gather(a.enter(), b.enter(), stale.enter())
            relay.is_blocked = True
            relay.reset()
            await reform(a, b)
            if others == "have finished":
                await asyncio.gather(a.close(), b.close())
        async with standalone(address):
            relay.is_blocked = False
            await job_status(address, lambda job: len(job["members"]) == 1 + (others == "return"))
            text = "evicted" if others == "return" else "only 1 of the job's 3 nodes"
            with pytest.raises(PeerLostError, match=text):
                await stale.reform()
            if others == "return":
                await reform(a, b)
            await asyncio.gather(a.close(), b.close())


@on_uvloop
async def test_a_node_whose_reform_failed_while_it_was_down_is_waited_for(quick_return):
    async with standalone() as address:
        a, b = await start(2, address, peer_timeout=0.3)
    for node in a, b:
        with pytest.raises(PeerLostError, match="lost the orchestrator"):
            await node.reform()
    async with standalone(address):
        await job_status(address, lambda job: len(job["members"]) == 2)
        async with background(a.reform()) as reforming:
            assert not (await asyncio.wait([reforming], timeout=0.8))[0]
            await asyncio.gather(reforming, b.reform())
        await check_mesh(a, b)
        await asyncio.gather(a.close(), b.close())
