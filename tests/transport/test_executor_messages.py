"""What an executor does so that a message outlives its sender, its group or its `recv`."""

import asyncio
import socket

import numpy as np
import pytest

from collective.formats import Format
from collective.program import Instruction, Kind, Place, Program
from collective.transport.executor import ABORTED, DONE, RUNNING
from collective.transport.frames import AGREED, OPAQUE, Frame, Header
from tests.executor_kit import (
    GROUP,
    FakePeer,
    cluster,  # noqa: F401
    ended,
    message,
    moving,
    only,
    segment,
    until,
    vote,
)

# ruff: noqa: F811

KIB = 1 << 10


def taking(peer, nbytes, segment):
    target = Place(1, 0, Format.UINT8)
    return Program((Instruction(Kind.RECV, nbytes, segment, targets=(target,), peer=peer, tag=0),))


def envelope(payload):
    return Header(Frame.ENVELOPE, OPAQUE, 1, 0, len(payload), GROUP), payload


async def held_up_send(cluster):
    """The sender's kernel takes all of the message, and the peer's only a part."""
    a, b = cluster(2, bare=[1])
    a.connections[1].socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
    b.connections[0].socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8 * KIB)
    peer, x = FakePeer(b, 0), np.arange(192 * KIB).astype(np.uint8)
    await peer.send(vote(0))
    ticket = a.start(moving(1, x.size), 0, x, [])
    assert [(await peer.header()).kind for _ in range(2)] == [Frame.VOTE, Frame.DATA]
    await peer.send(*message(b"ping"))
    await until(lambda: a.messages)
    assert ticket.state() == RUNNING
    return a, peer, x, ticket


@only("tcp", "python")
async def test_a_send_is_done_only_once_its_bytes_have_left_the_host(cluster):
    _, peer, x, ticket = await held_up_send(cluster)
    assert await peer.read(x.size) == x.tobytes()
    assert await ended(ticket) == [DONE]


@only("tcp", "python")
async def test_a_send_whose_bytes_cannot_leave_is_aborted_and_its_frame_stays_whole(cluster):
    a, peer, x, ticket = await held_up_send(cluster)
    a.executor.abort(GROUP)
    a.executor.post(1, b"next")
    assert await ended(ticket) == [ABORTED]
    assert await peer.read(x.size) == x.tobytes()
    assert (await peer.frame())[1] == b"next"


@only("tcp", "python")
async def test_a_send_whose_bytes_a_reset_discards_is_not_done(cluster):
    a, peer, _, ticket = await held_up_send(cluster)
    peer.socket.close()
    await until(lambda: a.losses)
    assert ticket.state() == RUNNING


@only("tcp", "shm", "python")
async def test_catching_up_reads_what_has_come_and_an_aborted_group_keeps_its_envelopes(cluster):
    a, b = cluster(2, bare=[1])
    peer, out = FakePeer(b, 0), np.zeros(100, np.uint8)
    ticket = a.start(taking(1, 100, 100), 0, [], out)
    await peer.header()
    envelopes = [part for n in range(500) for part in envelope(b"%40d" % n)]
    frames = [*envelopes, vote(0), segment(0, 100, flags=AGREED), bytes([7] * 100)]
    wire = b"".join(part.pack() if isinstance(part, Header) else part for part in frames)
    # Nothing wakes the reader of a ring, and the loop gets no turn before the commands are given.
    assert (peer.rings.write if peer.rings else peer.socket.send)(wire) == len(wire)
    a.executor.catch_up(GROUP)
    a.executor.abort(GROUP)
    await until(lambda: a.caught_up)
    assert a.caught_up == [(GROUP, 500)]
    assert await ended(ticket) == [DONE] and (out == 7).all()
    await peer.send(*envelope(b"late"))
    await until(lambda: a.envelopes[-1] == b"late")


@only("tcp", "shm", "python")
@pytest.mark.parametrize("cut", [0, 1, 1000, 1500, 2999])
async def test_a_diverted_call_goes_on_in_other_memory_from_any_byte(cluster, cut):
    a, b = cluster(2, bare=[1])
    peer, x = FakePeer(b, 0), np.random.default_rng(cut).integers(1, 256, 3000, np.uint8)
    out, data = np.zeros_like(x), np.zeros_like(x)
    ticket = a.start(taking(1, 3000, 1000), 0, [], np.split(out, [700, 1600]))
    await peer.header()
    wire = b"".join(
        segment(0, 1000, flags=AGREED, step=step).pack() + part.tobytes()
        for step, part in enumerate(np.split(x, 3))
    )
    head = cut + (cut // 1000 + 1) * len(vote(0).pack())
    await peer.send(vote(0), wire[:head])
    await until(lambda: np.count_nonzero(out) == cut)
    a.executor.divert(ticket, data)
    await until(lambda: a.diverted == [(GROUP, 0)])
    out[:] = 0
    await peer.send(wire[head:])
    assert await ended(ticket) == [DONE]
    assert np.array_equal(data, x) and not out.any()
    a.executor.divert(ticket, data)
    await asyncio.sleep(0)
    assert len(a.diverted) == 1
