"""When a slow collective warns, and of whom."""

import math

from collective.protocol.deadlines import Deadlines
from collective.protocol.messages import Answer, Question
from collective.protocol.stalls import Ask, Stalls
from tests.protocol.kit import WORLD, Call, world

MADE, BUSY = (True, "waits in it"), (False, "is in no call")


def review(stalls, now, calls):
    return stalls.review(now, calls, lambda call: now - call.started)


def poll(stalls, now, call, *answers):
    stalls.asked(now, Question(WORLD, call.id, call.name, 0, 1, overdue=False))
    stalls.hear(now, Answer(WORLD, call.id, dict(enumerate(answers))))


def warned(calls):
    """A machine that warned of the first of these calls at the time 1."""
    stalls = Stalls(world([1, 1]), 1)
    assert review(stalls, 0.9, calls) is None
    assert review(stalls, 1, calls) == Ask(calls[0])
    poll(stalls, 1, calls[0], MADE, BUSY)
    assert "has waited 1.0 s for rank 1.\n  rank 1: is in no call" in review(stalls, 1, calls).text
    return stalls


def test_a_warning_covers_the_calls_in_flight_and_later_ones_of_its_name():
    calls = [Call(), Call(id=4, name="other", started=0.5)]
    stalls = warned(calls)
    assert review(stalls, 4, [*calls, Call(id=6, started=2)]) is None
    later = Call(id=8, name="later", started=2)
    assert review(stalls, 4, [*calls, later]) == Ask(later)


def test_a_call_that_was_covered_warns_if_it_waits_as_long_again():
    calls = [Call(), Call(id=4)]
    stalls = warned(calls)
    assert review(stalls, 3, calls[1:]) is review(stalls, 3.9, calls[1:]) is None
    assert review(stalls, 4, calls[1:]) == Ask(calls[1])


def test_another_nodes_question_serves_only_while_its_answers_are_fresh():
    for now, asks in (1.2, False), (4, True):
        stalls, call = Stalls(world([1, 1]), 1), Call()
        poll(stalls, 0.9, call, MADE, MADE)
        effect = review(stalls, now, [call])
        assert effect == Ask(call) if asks else "though every rank has made it" in effect.text


def test_a_node_that_does_not_answer_is_named():
    stalls, call = Stalls(world([1, 1]), 1), Call()
    poll(stalls, 1, call, MADE)
    assert review(stalls, 1.2, [call]) is None
    assert "rank 1: does not answer" in review(stalls, 1.5, [call]).text


def test_nothing_is_said_with_an_endless_limit_or_of_a_call_that_times_out_first():
    assert review(Stalls(world([1, 1]), math.inf), 1e9, [Call(timeout=math.inf)]) is None
    assert review(Stalls(world([1, 1]), 5), 5, [Call(timeout=5)]) is None


def test_a_warnings_question_does_not_put_off_a_deadline():
    deadlines, call = Deadlines(world([1, 1])), Call()
    assert deadlines.asked(10, deadlines.question(call, overdue=False))
    assert deadlines.review(10.1, [call]) == Question(WORLD, call.id, None, 0, 2)
