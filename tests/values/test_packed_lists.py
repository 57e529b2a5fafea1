"""A list of numbers travels as one array, and otherwise behaves as a list of scalars."""

import collections

import numpy as np
import pytest

from collective import MismatchError, UsageError
from collective.devices.cpu import CPU
from collective.values.tree import flatten
from tests.jobs import cluster, each, errors

Point = collections.namedtuple("Point", "x y")
LONG = 70_000


@pytest.fixture(scope="module", params=[[1, 1, 1], [2, 1]], ids=str)
def clients(request):
    with cluster(request.param) as clients:
        yield clients


def cells(*numbers):
    return [np.array(number) for number in numbers]


def assert_alike(found, wanted):
    """A repr shows the type of every container and scalar, and the sign of a zero."""
    assert repr(found) == repr(wanted)


@pytest.mark.parametrize(
    ("x", "arrays"),
    [
        ([1.0, 2.0], 1),
        ((-(2**63), 2**63 - 1), 1),
        (Point(1, 2), 1),
        ({"a": [1, 2], "b": [[0.5, -0.0], (3, 4)]}, 3),
        ([], 0),
        ([1, 2.0], 2),
        ([1, True], 2),
        ([True, False], 2),
        ([1, 2, 2**63], 2),
        ([1.0, np.float64(2)], 2),
        ([1.0, 2.0, None], 2),
    ],
    ids=repr,
)
def test_only_ints_or_only_floats_are_one_array_and_all_arrive_as_they_were(clients, x, arrays):
    assert len(flatten(x, CPU, "x", carries=True).arrays) == arrays
    for result in each(clients, lambda c: c.broadcast(x)):
        assert_alike(result, x)


def test_a_list_longer_than_the_limit_on_arrays_goes_through_every_nested_call(clients):
    x = list(range(LONG))
    tripled = [3 * number for number in x]
    assert each(clients, lambda c: c.all_reduce(x)) == [tripled] * 3
    assert each(clients, lambda c: c.reduce(x, root=1)) == [None, tripled, None]
    assert each(clients, lambda c: c.scan(x))[::2] == [x, tripled]
    assert each(clients, lambda c: c.broadcast(None if c.rank else x)) == [x] * 3
    ragged = [x, x[:5], []]
    assert each(clients, lambda c: c.all_gather(ragged[c.rank], ragged=True)) == [ragged] * 3
    assert each(clients, lambda c: c.gather(ragged[c.rank], ragged=True))[0] == ragged
    out = [0] * LONG
    clients[0].send(tuple(x), 2)
    assert clients[2].recv(out=out).wait(30) is out and out == x


def test_scalars_of_any_kind_match_it_and_each_caller_keeps_its_own(clients):
    xs = [[1.0, 2.0], [np.float64(1), np.array(2.0)], Point(1.0, 2.0)]
    results = each(clients, lambda c: c.all_reduce(xs[c.rank]))
    assert_alike(results, [[3.0, 6.0], [np.float64(3), np.array(6.0)], Point(3.0, 6.0)])
    assert_alike(each(clients, lambda c: c.all_gather(xs[c.rank], ragged=True))[0][1], xs[1])


def test_a_reduction_has_the_bits_of_the_same_numbers_as_scalars(clients):
    rows = np.random.default_rng(0).normal(size=(3, 300))
    packed = each(clients, lambda c: c.all_reduce(rows[c.rank].tolist(), "mean"))
    keyed = each(clients, lambda c: c.all_reduce(dict(enumerate(rows[c.rank].tolist())), "mean"))
    assert packed == [list(result.values()) for result in keyed]


@pytest.mark.parametrize("x", [[1, 2], [1.0, 2], [np.int32(1), np.int32(2)], cells(1, 2)], ids=repr)
def test_a_mean_of_integers_fits_any_list_of_floats(clients, x):
    outs = [{"a": out, "b": 0.0} for out in ([0.0, 0.0], cells(0.0, 0.0), [np.float64(0), 0.0])]
    second = outs[1]["a"][1]
    each(clients, lambda c: c.all_reduce({"a": x, "b": 3.0}, "mean", out=outs[c.rank]))
    wanted = [[1.0, 2.0], cells(1.0, 2.0), [np.float64(1), 2.0]]
    assert_alike(outs, [{"a": a, "b": 3.0} for a in wanted])
    assert outs[1]["a"][1] is second


def test_a_list_reduces_in_place_and_a_tuple_cannot(clients):
    xs = [{"a": [1, 2]} for _ in clients]
    inner = xs[0]["a"]
    each(clients, lambda c: c.all_reduce(xs[c.rank], out=xs[c.rank]))
    assert xs == [{"a": [3, 6]}] * 3 and xs[0]["a"] is inner
    for error in errors(clients, lambda c: c.all_reduce([1, 2], out=(0, 0))):
        assert isinstance(error, UsageError) and "out[0]: it cannot be written to" in str(error)


def test_an_out_that_overlaps_another_input_is_not_taken_for_one_in_place(clients):
    def reduce(client):
        a, b = np.full(1 << 18, 1.0), np.full(1 << 18, 2.0)
        # `b` is the third of the arrays on both sides, though not at the same place in the value.
        return client.all_reduce([[1.0, 1.0], a, b], out=[cells(0.0, 0.0), b, np.empty_like(b)])

    for _, first, second in each(clients, reduce):
        assert (first == 3).all() and (second == 6).all()


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize(("x", "out"), [([1, 2], cells(0, 0)), (cells(1, 2), [0, 0])], ids=repr)
def test_a_message_fits_an_out_of_other_scalars(clients, x, out, held):
    out = [item.copy() if isinstance(item, np.ndarray) else item for item in out]
    wanted = cells(1, 2) if isinstance(out[0], np.ndarray) else [1, 2]
    if held:
        clients[0].send(x, 2).wait(30)
    received = clients[2].recv(out=out)
    if not held:
        clients[0].send(x, 2)
    assert received.wait(30) is out
    assert_alike(out, wanted)


def test_as_parts_each_number_is_a_part(clients):
    assert_alike(each(clients, lambda c: c.scatter([1.0, 2.0, 3.0])), [1.0, 2.0, 3.0])
    results = each(clients, lambda c: c.all_to_all([10 * c.rank + to for to in range(3)]))
    assert_alike(results, [[0, 10, 20], [1, 11, 21], [2, 12, 22]])


@pytest.mark.parametrize(
    ("odd", "problem", "found"),
    [
        ([0] * LONG, "dtype at ['a'][0]", "int64[]"),
        ([0.0] * (LONG - 1), f"structure at ['a'][{LONG - 1}]", "missing"),
        ([0.0, 0.0, 0], "dtype at ['a'][2]", "int64[]"),
        ([0.0, np.zeros(1)], "shape at ['a'][1]", "float64[1]"),
        (np.zeros(LONG), "structure at ['a'][0]", "missing"),
    ],
    ids=range(5),
)
def test_a_mismatch_names_the_first_item_that_differs(clients, odd, problem, found):
    usual = [0.0] * LONG
    for error in errors(clients, lambda c: c.all_reduce({"a": odd if c.rank == 2 else usual})):
        head, _, line, _ = str(error).splitlines()
        assert isinstance(error, MismatchError) and error.ranks == (2,)
        assert head.endswith(f"disagree on {problem}") and found in line
