"""Messages outlive their senders, their time-outs hold, and what they cost is bounded."""

import asyncio
import collections
import contextlib
import gc
import itertools
import logging
import random
import tracemalloc
from unittest import mock

import numpy as np
import pytest

from collective import CollectiveTimeoutError, UsageError
from collective.actors import coordinator, deliveries, matching, messaging, offers
from tests.inside import communicator
from tests.jobs import cluster, each
from tests.model import assert_same
from tests.processes import TRANSPORTS, Job, blamed, eventually, outcome, script

KIB, MIB = 1 << 10, 1 << 20
transports = pytest.mark.parametrize("transport", TRANSPORTS)
WAYS_TO_GO = {
    "exit": "os._exit(0)",
    "kill": "os.kill(os.getpid(), 9)",
    "exception": "raise OSError('disk full')",
    "close": "client.close().wait(); os._exit(0)",
}
RESET_AT_EXIT = """
import psutil, socket, struct
for connection in psutil.Process().net_connections("tcp"):
    with socket.fromfd(connection.fd, connection.family, connection.type) as own:
        own.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
"""
VALUES = "[1.5, np.arange(5), {'a': [1, 2.5], 'b': 'x'}, 1j, np.zeros(0), np.arange(100_000)]"


def flush(sender, receiver):
    """Afterwards the receiver has seen every offer that the sender has made."""
    sender.send(None, receiver.rank, tag="flush")
    receiver.recv(sender.rank, tag="flush").wait(30)


def cancel(work):
    with pytest.raises(asyncio.CancelledError):
        work.throw(asyncio.CancelledError())


# What a rank had finished sending can be received after it has gone.


@pytest.mark.parametrize(
    ("transport", "way", "devices"),
    [
        pytest.param(t, way, devices, marks=[] if quick else [pytest.mark.slow])
        for t in TRANSPORTS
        for way in WAYS_TO_GO
        for devices in (1, 2)
        for quick in [(way, devices) == ("exit", 1) or (t, devices) == ("shm", 2)]
    ],
)
def test_finished_sends_outlive_their_sender(transport, way, devices):
    with Job(transport) as job:
        (me, *_), puppet = job.start([devices, 1], away=1)
        sender, values = devices, eval(VALUES)
        puppet.do(f"for tag, x in enumerate({VALUES}): client.send(x, 0, tag=tag % 2).wait()")
        puppet.tell(WAYS_TO_GO[way])
        assert blamed([outcome(me.recv(sender, tag="never"))]) == [(sender,)]
        assert blamed([outcome(me.barrier()), outcome(me.send(1, 0))]) == [(sender,)] * 2
        assert type(outcome(me.recv(sender, out=np.zeros(9)))) is UsageError
        assert_same(me.recv(sender, tag=1, out=np.zeros(5, int)).wait(30), values.pop(1))
        for value, tag in zip(values, [0, 0, 1, 0, 1], strict=True):
            work = me.recv(tag=None)
            assert_same([work.wait(30), work.source, work.tag], [value, sender, tag])
        assert blamed([outcome(me.recv(tag=None))]) == [(sender,)]


@transports
@pytest.mark.parametrize("size", [100, 12_000, 300_000], ids=["short", "eager", "long"])
def test_sends_that_a_stopped_receiver_has_not_read_outlive_their_sender(transport, size):
    """The sender dies with its socket full, and resets it as the next heartbeat would make it."""
    with Job(transport) as job:
        job.options["num_nodes"] = 3
        sender, receiver = job.away(node_rank=1), job.away(node_rank=2)
        (witness,) = job.here(node_rank=0).clients
        receiver.do("first = [client.recv(1) for _ in range(2)]; client.send(0, 1).wait()")
        sender.do(f"client.recv(2).wait(); client.send(np.full({size}, -1), 2).wait()")
        receiver.do("first.pop(0).wait()")
        receiver.stop()
        sender.do(f"sends = [client.send(np.full({size}, n), 2) for n in range(40)]")
        sender.do("client.send(0, 0).wait(); time.sleep(0.1)")
        sender.do(RESET_AT_EXIT)
        finished = sender.do("answer = [n for n, send in enumerate(sends) if send.done()]")
        sender.kill()
        assert blamed([outcome(witness.recv(1, tag="never"))]) == [(1,)]
        receiver.wake()
        assert finished == list(range(len(finished)))
        # TCP's first window may be too small for one eager message.
        assert finished or size > (12_000 if transport == "shm" else 100) or transport == "python"
        for number in finished:
            got = receiver.do("answer = (first.pop() if first else client.recv(1)).wait()")
            assert_same(got, np.full(size, number))


FORKING = """
import json, multiprocessing, sys
import collective

def child():
    (client,) = collective.connect(node_rank=0, **json.loads(sys.argv[1])).__enter__().clients
    client.send("last words", 1).wait()

process = multiprocessing.get_context("fork").Process(target=child)
process.start()
process.join()
sys.exit(process.exitcode)
"""


def test_a_forked_process_that_sends_and_returns_without_closing_is_heard():
    """It takes the orchestrator with it."""
    with Job("shm", num_nodes=2) as job, script(FORKING, job.options) as parent:
        (me,) = job.here(node_rank=1).clients
        assert parent.wait(60) == 0
        assert blamed([outcome(me.barrier())]) == [(0,)]
        assert me.recv(0).wait(30) == "last words"


@pytest.mark.parametrize(("transport", "sender"), [("shm", 4), ("tcp", 1)])
def test_a_message_that_needed_a_dial_outlives_its_sender(transport, sender):
    with Job(transport) as job:
        clients, puppet = job.start([1] * 6, away=sender)
        (me,) = [client for client in clients if client.rank == (sender + 3) % 6]
        puppet.tell(f"client.send('last', {me.rank}).wait(); os._exit(0)")
        assert blamed([outcome(me.barrier())]) == [(sender,)]
        assert me.recv(sender).wait(30) == "last"


def test_a_message_of_no_bytes_needs_only_its_envelope(monkeypatch):
    """The sender's vote is withheld, as if it had gone before that was written."""
    with cluster([1, 1]) as (a, b):
        monkeypatch.setattr(communicator(a).deliveries, "transfer", lambda *_: None)
        a.send({"empty": np.zeros((0, 3))}, 1, tag=np.int64(0))
        eventually(lambda: communicator(b).deliveries.receiving)
        a.close(timeout=0)
        assert blamed([outcome(b.barrier())]) == [(0,)]
        assert_same(b.recv(0).wait(30), {"empty": np.zeros((0, 3))})


def test_a_message_outlives_its_sender_in_a_sub_group():
    with Job("shm") as job:
        (me,), puppet = job.start([1, 1], away=1)
        puppet.tell("group = client.split(0).wait(); group.send('last', 0).wait(); os._exit(0)")
        group = me.split(0).wait(30)
        assert blamed([outcome(me.barrier())]) == [(1,)]
        assert group.recv(1).wait(30) == "last"
        assert blamed([outcome(group.recv(1)), outcome(me.recv(1))]) == [(1,), (1,)]


def test_an_unfinished_send_fails_its_own_recv_and_no_later_message_takes_its_place():
    too_long = np.empty(65 * MIB, np.uint8)
    with cluster([1, 1, 1]) as (a, b, c):
        c.send(too_long, 1)
        flush(c, b)
        a.send("first", 1), a.send(too_long, 1), a.send("third", 1).wait(30)
        a.close(timeout=0)
        assert blamed([outcome(b.barrier())]) == [(0,)]
        got = [outcome(b.recv()) for _ in range(4)]
        assert got[::2] == ["first", "third"] and blamed(got[1::2]) == [(0,), (0,)]


def test_a_cancelled_recv_loses_no_message_in_a_broken_group():
    with cluster([1, 1]) as (a, b):
        a.send("one", 1).wait(30), a.send("two", 1).wait(30), a.close()
        assert blamed([outcome(b.barrier())]) == [(0,)]
        cancel(b.recv(0))
        assert [b.recv(0).wait(30) for _ in range(2)] == ["one", "two"]


# What was never received is counted.


@pytest.mark.parametrize(
    ("layout", "options"),
    [([1, 1], {}), ([2], {}), ([1, 1], {"without_core": [0, 1]}), ([1] * 6, {})],
    ids=["core", "one node", "python", "dialled"],
)
def test_reform_drops_unreceived_messages_and_logs_their_count_once(caplog, layout, options):
    with cluster(layout, **options) as clients:
        target = len(clients) // 2
        for number in range(100):
            clients[0].send(number, target).wait(30)
        each(clients, lambda client: client.barrier())
        clients = each(clients, lambda client: client.reform())
        assert type(outcome(clients[target].recv(0, timeout=0))) is CollectiveTimeoutError
    text = f"dropped 100 messages from rank 0, which rank {target} had not received when it called"
    assert [(r.levelno, r.getMessage()) for r in caplog.records if "dropped" in r.msg] == [
        (logging.WARNING, f"{text} reform()")
    ]


def test_closing_a_sub_group_logs_what_it_drops(caplog):
    with cluster([1, 1]) as clients:
        a, b = each(clients, lambda client: client.split(0))
        a.send("unread", 1).wait(30)
        b.close().wait(30)
    assert [r.getMessage() for r in caplog.records if "dropped" in r.msg] == [
        "dropped 1 message from rank 0, which rank 1 of a sub-group had not received when it closed"
    ]


# Time-outs hold while a message is on its way.

COUNT = 9 * MIB
OUTS = {
    "none": lambda: None,
    "dense": lambda: np.zeros(COUNT, np.int64),
    "strided": lambda: np.zeros((COUNT, 2), np.int64)[:, 0],
}


def is_matched(work):
    return work.envelope or (work.receipt and work.receipt.envelope())


@contextlib.contextmanager
def stopped_sender(transport, value=f"np.arange({COUNT})"):
    """The message is too long to be held, so none of it moves before its `recv`."""
    with Job(transport) as job:
        (me,), puppet = job.start([1, 1], away=1)
        puppet.do(f"sends = [client.send({value}, 0), client.send('next', 0)]; sends[1].wait()")
        puppet.stop()
        yield me, puppet
        puppet.do("sends[0].wait()")
        puppet.tell("client.barrier().wait()")
        me.barrier().wait(30)


@pytest.mark.parametrize(
    ("transport", "kind"),
    [
        pytest.param(t, kind, marks=[] if kind == "dense" or t == "shm" else [pytest.mark.slow])
        for t in TRANSPORTS
        for kind in OUTS
    ],
)
def test_a_recv_that_is_matched_to_a_stopped_sender_times_out_and_loses_nothing(transport, kind):
    with stopped_sender(transport) as (me, puppet):
        outs = [OUTS[kind]() for _ in range(3)]
        for out in outs:
            error = outcome(me.recv(1, out=out, timeout=0.01))
            assert blamed([error], CollectiveTimeoutError, "had not all come") == [(1,)]
        puppet.wake()
        assert np.array_equal(me.recv(1, out=OUTS[kind]()).wait(30), np.arange(COUNT))
        assert me.recv(1).wait(30) == "next"
        assert not any(out is not None and out.any() for out in outs)


@transports
@pytest.mark.parametrize("nested", [False, True])
def test_a_recv_that_times_out_half_way_leaves_its_out_alone(transport, nested):
    """The sender stops itself as soon as it hears that a part has come."""
    wrap = (lambda x: {"n": 7, "s": "é", "x": x}) if nested else (lambda x: x)
    code = "{'n': 7, 's': 'é', 'x': x}" if nested else "x"
    with Job(transport) as job:
        (me,), puppet = job.start([1, 1], away=1)
        puppet.do(f"x = np.arange(1, {COUNT + 1})")
        for _ in range(20):
            x = np.zeros(COUNT, np.int64)
            work = me.recv(1, out=wrap(x), timeout=60)
            puppet.tell(f"client.send({code}, 0).wait()")
            while not (x[0] or work.done()):
                pass
            puppet.stop()
            work.timeout = 0
            error = outcome(work)
            x[:] = -1
            puppet.wake(), puppet.answer()
            if isinstance(error, CollectiveTimeoutError):
                break
        assert blamed([error], CollectiveTimeoutError, "had not all come") == [(1,)]
        assert_same(me.recv(1).wait(30), wrap(np.arange(1, COUNT + 1)))
        assert (x == -1).all()


@pytest.mark.parametrize("asks_first", [False, True])
def test_a_cancelled_recv_times_out_too_and_its_message_is_delivered_once(asks_first):
    with stopped_sender("shm") as (me, puppet):
        work = me.recv(1, out=OUTS["dense"](), timeout=60)
        eventually(lambda: is_matched(work))
        cancel(work)
        other = me.recv(1) if asks_first else None
        eventually(lambda: other is None or other.envelope)
        work.timeout = 0
        assert type(outcome(work)) is (UsageError if asks_first else CollectiveTimeoutError)
        puppet.wake()
        assert np.array_equal((other or me.recv(1)).wait(30), np.arange(COUNT))
        assert me.recv(1).wait(30) == "next"


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"transport": "shm"}, {"transport": "tcp"}, {"without_core": [0, 1]}], ids=str
)
def test_polls_that_race_with_their_messages_get_each_once(monkeypatch, options):
    """Deadlines are acted on at once, so time-outs and cancels meet transfers at any point."""
    monkeypatch.setattr(messaging, "_FINISH_SECONDS", 0)
    monkeypatch.setattr(coordinator, "TICK_SECONDS", 0.001)
    rng, put_back = random.Random(1), 0
    with cluster([1, 1], **options) as (a, b):
        for number in range(300):
            size = rng.choice([1, 12_000, 300_000, 2_000_000])
            wrap = rng.choice([lambda x: x, lambda x: {"x": x, "s": "text"}])
            send, given_up = a.send(x := wrap(np.arange(size) + number), 1), []
            while True:
                out = rng.choice([None, np.zeros(size, int), np.zeros((size, 2), int)[:, 0]])
                work = b.recv(0, out=None if out is None else wrap(out), timeout=rng.random() / 500)
                if rng.random() < 0.2:
                    cancel(work)
                elif type(got := outcome(work)) is not CollectiveTimeoutError:
                    break
                elif out is not None:
                    out[:], given_up = -1, [*given_up[-3:], out]
                    put_back += "had not all come" in str(got)
            assert_same([got, send.wait(30)], [x, None])
            assert all((out == -1).all() for out in given_up)
    assert put_back


def test_a_recv_whose_message_has_nowhere_else_to_go_times_out_by_breaking_the_group(monkeypatch):
    monkeypatch.setattr(deliveries.Deliveries, "divert", mock.Mock(side_effect=MemoryError))
    monkeypatch.setattr(messaging, "_GRACE_SECONDS", 0.1)
    with Job("shm") as job:
        (me,), puppet = job.start([1, 1], away=1)
        puppet.do(f"work = client.send(np.arange({COUNT}), 0); client.send('next', 0).wait()")
        puppet.stop()
        error = outcome(me.recv(1, out=OUTS["dense"](), timeout=0))
        assert blamed([error], CollectiveTimeoutError, "had not finished sending") == [(1,)]
        puppet.kill()


@transports
@pytest.mark.parametrize("value", ["short", "long", "nested"])
def test_a_send_to_a_stopped_receiver_times_out(transport, value):
    x = {"short": np.zeros(8 * KIB), "long": np.zeros(MIB), "nested": {"z": 1j}}[value]
    with Job(transport) as job:
        (me,), puppet = job.start([1, 1], away=1)
        puppet.do("work = client.recv(0)")
        puppet.stop()
        sends = [me.send(x, 1, timeout=0.05) for _ in range(100)]
        assert blamed([outcome(sends[-1])], CollectiveTimeoutError, "had not received") == [(1,)]
        eventually(lambda: all(send.done() for send in sends))
        puppet.kill()


def test_a_send_that_waits_for_a_dial_times_out():
    with Job("tcp") as job:
        clients, puppet = job.start([1] * 6, away=3)
        puppet.stop()
        error = outcome(clients[0].send(1, 3, timeout=0.05))
        assert blamed([error], CollectiveTimeoutError, "had not received") == [(3,)]
        puppet.kill()


# The bounds are on real memory.

FLOATS = "{f'metric {k}': k + n / 2 for k in range(200)}"
SHAPES = {
    "floats": (FLOATS, "0"),
    "empty": ("None", "n"),
    "long tags": ("n", "'\\U0001F600' + f'{n:1000}'"),
    "bools": ("[True, None] * 500", "0"),
    "deep": ("[[[[[[[[[[[[[[[[1j, n]]]]]]]]]]]]]]]] * 20", "0"),
    "small arrays": ("[np.full(3, n, 'i2')] * 300", "0"),
}


@pytest.mark.parametrize(
    ("transport", "shape"),
    [
        pytest.param(t, shape, marks=[] if quick else [pytest.mark.slow])
        for t in ("shm", "python")
        for shape in SHAPES
        for quick in [(t, shape) == ("shm", "long tags")]
    ],
)
def test_held_messages_take_no_more_memory_than_they_count_for(monkeypatch, transport, shape):
    """The limit is lowered to 1 MiB, and the sender goes on until a send has to wait."""
    monkeypatch.setattr(matching, "MAX_HELD_BYTES", MIB)
    value, tag = SHAPES[shape]
    with Job(transport) as job:
        (me,), puppet = job.start([1, 1], away=1)
        # The core takes no tag that is a NumPy integer, nor a long one, so nothing goes eagerly.
        send = f"client.send({value}, 0, tag=(t if isinstance(t := {tag}, str) else np.int64(t)))"
        puppet.do(f"n = 0; {send}.wait()")
        me.recv(1, tag=None).wait(30)
        queue = communicator(me).messaging._matching[0]
        tracemalloc.start()
        try:
            puppet.tell(f"for n in range(10_000): {send}.wait()")
            eventually(lambda: queue._outside and queue._held_bytes > 0.9 * MIB)
            gc.collect()
            taken = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
        assert taken < 1.5 * MIB
        for n in range(len(queue.unexpected)):
            work = me.recv(1, tag=None)
            assert_same([work.wait(30), work.tag], eval(f"[{value}, {tag}]", {"n": n, "np": np}))
        puppet.kill()


@pytest.mark.parametrize(
    ("transport", "devices"),
    [
        ("shm", 1),
        pytest.param("python", 1, marks=pytest.mark.slow),
        pytest.param("tcp", 2, marks=pytest.mark.slow),
    ],
)
def test_3000_unreceived_dicts_of_floats_are_held_in_little_memory(transport, devices):
    rss = "import psutil; answer = psutil.Process().memory_info().rss"
    with Job(transport) as job:
        (me,), puppet = job.start([1, devices], away=1)
        before, make = puppet.do(rss), eval(f"lambda n: {FLOATS}")
        for n in range(3000):
            me.send(make(n), 1).wait(30)
        me.send(1j, 1, tag="last").wait(30)
        assert puppet.do(rss) - before < 40 * MIB
        check = f"answer = all(client.recv(0).wait() == {FLOATS} for n in range(3000))"
        assert puppet.do(check)


def test_sends_beyond_the_window_wait_at_their_sender_and_keep_their_order(monkeypatch):
    monkeypatch.setattr(matching, "MAX_HELD_BYTES", 0)
    monkeypatch.setattr(offers, "_ALL_WINDOWS_BYTES", 0)
    monkeypatch.setattr(offers, "_MIN_WINDOW_BYTES", 10 * KIB)
    with cluster([1, 1, 1]) as (a, b, c):
        sends = [a.send(n * 1j, 1) for n in range(50)]
        other = c.recv(0)
        a.send("to another", 2).wait(30)
        closing, queue = a.close(), communicator(b).messaging._matching[1]
        eventually(lambda: len(queue.unexpected) == 7)
        assert len(a._queue.offering) == 43 and other.wait(30) == "to another"
        receives = [b.recv(0) for _ in sends]
        assert [work.wait(30) for work in receives] == [n * 1j for n in range(50)]
        assert [work.wait(30) for work in [*sends, closing]] == [None] * 51


@pytest.mark.parametrize("source", [0, None])
def test_a_recv_reaches_a_send_beyond_the_window_and_no_later_one_comes(monkeypatch, source):
    monkeypatch.setattr(matching, "MAX_HELD_BYTES", 0)
    monkeypatch.setattr(offers, "_ALL_WINDOWS_BYTES", 0)
    monkeypatch.setattr(offers, "_MIN_WINDOW_BYTES", 10 * KIB)
    with cluster([1, 1]) as (a, b):
        sends = [a.send(n * 1j, 1, tag=n) for n in range(50)]
        never = b.recv(source, tag="never", timeout=0.3)
        assert b.recv(source, tag=30).wait(30) == 30j
        assert isinstance(outcome(never), CollectiveTimeoutError) and len(a._queue.offering) == 19
        rest = [b.recv(source, tag=None).wait(30) for _ in range(49)]
        assert rest == [n * 1j for n in range(50) if n != 30]
        assert [work.wait(30) for work in sends] == [None] * 50


@pytest.mark.slow
def test_a_flood_of_tiny_sends_costs_its_receiver_less_than_twice_the_limit():
    """The sender keeps as many sends in flight as it may, until none finishes any more."""
    rss = "import psutil; answer = psutil.Process().memory_info().rss"
    with Job("shm", timeout=600) as job:
        (me,), puppet = job.start([1, 1], away=1)
        before, sends = puppet.do(rss), collections.deque()
        with contextlib.suppress(TimeoutError):
            for number in itertools.count():
                sends.append(me.send(number, 1, tag=number))
                if len(sends) == 30_000:
                    sends.popleft().wait(10)
        assert number > 75_000
        assert puppet.do(rss) - before < 128 * MIB
        puppet.kill()
