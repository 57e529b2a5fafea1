"""Bundles and their pipes, at the limits that a job rarely meets."""

import asyncio
import contextlib
import errno
import os
import select
import socket
import threading
from unittest import mock

import numpy as np
import pytest

from collective.channels.messages import Beat
from collective.transport import connector, sockets, streams
from collective.transport.bundle import Bundle
from collective.transport.handshake import Proven, Terms
from collective.transport.pipe import SocketPipe
from tests.executor_kit import loopback_pair
from tests.jobs import cluster
from tests.meeting import on_uvloop
from tests.relay import Relay
from tests.variant import ENCRYPTED, needs_core, needs_tls

pytestmark = needs_core


def pair(stack):
    return [stack.enter_context(end) for end in loopback_pair()]


def bundle(stack, lanes):
    first = stack.enter_context(contextlib.closing(Bundle(lanes[0])))
    for lane in lanes[1:]:
        first.join(lane)
    return first


def bundles(stack, count):
    return [
        bundle(stack, lanes) for lanes in zip(*(pair(stack) for _ in range(count)), strict=True)
    ]


def reset(sock):
    with contextlib.suppress(ZeroDivisionError), sockets.aborted_on_failure(sock):
        raise ZeroDivisionError


@pytest.mark.parametrize("count", [1, 3])
@on_uvloop
async def test_every_byte_arrives_when_no_descriptor_is_left_for_a_poller(count):
    payload = os.urandom(1 << 22)
    no_poller = mock.patch("select.epoll", side_effect=OSError(errno.EMFILE, "Too many files"))
    with contextlib.ExitStack() as stack, no_poller as refused:
        near, far = bundles(stack, count)
        near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
        sending = SocketPipe(near).send(Beat(), [payload])
        _, (_, received) = await asyncio.gather(sending, SocketPipe(far).receive(Beat))
    assert refused.called and received.tobytes() == payload


@on_uvloop
async def test_bytes_that_wait_behind_a_stalled_lane_end_no_silence():
    async def beat(pipe):
        while True:
            await pipe.send(Beat())
            await asyncio.sleep(0.01)

    with contextlib.ExitStack() as stack:
        # What is written to the stalled lane never reaches the other end.
        (near, far), (stalled, _), (_, silent) = (pair(stack) for _ in range(3))
        beating = asyncio.create_task(beat(SocketPipe(bundle(stack, [near, stalled]))))
        receiving = asyncio.create_task(SocketPipe(bundle(stack, [far, silent])).receive(Beat, 0.3))
        done, _ = await asyncio.wait([receiving], timeout=10)
        for task in beating, receiving:
            task.cancel()
        await asyncio.wait([beating, receiving])
    assert done and isinstance(receiving.exception(), TimeoutError)


@on_uvloop
async def test_a_reset_that_only_a_write_has_seen_is_no_clean_end():
    with contextlib.ExitStack() as stack:
        near, far = bundles(stack, 1)
        with pytest.raises(BlockingIOError):
            while True:
                near.send(bytes(1 << 20))
        reset(far)
        select.select([near], [], [], 30)
        assert not near.core.flush()
        with pytest.raises(ConnectionResetError):
            near.recv(1)


@on_uvloop
async def test_a_dialler_that_gives_its_streams_up_resets_the_connection(monkeypatch):
    """After a plain close its kernel would go on sending, and the listener might yet accept."""
    monkeypatch.setattr(sockets, "dial", mock.AsyncMock(side_effect=ConnectionRefusedError))
    with contextlib.ExitStack() as stack:
        near, far = pair(stack)
        with pytest.raises(TimeoutError):
            await streams.widen(Proven(near, 0, b"", 2, 0, b""), lambda _: Terms(None), 0.01)
        with pytest.raises(ConnectionResetError) as caught:
            await sockets.receive(far, 100)
    assert caught.value.strerror == os.strerror(errno.ECONNRESET)


@on_uvloop
async def test_a_new_lane_has_room_for_early_stripes_and_wakes_for_one_byte():
    with contextlib.ExitStack() as stack:
        for lane in bundles(stack, 2)[0].sockets:
            assert lane.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) >= 1 << 20
            assert lane.getsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT) == 1


@needs_tls
def test_a_call_does_not_end_while_its_shorter_share_is_in_a_backlog(monkeypatch):
    """Its caller may exit at once. The long share, which has the last step, stays on the host."""
    release = threading.Event()

    def hold(link, flow, piece):
        if len(flow) > 20_000:
            release.wait(30)
        return piece

    def tune(sock, _):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)

    monkeypatch.setattr(connector, "tune", tune)
    shares = [[1, 2_000_000, 120_000], [1, 1, 1], [1, 1, 1]]
    with Relay(hold, buffer=4096), cluster([1, 1, 1], hosts="aab", **ENCRYPTED) as clients:
        works = [c.all_to_all([np.ones(n, np.uint8) for n in shares[c.rank]]) for c in clients]
        try:
            works[1].wait(30)
            with pytest.raises(TimeoutError):
                works[0].wait(0.3)
        finally:
            release.set()
        assert [work.wait(30)[0].sum() for work in works] == shares[0]
