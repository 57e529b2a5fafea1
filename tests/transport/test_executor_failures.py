"""What the executors do when calls are aborted, connections end, and devices or peers are slow."""

import asyncio
import contextlib
import ctypes
import errno
import math
import os
import socket
import struct
import threading
import time
import weakref

import numpy as np
import pytest
import uvloop

from collective.program import TEMPORARY, Instruction, Kind, Place, Program
from collective.transport.executor import ABORTED, DONE, MISMATCHED, RUNNING
from collective.transport.frames import AGREED, Frame, Header
from tests.executor_kit import (
    BARRIER,
    F32,
    GROUP,
    PATIENCE,
    Cluster,
    FakePeer,
    all_reduce,
    chunked,
    cluster,  # noqa: F401
    delegated_exchange,
    ended,
    exchange,
    message,
    moving,
    only,
    receiving,
    segment,
    sending,
    shut_down_writing,
    total,
    until,
    values,
    vote,
)

# ruff: noqa: F811
OTHER = GROUP + 1
# This is a flag of an ACK.
UNREAD = 8


@only("tcp", "shm", "python")
async def test_an_abort_with_a_frame_half_sent_frees_the_buffer_and_spares_the_connection(cluster):
    a, b = cluster(2, bare=[1])
    # A segment of this size outgrows any socket's buffers.
    peer, count = FakePeer(b, 0), 4 << 20
    x = np.arange(2 * count, dtype=np.float32)
    ticket = a.start(sending(1, 2 * count, segment=count), 0, x, [])
    await peer.send(vote(0))
    assert (await peer.header()).kind == Frame.VOTE
    assert await peer.header() == segment(0, 4 * count, flags=AGREED)
    a.executor.abort(GROUP)
    assert await ended(ticket) == [ABORTED]
    x[:] = -1
    other = a.start(BARRIER, 0, group=OTHER)
    assert await peer.read(4 * count) == np.arange(count, dtype=np.float32).tobytes()
    assert await peer.header() == vote(0, group=OTHER)
    await peer.send(vote(0, group=OTHER))
    assert await ended(other) == [DONE]


@only("tcp", "shm", "python")
async def test_an_abort_with_a_frame_half_received_frees_the_buffer_and_spares_the_connection(
    cluster,
):
    a, b = cluster(2, bare=[1])
    peer, x, out = FakePeer(b, 0), values(0, 100_000), np.zeros(100_000, np.float32)
    ticket = a.start(receiving(1, x.size), 0, [], out)
    await peer.header()
    await peer.send(vote(0), segment(0, x.nbytes, flags=AGREED), x[:1000])
    await until(lambda: out[999] == x[999])
    a.executor.abort(GROUP)
    assert await ended(ticket) == [ABORTED]
    other = a.start(BARRIER, 0, group=OTHER)
    await peer.send(x[1000:], segment(0, 4, flags=AGREED, step=1), b"late", vote(0, group=OTHER))
    assert await ended(other) == [DONE]
    assert not out[1000:].any()
    assert not a.losses


async def test_an_abort_in_mid_flight_ends_its_group_and_no_other(cluster):
    nodes, count = cluster(3), 400_000
    for group in range(100, 105):
        arrays = [values(node.rank, count) for node in nodes]
        tickets = [
            node.start(chunked(node.rank, 3, count, segment=20_000), 0, x, x, group=group)
            for node, x in zip(nodes, arrays, strict=True)
        ]
        bystander = asyncio.create_task(all_reduce(nodes, chunked, 50_000, group, segment=5000))
        for node in nodes:
            await asyncio.sleep(0)
            node.executor.abort(group)
        assert set(await ended(*tickets)) <= {ABORTED, DONE}
        for x in arrays:
            x[:] = 0
        await bystander
        assert not any(x.any() for x in arrays)
        assert await ended(nodes[0].start(BARRIER, 1, group=group)) == [ABORTED]
    await until(lambda: nodes[0].outcomes.get((104, 1)) == ABORTED)
    assert not any(node.losses for node in nodes)


@only("tcp", "shm", "python")
@pytest.mark.parametrize("how", ["forget", "abort"])
async def test_frames_that_came_after_a_mismatch_can_be_dropped(cluster, how):
    a, b = cluster(2, bare=[1])
    peer, rounds = FakePeer(b, 0), 24
    before = resident_bytes()
    for call in range(rounds):
        group = GROUP + call
        assert await ended(a.start(BARRIER, call, digest=None, group=group)) == [MISMATCHED]
        early = [segment(call, 1 << 20, flags=0, tag=tag, group=group) for tag in range(4)]
        await peer.send(*(part for header in early for part in (header, bytes(1 << 20))))
        await peer.send(vote(call, group=group), *message(b"that was all"))
        await until(lambda call=call: len(a.messages) > call)
        a.executor.forget(group, call) if how == "forget" else a.executor.abort(group)
    assert resident_bytes() - before < (rounds << 22) / 2


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@only("tcp", "shm", "python")
async def test_segments_leave_only_against_credit(cluster):
    a, b = cluster(2, bare=[1])
    peer, x = FakePeer(b, 0), values(0, 10)
    ticket = a.start(sending(1, 10, segment=2, window=2), 0, x, [])
    assert await peer.header() == vote(0)
    credit = Header(Frame.CREDIT, group=GROUP, call=0)
    for grant, steps in ((vote(0), [0, 1]), (credit._replace(step=3), [2])):
        await peer.send(grant)
        for step in steps:
            payload = x[2 * step :][:2].tobytes()
            assert await peer.frame() == (segment(0, 8, flags=AGREED, step=step), payload)
        a.executor.post(1, b"nothing more")
        assert await peer.frame() == message(b"nothing more")
    assert ticket.state() == RUNNING
    await peer.send(credit._replace(step=5))
    assert await ended(ticket) == [DONE]


@only("tcp", "shm", "python")
async def test_only_a_bounded_number_of_calls_send_before_the_agreement(cluster):
    a, b = cluster(2, bare=[1])
    peer, plan, x = FakePeer(b, 0), a.plan(sending(1, 1, gated=False)), values(0, 1)
    tickets = [plan.submit(call, [[x], []], (), 1.0, None, 0) for call in range(100)]
    frames = [(await peer.frame())[0] for _ in range(100 + 64)]
    assert [header.call for header in frames if header.kind == Frame.DATA] == list(range(64))
    await peer.send(*(vote(call) for call in range(100)))
    assert set(await ended(*tickets)) == {DONE}
    assert [(await peer.frame())[0].flags for _ in range(36)] == [AGREED] * 36


@only("shm")
async def test_arrays_in_the_arena_are_reduced_alike_in_place_and_from_the_ring(cluster):
    nodes, count = cluster(3, arenas=True), 1_000_003
    arrays = [node.shared(values(node.rank, count)) for node in nodes]
    # The connections first time their rings, and then send zero-copy descriptors.
    for call in range(12):
        expected = total(arrays)
        tickets = [
            node.start(chunked(node.rank, 3, count, segment=30_000), call, x, x)
            for node, x in zip(nodes, arrays, strict=True)
        ]
        assert await ended(*tickets) == [DONE] * 3
        assert all(np.array_equal(x, expected) for x in arrays)


@only("shm")
async def test_a_zero_copy_descriptor_holds_its_call_until_it_is_acknowledged(cluster):
    a, b = cluster(2, bare=[1], arenas=True)
    peer, _, x = FakePeer(b, 0), a.shared(values(0, 64)), a.shared(values(1, 10_000))
    ticket = a.start(moving(1, x.nbytes), 0, x, [])
    await peer.header()
    await peer.send(vote(0))
    header, descriptor = await peer.frame()
    offset, serial = struct.unpack("<QQ", descriptor)
    assert (header.kind, offset) == (Frame.ZERO_COPY, 256)
    await peer.send(Header(Frame.ACK, call=serial + 1024), *message(b"not that one"))
    await until(lambda: a.messages)
    assert ticket.state() == RUNNING
    await peer.send(Header(Frame.ACK, call=serial))
    assert await ended(ticket) == [DONE]


@only("shm")
async def test_an_abort_revokes_its_zero_copy_descriptors(cluster):
    a, b = cluster(2, bare=[1], arenas=True)
    peer, x = FakePeer(b, 0), a.shared(values(0, 10_000))
    ticket = a.start(moving(1, x.nbytes), 0, x, [])
    await peer.header()
    await peer.send(vote(0))
    _, serial = struct.unpack("<QQ", (await peer.frame())[1])
    assert peer.rings.their_serials[serial] == serial
    a.executor.abort(GROUP)
    assert await ended(ticket) == [ABORTED]
    assert not peer.rings.their_serials.any()


@only("shm")
@pytest.mark.parametrize("valid", [True, False])
async def test_a_zero_copy_read_counts_only_if_its_descriptor_is_still_valid(cluster, valid):
    a, b = cluster(2, bare=[1], arenas=True)
    peer, x, out = FakePeer(b, 0), b.shared(values(0, 100)), np.zeros(100, np.float32)
    ticket = a.start(receiving(1, x.size), 0, [], out)
    peer.rings.own_serials[5] = 5 if valid else 0
    await peer.header()
    descriptor = segment(0, 16, flags=AGREED)._replace(kind=Frame.ZERO_COPY)
    await peer.send(vote(0), descriptor, struct.pack("<QQ", 0, 5))
    assert await peer.header() == Header(Frame.ACK, call=5)
    a.executor.abort(GROUP)
    assert await ended(ticket) == [DONE if valid else ABORTED]
    assert not valid or np.array_equal(out, x)


@only("shm")
@pytest.mark.parametrize("mishap", [None, "revoked", "another process", "unmapped"])
async def test_a_read_of_private_memory_counts_only_from_the_peer_that_holds_it(cluster, mishap):
    a, b = cluster(2, bare=[1])
    peer, x, out = FakePeer(b, 0), values(0, 100), np.zeros(100, np.float32)
    cookie = np.array([1234], np.uint64)
    peer.rings.own_cookie[:2] = 1234, cookie.ctypes.data
    ticket = a.start(receiving(1, x.size), 0, [], out)
    await peer.header()
    # The executor tries the cookie only while it is awake.
    while not peer.rings.own_cookie[2]:
        await peer.send(Header(Frame.HEARTBEAT))
        await asyncio.sleep(0.005)
    peer.rings.own_serials[5] = 0 if mishap == "revoked" else 5
    cookie += mishap == "another process"
    address = 8 if mishap == "unmapped" else x.ctypes.data
    descriptor = segment(0, 16, flags=AGREED | 4)._replace(kind=Frame.ZERO_COPY)
    await peer.send(vote(0), descriptor, struct.pack("<QQ", address, 5))
    if mishap in (None, "revoked"):
        assert await peer.header() == Header(Frame.ACK, call=5)
    elif mishap == "unmapped":
        assert await peer.header() == Header(Frame.ACK, UNREAD, call=5)
        assert not peer.rings.own_cookie[2] and ticket.state() == RUNNING
        await peer.send(segment(0, x.nbytes, flags=AGREED), x)
        await ended(ticket)
    else:
        await until(lambda: a.losses)
    a.executor.abort(GROUP)
    done = mishap in (None, "unmapped")
    assert await ended(ticket) == [DONE if done else ABORTED]
    assert not done or np.array_equal(out, x)


@only("shm")
async def test_a_segment_that_could_not_be_read_in_place_is_sent_through_the_ring(cluster):
    a, b = cluster(2, bare=[1])
    peer, x = FakePeer(b, 0), values(0, 10_000).view(np.uint8)
    peer.rings.their_cookie[2] = 1
    ticket = a.start(moving(1, x.nbytes), 0, x, [])
    await peer.header()
    await peer.send(vote(0))
    header, descriptor = await peer.frame()
    assert header.kind == Frame.ZERO_COPY
    peer.rings.their_cookie[2] = 0
    await peer.send(Header(Frame.ACK, UNREAD, call=struct.unpack("<QQ", descriptor)[1]))
    header, data = await peer.frame()
    assert (header.kind, data) == (Frame.DATA, x.tobytes())
    assert await ended(ticket) == [DONE]


class Device:
    """Runs a node's delegated reductions, the newest first."""

    def __init__(self, node, count):
        self.node, self.x, self.out = node, values(node.rank, count), np.zeros(count, np.float32)
        self.program = delegated_exchange(node.rank, count, segment=100, window=3)
        self.scratch = np.zeros(self.program.scratch_bytes, np.uint8)
        self.ticket = node.plan(self.program).submit(0, [], (), 1.0, self.scratch, 0)

    def run(self):
        while self.node.reductions:
            group, call, index, step = self.node.reductions.pop()
            instruction = self.program.instructions[index]
            sources = [self._view(instruction, place, step) for place in instruction.sources]
            self._view(instruction, instruction.targets[0], step)[:] = sum(sources[1:], sources[0])
            self.node.executor.resume(group, call, index, step)
        return self.ticket.state() != RUNNING

    def _view(self, instruction, place, step):
        if place.buffer == TEMPORARY:
            memory, start = self.scratch, self.program.scratch_start(place.offset, step)
        else:
            memory, start = (self.x, self.out)[place.buffer], instruction.start(place, step)
        return np.frombuffer(memory, np.float32, instruction.elements(step), start)


async def test_a_device_runs_the_delegated_reductions_in_its_scratch(cluster):
    devices = [Device(node, 1050) for node in cluster(2)]
    await until(lambda: sum(device.run() for device in devices) == 2)
    assert [device.ticket.state() for device in devices] == [DONE] * 2
    assert all(np.array_equal(device.out, devices[0].x + devices[1].x) for device in devices)


@pytest.mark.parametrize("how", ["abort", "stop"])
async def test_a_call_does_not_end_while_a_device_has_its_reduction(cluster, how):
    device, _ = (Device(node, 1050) for node in cluster(2))
    node, later = device.node, device.node.start(BARRIER, 1)
    waiter = asyncio.create_task(asyncio.to_thread(device.ticket.wait, math.inf))
    await until(lambda: len(node.reductions) == 3)
    node.executor.abort(GROUP) if how == "abort" else node.executor.stop()
    assert await ended(later) == [ABORTED]
    assert device.ticket.state() == RUNNING
    device.run()
    assert await waiter == ABORTED
    await until(lambda: node.outcomes.get((GROUP, 0)) == ABORTED)


@only("tcp")
async def test_an_aborted_call_ends_only_after_the_workers_have_left_it(cluster):
    (node,) = cluster(1, workers=3)
    count, x = 1 << 21, values(0, 1 << 21)
    places = [Place(buffer, 0, F32) for buffer in range(3)]
    instruction = Instruction(
        Kind.REDUCE, count, 1 << 15, tuple(places[:2]), (places[2],), accumulator=F32
    )
    for group in range(10):
        out = np.zeros(count, np.float32)
        ticket = node.start(Program((instruction,), 16), 0, x, x, out, group=group)
        await until(lambda out=out: out[0])
        node.executor.abort(group)
        assert ticket.wait(PATIENCE) in (ABORTED, DONE)
        out[:] = 0
        await ended(node.start(BARRIER, 0, group=100 + group))
        assert not out.any()


async def test_an_idle_connection_carries_heartbeats(cluster):
    a, b = cluster(2, heartbeat=0.03)
    for _ in range(3):
        now = time.monotonic()
        await until(lambda now=now: min(a.executor.last_heard(1), b.executor.last_heard(0)) > now)
    assert not a.messages + b.messages


@only("tcp", "shm")
async def test_heartbeats_go_on_while_the_gil_is_held(cluster):
    a, _ = cluster(2, heartbeat=0.03)
    for _ in range(100):
        before = time.monotonic()
        ctypes.PyDLL(None).usleep(100_000)  # A PyDLL keeps the GIL.
        if a.executor.last_heard(1) > before + 0.05:
            return
    pytest.fail("no heartbeat came")


@only("tcp", "shm", "python")
async def test_a_silent_peer_is_not_heard(cluster):
    a, b = cluster(2, bare=[1], heartbeat=0.03)
    heard = a.executor.last_heard(1)
    assert await FakePeer(b, 0).read(80) == Header(Frame.HEARTBEAT).pack() * 2
    assert a.executor.last_heard(1) == heard


async def test_a_lost_connection_is_reported_after_its_last_words_and_its_calls_stall(cluster):
    a, b, c = cluster(3, bare=[2])
    x = values(0, 1000)
    ticket, peer = a.start(exchange(0, 3, x.size), 0, x, x), FakePeer(c, 0)
    await peer.send(*message(b"goodbye"), segment(0, 4000, flags=0), b"half")
    c.connections[0].socket.shutdown(socket.SHUT_WR)
    await until(lambda: a.losses)
    assert (a.messages, a.losses) == ([(2, b"goodbye")], {2: 0})
    a.executor.post(2, b"to nobody")
    pair = [node.start(BARRIER, 0, group=OTHER, nodes=(0, 1)) for node in (a, b)]
    assert await ended(*pair) == [DONE] * 2
    assert ticket.state() == RUNNING
    a.executor.abort(GROUP)
    assert await ended(ticket) == [ABORTED]


@pytest.mark.parametrize("flavour", ["tcp", "python"])
@pytest.mark.parametrize("writing", [False, True])
def test_a_reset_behind_unread_frames_is_reported_on_uvloop(flavour, writing):
    """uvloop calls the reader of a socket that was reset only once."""

    async def scenario():
        with contextlib.closing(Cluster(flavour)) as cluster:
            a, b = cluster(2, bare=[1], heartbeat=1e4)
            if writing:
                a.executor.post(1, bytes(16 << 20))
                await FakePeer(b, 0).header()
            end, (header, words) = b.connections[0].socket, message(bytes(30_000))
            assert end.send(header.pack() + words) == len(header.pack() + words)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            end.close()
            await until(lambda: a.losses)
            assert (a.messages, a.losses) == ([(1, words)], {1: errno.ECONNRESET})

    uvloop.run(scenario())


@only("tcp", "python")
async def test_a_connection_that_cannot_be_written_is_lost(cluster):
    a, _ = cluster(2, bare=[1])
    shut_down_writing(a.connections[1])
    a.executor.post(1, b"hello")
    await until(lambda: a.losses)
    assert a.losses == {1: errno.EPIPE}


async def test_hanging_up_delivers_what_was_posted_first(cluster):
    a, *others = cluster(3)
    ticket, farewell = a.start(BARRIER, 0), bytes(6 << 20)
    for other in others:
        a.executor.post(other.rank, farewell)
    a.executor.hang_up()
    later = a.start(BARRIER, 0, group=OTHER)
    await until(lambda: len(a.losses) == 2 and all(other.losses for other in others))
    assert await ended(ticket, later) == [ABORTED] * 2
    for other in others:
        assert (other.messages, other.losses) == ([(0, farewell)], {0: 0})


async def test_stopping_ends_every_call_and_tells_the_listener_at_once(cluster):
    a, b = cluster(2)
    waited = a.start(BARRIER, 0)
    waiters = [asyncio.create_task(asyncio.to_thread(waited.wait, math.inf)) for _ in range(3)]
    await asyncio.to_thread(waited.wait, 0.005)
    plan, fresh = a.plan(BARRIER), a.start(BARRIER, 1)
    a.executor.stop()
    assert waited.state() == fresh.state() == ABORTED
    assert a.outcomes == {(GROUP, 0): ABORTED, (GROUP, 1): ABORTED}
    assert plan.submit(2, [[], []], (), 1.0, None, 0).state() == ABORTED
    a.executor.post(1, b"too late")
    a.executor.abort(OTHER)
    a.executor.stop()
    assert await asyncio.gather(*waiters) == [ABORTED] * 3
    await until(lambda: b.losses)
    assert len(a.outcomes) == 2
    assert not b.messages


@only("tcp", "python")
async def test_a_listener_that_raises_or_stops_us_misses_nothing(cluster):
    a, b = cluster(2, bare=[1])
    heard, errors = [], []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))

    def hear(peer, data):
        heard.append(data)
        if data == b"raise":
            raise RuntimeError
        if data == b"stop":
            a.executor.stop()

    a.message, a.lost = hear, lambda peer, error: heard.append(b"lost")
    words = [b"raise", b"a", b"stop", b"b"]
    await FakePeer(b, 0).send(*(part for word in words for part in message(word)))
    await until(lambda: len(heard) == 5)
    assert heard == [*words, b"lost"]
    assert len(errors) == 1


async def test_stopping_leaves_no_descriptor_thread_mapping_or_buffer(cluster):
    def holdings():
        with open("/proc/self/maps") as maps:
            rings = sum("memfd:test" in line for line in maps)
        return set(os.listdir("/proc/self/fd")), thread_names(), rings

    before, x = holdings(), values(0, 1000)
    nodes = cluster(3, workers=2)
    await all_reduce(nodes, chunked, 1000, segment=100)
    places = [Place(buffer, 0, F32) for buffer in range(3)]
    instruction = Instruction(
        Kind.REDUCE, 1000, 100, tuple(places[:2]), (places[2],), accumulator=F32
    )
    await ended(nodes[0].start(Program((instruction,), 4), 0, x, x, x, group=OTHER, nodes=(0,)))
    nodes[1].start(exchange(1, 3, 1000), 1, x, x)
    held = weakref.ref(x)
    del x
    cluster.close()
    assert held() is None
    await until(lambda: all(now <= was for now, was in zip(holdings(), before, strict=True)))


def thread_names():
    def name(task):
        try:
            with open(f"/proc/self/task/{task}/comm") as file:
                return file.read()
        except OSError:
            return ""

    ours = {task for task in os.listdir("/proc/self/task") if name(task).startswith("collective")}
    return ours | set(threading.enumerate())


@only("tcp", "shm", "python")
async def test_a_stalled_executor_sleeps(cluster):
    """It has a call without a vote, a half-read frame, and more to write than will go."""
    a, b = cluster(2, bare=[1])
    ticket = a.start(BARRIER, 0)
    a.executor.post(1, bytes(16 << 20))
    await FakePeer(b, 0).send(message(b"unfinished")[0], b"un")
    for waits in (False, True):
        for _ in range(50):
            spent, start = time.process_time(), time.monotonic()
            await (asyncio.to_thread(ticket.wait, 0.05) if waits else asyncio.sleep(0.05))
            if time.process_time() - spent < (time.monotonic() - start) / 8:
                break
        else:
            pytest.fail("it never rests")


@only("python")
async def test_the_python_executor_lets_its_loop_turn_during_a_long_call(cluster):
    (node,) = cluster(1)
    x = values(0, 1 << 22)
    ticket, turns = node.start(exchange(0, 1, x.size, segment=1 << 16), 0, x, x), 0
    while ticket.state() == RUNNING:
        turns += 1
        await asyncio.sleep(0)
    assert turns >= x.nbytes >> 20
