"""Jobs whose connections have several TCP streams."""

import asyncio
import gc
import hashlib
import threading

import numpy as np
import pytest

from collective.config import MAX_STREAMS
from collective.transport import streams
from collective.transport.handshake import Proven
from tests.channels.kit import Party, same, weights
from tests.jobs import cluster, each
from tests.meeting import check_mesh, descriptors, on_uvloop, start
from tests.processes import Job, eventually
from tests.relay import Relay
from tests.variant import EITHER_WAY, needs_core

pytestmark = [needs_core, pytest.mark.usefixtures("patient_streams")]
either_way = pytest.mark.parametrize("options", EITHER_WAY)

# These lie around the sizes of a record, a stripe, a lane's write and a segment.
SIZES = [0, 1, 16_384, 65_523, 65_524, 65_525, 7, 147_457, 262_145, 3, 2_000_003, 1]


def noise(seed, count):
    """The order in which these are summed shows in the bits."""
    generator = np.random.default_rng(seed)
    return (generator.standard_normal(count) * 10 ** generator.uniform(-3, 3, count)).astype("f4")


def carries(link):
    return len(link.up) + len(link.down)


@pytest.mark.parametrize(
    ("wish", "round_trip", "count"),
    [
        *((0, seconds, 1) for seconds in (0, 1e-4, 0.002)),
        (0, 0.003, 2),
        (0, 0.01, 7),
        *((0, seconds, 16) for seconds in (0.022, 0.1, 4000)),
        (1, 0.1, 1),
        (5, 0, 5),
        (40, 0.1, 40),
        (255, 0, MAX_STREAMS),
    ],
)
def test_a_wish_is_the_number_of_streams_and_else_the_round_trip_decides(wish, round_trip, count):
    assert streams.count(Proven(None, 0, b"", wish, round_trip, b"")) == count


@pytest.mark.parametrize(
    ("wishes", "count"),
    [
        (("auto", "auto"), 1),
        ((4, 4), 4),
        ((2, 5), 2),
        ((5, 2), 2),
        ((1, 5), 1),
        (("auto", 3), 3),
        ((3, "auto"), 3),
    ],
)
def test_two_nodes_get_the_lower_of_their_wishes_and_use_every_stream(wishes, count):
    x = noise(0, 1 << 19)
    with Relay() as relay, Job(num_nodes=2, encrypt=False) as job:
        nodes = [job.here(node_rank=rank, streams=wish) for rank, wish in enumerate(wishes)]
        results = each([node.client for node in nodes], lambda client: client.all_reduce(x))
        assert all(same(result, 2 * x) for result in results)
        assert len(relay.lanes()) == count and relay.bypasses() == []
        assert all(carries(lane) > 1 << 15 for lane in relay.lanes())


@either_way
@pytest.mark.parametrize("without_core", [(0,), (1,)])
def test_a_node_without_the_core_gets_one_stream(options, without_core):
    with (
        Relay() as relay,
        cluster([1, 1], streams=4, without_core=without_core, **options) as ranks,
    ):
        assert each(ranks, lambda client: client.all_reduce(1)) == [2, 2]
        assert len(relay.lanes()) == 1


@either_way
def test_nodes_that_share_memory_make_no_stream(options):
    with Relay() as relay, cluster([1, 1], streams=4, **options) as clients:
        assert each(clients, lambda client: client.all_reduce(1)) == [2, 2]
        assert relay.between_peers() == []


@either_way
def test_results_have_the_bits_that_they_have_with_one_stream_in_the_clear(options):
    inputs = [[noise((rank, count), count) for rank in range(3)] for count in (3, 30_003, 600_003)]

    def bits(**options):
        with cluster([1, 1, 1], hosts="abc", **options) as clients:
            works = [
                call(xs[c.rank])
                for c in clients
                for xs in inputs
                for call in (c.all_reduce, c.reduce_scatter, c.all_gather)
            ]
            return [hashlib.sha256(work.wait(60)).digest() for work in works]

    assert bits(streams=4, **options) == bits(streams=1)


@either_way
def test_messages_of_mixed_sizes_keep_their_order_in_both_directions(options):
    messages = [np.random.default_rng(size).bytes(size) for size in SIZES] * 2
    with cluster([1, 1], transport="tcp", streams=5, **options) as clients:
        sends = [c.send(np.frombuffer(m, np.uint8), 1 - c.rank) for m in messages for c in clients]
        for client in clients:
            assert [client.recv().wait(30).tobytes() for _ in messages] == messages
        assert [send.wait(30) for send in sends] == [None] * len(sends)


@either_way
def test_a_topic_spreads_its_versions_over_the_streams(options):
    with Relay() as relay, Party(served=False, streams=3, **options) as party:
        publisher, subscriber = party.here().client.topic("t"), party.guest().topic("t")
        for version in range(2):
            publisher.publish(weights(version)).wait()
            assert same(subscriber.get().wait(30).value, weights(version))
        assert [carries(lane) > 1 << 15 for lane in relay.between_peers()] == [True] * 3


@either_way
def test_a_queue_keeps_the_order_of_its_items_over_the_streams(options):
    items = [np.random.default_rng(size).bytes(size) for size in SIZES]
    with Relay() as relay, Party(served=False, streams=3, **options) as party:
        getter, putter = party.here().client.queue("q"), party.guest().queue("q")
        for item in items:
            putter.put(np.frombuffer(item, np.uint8))
        assert [getter.get().wait(30).tobytes() for _ in items] == items
        assert [carries(lane) > 1 << 15 for lane in relay.between_peers()] == [True] * 3


@either_way
def test_reform_keeps_the_streams(options):
    x = noise(0, 1 << 18)
    with Relay() as relay, cluster([1, 1], transport="tcp", streams=3, **options) as clients:
        lanes = relay.lanes()
        for _ in range(2):
            clients = each(clients, lambda client: client.reform())
            assert all(same(y, 2 * x) for y in each(clients, lambda client: client.all_reduce(x)))
        eventually(lambda: relay.lanes() == lanes)
        assert len(lanes) == 3 and sum(map(carries, lanes)) > 4 * x.nbytes


@either_way
@pytest.mark.parametrize(("transport", "count"), [("tcp", 1), ("tcp", 4), ("python", 1)])
@pytest.mark.parametrize("call", ["send(x, 0)", "broadcast(x, root=1)"])
def test_a_sender_that_exits_at_once_has_still_delivered(options, transport, count, call):
    with Job(transport, streams=count, **options) as job:
        (client,), sender = job.start([1, 1], away=1)
        sender.tell(f"x = np.arange(1 << 20); client.{call}.wait(); os._exit(0)")
        work = client.recv(1) if "send" in call else client.broadcast(root=1)
        assert same(work.wait(30), np.arange(1 << 20)) and sender.child.wait() == 0


@either_way
def test_a_job_with_guests_leaves_no_socket_poller_or_thread(options):
    def held():
        return descriptors(["socket:", "memfd:", "eventpoll"]), set(threading.enumerate())

    def job():
        with Party(served=False, num_nodes=2, streams=3, **options) as party:
            clients = [node.client for node in [party.here(node_rank=rank) for rank in (0, 1)]]
            clients[1].topic("t").publish(weights(0)).wait()
            assert same(party.guest().topic("t").get().wait(30).value, weights(0))
            assert each(clients, lambda client: client.all_reduce(1)) == [2, 2]
            assert len(descriptors() - before[0]) >= 12

    before = held()
    # The collector would close what has been forgotten, and so hide it.
    gc.disable()
    try:
        job()
        eventually(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
    finally:
        gc.enable()


@either_way
@on_uvloop
async def test_a_rendezvous_leaves_no_task_and_no_stray_byte(options):
    nodes = await start(3, transport="tcp", streams=3, **options)
    await check_mesh(*nodes)
    connections = [each for node in nodes for each in node.formation.connections.values()]
    assert [len(connection.socket.sockets) for connection in connections] == [3] * 6
    await asyncio.gather(*(node.reform() for node in nodes))
    await check_mesh(*nodes)


def test_a_diallers_streams_leave_half_of_its_descriptors_alone():
    prelude = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))\n"
    prelude += "import collective.transport.streams as s; s._SPARE_SECONDS = 30\n"
    with Job(num_nodes=2, streams=100) as job:
        puppet, node = job.away(prelude=prelude, node_rank=0), job.here(node_rank=1)
        puppet.tell("answer = client.all_reduce(np.ones(1 << 19)).wait().sum()")
        assert node.client.all_reduce(np.ones(1 << 19)).wait(30).sum() == puppet.answer() == 1 << 20
        assert 40 < puppet.do("answer = len(os.listdir('/proc/self/fd'))") <= 64 + 8
