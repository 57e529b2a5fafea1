"""The parts of `scatter` and `all_to_all` as nested values."""

import numpy as np
import pytest

from collective import MismatchError, UsageError
from tests.calls.kit import exactly
from tests.jobs import cluster, each, errors

RANKS = range(3)


@pytest.fixture(scope="module", params=[([1, 1, 1], ()), ([2, 1], (1,))], ids=str)
def clients(request):
    with cluster(request.param[0], without_core=request.param[1]) as clients:
        yield clients


def part(source, target):
    """No two are alike in structure, size or amount of plain data."""
    return [
        {"z": np.arange(source + 2), "a": ("é" * target, None), "long": np.ones(70_000)},
        np.full(target, source, "f2"),
        None,
        [source, target],
        "text",
        10**30,
        (0.5, {}, [np.int8(source)]),
        7,
        b"",
    ][3 * source + target]


def test_each_rank_gets_its_part_of_the_roots(clients):
    for root in RANKS:
        parts = [part(root, target) for target in RANKS]
        got = each(clients, lambda c, parts=parts, root=root: c.scatter(parts, root=root))
        assert exactly(got) == exactly(parts)


def test_each_rank_gets_its_part_of_every_ranks(clients):
    got = each(clients, lambda c: c.all_to_all(tuple(part(c.rank, target) for target in RANKS)))
    assert exactly(got) == exactly([[part(source, rank) for source in RANKS] for rank in RANKS])


def test_one_rank_may_pass_bare_arrays_while_the_others_nest(clients):
    def parts(rank):
        return [{"from": rank}] * 3 if rank else [np.full(2, target) for target in RANKS]

    got = each(clients, lambda c: c.all_to_all(parts(c.rank)))
    assert exactly(got) == exactly([[parts(source)[rank] for source in RANKS] for rank in RANKS])


def test_they_go_into_out_which_may_be_the_parts(clients):
    def parts(source):
        return [{"x": np.full(3, 10 * source + to), "by": "s" * source, "n": [to]} for to in RANKS]

    xs = [parts(rank) for rank in RANKS]
    got = each(clients, lambda c: c.all_to_all(xs[c.rank], out=xs[c.rank]))
    assert all(result is x for result, x in zip(got, xs, strict=True))
    assert exactly(xs) == exactly([[parts(source)[rank] for source in RANKS] for rank in RANKS])
    outs = parts(0)
    each(clients, lambda c: c.scatter(parts(2), root=2, out=outs[c.rank]))
    assert exactly(outs) == exactly(parts(2))


def test_a_bare_part_among_nested_ones_goes_into_an_out_that_has_repeated(clients):
    bare, outs = [np.full(2, 1.0)] * 3, [np.zeros(2) for _ in RANKS]
    for _ in range(2):
        each(clients, lambda c: c.scatter(None if c.rank else bare, out=outs[c.rank]))
    parts = ["mine", np.full(2, 2.0), np.full(2, 3.0)]
    got = each(clients, lambda c: c.scatter(out=outs[c.rank]) if c.rank else c.scatter(parts))
    assert exactly(got) == exactly(parts)


def test_the_stats_count_all_parts_that_a_rank_gives(clients):
    before = [client.stats.bytes for client in clients]
    each(clients, lambda c: c.scatter([{"x": np.zeros(n)} for n in (1, 2, 3)]))
    assert [c.stats.bytes - before[c.rank] for c in clients] == [48, 16, 24]


def test_an_out_that_does_not_fit_is_a_mismatch_and_changes_nothing(clients):
    parts = [{"x": np.ones(2)}] * 3
    outs = [[{"x": np.zeros(2 + (rank == source == 1))} for source in RANKS] for rank in RANKS]
    for call, words in [
        (lambda c: c.scatter(parts, out=outs[c.rank][1]), "out['x'] is float64[3], but"),
        (lambda c: c.all_to_all(parts, out=outs[c.rank]), "out[1]['x'] is float64[3], but"),
    ]:
        for error in errors(clients, call):
            assert type(error) is MismatchError and error.ranks == (1,) and words in str(error)
    assert not any(out["x"].any() for row in outs for out in row)


def test_an_array_of_parts_does_not_match_nested_ones(clients):
    for error in errors(clients, lambda c: c.all_to_all([[1]] * 3 if c.rank else np.ones(3))):
        assert type(error) is MismatchError and "a list of 3" in str(error)


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ([[], {"k": print}, []], "parts[1]['k']: a builtin_function_or_method is not an array"),
        ([[], []], "parts must have length 3, the world size, not 2"),
        (dict.fromkeys(RANKS, 1), "parts must be an array, or a list with a value for each rank"),
    ],
    ids=["leaf", "length", "dict"],
)
def test_bad_parts_are_refused_with_their_place(clients, parts, words):
    raised = errors(clients, lambda c: c.scatter(parts))
    assert [type(error) for error in raised] == [UsageError, MismatchError, MismatchError]
    assert all(words in str(error) for error in raised)
