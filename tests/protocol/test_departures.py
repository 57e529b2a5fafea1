"""Which calls outlive a rank that has left, and the steps by which a rank leaves."""

import pytest

from collective.protocol.departures import Departures, Drain, Step
from collective.protocol.fault import Cause, Fault
from collective.protocol.messages import Leaving, Left
from tests.protocol.kit import WORLD, Call, subgroup, world


def after(*lefts):
    departures = Departures(world([1, 1, 1]))
    for left in lefts:
        departures.hear(left)
    return departures


def closed(rank, counts=()):
    return Left(WORLD, rank, Leaving.CLOSED, tuple(dict(counts).items()))


@pytest.mark.parametrize(
    ("name", "sequence", "goes_on"),
    [(None, 1, True), (None, 2, False), ("loss", 0, True), ("loss", 1, False), ("new", 0, False)],
)
def test_only_the_collectives_that_a_rank_made_before_it_left_go_on(name, sequence, goes_on):
    departures = after(closed(1, {None: 2, "loss": 1}))
    assert (departures.check_collective(Call(name=name, sequence=sequence)) is None) == goes_on


def test_a_collective_names_just_the_ranks_that_left_without_making_it():
    departures = after(closed(1, {None: 1}), closed(2, {None: 2}))
    assert departures.check_collective(Call(sequence=1)).ranks == (1,)
    assert departures.check_collective(Call(sequence=2)).ranks == (1, 2)


def test_the_fault_breaks_that_group_alone_and_counts_in_world_ranks():
    group = subgroup(world([1, 1, 1]), [2, 0])
    departures = Departures(group)
    departures.hear(Left(group.id, 0, Leaving.REFORMING))
    assert departures.check_collective(Call(rank=1)) == Fault(
        Cause.LEFT_WHILE_NEEDED, (2,), "barrier at job.py:3", "called reform()", group=group.id
    )


def test_a_ranks_first_word_counts():
    departures = after(Left(WORLD, 1, Leaving.REFORMING, ((None, 1),)), closed(1))
    assert departures.why == {1: Leaving.REFORMING}
    assert departures.check_collective(Call(sequence=0)) is None


def test_a_call_that_any_of_several_ranks_can_serve_fails_only_when_all_have_left():
    assert after(closed(1)).check(Call(), []) is None
    assert after(closed(1)).check(Call(), [1, 2]) is None
    assert after(closed(1), closed(2)).check(Call(), [1, 2]).ranks == (1, 2)


# Each event has the time, what still holds the rank, and the step to take. The deadline is at 10.
DRAINS = {
    "an idle rank announces and finishes": [(0, "", Step.ANNOUNCE), (0, "", Step.FINISH)],
    "counts are announced only once they are final": [
        (0, "making", Step.WAIT),
        (1, "in_flight", Step.ANNOUNCE),
    ],
    "calls and requests are waited for": [
        (0, "", Step.ANNOUNCE),
        (1, "in_flight", Step.WAIT),
        (2, "requests", Step.WAIT),
        (3, "", Step.FINISH),
    ],
    "at the deadline it gives up once and waits for its calls to fail": [
        (10, "making in_flight", Step.ANNOUNCE),
        (10, "in_flight", Step.GIVE_UP),
        (99, "in_flight", Step.WAIT),
        (99, "requests", Step.FINISH),
    ],
}


@pytest.mark.parametrize("story", DRAINS)
def test_a_rank_leaves_in_steps(story):
    drain = Drain(deadline=10)
    for now, holds, step in DRAINS[story]:
        state = {name: name in holds for name in ("making", "in_flight", "requests")}
        assert drain.next(now, **state) is step
