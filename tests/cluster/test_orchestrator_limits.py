"""The orchestrator at its limit of descriptors, and the bounds on what it holds."""

import asyncio
import errno
import resource
import tracemalloc
from unittest import mock

import psutil
import pytest

from collective import Config, ConfigError, UsageError
from collective.cluster.orchestrator import capacity, fates, job, messages, store
from tests.meeting import Node, background, free_address, job_status, on_uvloop, start
from tests.processes import Forked, orchestrator

HOST = """
import json, sys, collective
try:
    with collective.connect(**json.loads(sys.argv[1])) as coordinator:
        coordinator.client
except collective.ConfigError as error:
    print(error, flush=True)
"""


def leave_room(pid, descriptors):
    """Lower the process's limit so that it can open so many more, and return the limit."""
    most = psutil.Process(pid).num_fds() + descriptors
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (most, most))
    return most


async def refusals(address, ranks):
    nodes = [Node(address=address, num_nodes=16, node_rank=rank, serve=False) for rank in ranks]
    errors = await asyncio.gather(*(node.enter() for node in nodes), return_exceptions=True)
    assert {type(error) for error in errors} == {ConfigError}
    ((text, ranks),) = {(str(error), error.ranks) for error in errors}
    return text, ranks


@on_uvloop
async def test_a_node_0_without_room_for_the_job_is_named_with_its_limit_on_every_node():
    address = free_address()
    with Forked(HOST, {"address": address, "num_nodes": 16, "node_rank": 0}, quiet=True) as host:
        await job_status(address, lambda job: job["members"][0]["waiting"])
        most = leave_room(host.pid, 4)
        text, ranks = await refusals(address, range(1, 16))
        assert f"node 0 (pid {host.pid} on" in text and ranks == (0,)
        assert f"limit of {most} open files (raise `ulimit -n`)" in text
        assert host.stdout.readline() == f"{text}\n"


@on_uvloop
async def test_a_served_orchestrator_without_room_refuses_only_the_job_that_does_not_fit():
    with orchestrator() as (server, address):
        running = await start(2, address, job="small")
        most = leave_room(server.pid, 4)
        text, ranks = await refusals(address, range(16))
        assert f"`collective serve` (pid {server.pid} on" in text and ranks == ()
        assert f"limit of {most} open files" in text
        await asyncio.gather(*(node.reform() for node in running))
        await asyncio.gather(*(node.close() for node in running))


@on_uvloop
async def test_an_orchestrator_that_can_accept_nobody_tells_the_nodes_that_wait_to_start():
    """Under this limit its spare descriptor is of no use, as when another thread has taken it."""
    with orchestrator() as (server, address):
        running = await start(2, address, job="small")
        async with background(refusals(address, [0])) as early:
            await job_status(address, lambda job: job["members"][0]["waiting"])
            resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (3, 3))
            async with background(refusals(address, [1])):
                text, _ = await early
        assert f"`collective serve` (pid {server.pid} on" in text
        assert "limit of 3 open files" in text
        await asyncio.gather(*(node.reform() for node in running))
        await asyncio.gather(*(node.close() for node in running))


@on_uvloop
async def test_a_pause_does_not_count_as_time_in_which_nobody_could_be_accepted(monkeypatch):
    monkeypatch.setattr(capacity, "_BLOCKED_SECONDS", 0.25)
    waiting = mock.Mock(**{"refuse_starters.return_value": 1})
    waiting.state.starters = {7: mock.Mock(**{"profile.num_nodes": 2})}
    room = capacity.Capacity(Config(), {"job": waiting}, embedded=False)
    for refusals_so_far in 0, 0, 1:
        room.exhausted(OSError(errno.EMFILE, "Too many open files"))
        assert waiting.refuse_starters.call_count == refusals_so_far
        await asyncio.sleep(0.3)
    room.close()


@on_uvloop
async def test_a_nodes_waiting_calls_are_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(job, "_MAX_WAITING_BYTES", 1 << 20)
    _, node = await start(2)
    first, second = (letter * 600_000 for letter in "ab")
    for _ in range(2):
        async with background(node.store("get", first)):
            await asyncio.sleep(0)
            with pytest.raises(UsageError, match="over 1 MiB"):
                await node.store("get", second)


def held_by(fill):
    tracemalloc.start()
    try:
        kept = fill()
        return tracemalloc.get_traced_memory()[0], kept
    finally:
        tracemalloc.stop()


def test_a_waiters_cost_is_close_to_its_real_memory():
    keys = store.Store()
    held, waiters = held_by(lambda: [keys.wait([f"{n}a", f"{n}b"], print) for n in range(1000)])
    assert held <= sum(waiter.cost for waiter in waiters) <= 2 * held


def test_old_answers_and_dismissals_make_room_for_new_ones(monkeypatch):
    monkeypatch.setattr(store, "_MAX_BYTES", 1 << 17)
    monkeypatch.setattr(fates, "_MAX_BYTES", 1 << 17)
    answers, told, keys = store.Answers(), fates.Fates(), store.Store()
    dismissal = messages.Dismiss(messages.Cause.LOST, "x" * 300)
    for fill in (
        lambda n: answers.fix(n, 0, n),
        lambda n: told.record(n, dismissal),
        lambda n: keys.delete(str(n), remember=True),
    ):
        held, _ = held_by(lambda fill=fill: sum(bool(fill(n)) for n in range(4000)))
        assert held < 2 << 17
    assert (answers.fix(3999, 0, 0), told.find(3999), told.find(0)) == (3999, dismissal, None)
