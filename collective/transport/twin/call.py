"""A call's life: the agreement, the window of laps, and the order of its tasks."""

import time
from collections import deque
from collections.abc import Callable, Mapping

import numpy as np

from collective.devices.fold import fold
from collective.transport.executor import DISSENTED, DONE, RUNNING
from collective.transport.program import TEMPORARY, Kind, Place
from collective.transport.twin.buffers import Bytes
from collective.transport.twin.frames import AGREED, DISSENT, Frame, Header, ProtocolError
from collective.transport.twin.link import Link
from collective.transport.twin.plan import Submission


class Task:
    """One step in one lap."""

    def __init__(self, call: "Call", index: int, lap: int) -> None:
        self.call, self.index, self.lap = call, index, lap
        self.step = call.plan.program.steps[index]
        self.elements = self.step.elements(lap)
        self.waits = len(self.step.after) + call.holds_back(index)  # before it can run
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
            return buffer.cut(self.step.start(place, self.lap), self.size(place))
        temporary = self.call.laps[self.lap][place.offset].temporary
        assert temporary is not None
        return [temporary[: self.size(place)]]

    def open_targets(self) -> list[list[Bytes]]:
        """Where the step writes. Its temporary, if it has one, gets its memory now."""
        target, scratch = self.step.targets[0], self.call.scratch
        if target.buffer != TEMPORARY:
            return [self.parts(place) for place in self.step.targets]
        if scratch is None:
            self.temporary = np.empty(self.size(target), np.uint8)
        else:
            start = self.call.plan.program.scratch_start(self.index, self.lap)
            self.temporary = scratch[start : start + self.size(target)]
        return [[self.temporary]]

    def fold(self) -> None:
        step, call = self.step, self.call
        sources = [
            (
                place.format,
                self.parts(place),
                call.weights[place.weight] if place.weight >= 0 else 1,
            )
            for place in step.sources
        ]
        format, divisor = step.targets[0].format, call.divisor if step.divide else 1
        fold(
            step.op, step.accumulator, self.elements, sources, format, self.open_targets(), divisor
        )

    def frame(self) -> tuple[Header, list[Bytes]]:
        source, call = self.step.sources[0], self.call
        flags = AGREED if call.agreed else 0
        fields = (self.step.tag, self.lap, self.size(source), *call.key, call.digest)
        return Header(Frame.DATA, flags, *fields), self.parts(source)

    def finish(self) -> None:
        self.call.finish(self)


class Call:
    """It queues its folds in `ready`, and calls `ended` once nothing touches its buffers."""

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
        self.laps: dict[int, list[Task]] = {}  # the open ones: from _base up to _opened
        self.away: dict[tuple[int, int], Task] = {}  # by step and lap: the folds on a device
        self._early = early  # its ungated steps may run before the agreement
        self._links, self._ready, self._ended = links, ready, ended
        self._started = time.monotonic()
        self._votes_sent = 0
        self._votes_due = set(range(len(self.plan.recipients)))
        self._base = self._opened = 0
        self._unfinished: dict[int, int] = {}  # by lap
        # A node that has voted has opened its first window, so agreement is the first credit.
        self._may_send = dict.fromkeys(self.plan.receives, self.plan.program.window)
        self._granted = dict(self._may_send)
        self._uncredited: list[Task] = []

    def start(self) -> None:
        self._vote(dissent=self.plan.digest is None)
        if self.outcome == RUNNING:
            self._open_laps()
            self._settle()

    def stop(self, outcome: int) -> None:
        if self.outcome == RUNNING:
            self.outcome = outcome
            for peer in self.plan.receives:
                self._links[peer].withdraw()
            self._settle()

    def holds_back(self, index: int) -> bool:
        """Whether that step still waits for the agreement."""
        return not self.agreed and (self.plan.gated[index] or not self._early)

    def hear_vote(self, vote: Header, *, awaited: bool) -> None:
        """`awaited` is false for a vote that came before the call."""
        if self.outcome != RUNNING or vote.tag >= len(self.plan.recipients):
            return
        self._votes_due.discard(vote.tag)
        if awaited:
            # A vote leaves with the last arrival that it speaks for, so the last vote names that.
            self.ticket.latest, self.ticket.waited = vote.lap, time.monotonic() - self._started
        self._vote(dissent=bool(vote.flags & DISSENT) or vote.digest != self.digest)
        if self.outcome == RUNNING and not self._votes_due:
            self._agree()
            self._settle()

    def hear_credit(self, peer: int, laps: int) -> None:
        if self.outcome != RUNNING:
            return
        if peer not in self._may_send:
            raise ProtocolError
        self._may_send[peer] = laps
        held, self._uncredited = self._uncredited, []
        for task in held:
            self._dispatch(task)

    def receiver(self, peer: int, segment: Header) -> Task | None:
        """The task that a segment is for, which may still wait; None if it is to be dropped."""
        if self.outcome != RUNNING or segment.digest != self.digest:
            return None
        receives = self.plan.receives.get(peer, [])
        if segment.tag >= len(receives) or segment.lap not in self.laps:
            raise ProtocolError
        if segment.flags & AGREED:
            self._agree()
        task = self.laps[segment.lap][receives[segment.tag]]
        if task.started or segment.length != task.size(task.step.targets[0]):
            raise ProtocolError
        return task

    def finish(self, task: Task) -> None:
        if self.outcome == RUNNING:
            self._advance(task)
        self._settle()

    def _vote(self, *, dissent: bool) -> None:
        """In round k a node votes to the one 2^k places on, once it has heard all earlier rounds.

        After the last round it has heard, by hearsay, from everybody. Dissent needs no patience.
        """
        for round in range(self._votes_sent, len(self.plan.recipients)):
            if not dissent and min(self._votes_due, default=round) < round:
                return
            fields = (round, self.ticket.latest, 0, *self.key, self.digest)
            vote = Header(Frame.VOTE, DISSENT if dissent else 0, *fields)
            self._links[self.plan.recipients[round]].send(vote)
            self._votes_sent += 1
        if dissent:
            self.stop(DISSENTED)

    def _agree(self) -> None:
        if self.agreed:
            return
        held = [task for lap in self.laps.values() for task in lap if self.holds_back(task.index)]
        self.agreed = True
        for task in held:
            self._release(task)

    def _open_laps(self) -> None:
        program = self.plan.program
        while self._opened < min(program.laps, self._base + program.window):
            lap = self._opened
            self._opened += 1
            self.laps[lap] = [Task(self, index, lap) for index in range(len(program.steps))]
            self._unfinished[lap] = len(program.steps)
            for task in self.laps[lap]:
                if not task.waits:
                    self._dispatch(task)

    def _release(self, task: Task) -> None:
        task.waits -= 1
        if not task.waits:
            self._dispatch(task)

    def _dispatch(self, task: Task) -> None:
        step = task.step
        if step.kind == Kind.RECV and task.elements:
            return  # it starts when its frame comes
        task.started = True
        if step.kind == Kind.FOLD or not task.elements:
            self._ready.append(task)
        elif task.lap < self._may_send[step.peer]:
            self._links[step.peer].send_segment(task, task.finish, onward=bool(step.after))
        else:
            self._uncredited.append(task)

    def _advance(self, task: Task) -> None:
        lap = self.laps[task.lap]
        writers = [lap[place.offset] for place in task.step.sources if place.buffer == TEMPORARY]
        for writer in writers:
            writer.readers -= 1
        for writer in (*writers, task):
            if not writer.readers:
                writer.temporary = None
        for index in self.plan.successors[task.index]:
            self._release(lap[index])
        self._unfinished[task.lap] -= 1
        if self._unfinished[self._base] == 0:
            while self._unfinished.get(self._base) == 0:
                del self.laps[self._base], self._unfinished[self._base]
                self._base += 1
            self._open_laps()
            self._grant_credit()

    def _grant_credit(self) -> None:
        """An open lap has room for all that it receives. Credit goes a quarter window at a time."""
        for peer, laps in self.plan.laps_from.items():
            granted = self._granted[peer]
            enough = min(laps, granted + max(self.plan.program.window // 4, 1))
            if granted < laps and self._opened >= enough:
                self._granted[peer] = self._opened
                self._links[peer].send(Header(Frame.CREDIT, 0, 0, self._opened, 0, *self.key))

    def _settle(self) -> None:
        if self.outcome == RUNNING:
            if self._base < self.plan.program.laps or self._votes_due:
                return
            self.outcome = DONE
        if self.away:
            return
        # A stopped call's tasks stay in their queues until their turn, but hold no memory.
        for tasks in self.laps.values():
            for task in tasks:
                task.temporary = None
        self.laps, self.buffers, self.scratch, self._uncredited = {}, [], None, []
        self._ended(self)
