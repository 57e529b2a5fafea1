"""An executor outlives epochs: connections come, go and are kept, and slots are used again."""

import asyncio
import os
import random
import socket
import struct
import sys
import threading
import time
import weakref

import numpy as np
import pytest

from collective.program import Instruction, Kind, Place, Program
from collective.transport.connection import Connection
from collective.transport.executor import (
    ABORTED,
    DONE,
    MAX_SLOTS,
    MISMATCHED,
    RUNNING,
    SELF,
    group_id,
)
from collective.transport.frames import AGREED, Frame
from tests.executor_kit import (
    BARRIER,
    F32,
    GROUP,
    PATIENCE,
    FakePeer,
    all_reduce,
    chunked,
    cluster,  # noqa: F401
    ended,
    exchange,
    moving,
    only,
    receiving,
    round_trip,
    segment,
    sending,
    until,
    values,
    vote,
)

# ruff: noqa: F811


def begin(epoch, *nodes, heartbeat=60.0, workers=0):
    """Begin an epoch, and return the id of a group in it."""
    for node in nodes:
        node.executor.begin_epoch(epoch, heartbeat, workers, False)
    return group_id(epoch, GROUP)


def test_a_group_id_holds_its_epoch_and_stays_below_63_bits():
    assert group_id(255, -1) == 2**63 - 1
    assert group_id(256 + 3, 2**55 + 9) == group_id(3, 9) == (3 << 55) + 9


@pytest.mark.parametrize("first", [0, 254, 10**9])
async def test_connections_serve_the_next_epoch_after_large_calls_were_cut_short(cluster, first):
    nodes, count, rng = cluster(3, arenas=True, epoch=first), 1_500_000, random.Random(first)
    shared = [node.shared(np.ones(count, np.float32)) for node in nodes]
    group, states = group_id(first, GROUP), []
    for epoch in range(first + 1, first + 7):
        size = rng.choice([20_000, 400_000])
        arrays, tickets = [], []
        for node in nodes:
            program = chunked(node.rank, 3, count, segment=size)
            for call, x in enumerate((shared[node.rank], np.ones(count, np.float32)), start=1):
                x[:] = 1
                arrays.append(x)
                tickets.append(node.start(program, call, x, x, group=group))
            # Only this node makes this call, so the others hold its vote and its segments.
            x = np.ones(100, np.float32)
            tickets.append(
                node.start(exchange(node.rank, 3, 100), 9 + node.rank, x, x, group=group)
            )
        deadline = time.monotonic() + PATIENCE
        while all(x[0] == 1 for x in arrays):
            assert time.monotonic() < deadline
            await asyncio.sleep(0)
        for node in rng.sample(nodes, 3):
            if epoch % 2:
                node.executor.abort(group)
            await asyncio.sleep(0)
            begin(epoch, node)
        states += await ended(*tickets)
        for x in arrays:
            x[:] = -1
        group = group_id(epoch, GROUP)
        await all_reduce(nodes, chunked, 300_001, segment=30_000, group=group)
        assert all((x == -1).all() for x in arrays)
    assert set(states) <= {ABORTED, DONE}
    assert not any(node.losses for node in nodes)


@only("tcp", "shm", "python")
async def test_frames_half_sent_and_half_received_are_finished_in_the_next_epoch(cluster):
    a, b = cluster(2, bare=[1], epoch=255)
    peer, old, count = FakePeer(b, 0), group_id(255, GROUP), 4 << 20
    x, out = np.arange(count, dtype=np.float32), np.zeros(1000, np.float32)
    tickets = [a.start(receiving(1, out.size), 0, [], out, group=old)]
    tickets.append(a.start(sending(1, count), 1, x, [], group=old))
    await peer.send(vote(0, group=old), vote(1, group=old))
    await peer.send(segment(0, out.nbytes, flags=AGREED, group=old), np.ones(10, np.float32))
    assert [(await peer.header()).kind for _ in range(3)] == [Frame.VOTE] * 2 + [Frame.DATA]
    await until(lambda: out[9])
    group = begin(256, a)
    assert await ended(*tickets) == [ABORTED] * 2
    x[:] = -1
    ticket = a.start(BARRIER, 0, group=group)
    await peer.send(np.ones(990, np.float32), vote(0, group=group))
    assert await peer.read(4 * count) == np.arange(count, dtype=np.float32).tobytes()
    assert await peer.header() == vote(0, group=group)
    assert await ended(ticket) == [DONE]
    assert not out[10:].any()


@pytest.mark.parametrize("epoch", [0, 255])
async def test_frames_of_the_next_epoch_wait_for_it(cluster, epoch):
    a, b = cluster(2, epoch=epoch)
    x, y, group = values(0, 100), values(1, 100), begin(epoch + 1, a)
    expected, ticket = x + y, a.start(exchange(0, 2, 100), 0, x, x, group=group)
    await round_trip(a, b)
    begin(epoch + 1, b)
    assert await ended(ticket, b.start(exchange(1, 2, 100), 0, y, y, group=group)) == [DONE] * 2
    assert np.array_equal(x, expected) and np.array_equal(y, expected)


async def test_an_abort_of_a_group_of_the_next_epoch_holds_in_that_epoch(cluster):
    (node,) = cluster(1)
    node.executor.abort(group_id(1, GROUP))
    assert await ended(node.start(BARRIER, 0, group=begin(1, node))) == [ABORTED]


async def test_an_epoch_leaves_nothing_for_the_one_that_has_its_tag_again(cluster):
    a, b = cluster(2)
    plans, aborted = [a.plan(BARRIER)], GROUP + 1
    a.executor.abort(aborted)
    unanswered = b.start(BARRIER, 0)
    await round_trip(b, a)
    for epoch in range(1, 257):
        group = begin(epoch, a, b)
        if epoch == 1:
            # This one is stale from the start.
            plans.append(a.plan(BARRIER))
        if epoch in (1, 255, 256):
            stale = [
                plan.submit(epoch + 1000 * k, [[], []], (), 1.0, None, 0)
                for k, plan in enumerate(plans)
            ]
            assert await ended(unanswered, *stale) == [ABORTED] * 3
            await round_trip(a, b)
    assert group == GROUP
    ticket = a.start(BARRIER, 0)
    await round_trip(a, b)
    assert ticket.state() == RUNNING
    assert await ended(ticket, b.start(BARRIER, 0)) == [DONE] * 2
    await all_reduce([a, b], exchange, 10, group=aborted)


async def test_a_slot_serves_one_peer_after_another(cluster):
    (a,) = cluster(1, arenas=True)
    a.size, a.slots, plans = 2, [SELF, 0], []
    for epoch in range(1, 6):
        (b,) = cluster(1, arenas=True, epoch=epoch)
        b.rank, b.size, b.slots = 1, 2, [MAX_SLOTS - 1, SELF]
        group = begin(epoch, a)
        cluster.join(a, 0, b, MAX_SLOTS - 1)
        stale = [plan.submit(epoch + 1, [[], []], (), 1.0, None, 0) for plan in plans]
        assert await ended(*stale) == [ABORTED] * len(plans)
        plans.append(a.plan(BARRIER, group=group))
        await all_reduce([a, b], chunked, 400_000, segment=50_000, group=group)
        x = a.shared(values(0, 500_000))
        tickets = [
            n.start(chunked(n.rank, 2, x.size, segment=9000), 1, x, x.copy(), group=group)
            for n in (a, b)
        ]
        a.executor.disconnect(0) if epoch % 2 else b.executor.disconnect(MAX_SLOTS - 1)
        await until(lambda b=b: a.losses and b.losses)
        assert (set(a.losses), set(b.losses)) == ({0}, {MAX_SLOTS - 1})
        a.connections[0].socket.close()
        b.executor.stop()
        await ended(tickets[1])


@only("tcp", "shm", "python")
async def test_the_early_frames_of_a_slot_are_not_taken_for_its_next_peers(cluster):
    a, b = cluster(2, bare=[1])
    group, x = group_id(1, GROUP), np.ones(4, np.float32)
    await FakePeer(b, 0).send(segment(0, 16, flags=0, group=group), x * 100, vote(0, group=group))
    b.connections[0].socket.shutdown(socket.SHUT_WR)
    await until(lambda: a.losses)
    begin(1, a)
    cluster.join(a, 1, b, 0)
    ticket = a.start(exchange(0, 2, 4), 0, x, x, group=group)
    await FakePeer(b, 0).send(segment(0, 16, flags=0, group=group), x * 2, vote(0, group=group))
    assert await ended(ticket) == [DONE]
    assert (x == 3).all() and not a.losses


@only("tcp", "shm", "python")
async def test_the_early_frames_of_a_lost_connection_still_count(cluster):
    a, b = cluster(2, bare=[1])
    x = np.ones(4, np.float32)
    await FakePeer(b, 0).send(segment(0, 16, flags=0), x * 2, vote(0))
    b.connections[0].socket.shutdown(socket.SHUT_WR)
    await until(lambda: a.losses)
    assert await ended(a.start(receiving(1, 4), 0, [], x)) == [DONE]
    assert (x == 2).all()


async def test_disconnecting_delivers_what_was_posted_and_is_reported_once(cluster):
    a, b, c = cluster(3)
    a.executor.post(1, b"goodbye")
    a.executor.disconnect(SELF)
    for slot in (1, 1, 7):
        a.executor.disconnect(slot)
        a.executor.post(slot, b"to nobody")
    await until(lambda: a.losses and b.losses)
    a.executor.disconnect(1)
    await round_trip(a, c)
    assert (a.losses, b.losses, b.messages) == ({1: 0}, {0: 0}, [(0, b"goodbye")])


@only("shm")
async def test_disconnecting_revokes_the_zero_copy_descriptors_and_frees_the_mappings(cluster):
    def mappings():
        with open("/proc/self/maps") as maps:
            return sum("memfd:test" in line for line in maps)

    a, b = cluster(2, bare=[1], arenas=True)
    peer, x = FakePeer(b, 0), a.shared(values(0, 10_000))
    ticket = a.start(moving(1, x.nbytes), 0, x, [])
    await peer.header()
    await peer.send(vote(0))
    _, serial = struct.unpack("<QQ", (await peer.frame())[1])
    assert peer.rings.their_serials[serial] == serial
    before = mappings()
    a.executor.disconnect(1)
    await until(lambda: a.losses)
    assert not peer.rings.their_serials.any()
    # The counters, the peer's arena, and each of the two rings twice were mapped.
    assert mappings() <= before - 6
    assert ticket.state() == RUNNING
    begin(1, a)
    assert await ended(ticket) == [ABORTED]


@only("tcp", "shm", "python")
async def test_a_descriptor_is_left_alone_once_its_connection_is_lost(cluster):
    a, _ = cluster(2, bare=[1], heartbeat=0.003)
    a.executor.disconnect(1)
    await until(lambda: a.losses)
    near, far = socket.socketpair()
    with near, far:
        os.dup2(near.fileno(), a.connections[1].socket.fileno())
        far.send(b"not a frame")
        a.executor.post(1, b"to nobody")
        a.executor.hang_up()
        a.executor.stop()
        near.send(b"still open")
        assert (near.recv(99), far.recv(99)) == (b"not a frame", b"still open")


async def test_calls_that_need_a_slot_that_was_never_connected_stall_until_aborted(cluster):
    (a,) = cluster(1)
    a.size, a.slots, x = 2, [SELF, 5000], values(0, 100)
    ticket = a.start(exchange(0, 2, 100), 0, x, x)
    assert await ended(a.start(BARRIER, 1, nodes=(0,))) == [DONE]
    assert ticket.state() == RUNNING
    a.executor.abort(GROUP)
    assert await ended(ticket) == [ABORTED]
    assert not a.losses


@only("tcp", "shm", "python")
async def test_a_slot_that_is_not_free_is_refused(cluster):
    a, b = cluster(2)
    for slot in (1, SELF, MAX_SLOTS):
        with pytest.raises(ValueError, match="not free"):
            a.executor.connect(slot, a.connections[1], True)
    await round_trip(a, b)


@only("shm")
async def test_a_connection_that_cannot_be_opened_leaves_its_slot_free(cluster):
    (a,), (b,) = cluster(1), cluster(1)
    near, far = socket.socketpair()
    with near, far, pytest.raises(OSError, match="No such device"):
        a.executor.connect(0, Connection(near, rings=far.fileno()), True)
    cluster.join(a, 0, b, 0)
    await round_trip(a, b)
    assert not a.losses


async def test_a_connection_made_after_hanging_up_is_ended_too(cluster):
    (a,), (b,) = cluster(1), cluster(1)
    a.executor.hang_up()
    cluster.join(a, 3, b, 4)
    await until(lambda: (a.losses, b.losses) == ({3: 0}, {4: 0}))


async def test_a_peer_counts_as_heard_when_it_is_connected(cluster):
    before = time.monotonic()
    a, _ = cluster(2, bare=[1])
    assert before <= a.executor.last_heard(1) <= time.monotonic()


async def test_an_epoch_sets_the_heartbeat_anew(cluster):
    a, b = cluster(2, heartbeat=1e4)
    await round_trip(a, b)
    begin(1, a, heartbeat=0.03)
    for _ in range(3):
        now = time.monotonic()
        await until(lambda now=now: b.executor.last_heard(0) > now)


async def test_a_mismatch_vote_goes_out_though_its_ticket_is_dropped(cluster):
    a, b = cluster(2)
    for call in range(20):
        a.start(BARRIER, call, digest=None)
    assert await ended(*(b.start(BARRIER, call) for call in range(20))) == [MISMATCHED] * 20
    await until(lambda: a.outcomes == {(GROUP, call): MISMATCHED for call in range(20)})


async def test_a_stale_call_whose_ticket_was_dropped_lets_go_of_its_buffers(cluster):
    a, _ = cluster(2)
    x = values(0, 1000)
    a.start(exchange(0, 2, x.size), 0, x, x)
    held = weakref.ref(x)
    del x
    begin(1, a)
    await until(lambda: held() is None)


@only("tcp")
async def test_an_epoch_may_allow_fewer_workers_than_the_last_has_started(cluster):
    (node,) = cluster(1)
    x, out = values(0, 1 << 18), np.zeros(1 << 18, np.float32)
    places = [Place(buffer, 0, F32) for buffer in range(3)]
    add = Instruction(Kind.REDUCE, x.size, 4096, tuple(places[:2]), (places[2],), accumulator=F32)
    for epoch, workers in enumerate([3, 1, 0, 2], start=1):
        out[:], group = 0, begin(epoch, node, workers=workers)
        assert await ended(node.start(Program((add,), 8), 0, x, x, out, group=group)) == [DONE]
        assert np.array_equal(out, x + x)


@only("python")
async def test_the_loop_goes_on_wherever_a_caller_is_interrupted(cluster):
    """Like a signal handler, a trace function makes a whole call at each of a caller's lines."""
    (node,) = cluster(1)
    plan, calls, states = node.plan(BARRIER), iter(range(10**6)), []

    def call():
        ticket = plan.submit(next(calls), [[], []], (), 1.0, None, 0)
        ticket.watch()
        states.append(ticket.wait(PATIENCE))

    def interrupt(frame, event, argument):
        if "collective" in frame.f_globals["__name__"] and states[-1] == DONE:
            call()
        return interrupt

    def caller():
        call()
        sys.settrace(interrupt)
        call()
        sys.settrace(None)

    await asyncio.to_thread(caller)
    assert len(states) > 20 and set(states) == {DONE}


async def test_no_call_is_left_running_by_a_stop_that_races_with_its_submission(cluster):
    for _ in range(10):
        a, _ = cluster(2, bare=[1])
        plan, tickets, stopped = a.plan(BARRIER), [], threading.Event()

        def submit(plan=plan, tickets=tickets, stopped=stopped):
            while not stopped.is_set() and len(tickets) < 5000:
                tickets.append(plan.submit(len(tickets), [[], []], (), 1.0, None, 0))

        thread = asyncio.create_task(asyncio.to_thread(submit))
        await until(lambda tickets=tickets: tickets)
        a.executor.stop()
        stopped.set()
        await thread
        assert {ticket.state() for ticket in tickets} == {ABORTED}
