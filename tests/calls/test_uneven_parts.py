"""An `all_to_all` of uneven parts into an `out` is agreed on by balances, and needs no planning."""

from unittest import mock

import numpy as np
import pytest

from collective import MismatchError
from collective.calls.call import Call
from tests.calls.kit import in_core, needs_core
from tests.jobs import cluster, each, errors

pytestmark = needs_core


@pytest.fixture(scope="module", params=[(2, "auto"), (3, "tcp"), (5, "auto")], ids=str)
def clients(request):
    size, transport = request.param
    with cluster([1] * size, transport=transport) as clients:
        yield clients


def part(source, target, rows, dtype="f4"):
    return (np.arange(2 * rows).reshape(rows, 2) % 1000 + 10 * source + target).astype(dtype)


class Exchange:
    """Rank `s` sends `sent[s][t]` rows to rank `t`, which expects `expected[s][t]`."""

    def __init__(self, sent, expected=None):
        self.sent, self.ranks = sent, range(len(sent))
        expected = sent if expected is None else expected
        self.outs = [[np.full((row[t], 2), -1, "f4") for row in expected] for t in self.ranks]

    def __call__(self, client, dtype="f4"):
        parts = [part(client.rank, t, self.sent[client.rank][t], dtype) for t in self.ranks]
        return client.all_to_all(parts, out=[o.view(dtype) for o in self.outs[client.rank]])

    def check(self):
        for target, outs in enumerate(self.outs):
            for source, out in enumerate(outs):
                assert np.array_equal(out, part(source, target, self.sent[source][target]))


def uneven(size, seed, lengths=(0, 1, 2, 7, 5000, 400_001)):
    """No rank's parts are all alike, since only those that it keeps have 3 rows."""
    sent = np.random.default_rng(seed).choice(lengths, (size, size))
    np.fill_diagonal(sent, 3)
    return sent


def test_parts_of_any_new_shapes_stay_in_the_core(clients):
    with mock.patch.object(Call, "describe", side_effect=AssertionError):
        each(clients, first := Exchange(uneven(len(clients), 0)))
    first.check()
    for seed in range(1, 12):
        with in_core():
            each(clients, exchange := Exchange(uneven(len(clients), seed)))
        exchange.check()


def test_a_rank_in_python_agrees_with_ranks_in_the_core(clients):
    each(clients, Exchange(uneven(len(clients), 0, [1, 2])))
    exchange = Exchange(uneven(len(clients), 1))
    with (
        mock.patch.object(Call, "describe", side_effect=AssertionError),
        mock.patch.object(clients[0], "_submit", clients[0]._queue.submit),
    ):
        each(clients, exchange)
    exchange.check()


@pytest.mark.parametrize("wrong", ["one", "own", "swapped", "dtype"])
def test_ends_that_differ_are_a_mismatch_and_nothing_is_written(clients, wrong):
    sent = uneven(len(clients), 0, [1, 2])
    sent[0, 1], sent[1, 0] = 4, 5
    each(clients, Exchange(sent))
    expected = sent.copy()
    match wrong:
        case "one":
            expected[0, 1] += 1
        case "own":
            expected[1, 1] += 1
        case "swapped":
            expected[0, 1], expected[1, 0] = 5, 4
    exchange = Exchange(sent, expected)
    raised = errors(clients, lambda c: exchange(c, "i4" if wrong == "dtype" and c.rank else "f4"))
    assert [type(error) for error in raised] == [MismatchError] * len(clients)
    assert all((out == -1).all() for outs in exchange.outs for out in outs)
    each(clients, exchange := Exchange(sent))
    exchange.check()


def test_one_rank_may_have_even_parts(clients):
    sent = np.ones((len(clients),) * 2, int)
    sent[1, 1] = 2
    for _ in range(3):
        each(clients, exchange := Exchange(sent))
        exchange.check()


@pytest.mark.parametrize("options", [{"layout": [1, 2]}, {"layout": [1] * 3, "without_core": [1]}])
def test_a_node_that_has_no_balance_has_all_describe_the_call(options):
    with cluster(**options) as clients:
        for seed in range(3):
            each(clients, exchange := Exchange(uneven(3, seed)))
            exchange.check()
