"""Which stacks `collective status --stacks` shows for a rank."""

import asyncio
import contextlib
import json
import threading

import pytest

from tests.commands import invoke
from tests.jobs import cluster, each
from tests.meeting import free_address
from tests.watching import functions


@pytest.fixture
def job(monkeypatch, capsys):
    """Three clients, of which the last two share a node, and a function that gives their ranks."""
    monkeypatch.setenv("COLLECTIVE_TOKEN", "secret")

    def ranks():
        code, out, _ = invoke(capsys, "status", address, "--stacks", "--json")
        assert code == 0
        return json.loads(out)["jobs"]["default"]["ranks"]

    with cluster([1, 2], address=(address := free_address()), token="secret") as clients:
        yield clients, ranks


@contextlib.contextmanager
def thread_in(function, *arguments):
    """The function's last argument is what it must call once it is in place."""
    there, over = threading.Event(), threading.Event()

    def stay():
        there.set()
        over.wait()

    (thread := threading.Thread(target=function, args=(*arguments, stay))).start()
    try:
        assert there.wait(30)
        yield
    finally:
        over.set()
        thread.join()


def outermost(rank):
    return [stack[0].rpartition(".")[2] for stack in functions(rank)]


def test_only_ranks_that_are_waited_for_have_stacks(job):
    clients, ranks = job
    assert ["stacks" in rank for rank in ranks()] == [False] * 3
    clients[0].recv(2)
    assert ["stacks" in rank for rank in ranks()] == [False, False, True]
    clients[2].recv()
    assert ["stacks" in rank for rank in ranks()] == [True] * 3


def test_a_thread_is_shown_for_the_rank_whose_client_it_was_given(job):
    clients, ranks = job

    def first(client, stay):
        stay()

    def second(client, stay):
        stay()

    halves = each(clients, lambda client: client.split(client.rank % 2))
    clients[0].barrier()
    with thread_in(first, clients[1]), thread_in(second, halves[2]):
        one, two = map(outermost, ranks()[1:])
    assert (one[0], two[0]) == ("first", "second") and "second" not in one and "first" not in two


def test_ranks_that_are_tasks_of_one_loop_show_what_they_await(job):
    clients, ranks = job

    async def first(client):
        await asyncio.Event().wait()

    async def second(client):
        await asyncio.sleep(600)

    async def main(stay):
        tasks = [asyncio.create_task(first(clients[1])), asyncio.create_task(second(clients[2]))]
        # Both tasks take their first step before anyone is told to look.
        await asyncio.sleep(0)
        await asyncio.to_thread(stay)
        return tasks

    clients[0].barrier()
    with thread_in(lambda stay: asyncio.run(main(stay))):
        _, one, two = ranks()
    assert (outermost(one)[0], outermost(two)[0]) == ("first", "second")
    assert (functions(one)[0][-1], functions(two)[0][-1]) == ("Event.wait", "sleep")
    assert "second" not in outermost(one)


def test_a_deep_stack_keeps_its_innermost_frames(job):
    clients, ranks = job

    def descend(client, depth, stay):
        return descend(client, depth - 1, stay) if depth else stay()

    clients[0].barrier()
    with thread_in(descend, clients[1], 200):
        deep = ranks()[1]["stacks"][0]
    assert len(deep["frames"]) == 40 and deep["omitted"] > 160
    assert any(frame["function"].endswith("stay") for frame in deep["frames"])
