"""Slots that are not connected yet, and connections that have gone quiet."""

import asyncio

import numpy as np
import pytest

from collective.transport.executor import ABORTED, DONE, RUNNING, SELF
from tests.executor_kit import (
    GROUP,
    all_reduce,
    cluster,  # noqa: F401
    ended,
    exchange,
    only,
    round_trip,
    until,
)


@pytest.fixture
async def strangers(cluster):  # noqa: F811
    """Two nodes that have reserved a slot for each other."""
    a, b = cluster(2)
    for node in (a, b):
        node.executor.disconnect(1 - node.rank)
    await until(lambda: a.losses and b.losses)
    for node in (a, b):
        node.executor.reserve(1 - node.rank)
        assert node.slots[node.rank] == SELF
    return cluster, a, b


async def test_what_is_sent_to_a_reserved_slot_waits_in_order_for_its_connection(strangers):
    made, a, b = strangers
    x, y = np.ones(4, np.float32), np.full(4, 2, np.float32)
    a.executor.post(1, b"first")
    ticket = a.start(exchange(0, 2, 4), 0, x, x)
    a.executor.post(1, b"second")
    await until(lambda: a.wanted)
    assert ticket.state() == RUNNING
    made.join(a, 1, b, 0)
    assert await ended(ticket, b.start(exchange(1, 2, 4), 0, y, y)) == [DONE, DONE]
    await round_trip(a, b)
    assert x.tolist() == y.tolist() == [3] * 4
    assert [data for _, data in b.messages] == [b"first", b"second", b"ping"]
    assert (a.wanted, b.wanted) == ([1], [])


async def test_a_call_that_waits_for_a_connection_can_be_aborted(strangers):
    made, a, b = strangers
    x = np.ones(4, np.float32)
    ticket = a.start(exchange(0, 2, 4), 0, x, x)
    await until(lambda: a.wanted)
    a.executor.abort(GROUP)
    assert await ended(ticket) == [ABORTED]
    made.join(a, 1, b, 0)
    await all_reduce([a, b], exchange, 4, group=GROUP + 1)


async def test_ending_a_reservation_drops_what_waited_and_tells_nobody(strangers):
    made, a, b = strangers
    a.losses.clear()
    a.executor.post(1, b"dropped")
    a.executor.disconnect(1)
    a.executor.post(1, b"dropped too")
    await asyncio.sleep(0.01)
    assert not a.losses
    made.join(a, 1, b, 0)
    await round_trip(a, b)
    assert b.messages == [(0, b"ping")]


@only("tcp", "shm")
async def test_quiet_connections_among_many_are_heard_and_their_loss_is_noticed(cluster):  # noqa: F811
    nodes = cluster(11)
    for call in range(3):
        await all_reduce(nodes, exchange, 4, call)
        # This keeps one connection of each busy, for long enough that the others go quiet.
        for _ in range(12):
            await round_trip(*nodes[:2])
    nodes[-1].executor.stop()
    await until(lambda: all(10 in node.losses for node in nodes[:-1]))
