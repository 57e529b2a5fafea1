"""Deadlines and silence: nothing waits for ever, and a time-out names who was missing."""

import asyncio
import contextlib
import time
from collections import Counter
from typing import TYPE_CHECKING, Any

from collective.actors.call import Call
from collective.actors.faults import Fault
from collective.actors.group import Group
from collective.actors.member import Member

if TYPE_CHECKING:
    from collective.actors.coordinator import CoordinatorActor

_ROUND_SECONDS = 0.05
_ANSWER_SECONDS = 0.4
_MAX_LISTED = 8

Answer = tuple[int, bool, str]  # a rank, whether it has made the call, and what it is waiting in


class Watchdog:
    def __init__(self, coordinator: "CoordinatorActor") -> None:
        self._coordinator, self._node = coordinator, coordinator.node
        # By group: the call in question, the answers by rank, and whether all have come.
        self._inquiries: dict[int, tuple[int, dict[int, Answer], asyncio.Event]] = {}
        coordinator.handle("who", self._on_question)
        coordinator.handle("here", self._on_answers)
        self._timer = coordinator.runtime.loop.call_later(_ROUND_SECONDS, self._round)

    def stop(self) -> None:
        self._timer.cancel()

    def _round(self) -> None:
        coordinator, now = self._coordinator, time.monotonic()
        members = coordinator.members()
        # Looking at a call takes about a microsecond, and should take a small share of the time.
        pause = max(_ROUND_SECONDS, sum(len(member.pending) for member in members) * 10e-6)
        self._timer = coordinator.runtime.loop.call_later(pause, self._round)
        self._node.check_silence()
        for member in members:
            for call in member.calls() if member.pending else ():
                if now - call.started >= call.timeout and not call.errand:
                    self._expire(member.group, call)

    def _expire(self, group: Group, call: Call) -> None:
        if group.fault is not None:
            return
        if call.sequence is None:
            self._coordinator.postbox.expire(call)
        elif group.id not in self._inquiries:
            self._inquiries[group.id] = call.id, {}, asyncio.Event()
            self._coordinator.runtime.spawn(self._inquire(group, call))

    async def _inquire(self, group: Group, call: Call) -> None:
        """Ask every node who has made the call. A node that cannot answer counts as absent."""
        _, answers, complete = self._inquiries[group.id]
        question = call.id, call.name, call.sequence
        self._node.post(group.peers, "who", group.id, self._node.rank, *question)
        self._on_answers(group, call.id, _answers(group, *question[1:]))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(complete.wait(), _ANSWER_SECONDS)
        del self._inquiries[group.id]
        if group.fault is not None or call not in call.member.calls():
            return
        silent = (False, "does not answer")
        states = [
            answers[rank][1:] if rank in answers else silent for rank in range(len(group.ranks))
        ]
        absent = tuple(
            world for world, (made, _) in zip(group.ranks, states, strict=True) if not made
        )
        details = tuple((world, text) for world, (_, text) in zip(group.ranks, states, strict=True))
        what = call.label + ("" if group is self._coordinator.world else " of a sub-group")
        in_time = f"within the timeout of {call.timeout:g} s"
        if absent:
            fault = Fault(absent, f"had not called {what} {in_time}", True, None, details)
        else:
            reason = f"every rank had called {what}, but it had not finished {in_time}"
            fault = Fault((), reason, True, group.id)
        self._coordinator.breaks.declare(fault)

    def _on_question(
        self, group: Group, asker: int, id: int, name: str | None, sequence: int
    ) -> None:
        self._node.post([asker], "here", group.id, id, _answers(group, name, sequence))

    def _on_answers(self, group: Group, id: int, given: Any) -> None:
        if (inquiry := self._inquiries.get(group.id)) and inquiry[0] == id:
            _, answers, complete = inquiry
            answers.update((answer[0], answer) for answer in given)
            if len(answers) == len(group.ranks):
                complete.set()


def _answers(group: Group, name: str | None, sequence: Any) -> list[Answer]:
    return [
        (
            rank,
            False,
            f"made the call, but the work before it on {member.context.device.name} goes on",
        )
        if _held_by_device(member, name, sequence)
        else (rank, member.counts.get(name, 0) > sequence, _waiting_in(member))
        for rank, member in group.members.items()
    ]


def _held_by_device(member: Member, name: str | None, sequence: int) -> bool:
    calls = [call for call in member.calls() if (call.name, call.sequence) == (name, sequence)]
    marks = [request.event for call in calls if (request := call.request)]
    return any(mark and not mark.reached() for mark in marks)


def _waiting_in(member: Member) -> str:
    """The rank's pending calls, in all of its groups."""
    labels = Counter(
        f"{call.label}{'' if other is member else ' of another group'} at {call.place}"
        for other in member.coordinator.members()
        if other.world_rank == member.world_rank
        for call in other.calls()[: _MAX_LISTED + 1]
    )
    listed = ", ".join(list(labels)[:_MAX_LISTED]) + (
        ", and more" if len(labels) > _MAX_LISTED else ""
    )
    return f"waits in {listed}" if labels else "is in no call"
