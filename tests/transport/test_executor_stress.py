"""Threads, groups, sizes, mismatch and aborts, all at once. It is also the sanitizers' workload.

Heartbeats are too rare here to cover for a lost wake-up, which therefore shows as a stalled call.
"""

import asyncio
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from collective.transport.executor import ABORTED, DONE, MISMATCHED, RUNNING
from tests.executor_kit import (
    DIGEST,
    PATIENCE,
    chunked,
    cluster,  # noqa: F401
    exchange,
    until,
)

# ruff: noqa: F811
THREADS, MOST = 2, 300_000


def finish(ticket, rng):
    """Wait in one of the ways that a caller may."""
    deadline, style = time.monotonic() + PATIENCE, rng.randrange(4)
    if style == 0:
        ticket.watch()
    while ticket.state() == RUNNING:
        assert time.monotonic() < deadline, "the call stalled"
        if style < 2:
            time.sleep(1e-4)
        elif style == 2:
            assert ticket.wait(PATIENCE) != RUNNING
        else:
            ticket.wait(rng.choice([0, 1e-5, 2e-3]))
    return ticket.state()


def work(loop, node, thread, rounds, memory):
    """Every node draws the same calls from `common`, and its own timing from `own`."""
    common, own = random.Random(thread), random.Random(f"{thread} {node.rank}")
    rank, size, group = node.rank, node.size, thread << 32
    for call in range(rounds):
        fate = common.choices([DONE, MISMATCHED, ABORTED], [8, 1, 1])[0]
        count, odd = common.choice([1, 1, 100, 20_000, MOST]), common.randrange(size)
        shape = {"segment": count // common.choice([1, 3, 10]) + 1, "window": common.randint(1, 8)}
        program = common.choice([exchange, chunked])(rank, size, count, **shape)
        x = own.choice(memory)[:count]
        pattern = np.arange(call, call + count, dtype=np.float32)
        np.multiply(pattern, rank + 1, out=x)
        if own.random() < 0.1:
            # This is long enough for every thread to fall asleep.
            time.sleep(own.random() * 3e-3)
        digest = DIGEST + (fate == MISMATCHED and rank == odd)
        ticket = node.plan(program, digest, group).submit(call, [[x], [x]], (), 1.0, None, rank)
        if fate == ABORTED:
            ticket.wait(own.random() * 1e-3)
            loop.call_soon_threadsafe(node.executor.abort, group)
            group += 1
        state = finish(ticket, own)
        if state == ABORTED:
            assert fate == ABORTED
        else:
            assert (state == MISMATCHED) == (fate == MISMATCHED)
            factor = size * (size + 1) // 2 if state == DONE else rank + 1
            assert np.array_equal(x, pattern * factor)
        x[:] = np.nan


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("rounds", [40, pytest.param(600, marks=pytest.mark.slow)])
async def test_every_call_ends_as_it_should_whatever_the_timing(cluster, size, rounds):
    nodes, loop = cluster(size, heartbeat=1e4, arenas=True), asyncio.get_running_loop()
    for node in nodes:
        node.finished = lambda group, call, state, node=node: node.executor.forget(group, call)
    with ThreadPoolExecutor(size * THREADS) as pool:
        jobs = []
        for node in nodes:
            for thread in range(THREADS):
                private = np.zeros(MOST, np.float32)
                jobs.append(
                    pool.submit(work, loop, node, thread, rounds, [private, node.shared(private)])
                )
        results = await asyncio.gather(*map(asyncio.wrap_future, jobs), return_exceptions=True)
    for result in results:
        if result is not None:
            raise result
    for node in nodes:
        node.executor.hang_up()
    await until(lambda: all(len(node.losses) == size - 1 for node in nodes))
