"""A node's session with the orchestrator outlives resets, outages and pauses."""

import asyncio
import contextlib
import random
import signal
import socket
import struct
import time

import pytest

from collective import PeerLostError
from collective.address import parse_address
from collective.cluster.orchestrator import suspicions
from collective.transport import sockets
from collective.transport.waiting import Tasks
from tests.hosts import job_on_hosts
from tests.meeting import Node, background, check_mesh, job_status, on_uvloop, standalone, start
from tests.processes import Job, everywhere, orchestrator


class Relay:
    """A way to `target` through `address`. It can lose what its present connections carry."""

    def __init__(self, target):
        self._target, self._tasks, self._open = parse_address(target), Tasks(), {}
        listener = sockets.listen(sockets.Address("127.0.0.1", 0))
        self.address, self.dials = str(sockets.local_address(listener)), 0
        self.is_blocked = False
        self._acceptor = sockets.Acceptor([listener], self._admit, self._tasks)

    def reset(self):
        for task in self._open:
            task.cancel()

    def stall(self):
        """They stay open and carry nothing more, as when TCP backs off."""
        self._open = dict.fromkeys(self._open, False)

    async def aclose(self):
        self._acceptor.close()
        await self._tasks.close()

    async def _admit(self, near):
        if self.is_blocked:
            raise ConnectionRefusedError
        far = await sockets.dial(self._target)
        for sock in near, far:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        task = self._tasks.spawn(self._relay(near, far))
        task.add_done_callback(lambda _: (self._open.pop(task), near.close(), far.close()))
        self._open[task], self.dials = True, self.dials + 1

    async def _relay(self, near, far):
        relay = asyncio.current_task()

        async def pump(source, sink):
            while True:
                data = await sockets.receive_some(source, 1 << 16)
                if self._open[relay]:
                    await sockets.send(sink, data)

        with contextlib.suppress(ExceptionGroup):
            async with asyncio.TaskGroup() as group:
                group.create_task(pump(near, far))
                group.create_task(pump(far, near))


@contextlib.asynccontextmanager
async def relayed(**options):
    """Two nodes, of which the second reaches their stand-alone orchestrator through a relay."""
    async with standalone() as address, contextlib.aclosing(Relay(address)) as relay:
        a, b = (
            Node(address=where, num_nodes=2, node_rank=rank, serve=False, **options)
            for rank, where in enumerate([address, relay.address])
        )
        await asyncio.gather(a.enter(), b.enter())
        yield a, b, relay
        await asyncio.gather(a.close(), b.close())


async def reform(*nodes):
    await asyncio.gather(*(node.reform() for node in nodes))
    await check_mesh(*nodes)


@on_uvloop
async def test_each_call_takes_effect_once_and_in_order_through_any_resets():
    rng, value, totals = random.Random(0), bytes(range(256)) * 2000, []
    async with relayed() as (a, b, relay), background(b.store("get", "last")) as waiting:
        while relay.dials < 20:
            adds = [b.store("add", "n", 1) for _ in range(10)]
            calls = asyncio.gather(b.store("set", "big", value), b.store("get", "big"), *adds)
            for _ in range(rng.randrange(30)):
                await asyncio.sleep(0)
            relay.reset()
            _, back, *sums = await calls
            assert back == value
            totals += sums
        assert totals == list(range(1, len(totals) + 1))
        await a.store("set", "last", b"\1")
        assert await waiting == b"\1"


@on_uvloop
async def test_a_reset_at_any_step_of_a_reform_keeps_every_node():
    async with relayed() as (a, b, relay):
        for steps in range(0, 60, 2):
            reforming = asyncio.ensure_future(reform(a, b))
            for _ in range(steps):
                await asyncio.sleep(0)
            relay.reset()
            await reforming
        assert a.formation.epoch == 30 and relay.dials > 10


@on_uvloop
async def test_a_connection_that_stays_silent_is_replaced_by_a_fresh_one():
    async with relayed(peer_timeout=2) as (a, b, relay):
        relay.stall()
        assert await b.store("add", "n", 1) == 1
        assert relay.dials > 1
        await reform(a, b)


@on_uvloop
async def test_a_long_outage_fails_the_calls_that_wait_and_the_node_then_returns():
    async with relayed(peer_timeout=0.3) as (a, b, relay):
        relay.is_blocked = True
        relay.reset()
        with pytest.raises(PeerLostError, match=f"lost the orchestrator at {relay.address}"):
            await b.store("get", "key")
        relay.is_blocked = False
        await job_status(a.address, lambda job: not job["missing"])
        await reform(a, b)


@on_uvloop
async def test_a_node_that_was_evicted_while_away_is_told_when_it_returns():
    async with relayed(peer_timeout=0.3) as (a, b, relay):
        relay.is_blocked = True
        relay.reset()
        await reform(a)
        relay.is_blocked = False
        with pytest.raises(PeerLostError, match=r"evicted.*no connection to the orchestrator"):
            while True:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(b.store("check", []), 0.1)


@on_uvloop
async def test_a_node_that_only_looked_dead_answers_and_is_waited_for(monkeypatch):
    monkeypatch.setattr(suspicions, "GRACE", 0.01)
    a, b = await start(2, peer_timeout=0.2)
    a.suspect(1, refused=True)
    async with background(a.reform()) as reforming:
        assert not (await asyncio.wait([reforming], timeout=0.5))[0]
        await asyncio.gather(reforming, b.reform())
    await check_mesh(a, b)


@on_uvloop
async def test_a_rerun_is_not_blocked_by_the_nodes_of_a_run_that_was_killed():
    async with standalone() as address:
        killed = await start(2, address, peer_timeout=600)
        await killed[0].store("set", "key", b"\1")
        for node in killed:
            node.crash()
        rerun = await start(3, address)
        assert rerun[0].formation.epoch == 0 and not await rerun[0].store("check", ["key"])


# These have real processes, and some a real network.

CHECK = "answer = client.store.add('n', 1).wait() and client.all_reduce(1).wait()"
REFORM = f"client = client.reform().wait(); {CHECK}"


@pytest.mark.slow
@pytest.mark.parametrize("served", [False, True], ids=["embedded", "served"])
def test_a_reset_of_the_connection_to_the_orchestrator_goes_unnoticed(served):
    with job_on_hosts(3, served=served, peer_timeout=30) as (hosts, nodes):
        nodes[2].do("waiting = client.store.get('key')")
        for host in hosts[1:] * 2:
            assert everywhere(nodes, CHECK) == [3] * 3
            assert host.reset("dport = 29400") == 1
        nodes[1].do("client.store.set('key', 7).wait()")
        assert nodes[2].do("answer = waiting.wait()") == 7
        assert everywhere(nodes, REFORM) == [3] * 3


@pytest.mark.slow
@pytest.mark.parametrize("served", [False, True], ids=["embedded", "served"])
@pytest.mark.parametrize(
    ("cut", "peer_timeout", "code"),
    [(2, 5, CHECK), (0, 5, CHECK), (2, 5, REFORM), (0, 5, REFORM), (2, 30, "answer = 3")],
    ids=["store", "store, node 0", "reform", "reform, node 0", "idle"],
)
def test_a_short_outage_parts_no_node_from_the_orchestrator(served, cut, peer_timeout, code):
    with job_on_hosts(3, served=served, peer_timeout=peer_timeout) as (hosts, nodes):
        hosts[cut].move("island")
        back = time.monotonic() + 0.8 * peer_timeout
        for node in nodes:
            node.tell(code)
        time.sleep(back - time.monotonic())
        hosts[cut].move("main")
        assert [node.answer() for node in nodes] == [3] * 3
        assert everywhere(nodes, REFORM) == [3] * 3


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1], ids=["orchestrator first", "orchestrator last"])
@pytest.mark.parametrize("served", [False, True], ids=["embedded", "served"])
def test_a_pause_of_all_processes_in_the_middle_of_a_reform_evicts_nobody(served, order):
    with Job(num_nodes=3, peer_timeout=3) as job:
        server = [job.enter_context(orchestrator(job.options["address"]))[0]] if served else []
        nodes = [job.away(node_rank=rank) for rank in range(3)]
        assert everywhere(nodes, CHECK) == [3] * 3
        everywhere(nodes[1:], "waiting, reforming = client.store.check('n'), client.reform()")
        processes = server + [node.child for node in nodes]
        for process in processes:
            process.send_signal(signal.SIGSTOP)
        nodes[0].tell("waiting, reforming = client.store.check('n'), client.reform()")
        time.sleep(6)
        for process in processes[::order]:
            process.send_signal(signal.SIGCONT)
            time.sleep(0.5)
        nodes[0].answer()
        assert everywhere(nodes, f"waiting.wait(); client = reforming.wait(); {CHECK}") == [3] * 3
