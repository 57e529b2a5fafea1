"""`train.sync_state`, the chain of calls under it, and the example that it is for."""

import asyncio

import numpy as np
import pytest

import collective
from collective import ClosedError, MismatchError, UsageError
from tests.jobs import cluster, each
from tests.processes import blamed, outcome, outcomes

sync_state = collective.train.sync_state


def state_of(rank):
    return {"w": np.arange(rank + 2.0), "optimizer": [np.float32(rank), "adam", None]}


@pytest.mark.parametrize("layout", [[4], [1, 2, 1]])
def test_all_get_a_copy_from_the_lowest_rank_with_the_highest_version(layout):
    given = [(state_of(0), 6), (state_of(1), 7), (state_of(2), np.int64(7)), (None, -1)]
    with cluster(layout) as clients:
        for state, version in each(clients, lambda c: sync_state(c, *given[c.rank])):
            np.testing.assert_equal(state, state_of(1))
            assert version == 7 and type(version) is int
            assert not np.shares_memory(state["w"], given[1][0]["w"])
        assert each(clients, lambda client: sync_state(client, None, -1)) == [(None, -1)] * 4


def test_many_in_flight_keep_apart_and_take_no_place_among_the_users_calls():
    with cluster([1, 1]) as (a, b):
        total = a.all_reduce(1)
        works = [
            sync_state(c, f"{c.rank}-{n}", (c.rank + n) % 2) for c in (a, b) for n in range(40)
        ]
        assert outcome(b.all_reduce(2)) == outcome(total) == 3
        assert list(map(outcome, works)) == [(f"{1 - n % 2}-{n}", 1) for n in range(40)] * 2


async def test_it_goes_on_while_the_loop_that_made_it_is_blocked():
    with cluster([1, 1]) as clients:
        works = [sync_state(client, client.rank, client.rank) for client in clients]
        assert outcome(works[0]) == (1, 1)
        assert await asyncio.gather(*works) == [(1, 1)] * 2


@pytest.mark.parametrize("bad", [("s", 1.5), ("s", 1 << 70), (object(), 9)])
def test_a_bad_argument_is_named_on_every_rank_and_the_ranks_stay_in_step(bad):
    with cluster([1, 1]) as clients:
        good, refused = outcomes(clients, lambda c: sync_state(c, *(bad if c.rank else ("s", 0))))
        assert blamed([good], MismatchError) == blamed([refused], UsageError) == [(1,)]
        assert each(clients, lambda client: sync_state(client, client.rank, 0)) == [(0, 0)] * 2


def test_a_failure_ends_every_one_in_flight():
    with cluster([1, 1]) as (a, b):
        works = [sync_state(a, None, 0) for _ in range(3)]
        outcome(b.close())
        assert blamed(list(map(outcome, works))) == [(1,)] * 3
        assert blamed([outcome(sync_state(b, None, 0))], ClosedError) == [(1,)]
