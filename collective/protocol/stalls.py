"""Stalls: a collective that has waited for `warn_after` seconds says whom it waits for."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from collective.errors import name_all, printable
from collective.protocol.call import CallView
from collective.protocol.deadlines import ANSWER_SECONDS, NO_ANSWER
from collective.protocol.group import Group
from collective.protocol.messages import Answer, Question

_MAX_LINES = 16
_MAX_LISTED = 3


class Ask(NamedTuple):
    """Put a question about this call to all of the group's nodes."""

    call: CallView


class Warn(NamedTuple):
    text: str


class _Poll:
    """The answers to a question, which any node may have asked. It is open until `until`."""

    def __init__(self, now: float) -> None:
        self.until = now + ANSWER_SECONDS
        self.answers: dict[int, tuple[bool, str]] = {}


class Stalls:
    """Warns of one group's slow collectives, and never breaks the group.

    Answers go to all nodes, so one question serves all that wait in a call. A warning also stands
    for the calls that were in flight at the time, and for later ones of the same name, for as long
    as its own call waits. Two warnings are at least `seconds` apart.
    """

    def __init__(self, group: Group, seconds: float) -> None:
        self._group, self._seconds = group, seconds
        self._polls: dict[int, _Poll] = {}
        # These calls have had their warning, with their names and the newest start that it covers.
        self._warned: dict[int, tuple[str | None, float]] = {}
        self._quiet_until = -math.inf

    def review(
        self, now: float, calls: Sequence[CallView], age: Callable[[CallView], float]
    ) -> Ask | Warn | None:
        """`calls` are the local collectives in flight, and `age` says how long one has waited."""
        ids = {call.id for call in calls} if self._warned else set()
        for id in self._warned.keys() - ids:
            # The calls behind it are old, but they have only now begun to wait for anything new.
            del self._warned[id]
            self._quiet_until = now + self._seconds
        self._forget_polls(now)
        if now < self._quiet_until or not (call := self._oldest_unwarned(calls)):
            return None
        if (waited := age(call)) < self._seconds:
            return None
        if (poll := self._polls.get(call.id)) is None:
            return Ask(call)
        if len(poll.answers) < len(self._group.ranks) and now < poll.until:
            return None
        self._warned[call.id] = call.name, max(each.started for each in calls)
        self._quiet_until = now + self._seconds
        return Warn(self._text(call, waited, poll, calls))

    def asked(self, now: float, question: Question) -> None:
        """Any node has asked, this one included."""
        self._forget_polls(now)
        self._polls.setdefault(question.call, _Poll(now))

    def hear(self, now: float, answer: Answer) -> None:
        if poll := self._polls.get(answer.call):
            poll.answers.update(answer.by_rank)
            poll.until = now + ANSWER_SECONDS

    def _forget_polls(self, now: float) -> None:
        """Old answers may no longer be true. The limit is longer than the longest tick."""
        for id in [id for id, poll in self._polls.items() if now > poll.until + 1]:
            del self._polls[id]

    def _oldest_unwarned(self, calls: Sequence[CallView]) -> CallView | None:
        """A call that times out first says the same in its error."""
        names = {name for name, _ in self._warned.values()}
        covered = max((started for _, started in self._warned.values()), default=-math.inf)
        unwarned = (call for call in calls if call.started > covered and call.name not in names)
        patient = (call for call in unwarned if call.timeout > self._seconds)
        return min(patient, key=lambda call: call.started, default=None)

    def _text(self, call: CallView, waited: float, poll: _Poll, calls: Sequence[CallView]) -> str:
        group = self._group
        sides: dict[str, list[int]] = {}
        for rank in range(len(group.ranks)):
            made, doing = poll.answers.get(rank, NO_ANSWER)
            if not made:
                sides.setdefault(printable(doing), []).append(rank)
        absent = [rank for side in sides.values() for rank in side]
        who = name_all(each.rank for each in calls if each.id == call.id)
        where = "" if group.is_world else f" of the sub-group of world {name_all(group.ranks)}"
        why = f" for {name_all(absent)}." if absent else ", though every rank has made it."
        lines = [f"{call.label} at {call.place}, on {who}{where}, has waited {waited:.1f} s{why}"]
        lines += [f"  {name_all(side)}: {doing}" for doing, side in sides.items()][:_MAX_LINES]
        if others := list({each.id: each for each in calls if each.id != call.id}.values()):
            listed = ", ".join(f"{each.label} at {each.place}" for each in others[:_MAX_LISTED])
            more = len(others) - _MAX_LISTED
            lines.append(f"Also in flight: {listed}{f', and {more:,} more' if more > 0 else ''}.")
        limit = f"until its timeout of {call.timeout:g} s" if call.timeout < math.inf else "waiting"
        lines.append(f"It goes on {limit}. `collective status --stacks` shows where the ranks are.")
        return "\n".join(lines)
