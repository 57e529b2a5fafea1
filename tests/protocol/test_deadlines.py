"""Whom a time-out names."""

from collective.protocol.deadlines import Deadlines
from collective.protocol.fault import Cause, Fault
from collective.protocol.messages import Answer, Question
from tests.protocol.kit import WORLD, Call, subgroup, world

MADE, BUSY = (True, "waits in it"), (False, "is in scan")


def asking(group):
    """A machine that asked about an overdue call at the time 10, and that call."""
    deadlines, call = Deadlines(group), Call(name="loss", sequence=3)
    assert deadlines.review(10, [call]) == Question(group.id, call.id, "loss", 3, 1)
    assert deadlines.asked(10, Question(group.id, call.id, "loss", 3, 1))
    return deadlines, call


def test_nobody_is_asked_while_nothing_is_overdue():
    assert Deadlines(world([1, 1])).review(10, []) is None


def test_the_verdict_names_the_absent_as_soon_as_every_rank_has_answered():
    deadlines, call = asking(world([1, 2]))
    assert not deadlines.hear(10, Answer(WORLD, call.id, {0: MADE}))
    assert deadlines.review(10, [call]) is None
    assert deadlines.hear(10, Answer(WORLD, call.id, {1: BUSY, 2: MADE}))
    details = (0, "waits in it"), (1, "is in scan"), (2, "waits in it")
    verdict = Fault(Cause.ABSENT, (1,), "barrier", seconds=5, details=details)
    assert deadlines.review(10, [call]) == verdict


def test_a_node_that_does_not_answer_in_time_counts_as_absent():
    deadlines, call = asking(world([1, 2]))
    deadlines.hear(10, Answer(WORLD, call.id, {0: MADE}))
    assert deadlines.review(10.1, [call]) is None
    fault = deadlines.review(11, [call])
    assert (fault.ranks, dict(fault.details)[2]) == ((1, 2), "does not answer")


def test_if_every_rank_made_the_call_nobody_is_named_and_only_its_group_breaks():
    deadlines, call = asking(world([1, 1]))
    deadlines.hear(10, Answer(WORLD, call.id, {0: MADE, 1: MADE}))
    verdict = Fault(Cause.UNFINISHED, (), "barrier", seconds=5, group=WORLD)
    assert deadlines.review(10, [call]) == verdict


def test_a_sub_groups_verdict_counts_in_world_ranks():
    group = subgroup(world([1, 1, 1]), [2, 0])
    deadlines, call = asking(group)
    deadlines.hear(10, Answer(group.id, call.id, {0: BUSY, 1: MADE}))
    fault = deadlines.review(10, [call])
    assert (fault.ranks, fault.subject) == ((2,), "barrier of a sub-group")


def test_a_call_that_ends_after_all_blames_nobody():
    deadlines, call = asking(world([1, 1]))
    deadlines.hear(10, Answer(WORLD, call.id, {0: MADE, 1: BUSY}))
    assert deadlines.review(11, []) is None


def test_answers_about_one_call_do_not_count_for_the_next():
    deadlines, call = asking(world([1, 1]))
    deadlines.hear(10, Answer(WORLD, call.id, {1: BUSY}))
    following = Call(id=4)
    assert deadlines.review(11, [following]) == Question(WORLD, 4, None, 0, 2)
    assert not deadlines.hear(11, Answer(WORLD, 4, {0: MADE}))
    assert not deadlines.hear(11, Answer(WORLD, call.id, {1: BUSY}))
    assert deadlines.review(11.1, [following]) is None


def test_one_call_is_in_question_at_a_time():
    deadlines, call = asking(world([1, 1]))
    assert deadlines.review(10.1, [Call(id=4), call]) is None


def test_the_verdict_waits_while_answers_keep_coming():
    deadlines, call = asking(world([1] * 4))
    for rank in range(3):
        deadlines.hear(now := 10.3 + 0.3 * rank, Answer(WORLD, call.id, {rank: MADE}))
        assert deadlines.review(now + 0.25, [call]) is None
    assert deadlines.review(11.4, [call]).ranks == (3,)


def test_one_answer_serves_all_who_ask_in_a_round_and_any_later_round_gets_another():
    deadlines = Deadlines(world([1] * 4))
    asked = [(2, 1), (2, 1), (4, 1), (2, 2), (2, 2), (6, 1)]
    questions = [Question(WORLD, call, None, 0, round) for call, round in asked]
    assert [deadlines.asked(10, each) for each in questions] == [1, 0, 1, 1, 0, 1]


def test_a_node_asks_only_when_anothers_question_about_the_call_has_come_to_nothing():
    deadlines, call = Deadlines(world([1, 1])), Call()
    deadlines.asked(10, Question(WORLD, call.id, None, 0, 5))
    assert deadlines.review(10.3, [call]) is None
    assert deadlines.review(11, [call]) == Question(WORLD, call.id, None, 0, 6)
