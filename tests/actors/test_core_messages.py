"""Messages that the C core sends and matches, and the hand-overs between it and the coordinator."""

import asyncio
import contextlib
import random
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from collective import (
    ClosedError,
    CollectiveError,
    CollectiveTimeoutError,
    PeerLostError,
    UsageError,
)
from collective.actors.node import has_compiled_core
from collective.calls import report
from collective.calls.call import LAUNCHED
from collective.formats import Format
from collective.transport.executor import DONE
from collective.transport.frames import EAGER, OPAQUE, Frame, Header
from tests.inside import departed, on_loop
from tests.jobs import cluster, each
from tests.model import assert_same
from tests.processes import blamed, eventually, outcome

pytestmark = pytest.mark.skipif(not has_compiled_core(), reason="the C core is not built")

KIB, MIB = 1 << 10, 1 << 20
# The first size is sent eagerly, and the second by rendezvous.
SHORT, LONG = 5, 100_000
both_sizes = pytest.mark.parametrize("size", [SHORT, LONG])
# Rank 0 always has a matcher.
OTHER_ENDS = {
    "shm": ([1, 1], {}),
    "python": ([1, 1], {"without_core": [1]}),
    "two clients": ([1, 2], {}),
    "another host": ([1, 1, 2], {"hosts": [0, 1, 0]}),
}


@pytest.fixture(scope="module", params=["shm", pytest.param("tcp", marks=pytest.mark.slow)])
def shared_pair(request):
    with cluster([1, 1], transport=request.param) as clients:
        yield clients


@pytest.fixture
def pair(shared_pair):
    """Two ranks whose matchers are open."""
    a, b = shared_pair
    reopen(a, b), reopen(b, a)
    return a, b


@pytest.fixture(scope="module", params=OTHER_ENDS)
def ends(request):
    layout, options = OTHER_ENDS[request.param]
    with cluster(layout, **options) as clients:
        yield clients[:2]


@contextlib.contextmanager
def held(*clients):
    """Stop the clients' actors, so that whatever happens meanwhile is the core's doing."""
    go = threading.Event()
    try:
        for client in clients:
            on_loop(client, lambda: go.wait(60))
        yield
    finally:
        go.set()


def core_matched(work):
    """Wait for a receive without looking at its result, and return whether the core matched it."""
    eventually(work.done)
    return work.receipt is not None


def reopen(sender, receiver):
    def probe():
        sender.send(0, receiver.rank, tag="probe")
        return core_matched(receiver.recv(sender.rank, tag="probe"))

    eventually(probe)


def flush(sender, receiver):
    """Afterwards the receiver's node has read all that the sender's has sent."""
    sender.send(0, receiver.rank, tag="flush")
    receiver.recv(sender.rank, tag="flush").wait(30)


def cancel(work):
    with pytest.raises(asyncio.CancelledError):
        work.throw(asyncio.CancelledError())


def strided(x):
    """Return an equal array that the core takes neither as `out` nor as a long message."""
    return np.repeat(x, 2)[::2]


VALUES = [
    *(True, -(1 << 63), 1.5, np.float32(2), np.bool_(True), np.float64(3), None, "é", b"", (), {}),
    *(np.zeros((0, 3)), np.array(7, "i2"), np.arange(6).reshape(2, 3).T, np.arange(LONG)),
    {"z": [1, 2.0, np.int8(3)], 4: (np.ones(2, "c8"), None, ("x",))},
]


@pytest.mark.parametrize("early", [False, True])
def test_plain_messages_need_no_actor(pair, early):
    a, b = pair
    with held(a, b):
        for value in VALUES:
            # A long message that comes first is the core's for only a moment.
            first = early or np.size(value if isinstance(value, np.ndarray) else 0) == LONG
            work = b.recv(0, tag="t") if first else None
            a.send(value, 1, tag="t").wait(30)
            work = work or b.recv(tag="t")
            assert_same(work.wait(30), value)
            assert (work.source, work.tag) == (0, "t")


@both_sizes
def test_the_core_fills_out(pair, size):
    a, b = pair
    out = np.zeros(size)
    with held(a, b):
        work = b.recv(0, out=out)
        a.send(np.arange(size, dtype=float), 1).wait(30)
        assert work.wait(30) is out and np.array_equal(out, np.arange(size))


def test_an_eager_message_that_comes_in_pieces_goes_straight_into_out(pair):
    a, b = pair
    for count in range(12_000, 12_040):
        x, out = np.arange(count), np.zeros(count, np.int64)
        work = b.recv(0, tag="pieces", out=out)
        receipt = work.receipt
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda x=x: a.send(x, 1, tag="pieces").wait(30))
            assert work.wait(30) is out and np.array_equal(out, x)
        assert (work.source, work.tag, receipt.state()) == (0, "pieces", DONE)


def test_every_path_gives_the_same_values_tags_and_stats(ends):
    tags = [0, -(1 << 63), "", "é", "long" * 100]
    for sender, receiver in ends, ends[::-1]:
        for index, value in enumerate([*VALUES, 1j, 1 << 70, "\ud800"]):
            tag, counts = tags[index % len(tags)], set()
            # The core takes no tag that is a NumPy integer.
            for sent_as in (tag, np.int64(tag) if isinstance(tag, int) else tag):
                before = sender.stats.bytes, receiver.stats.bytes
                send, work = sender.send(value, receiver.rank, tag=sent_as), receiver.recv(tag=None)
                assert_same([work.wait(30), work.tag, work.source], [value, tag, sender.rank])
                send.wait(30)
                counts |= {sender.stats.bytes - before[0], receiver.stats.bytes - before[1]}
            assert len(counts) == 1


@pytest.mark.parametrize("nbytes", [128 * KIB, 128 * KIB + 1, 512 * KIB + 1, 5 * MIB + 3])
def test_the_core_and_the_coordinator_cut_a_message_alike(ends, nbytes):
    x = np.random.default_rng(nbytes).integers(0, 256, nbytes, np.uint8)
    for sender, receiver in ends, ends[::-1]:
        for given, out in (x, None), (strided(x), np.zeros_like(x)), (x, strided(x * 0)):
            work = receiver.recv(sender.rank, out=out)
            sender.send(given, receiver.rank).wait(30)
            assert np.array_equal(work.wait(30), x)


def test_order_holds_across_every_mix_of_paths(ends):
    rng, count = random.Random(0), 60

    def produce(sender, target, tag):
        rng = random.Random(tag)
        for number in range(count):
            x = np.full(rng.choice([SHORT] * 5 + [LONG // 4]), number)
            work = sender.send(x, target, tag=rng.choice([tag, tag, tag, np.int64(tag)]))
            if rng.random() < 0.3:
                work.wait(30)

    def consume(receiver, source, tag):
        got = []
        while len(got) < count:
            sources = rng.choices([source, None, np.int64(source)], k=min(5, count - len(got)))
            got += [work.wait(30)[-1] for work in [receiver.recv(s, tag=tag) for s in sources]]
        return got

    with ThreadPoolExecutor(8) as pool:
        ways = [(*way, tag) for way in (ends, ends[::-1]) for tag in (1, 2)]
        sent = [pool.submit(produce, one, other.rank, tag) for one, other, tag in ways]
        got = [pool.submit(consume, other, one.rank, tag) for one, other, tag in ways]
        assert [future.result() for future in sent + got] == [None] * 4 + [list(range(count))] * 4


def test_a_fast_send_does_not_overtake_a_slow_one(pair):
    a, b = pair
    with held(a):
        a.send(1j, 1), a.send(2.0, 1)
    assert [b.recv(0).wait(30), b.recv(0).wait(30)] == [1j, 2.0]


def test_a_fast_recv_does_not_overtake_a_slow_one(pair):
    a, b = pair
    with held(b):
        works = [b.recv(0), b.recv(np.int64(0)), b.recv(0)]
        for number in range(3):
            a.send(number, 1).wait(30)
    assert [work.wait(30) for work in works] == [0, 1, 2]


def test_a_message_to_oneself_comes_after_those_that_the_core_holds(pair):
    a, b = pair
    a.send("first", 1)
    flush(a, b)
    b.send("second", 1).wait(30)
    assert [b.recv().wait(30), b.recv().wait(30)] == ["first", "second"]


@pytest.mark.parametrize("early", [False, True])
def test_a_long_search_is_left_to_the_coordinator(pair, early):
    a, b = pair
    tags = range(300, 0, -1)
    works = [b.recv(0, tag=tag) for tag in tags] if early else []
    for send in [a.send(tag, 1, tag=tag) for tag in reversed(tags)]:
        send.wait(30)
    if not early:
        flush(a, b)
    works = works or [b.recv(0, tag=tag) for tag in tags]
    assert not core_matched(works[0])
    assert [work.wait(30) for work in works] == list(tags)


@both_sizes
def test_a_misfit_passes_its_message_to_the_next_recv(pair, size):
    a, b = pair
    out = np.zeros(size, np.int32)
    misfit, works = b.recv(0, out=out), [b.recv(0), b.recv(0)]
    a.send(np.ones(size, np.float32), 1), a.send("next", 1)
    with pytest.raises(UsageError, match=r"int32.*float32.*Rank 0's message can still be received"):
        misfit.wait(30)
    assert_same([work.wait(30) for work in works], [np.ones(size, np.float32), "next"])
    assert not out.any()


def test_a_recv_that_times_out_leaves_the_others_posted(pair):
    a, b = pair
    patient, hasty = b.recv(0, tag=None), b.recv(0, tag=None, timeout=0.01)
    assert blamed([outcome(hasty)], CollectiveTimeoutError, "rank 0 had sent nothing after") == [
        (0,)
    ]
    a.send(1, 1, tag="any")
    assert (patient.wait(30), patient.tag) == (1, "any")


def test_status_shows_the_cores_calls(pair):
    a, b = pair
    with held(a, b):
        works = [a.send(np.zeros(LONG), 1, tag=1), a.recv(1, tag=2), a.recv(tag=3)]
        assert [(work.state, work.request) for work in works] == [(LAUNCHED, None)] * 3
        calls = report.status(a._queue)["calls"]
    assert [(c["method"], c["peer"]) for c in calls] == [("send", 1), ("recv", 1), ("recv", None)]
    assert all("test_core_messages.py:" in call["at"] for call in calls)
    for work in [b.recv(0, tag=1), b.send(0, 0, tag=2), b.send(0, 0, tag=3), *works]:
        work.wait(30)


# An await is cancelled.

KINDS = {
    "short": np.arange(SHORT),
    "long": np.arange(LONG),
    "python": 7,
    "numpy": np.int64(7),
    "packed": {"b": [1, np.int64(2)], "a": ("x", 2.5)},
}


@pytest.mark.parametrize("asks", ["again", "another"])
@pytest.mark.parametrize("stage", ["done", "ended"])
@pytest.mark.parametrize(
    ("kind", "with_out"), [(k, o) for k in KINDS for o in (False, True) if k != "packed" or not o]
)
def test_a_message_that_the_core_has_received_survives(pair, kind, with_out, stage, asks):
    (a, b), value = pair, KINDS[kind]
    out = np.zeros(np.shape(value), np.int64) if with_out else None
    with held(b):
        work = b.recv(0, out=out)
        a.send(value, 1).wait(30), a.send("next", 1).wait(30)
        eventually(lambda: work.ticket.state() == DONE)
        assert stage == "done" or work.done()
        cancel(work)
    eventually(work.done)
    if asks == "again":
        assert_same(work.wait(30), np.asarray(value) if with_out else value)
    else:
        if with_out:
            out[...] = -1
        assert_same(b.recv(0).wait(30), value)
        assert type(outcome(work)) is UsageError
    assert b.recv(0).wait(30) == "next"


def test_a_cancelled_recv_that_the_core_has_not_matched_is_withdrawn(pair):
    a, b = pair
    with held(b):
        first, second = b.recv(0), b.recv(0)
        cancel(first)
        a.send("only", 1).wait(30)
    assert second.wait(30) == "only" and type(outcome(first)) is UsageError


def test_a_thread_that_read_the_ticket_before_the_cancel_does_not_end_the_recv(pair):
    a, b = pair
    with held(b):
        work = b.recv(0)
        a.send(5, 1)
        eventually(lambda: work.ticket.state() == DONE)
        ticket = work.ticket
        cancel(work)
        # The coordinator begins its adoption so.
        work.check()
        assert not work.harvest(ticket)
    assert work.wait(30) == 5


def test_a_cancelled_recv_ends_although_its_out_has_become_unusable(pair):
    a, b = pair
    out = np.zeros(1)
    with held(b):
        work = b.recv(0, out=out)
        a.send(np.ones(1), 1)
        eventually(lambda: work.ticket.state() == DONE)
        out.flags.writeable = False
        cancel(work)
    assert work.wait(5).tolist() == [1]


@contextlib.contextmanager
def in_flight(a, b, out=None):
    """Give a receive that the core has matched, and whose bytes wait for the sender's actors.

    The sender's coordinator posts the envelope that the core would have, and stops there.
    """
    reopen(a, b)
    go, plans = threading.Event(), a._queue.plans
    data = payload(b"i" + bytes(8), format=Format.INT64, shape=(LONG,), data=b"")

    def post_plainly(rank, header, _):
        del plans.post_frame
        plans.post_frame(rank, header._replace(flags=0, length=len(data)), data)
        go.wait(60)

    plans.post_frame = post_plainly
    try:
        work = b.recv(0, out=out)
        a.send(strided(np.arange(LONG)), 1)
        eventually(work.receipt.envelope)
        yield work
    finally:
        go.set()


@pytest.mark.parametrize("with_out", [False, True])
def test_a_message_in_flight_survives(pair, with_out):
    a, b = pair
    out = np.zeros(LONG, np.int64) if with_out else None
    with in_flight(a, b, out) as work:
        cancel(work)
        other = b.recv(0, out=out)
        eventually(lambda: other.envelope)
    assert np.array_equal(other.wait(30), np.arange(LONG))
    assert type(outcome(work)) is UsageError


# Credit bounds what a receiver holds.


def test_credit_comes_back_from_every_kind_of_receiver(ends):
    a, b = ends
    x = np.zeros(64 * KIB, np.uint8)
    for _ in range(200):
        send = a.send(x, 1)
        b.recv(0).wait(30), send.wait(30)
    flush(a, b), flush(b, a)
    with held(b):
        a.send(x, 1).wait(30)
    b.recv(0).wait(30)


@pytest.mark.slow
def test_a_receiver_holds_its_credit_and_64_mib_and_no_more():
    x = np.zeros(128 * KIB, np.uint8)
    with cluster([1, 1]) as (a, b):
        with held(b):
            sends = [a.send(x, 1) for _ in range(600)]
            sends[30].wait(30)
            assert sum(send.done() for send in sends) == 31
        for send in sends[:512]:
            send.wait(30)
        flush(a, b)
        # Now there is no room, and the credit that came back is spent once more.
        sends += [a.send(x, 1) for _ in range(100)]
        sends[630].wait(30)
        assert sum(send.done() for send in sends) == 512 + 31
        for _ in sends:
            b.recv(0, out=x.copy()).wait(30)
        assert [send.wait(30) for send in sends] == [None] * 700


def test_a_long_send_that_nobody_takes_times_out():
    with cluster([1, 1]) as (a, b), held(b):
        send = a.send(np.zeros(LONG), 1, timeout=0.01)
        assert send.request is None
        assert blamed([outcome(send)], CollectiveTimeoutError) == [(1,)]


# Ranks leave, and groups begin.


@pytest.mark.parametrize("timeout", [0, None])
def test_closing_withdraws_the_cores_recvs_and_breaks_nothing(timeout):
    with cluster([1, 1, 1]) as (a, b, c):
        with held(c):
            works = [c.recv(0), c.recv(np.int64(0)), c.recv()]
            closing = c.close(timeout=timeout)
        assert [type(outcome(work)) for work in works] == [ClosedError] * 3
        closing.wait(30)
        eventually(lambda: departed(a) and departed(b))
        a.send("still here", 1)
        assert b.recv(0).wait(30) == "still here"


def test_a_receiver_that_closes_sees_a_matched_message_through():
    with cluster([1, 1]) as (a, b):
        with in_flight(a, b) as work:
            closing = b.close()
            eventually(lambda: b._queue.announced)
        assert np.array_equal(work.wait(30), np.arange(LONG))
        assert closing.wait(30) is None and a._queue.fault is None


def test_a_rank_that_closes_fails_the_cores_calls_that_need_it():
    for make in lambda a: a.recv(1), lambda a: a.send(np.empty(65 * MIB, np.uint8), 1):
        with cluster([1, 1]) as (a, b):
            work = make(a)
            assert work.request is None
            b.close()
            assert blamed([outcome(work)], PeerLostError, "closed") == [(1,)]


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_broken_group_ends_a_recv_in_flight(cancelled):
    with cluster([1, 1, 1]) as (a, b, c), in_flight(a, b) as work:
        posted = b.recv(tag=9)
        if cancelled:
            cancel(work)
            eventually(lambda: work.spare)
        c.barrier(), c.close(timeout=0)
        assert blamed([outcome(work), outcome(posted)], PeerLostError) == [(2,), (2,)]


def test_eager_messages_outlive_a_sender_that_had_to_dial():
    with cluster([1] * 6) as clients:
        sends = [clients[0].send(number, 3) for number in range(50)]
        assert all(send.request is None for send in sends)
        clients[0].close().wait(30)
        eventually(lambda: departed(clients[3]))
        assert [clients[3].recv(0).wait(30) for _ in sends] == list(range(50))
        assert blamed([outcome(clients[3].recv(0))], PeerLostError, "closed") == [(0,)]


@pytest.mark.parametrize(
    "begin", [lambda c: c.split(0), lambda c: c.reform()], ids=["split", "reform"]
)
def test_a_message_may_come_before_its_group_exists(begin):
    def use(client, number):
        client = begin(client).wait(30)
        client.send(number, 1 - client.rank), client.send(-number, 1 - client.rank, tag="left over")
        assert client.recv(tag=None).wait(30) == number
        return client

    with cluster([1, 1]) as clients, ThreadPoolExecutor(2) as pool:
        for number in range(1, 6):
            clients = list(pool.map(use, clients, [number] * 2))
            each(clients, lambda client: client.barrier())
        clients[1].recv(tag="left over").wait(30)
        reopen(*clients)


# A peer sends nonsense.


def payload(tag=b"s", kind=0, format=Format.UINT8, shape=(2,), data=b"ab"):
    form = struct.pack(f"<BBHI{len(shape)}Q", kind, format, len(shape), 0, *shape)
    return struct.pack("<I", len(tag)) + tag + form + data


def post(a, flags, data, source=0, target=1):
    header = Header(Frame.ENVELOPE, flags, source, target, len(data), a._queue.group.id, 99)
    on_loop(a, lambda: a._queue.plans.post_frame(1, header, data))


MALFORMED = {
    "no tag": (EAGER, payload(tag=b"")),
    "a short integer tag": (EAGER, payload(tag=b"i1")),
    "a tag beyond the end": (EAGER, b"\xff" * 9),
    "a cut form": (EAGER, payload()[:-5]),
    "an unknown kind": (EAGER, payload(kind=4, shape=(), data=b"a")),
    "an unknown format": (EAGER, payload(format=99)),
    "a Python scalar that is none": (EAGER, payload(kind=3, shape=(), data=b"a")),
    "too many dimensions": (0, payload(shape=(1,) * 65, data=b"")),
    "too little data": (EAGER, payload(data=b"a")),
    "sizes that overflow": (EAGER, payload(shape=(1 << 63, 2), data=b"")),
    "data that is not eager": (0, payload()),
    "a packed value that is not eager": (0, payload(kind=255, shape=(), data=b"")),
    "an opaque one that is no offer": (OPAQUE, b"\xc1"),
    "the receiver as its source": (EAGER, payload(), 1),
    "another target": (EAGER, payload(), 0, 7),
}


@pytest.mark.parametrize("without_core", [(), (1,)], ids=["core", "python"])
def test_the_frames_of_these_tests_are_otherwise_right(without_core):
    with cluster([1, 1], without_core=without_core) as (a, b):
        post(a, EAGER, payload())
        assert b.recv(0, tag="").wait(30).tobytes() == b"ab"


@pytest.mark.parametrize("without_core", [(), (1,)], ids=["core", "python"])
@pytest.mark.parametrize("flaw", MALFORMED)
def test_a_malformed_envelope_breaks_the_group(flaw, without_core):
    with cluster([1, 1], without_core=without_core) as (a, b):
        work = b.recv(tag=None)
        post(a, *MALFORMED[flaw])
        error = outcome(work)
        assert type(error) is PeerLostError
        # The coordinator knows the sender only from the frame.
        assert error.ranks == (0,) or flaw == "the receiver as its source"


def test_a_packed_value_that_cannot_be_read_names_its_sender(pair):
    a, b = pair
    work = b.recv(tag="")
    post(a, EAGER, payload(kind=255, shape=(), data=b"\xc1"))
    with pytest.raises(CollectiveError, match="recv on rank 1: rank 0's message cannot be built"):
        work.wait(30)
