"""The frame parsers, fed by hand and at random. Garbage ends its connection and nothing else."""

import asyncio
import errno
import mmap
import random
import struct

import numpy as np
import pytest

from collective.transport.connection import RINGS_FILE_BYTES
from collective.transport.executor import ABORTED, DONE, MISMATCHED, RUNNING
from collective.transport.frames import (
    AGREED,
    MAX_EARLY_BYTES,
    MAX_MESSAGE_BYTES,
    Frame,
    Header,
)
from tests.executor_kit import (
    BARRIER,
    DIGEST,
    GROUP,
    FakePeer,
    cluster,  # noqa: F401
    ended,
    exchange,
    message,
    only,
    receiving,
    segment,
    until,
    values,
    vote,
)

# ruff: noqa: F811
every_executor = only("tcp", "shm", "python")

ZERO_COPY = Header(Frame.ZERO_COPY, AGREED, 0, 0, 16, GROUP, 0, DIGEST)
TRAY = 64
GARBAGE = {
    "an HTTP request": [b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"],
    "an unknown kind": [Header(9)],
    "a heartbeat with a payload": [Header(Frame.HEARTBEAT, length=1)],
    "an empty message": [Header(Frame.MESSAGE)],
    "a huge message": [Header(Frame.MESSAGE, length=MAX_MESSAGE_BYTES + 1)],
    "an empty segment": [segment(0, 0, flags=AGREED)],
    "a huge early segment": [segment(9, MAX_EARLY_BYTES + 1, flags=0)],
    "an unknown tag": [segment(0, 16, flags=AGREED, tag=1)],
    "a step beyond the window": [segment(0, 16, flags=AGREED, step=2)],
    "a wrong length": [segment(0, 20, flags=AGREED)],
    "a segment twice": [segment(0, 16, flags=AGREED, step=1), bytes(16)] * 2,
    "an early segment twice": [*[segment(0, 16, flags=0), bytes(16)] * 2, vote(0)],
    "a descriptor outside the arena": [ZERO_COPY, struct.pack("<QQ", 2**64 - 8, 1)],
    "a tray that does not exist": [segment(0, 20, flags=AGREED | TRAY | 8 << 8)],
    "more than a tray holds": [segment(0, 1 << 19, flags=AGREED | TRAY, tag=1)],
    "credit from a stranger": [Header(Frame.CREDIT, step=1, group=GROUP, call=1)],
}


async def assert_unharmed(a, c):
    pair = [node.start(BARRIER, 0, group=GROUP + 1, nodes=(0, 2)) for node in (a, c)]
    assert await ended(*pair) == [DONE] * 2
    assert set(a.losses) <= {1}


@every_executor
@pytest.mark.parametrize("garbage", GARBAGE)
async def test_garbage_ends_its_connection_and_nothing_else(cluster, garbage):
    a, b, c = cluster(3, bare=[1], arenas=True)
    peer, out = FakePeer(b, 0), np.zeros(12, np.float32)
    ticket = a.start(receiving(1, 12, segment=4, window=2), 0, [], out, nodes=(0, 1))
    barrier = a.start(BARRIER, 1, nodes=(0, 1))
    assert [await peer.header(), await peer.header()] == [vote(0), vote(1)]
    await peer.send(*GARBAGE[garbage])
    await until(lambda: a.losses)
    assert a.losses == {1: errno.EPROTO}
    await assert_unharmed(a, c)
    assert ticket.state() == barrier.state() == RUNNING


@only("shm")
async def test_a_segment_that_goes_both_ways_takes_the_tray_that_came_last(cluster):
    a, b = cluster(2, bare=[1])
    peer, count = FakePeer(b, 0), 4096
    file = np.frombuffer(mmap.mmap(b.connections[0].rings, RINGS_FILE_BYTES), np.float32)
    trays = file[-8 * (64 << 10) :].reshape(8, -1)[:, :count]
    for call, theirs in enumerate([0, 2, 0]):
        x, y = values(call, count), values(call + 9, count)
        out = np.zeros_like(x)
        ticket = a.start(exchange(0, 2, count), call, x, out)
        assert await peer.header() == vote(call)
        flags = (await peer.header()).flags
        assert flags & TRAY and flags >> 8 == [7, 0, 2][call]
        assert np.array_equal(trays[flags >> 8], x)
        trays[theirs] = y
        await peer.send(vote(call), segment(call, y.nbytes, flags=TRAY | theirs << 8))
        assert await ended(ticket) == [DONE] and np.array_equal(out, x + y)


@every_executor
async def test_frames_may_be_cut_anywhere(cluster):
    a, b = cluster(2, bare=[1])
    peer, rng = FakePeer(b, 0), random.Random(0)
    for call in range(8):
        x, y = values(call, 8), values(100 + call, 8)
        expected, ticket = x + y, None
        frames = [segment(call, 16, flags=0).pack(), y[:4].tobytes(), vote(call).pack()]
        frames += [message(b"hi")[0].pack(), b"hi", segment(call, 16, flags=0, step=1).pack()]
        data = b"".join(frames) + y[4:].tobytes()
        start = rng.randrange(len(data))
        while data:
            size = rng.choice([1, 7, 39, 41])
            if ticket is None and len(data) - size <= start:
                ticket = a.start(exchange(0, 2, 8, segment=4), call, x, x)
            await peer.send(data[:size])
            await asyncio.sleep(0)
            data = data[size:]
        assert await ended(ticket) == [DONE]
        assert np.array_equal(x, expected)
    await until(lambda: a.messages == [(1, b"hi")] * 8)


def plausible_frame(rng):
    """Return a frame that is nearly right, so that it gets past the first checks."""

    def field(*usual):
        return rng.choice(usual) if rng.random() < 0.97 else rng.getrandbits(rng.choice([3, 16]))

    kind = field(*[Frame.DATA] * 4, Frame.VOTE, Frame.CREDIT, Frame.MESSAGE, Frame.HEARTBEAT)
    length = field({Frame.DATA: 16, Frame.MESSAGE: 5, Frame.ZERO_COPY: 16}.get(kind, 0))
    flags, tag, step = field(0, AGREED), field(0), field(0, 0, 1, 1, 2)
    header = Header(kind, flags, tag, step, length, field(GROUP), field(*range(6)), field(DIGEST))
    return header.pack() + rng.randbytes(length)


@every_executor
@pytest.mark.parametrize("seed", range(4))
async def test_random_frames_touch_only_their_calls_buffers(cluster, seed):
    rng = random.Random(seed)
    for _ in range(8):
        a, b, c = cluster(3, bare=[1], arenas=True)
        peer, memory, tickets = FakePeer(b, 0), np.zeros((6, 3, 12), np.float32), []
        for call in rng.sample(range(6), 6):
            shape = {"segment": 4, "window": 3}
            program = rng.choice([exchange(0, 2, 12, **shape), receiving(1, 12, **shape)])
            x = memory[call, 1]
            tickets.append(a.start(program, call, x, x, nodes=(0, 1)))
            await peer.send(*(plausible_frame(rng) for _ in range(rng.randrange(5))))
            await asyncio.sleep(0)
        await peer.send(b"\xff" * 40)
        await until(lambda a=a: a.losses)
        assert a.losses == {1: errno.EPROTO}
        await assert_unharmed(a, c)
        a.executor.abort(GROUP)
        assert set(await ended(*tickets)) <= {DONE, MISMATCHED, ABORTED}
        assert not memory[:, ::2].view(np.uint32).any()
        cluster.close()
