"""A call's life: the agreement, the window of steps, and the order of its tasks."""

import time
from collections import deque
from collections.abc import Callable, Mapping

import numpy as np

from collective.numpy_kernels import reduce
from collective.program import TEMPORARY, Kind, Place
from collective.transport.executor import DONE, MISMATCHED, RUNNING
from collective.transport.python_executor.buffers import Bytes
from collective.transport.python_executor.frames import (
    AGREED,
    MISMATCH,
    Frame,
    Header,
    ProtocolError,
)
from collective.transport.python_executor.link import Link
from collective.transport.python_executor.plan import Submission


class Task:
    """One instruction in one step."""

    def __init__(self, call: "Call", index: int, step: int) -> None:
        self.call, self.index, self.step = call, index, step
        self.instruction = call.plan.program.instructions[index]
        self.elements = self.instruction.elements(step)
        self.waits = len(self.instruction.after) + call.holds_back(index)  # before it can run
        self.started = False
        self.readers = call.plan.readers[index]  # uses of its temporary that are still to come
        self.temporary: Bytes | None = None

    def live(self) -> bool:
        return self.call.outcome == RUNNING

    def size(self, place: Place) -> int:
        return place.format.nbytes(self.elements)

    def parts(self, place: Place) -> list[Bytes]:
        if place.buffer != TEMPORARY:
            buffer = self.call.buffers[place.buffer]
            return buffer.cut(self.instruction.start(place, self.step), self.size(place))
        temporary = self.call.steps[self.step][place.offset].temporary
        assert temporary is not None
        return [temporary[: self.size(place)]]

    def open_targets(self) -> list[list[Bytes]]:
        """Where the instruction writes. Its temporary, if it has one, gets its memory now."""
        target, scratch = self.instruction.targets[0], self.call.scratch
        if target.buffer != TEMPORARY:
            return [self.parts(place) for place in self.instruction.targets]
        if scratch is None:
            self.temporary = np.empty(self.size(target), np.uint8)
        else:
            start = self.call.plan.program.scratch_start(self.index, self.step)
            self.temporary = scratch[start : start + self.size(target)]
        return [[self.temporary]]

    def reduce(self) -> None:
        instruction, call = self.instruction, self.call
        sources = [
            (
                place.format,
                self.parts(place),
                call.weights[place.weight] if place.weight >= 0 else 1,
            )
            for place in instruction.sources
        ]
        format, divisor = instruction.targets[0].format, instruction.divisor or call.divisor
        reduce(
            instruction.op,
            instruction.accumulator,
            self.elements,
            sources,
            format,
            self.open_targets(),
            divisor,
        )

    def frame(self) -> tuple[Header, list[Bytes]]:
        source, call = self.instruction.sources[0], self.call
        flags = AGREED if call.agreed else 0
        fields = (self.instruction.tag, self.step, self.size(source), *call.key, call.digest)
        return Header(Frame.DATA, flags, *fields), self.parts(source)

    def finish(self) -> None:
        self.call.finish(self)


class Call:
    """It queues its reductions in `ready`, and calls `ended` once nothing touches its buffers."""

    def __init__(
        self,
        submission: Submission,
        early: bool,
        links: Mapping[int, Link],
        ready: deque[Task],
        ended: Callable[["Call"], None],
    ) -> None:
        self.plan, id, self.buffers, self.weights, self.divisor, self.scratch, self.ticket = (
            submission
        )
        self.key = (self.plan.group, id)
        self.digest = self.plan.digest or 0
        self.outcome = RUNNING  # until the call begins to stop
        self.agreed = not self.plan.recipients
        self.steps: dict[int, list[Task]] = {}  # the open ones: from _base up to _opened
        self.away: dict[
            tuple[int, int], Task
        ] = {}  # by instruction and step: the reductions on a device
        self._early = early  # its ungated instructions may run before the agreement
        self._links, self._ready, self._ended = links, ready, ended
        self._started = time.monotonic()
        self._votes_sent = 0
        self._votes_due = set(range(len(self.plan.recipients)))
        self._base = self._opened = 0
        self._unfinished: dict[int, int] = {}  # by step
        # A node that has voted has opened its first window, so agreement is the first credit.
        self._may_send = dict.fromkeys(self.plan.receives, self.plan.program.window)
        self._granted = dict(self._may_send)
        self._uncredited: list[Task] = []

    def start(self) -> None:
        self._vote(mismatch=self.plan.digest is None)
        if self.outcome == RUNNING:
            self._open_steps()
            self._complete()

    def stop(self, outcome: int) -> None:
        if self.outcome == RUNNING:
            self.outcome = outcome
            for slot in self.plan.receives.keys() & self._links.keys():
                self._links[slot].withdraw()
            self._complete()

    def holds_back(self, index: int) -> bool:
        """Whether that instruction still waits for the agreement."""
        return not self.agreed and (self.plan.gated[index] or not self._early)

    def hear_vote(self, vote: Header, *, awaited: bool) -> None:
        """`awaited` is false for a vote that came before the call."""
        if self.outcome != RUNNING or vote.tag >= len(self.plan.recipients):
            return
        self._votes_due.discard(vote.tag)
        if awaited:
            # A vote leaves with the last arrival that it speaks for, so the last vote names that.
            self.ticket.latest, self.ticket.waited = vote.step, time.monotonic() - self._started
        self._vote(mismatch=bool(vote.flags & MISMATCH) or vote.digest != self.digest)
        if self.outcome == RUNNING and not self._votes_due:
            self._agree()
            self._complete()

    def hear_credit(self, peer: int, steps: int) -> None:
        if self.outcome != RUNNING:
            return
        if peer not in self._may_send:
            raise ProtocolError
        self._may_send[peer] = steps
        held, self._uncredited = self._uncredited, []
        for task in held:
            self._dispatch(task)

    def receiver(self, peer: int, segment: Header) -> Task | None:
        """The task that a segment is for, which may still wait; None if it is to be dropped."""
        if self.outcome != RUNNING or segment.digest != self.digest:
            return None
        receives = self.plan.receives.get(peer, [])
        if segment.tag >= len(receives) or segment.step not in self.steps:
            raise ProtocolError
        if segment.flags & AGREED:
            self._agree()
        task = self.steps[segment.step][receives[segment.tag]]
        if task.started or segment.length != task.size(task.instruction.targets[0]):
            raise ProtocolError
        return task

    def finish(self, task: Task) -> None:
        if self.outcome == RUNNING:
            self._advance(task)
        self._complete()

    def _vote(self, *, mismatch: bool) -> None:
        """In round k a node votes to the one 2^k places on, once it has heard all earlier rounds.

        After the last round it has heard, by hearsay, from everybody. Mismatch needs no patience.
        """
        for round in range(self._votes_sent, len(self.plan.recipients)):
            if not mismatch and min(self._votes_due, default=round) < round:
                return
            fields = (round, self.ticket.latest, 0, *self.key, self.digest)
            vote = Header(Frame.VOTE, MISMATCH if mismatch else 0, *fields)
            self._send(self.plan.recipients[round], vote)
            self._votes_sent += 1
        if mismatch:
            self.stop(MISMATCHED)

    def _agree(self) -> None:
        if self.agreed:
            return
        held = [
            task for step in self.steps.values() for task in step if self.holds_back(task.index)
        ]
        self.agreed = True
        for task in held:
            self._release(task)

    def _open_steps(self) -> None:
        program = self.plan.program
        while self._opened < min(program.steps, self._base + program.window):
            step = self._opened
            self._opened += 1
            self.steps[step] = [
                Task(self, index, step) for index in range(len(program.instructions))
            ]
            self._unfinished[step] = len(program.instructions)
            for task in self.steps[step]:
                if not task.waits:
                    self._dispatch(task)

    def _release(self, task: Task) -> None:
        task.waits -= 1
        if not task.waits:
            self._dispatch(task)

    def _dispatch(self, task: Task) -> None:
        instruction = task.instruction
        if instruction.kind == Kind.RECV and task.elements:
            return  # it starts when its frame comes
        task.started = True
        if instruction.kind == Kind.REDUCE or not task.elements:
            self._ready.append(task)
        elif task.step >= self._may_send[slot := self.plan.slots[task.index]]:
            self._uncredited.append(task)
        elif link := self._links.get(slot):
            link.send_segment(task, task.finish, onward=bool(instruction.after))

    def _send(self, slot: int, header: Header) -> None:
        """A frame for a slot that is not open is dropped, and the call stalls until its abort."""
        if link := self._links.get(slot):
            link.send(header)

    def _advance(self, task: Task) -> None:
        step = self.steps[task.step]
        writers = [
            step[place.offset] for place in task.instruction.sources if place.buffer == TEMPORARY
        ]
        for writer in writers:
            writer.readers -= 1
        for writer in (*writers, task):
            if not writer.readers:
                writer.temporary = None
        for index in self.plan.successors[task.index]:
            self._release(step[index])
        self._unfinished[task.step] -= 1
        if self._unfinished[self._base] == 0:
            while self._unfinished.get(self._base) == 0:
                del self.steps[self._base], self._unfinished[self._base]
                self._base += 1
            self._open_steps()
            self._grant_credit()

    def _grant_credit(self) -> None:
        """An open step has room for all that it receives. Credit goes a quarter window at a
        time."""
        for peer, steps in self.plan.steps_from.items():
            granted = self._granted[peer]
            enough = min(steps, granted + max(self.plan.program.window // 4, 1))
            if granted < steps and self._opened >= enough:
                self._granted[peer] = self._opened
                self._send(peer, Header(Frame.CREDIT, 0, 0, self._opened, 0, *self.key))

    def _complete(self) -> None:
        if self.outcome == RUNNING:
            if self._base < self.plan.program.steps or self._votes_due:
                return
            self.outcome = DONE
        if self.away:
            return
        # A stopped call's tasks stay in their queues until their turn, but hold no memory.
        for tasks in self.steps.values():
            for task in tasks:
                task.temporary = None
        self.steps, self.buffers, self.scratch, self._uncredited = {}, [], None, []
        self._ended(self)
