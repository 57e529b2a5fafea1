"""A call's life: the agreement, the window of steps, and the order of its tasks."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from itertools import chain

import numpy as np

from collective.buffers import Buffer, Bytes
from collective.numpy_kernels import reduce
from collective.program import TEMPORARY, Kind, Place
from collective.transport.codec import ProtocolError
from collective.transport.executor import DONE, MISMATCHED, RUNNING
from collective.transport.frames import AGREED, MISMATCH, Frame, Header
from collective.transport.python_executor.plan import Submission
from collective.transport.python_executor.stream import FrameStream


class Task:
    """One instruction in one step.

    `waits` counts what must still happen before it can run, and `readers` counts the uses of its
    temporary that are still to come.
    """

    def __init__(self, call: "Call", index: int, step: int) -> None:
        self.call, self.index, self.step = call, index, step
        self.instruction = call.plan.program.instructions[index]
        self.elements = self.instruction.elements(step)
        self.waits = len(self.instruction.after) + call.holds_back(index)
        self.started = False
        self.readers = call.plan.readers[index]
        self.temporary: Bytes | None = None

    def live(self) -> bool:
        return self.call.outcome == RUNNING

    def is_parting(self) -> bool:
        return self.step + 1 == self.instruction.steps and self.call.plan.only_sends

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
        """Return where the instruction writes. A temporary gets its memory now."""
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
            (each.format, self.parts(each), call.weight(each)) for each in instruction.sources
        ]
        op, accumulator = instruction.op, instruction.accumulator
        format, divisor = instruction.targets[0].format, instruction.divisor or call.divisor
        reduce(op, accumulator, self.elements, sources, format, self.open_targets(), divisor)

    def frame(self) -> tuple[Header, list[Bytes]]:
        source, call = self.instruction.sources[0], self.call
        flags = AGREED if call.agreed else 0
        fields = (self.instruction.tag, self.step, self.size(source), *call.key, call.digest)
        return Header(Frame.DATA, flags, *fields), self.parts(source)

    def finish(self) -> None:
        self.call.finish(self)


class Call:
    """A running call. It puts its tasks in `ready`, and calls `ended` once its buffers are free.

    If it is `early`, its ungated instructions may run before the agreement.

    Attributes:
        outcome: This is RUNNING until the call begins to stop.
        steps: The tasks of each open step, from `_base` up to `_opened`.
        delegated: The reductions that are on a device, by instruction and step.
    """

    def __init__(
        self,
        submission: Submission,
        early: bool,
        streams: Mapping[int, FrameStream],
        ready: deque[Task],
        ended: Callable[["Call"], None],
    ) -> None:
        self.plan, self.ticket = submission.plan, submission.ticket
        self.buffers, self.scratch = submission.buffers, submission.scratch
        self._weights, self.divisor = submission.weights, submission.divisor
        self.key = (self.plan.group, submission.call)
        self.digest = self.plan.digest or 0
        self.outcome = RUNNING
        self.agreed = not self.plan.recipients
        self.steps: dict[int, list[Task]] = {}
        self.delegated: dict[tuple[int, int], Task] = {}
        self._early = early
        self._streams, self._ready, self._ended = streams, ready, ended
        self._started = time.monotonic()
        self._votes_sent = 0
        self._votes_due = set(range(len(self.plan.recipients)))
        self._base = self._opened = 0
        self._unfinished: dict[int, int] = {}
        # A node that has voted has opened its first window, so agreement is the first credit.
        self._may_send = dict.fromkeys(self.plan.receives, self.plan.program.window)
        self._granted = dict(self._may_send)
        self._uncredited: list[Task] = []

    def start(self) -> None:
        self._vote(mismatch=self.plan.digest is None)
        if self.outcome == RUNNING:
            self._open_steps()
            self._try_end()

    def stop(self, outcome: int) -> None:
        if self.outcome == RUNNING:
            self.outcome = outcome
            for slot in self.plan.receives.keys() & self._streams.keys():
                self._streams[slot].withdraw()
            self._try_end()

    def divert(self, data: Bytes) -> None:
        """Go on receiving into `data`, which gets what has come so far."""
        if not data.size:
            return
        (instruction,) = self.plan.program.instructions
        target, start = instruction.targets[0], 0
        filled = min(self._opened * instruction.segment, instruction.count)
        for part in self.buffers[target.buffer].cut(0, filled):
            data[start : start + part.size] = part
            start += part.size
        self.buffers[target.buffer] = Buffer([data])
        if stream := self._streams.get(self.plan.slots[0]):
            for (task,) in self.steps.values():
                stream.divert(task, task.parts(target))

    def weight(self, source: Place) -> float:
        return self._weights[source.weight] if source.weight >= 0 else 1

    def holds_back(self, index: int) -> bool:
        """Return whether that instruction still waits for the agreement."""
        return not self.agreed and (self.plan.gated[index] or not self._early)

    def hear_vote(self, vote: Header, *, awaited: bool) -> None:
        """Take a vote. `awaited` is false if it came before the call."""
        if self.outcome != RUNNING or vote.tag >= len(self.plan.recipients):
            return
        self._votes_due.discard(vote.tag)
        if awaited:
            # A vote leaves with the last arrival that it speaks for, so the last vote names that.
            self.ticket.latest, self.ticket.waited = vote.step, time.monotonic() - self._started
        self._vote(mismatch=bool(vote.flags & MISMATCH) or vote.digest != self.digest)
        if self.outcome == RUNNING and not self._votes_due:
            self._agree()
            self._try_end()

    def hear_credit(self, slot: int, steps: int) -> None:
        if self.outcome != RUNNING:
            return
        if slot not in self._may_send:
            raise ProtocolError
        self._may_send[slot] = steps
        held, self._uncredited = self._uncredited, []
        for task in held:
            self._dispatch(task)

    def receiver(self, slot: int, segment: Header) -> Task | None:
        """Return the task that a segment is for, which may still wait, or None to drop it."""
        if self.outcome != RUNNING or segment.digest != self.digest:
            return None
        receives = self.plan.receives.get(slot, [])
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
        self._try_end()

    def _vote(self, *, mismatch: bool) -> None:
        """In round k a node votes to the one 2^k places on, once it has heard all earlier rounds.

        After the last round it has heard from every node, at first or second hand. A mismatch goes
        to all the rounds' recipients at once.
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
        tasks = chain.from_iterable(self.steps.values())
        held = [task for task in tasks if self.holds_back(task.index)]
        self.agreed = True
        for task in held:
            self._release(task)

    def _open_steps(self) -> None:
        program = self.plan.program
        while self._opened < min(program.steps, self._base + program.window):
            step = self._opened
            self._opened += 1
            self._unfinished[step] = count = len(program.instructions)
            self.steps[step] = [Task(self, index, step) for index in range(count)]
            for task in self.steps[step]:
                if not task.waits:
                    self._dispatch(task)

    def _release(self, task: Task) -> None:
        task.waits -= 1
        if not task.waits:
            self._dispatch(task)

    def _dispatch(self, task: Task) -> None:
        instruction = task.instruction
        # A receive starts when its frame comes.
        if instruction.kind == Kind.RECV and task.elements:
            return
        task.started = True
        if instruction.kind == Kind.REDUCE or not task.elements:
            self._ready.append(task)
        elif task.step >= self._may_send[slot := self.plan.slots[task.index]]:
            self._uncredited.append(task)
        elif stream := self._streams.get(slot):
            stream.send_segment(task, onward=bool(instruction.after))

    def _send(self, slot: int, header: Header) -> None:
        """A frame for a slot that is not open is dropped, and the call stalls until its abort."""
        if stream := self._streams.get(slot):
            stream.send(header)

    def _advance(self, task: Task) -> None:
        step = self.steps[task.step]
        writers = [step[s.offset] for s in task.instruction.sources if s.buffer == TEMPORARY]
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
        """An open step has room for all that it receives. Credit goes out in quarter windows."""
        for slot, steps in self.plan.steps_from.items():
            granted = self._granted[slot]
            enough = min(steps, granted + max(self.plan.program.window // 4, 1))
            if granted < steps and self._opened >= enough:
                self._granted[slot] = self._opened
                self._send(slot, Header(Frame.CREDIT, 0, 0, self._opened, 0, *self.key))

    def _try_end(self) -> None:
        if self.outcome == RUNNING:
            if self._base < self.plan.program.steps or self._votes_due:
                return
            self.outcome = DONE
        if self.delegated:
            return
        # A stopped call's tasks stay in their queues until their turn, but hold no memory.
        for task in chain.from_iterable(self.steps.values()):
            task.temporary = None
        self.steps, self.buffers, self.scratch, self._uncredited = {}, [], None, []
        self._ended(self)
