"""Deadlines: nothing waits for ever, and a time-out names who was missing."""

import math
from collections.abc import Sequence

from collective.protocol.call import CallView
from collective.protocol.fault import Cause, Fault
from collective.protocol.group import Group
from collective.protocol.messages import Answer, Question

# A deadline is noticed at most this long after it has passed.
TICK_SECONDS = 0.05
# A node that asks gives up on the others when no answer has come for this long.
ANSWER_SECONDS = 0.4
NO_ANSWER = False, "does not answer"


class Deadlines:
    """Finds out whom one group's overdue collective waits for, by asking every node.

    Questions and answers are news for the whole group. A node answers once for all who ask at the
    same time, and does not ask while another's question about that call is open.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._call: CallView | None = None
        self._verdict_at = 0.0
        self._answers: dict[int, tuple[bool, str]] = {}
        # These are the latest round that is known, and the calls that were in question in it.
        self._round, self._answered = 0, set[int]()
        self._open_call, self._open_until = -1, -math.inf

    def review(self, now: float, overdue: Sequence[CallView]) -> Question | Fault | None:
        """Return a question for all of the group's nodes, or the verdict, or None while it waits.

        `overdue` lists the local collectives that are past their deadlines. If the one in question
        has ended after all, nobody is blamed.
        """
        call, size = self._call, len(self._group.ranks)
        if call is not None and call in overdue:
            complete = len(self._answers) == size or now >= self._verdict_at
            return self._verdict(call) if complete else None
        self._call = call = next(iter(overdue), None)
        if call is None or (call.id == self._open_call and now < self._open_until):
            self._call = None
            return None
        self._verdict_at, self._answers = now + ANSWER_SECONDS, {}
        return self.question(call, overdue=True)

    def question(self, call: CallView, *, overdue: bool) -> Question:
        """Return the next round's question about a call."""
        place = call.id, call.name, call.sequence or 0
        return Question(self._group.id, *place, self._round + 1, overdue)

    def asked(self, now: float, question: Question) -> bool:
        """Any node has asked. Return whether this one is to answer."""
        if question.overdue:
            self._open_call = question.call
            self._open_until = now + ANSWER_SECONDS + 2 * TICK_SECONDS
        if question.round > self._round:
            self._round, self._answered = question.round, set()
        if question.round < self._round:
            return True
        is_new = question.call not in self._answered
        self._answered.add(question.call)
        return is_new

    def hear(self, now: float, answer: Answer) -> bool:
        """Return whether every rank has now been heard, so that `review` has a verdict."""
        if answer.call == self._open_call and now < self._open_until:
            self._open_until = now + ANSWER_SECONDS + 2 * TICK_SECONDS
        if self._call is None or self._call.id != answer.call:
            return False
        self._answers.update(answer.by_rank)
        self._verdict_at = now + ANSWER_SECONDS
        return len(self._answers) == len(self._group.ranks)

    def _verdict(self, call: CallView) -> Fault:
        """A rank whose node does not answer counts as absent."""
        group = self._group
        states = {
            world: self._answers.get(rank, NO_ANSWER) for rank, world in enumerate(group.ranks)
        }
        subject = call.label + ("" if group.is_world else " of a sub-group")
        if absent := tuple(world for world, (made, _) in states.items() if not made):
            details = tuple((world, doing) for world, (_, doing) in states.items())
            return Fault(Cause.ABSENT, absent, subject, seconds=call.timeout, details=details)
        return Fault(Cause.UNFINISHED, (), subject, seconds=call.timeout, group=group.id)
