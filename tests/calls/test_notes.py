"""Weights and short ragged values ride in the votes, and give what descriptions would."""

import random

import numpy as np
import pytest

from collective import MismatchError, UsageError
from tests.calls.kit import checked, exactly, in_core, needs_core
from tests.jobs import cluster, each, errors

pytestmark = needs_core


@pytest.fixture(scope="module", params=[[1, 1], [3], [1, 2, 1, 1, 2]], ids=str)
def clients(request):
    with cluster(request.param) as clients:
        yield clients


class Described(str):
    """A name of this type keeps a call out of the core."""


def means(clients, xs, weights, name=None):
    return each(
        clients, lambda c: c.all_reduce(xs[c.rank], "mean", weight=weights[c.rank], name=name)
    )


def test_weights_give_the_bits_of_a_described_call(clients):
    draw, size = random.Random(0), len(clients)
    xs = list(np.random.default_rng(0).normal(size=(size, 9)))
    means(clients, xs, [1] * size)
    # The powers of two make sums that lie on a tie, or just beside it.
    pools = [[0], [0, -0.0, 3], [1.7e308, 1e308], [5e-324, 1e-310, 0], [0.1, 1e300, 1e-300, 10**30]]
    pools += [[1, 2.0**-53, 2.0**-52, 2.0**-54, 2.0**-106, 2.0**-200]] * 10
    for pool in pools * 2:
        weights = draw.choices(pool, k=size)
        with in_core():
            got = means(clients, xs, weights)
        assert exactly(got) == exactly(means(clients, xs, weights, Described("slow"))), weights


@pytest.mark.parametrize("compress", [None, "bfloat16"])
def test_a_large_array_waits_for_every_weight(clients, compress):
    xs = [np.full(700_001, rank, "f4") for rank in range(len(clients))]

    def mean(client):
        weight = client.rank == len(clients) - 1
        return client.all_reduce(xs[client.rank], "mean", weight=2 * weight, compress=compress)

    each(clients, mean)
    with in_core():
        assert all(np.array_equal(result, xs[-1]) for result in each(clients, mean))


def test_one_rank_that_describes_its_call_takes_the_others_with_it(clients):
    xs = [float(client.rank) for client in clients]
    weights = [0] * (len(xs) - 1) + [1]
    means(clients, xs, weights)
    with checked() as ranks:
        assert means(clients, xs, [np.float32(0), *weights[1:]]) == [xs[-1]] * len(xs)
    assert set(ranks) == set(range(len(xs)))


@pytest.mark.parametrize("weight", [-1.0, float("nan"), float("inf"), 10**400, "1"], ids=type)
def test_a_repeat_still_refuses_a_bad_weight(clients, weight):
    means(clients, [1.0] * len(clients), [1] * len(clients))
    raised = errors(clients, lambda c: c.all_reduce(1.0, "mean", weight=1 if c.rank else weight))
    assert type(raised[0]) is UsageError
    assert {(type(error), error.ranks) for error in raised[1:]} == {(MismatchError, (0,))}


def test_ragged_values_of_any_short_kind_share_one_recipe(clients):
    pool = [None, "é", b"", 7, 2.5, True, np.int8(3), [1, (2.0, "x")], {"b": np.arange(3), 1: {}}]
    each(clients, lambda c: c.all_gather("first", ragged=True))
    for start in range(len(pool)):
        values = (pool * 2)[start:][: len(clients)]
        with in_core():
            got = each(clients, lambda c, values=values: c.all_gather(values[c.rank], ragged=True))
        assert exactly(got) == exactly([values] * len(clients))


@pytest.mark.parametrize("ragged", [1, "yes"])
def test_what_is_as_good_as_true_gathers_ragged_values_every_time(clients, ragged):
    for _ in range(3):
        got = each(clients, lambda c: c.gather(float(c.rank), ragged=ragged))
        assert got[0] == list(range(len(clients)))


@pytest.mark.parametrize("step", [1, 2])
def test_ragged_arrays_must_still_share_a_dtype(clients, step):
    def gather(dtype):
        arrays = [np.ones(4 + 2 * c.rank, "f4" if c.rank else dtype)[::step] for c in clients]
        return errors(clients, lambda c: c.all_gather(arrays[c.rank], ragged=True))

    gather("f4")
    with in_core():
        assert not any(gather("f4"))
    for _ in range(2):
        assert {type(error) for error in gather("f8")} == {MismatchError}


@pytest.mark.parametrize("length", [(128 << 10) - 16, (128 << 10) - 15])
def test_ragged_arrays_are_right_on_both_sides_of_the_limit(clients, length):
    xs = [np.full(length - client.rank, client.rank, "u1") for client in clients]
    for _ in range(2):
        with checked() as ranks:
            got = each(clients, lambda c: c.all_gather(xs[c.rank], ragged=True))
        assert exactly(got) == exactly([xs] * len(xs))
    assert bool(ranks) == (length + 16 > 128 << 10)


def test_long_notes_do_not_pile_up_at_a_slow_peer():
    with cluster([1, 1]) as (fast, slow):
        x = np.ones(2000, "u1")
        each([fast, slow], lambda c: c.all_gather(x, ragged=True))
        with checked() as ranks:
            works = [fast.all_gather(x, ragged=True) for _ in range(70)]
        assert len(ranks) == 6
        works += [slow.all_gather(x, ragged=True) for _ in range(70)]
        assert all(exactly(work.wait(30)) == exactly([x, x]) for work in works)


def test_a_call_that_is_described_after_all_has_the_numbers_that_it_was_made_with(clients):
    each(clients, lambda c: c.all_gather({"n": [0]}, ragged=True))
    value = {"n": [1]}
    with in_core():
        works = [client.all_gather(value, ragged=True) for client in clients[:-1]]
    value["n"][0] = 2
    works.append(clients[-1].all_gather({"n": 1j}, ragged=True))
    assert works[0].wait(30) == [{"n": [1]}] * (len(clients) - 1) + [{"n": 1j}]
    assert all(work.wait(30) for work in works)
