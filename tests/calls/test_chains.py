"""A Work that is made of several calls behaves as one call does."""

import asyncio
import threading
from unittest import mock

import numpy as np
import pytest

from collective import ClosedError, CollectiveError, UsageError, Work, extension, train
from tests.jobs import cluster
from tests.processes import PROMPT, blamed, outcome
from tests.training import begin, reducers

GRADS = {"w": np.ones(4, np.float32)}
CHAINS = {
    "finish": lambda client: begin(train.GradientReducer(client, GRADS), GRADS),
    "on_main": lambda client: train.on_main(client, int),
    "sync_state": lambda client: train.sync_state(client, 1, 1),
}
each_chain = pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)


@each_chain
@pytest.mark.parametrize("layout", [[2], [1, 1]], ids=str)
def test_closing_lets_it_finish_and_refuses_a_new_one(chain, layout):
    with cluster(layout) as (stays, leaves):
        early, closing = chain(leaves), leaves.close()
        assert isinstance(outcome(train.sync_state(leaves, 1, 1)), ClosedError)
        for work in chain(stays), early, closing:
            assert not isinstance(outcome(work), Exception)
        assert blamed([outcome(stays.barrier())]) == [(1,)]


@each_chain
def test_reforming_lets_it_finish(chain):
    with cluster([1, 1]) as clients:
        works = [work for client in clients[::-1] for work in (chain(client), client.reform())]
        assert not any(isinstance(outcome(work), Exception) for work in works)


@each_chain
def test_a_callback_that_waits_for_it_does_not_hold_it_up(chain):
    with cluster([1]) as (client,):
        found, ended = [], threading.Event()

        def callback(_):
            found.append(outcome(chain(client)))
            ended.set()

        client.recv(0).add_done_callback(callback)
        client.send(1, 0)
        assert ended.wait(2 * PROMPT) and not isinstance(found[0], Exception)


def test_an_async_fn_whose_loop_closes_fails_on_every_rank():
    with cluster([2]) as (main, other):
        entered = asyncio.Event()

        async def save():
            entered.set()
            await asyncio.Event().wait()

        async def start():
            works = [train.on_main(client, save) for client in (main, other)]
            await entered.wait()
            return works

        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda *_: None)  # its task is destroyed while pending
        works = loop.run_until_complete(start())
        loop.close()
        with pytest.raises(RuntimeError, match="loop ended"):
            works[0].wait(PROMPT)
        assert blamed([outcome(works[1])], CollectiveError, "loop ended") == [(0,)]


def test_a_bucket_that_cannot_start_is_named_on_the_other_ranks():
    with cluster([1, 1]) as clients:
        group = reducers(clients, GRADS)
        with mock.patch.object(clients[1], "all_reduce", side_effect=MemoryError("no room")):
            works = [begin(reducer, GRADS) for reducer in group]
            with pytest.raises(MemoryError):
                works[1].wait(PROMPT)
        assert "rank 1 " in str(error := outcome(works[0])) and "no room" in str(error)


def test_on_main_within_on_main_is_refused():
    with cluster([1]) as (client,):
        with pytest.raises(UsageError, match="another on_main"):
            train.on_main(client, lambda: train.on_main(client, int).wait()).wait(PROMPT)
        assert train.on_main(client, int).wait(PROMPT) == 0


def test_a_split_that_ends_while_its_client_closes_gives_a_closed_client():
    with cluster([1, 1]) as (leaves, stays):
        release = threading.Event()
        works = [train.on_main(client, release.wait) for client in (leaves, stays)]
        splitting, closing = leaves.split(0), leaves.close()
        stays.split(0)
        try:
            assert isinstance(outcome(splitting.wait(PROMPT).barrier()), ClosedError)
        finally:
            release.set()
        assert [work.wait(PROMPT) for work in (*works, closing)] == [True, None, None]


def test_long_ones_and_many_in_a_row_use_no_more_stack_after_close():
    with cluster([1]) as (client,):
        done, first = client.barrier(), Work()
        done.wait()

        def steps(head, count):
            yield head
            for _ in range(count):
                yield done
            return count

        chains = [extension.chain(client, "test", steps(first, 2000))]
        chains += [extension.chain(client, "test", steps(done, 1)) for _ in range(500)]
        client.close(timeout=0).wait()
    first._complete()
    assert [chain.wait(PROMPT) for chain in chains] == [2000] + [1] * 500
