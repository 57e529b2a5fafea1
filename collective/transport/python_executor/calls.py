"""A node's active calls: which of them a frame is for, and the frames that came too early."""

import errno
from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from collective.buffers import Bytes
from collective.transport import executor
from collective.transport.codec import ProtocolError
from collective.transport.executor import ABORTED, NO_MEMORY, Finished, Reducible, epochs_ahead
from collective.transport.frames import AGREED, Frame, Header
from collective.transport.python_executor.call import Call, Task
from collective.transport.python_executor.plan import PythonPlan, Submission
from collective.transport.python_executor.stream import FrameStream, Transfer

# With more calls than this in flight, none sends early: it bounds what a slow peer must hold.
_MAX_EARLY_CALLS = 64
# A turn of the loop reduces this many bytes, and a task counts for at least the second figure.
_TURN_BYTES = 1 << 20
_TASK_BYTES = 8 << 10

# A call is known by its group and its id in that group.
Key = tuple[int, int]


class _Early(NamedTuple):
    slot: int
    header: Header
    payload: Bytes | None = None


class Calls:
    """The table of calls. What it gives to `tell`, the listener hears later, in order."""

    def __init__(self, streams: Mapping[int, FrameStream], tell: executor.Listener) -> None:
        self._streams, self._tell = streams, tell
        self._active: dict[Key, Call] = {}
        self._early: dict[Key, list[_Early]] = {}
        self.ready: deque[Task] = deque()
        self._aborted: set[int] = set()
        self.all_aborted = False
        self.epoch = 0

    def start(self, submission: Submission) -> None:
        key = (submission.plan.group, submission.call)
        if self._cannot_run(submission.plan) or key in self._active:
            submission.ticket.end(ABORTED)
            self._tell(Finished(*key, ABORTED))
            return
        early = len(self._active) < _MAX_EARLY_CALLS
        call = self._active[key] = Call(submission, early, self._streams, self.ready, self._ended)
        call.start()
        self._replay(call)

    def abort(self, group: int | None) -> None:
        """Abort a group or, given None, every group."""
        if group is None:
            self.all_aborted = True
        else:
            self._aborted.add(group)
        self._sweep()

    def begin_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        self._aborted = {group for group in self._aborted if epochs_ahead(group, epoch) <= 1}
        self._sweep()

    def forget_slot(self, slot: int) -> None:
        """Drop the frames that a slot's earlier connection left, which are not its next peer's."""
        for kept in self._early.values():
            kept[:] = [frame for frame in kept if frame.slot != slot]

    def forget(self, key: Key) -> None:
        if key not in self._active:
            self._early.pop(key, None)

    def divert(self, ticket: executor.Ticket, data: Bytes) -> None:
        for call in self._active.values():
            if call.ticket is ticket and call.outcome == executor.RUNNING:
                call.divert(data)
                self._tell(executor.Diverted(*call.key))

    def resume(self, key: Key, instruction: int, step: int) -> None:
        call = self._active.get(key)
        if call and (task := call.delegated.pop((instruction, step), None)):
            task.finish()

    def run_reductions(self) -> None:
        """Run one turn's share of the ready tasks."""
        spent = 0
        while self.ready and spent < _TURN_BYTES:
            task = self.ready.popleft()
            if task.live():
                spent += max(_TASK_BYTES, task.instruction.accumulator.nbytes(task.elements))
                self._run(task)

    def accept(self, slot: int, header: Header) -> Transfer | None:
        """Act on the header of a vote, a credit or a segment, and say where its payload goes."""
        key = (header.group, header.call)
        call = self._active.get(key)
        if call is None:
            # Agreement needs this node's vote, so an agreed segment without a call is a stale one.
            stale = header.kind == Frame.CREDIT or (header.length and header.flags & AGREED)
            return None if stale or self._is_aborted(header.group) else self._keep(slot, header)
        agreed, sink = call.agreed, None
        if header.kind == Frame.VOTE:
            call.hear_vote(header, awaited=True)
        elif header.kind == Frame.CREDIT:
            call.hear_credit(slot, header.step)
        elif task := call.receiver(slot, header):
            sink = self._keep(slot, header) if task.waits else self._receive(task)
        if call.agreed and not agreed:
            self._replay(call)
        return None if sink is None or sink.withdrawn() else sink

    def _is_aborted(self, group: int) -> bool:
        return self.all_aborted or group in self._aborted or epochs_ahead(group, self.epoch) > 1

    def _cannot_run(self, plan: PythonPlan) -> bool:
        return plan.epoch != self.epoch or self._is_aborted(plan.group)

    def _sweep(self) -> None:
        """End the calls, and drop the early frames, of the groups that are aborted or stale."""
        for call in [call for call in self._active.values() if self._cannot_run(call.plan)]:
            call.stop(ABORTED)
        for key in [key for key in self._early if self._is_aborted(key[0])]:
            del self._early[key]

    def _ended(self, call: Call) -> None:
        del self._active[call.key]
        self._early.pop(call.key, None)
        if call.ticket.end(call.outcome):
            self._tell(Finished(*call.key, call.outcome))

    def _run(self, task: Task) -> None:
        call = task.call
        if not task.elements:
            return task.finish()
        if call.plan.program.delegated:
            if task.instruction.has_temporary:
                task.open_targets()
            call.delegated[task.index, task.step] = task
            return self._tell(Reducible(*call.key, task.index, task.step))
        try:
            task.reduce()
        except MemoryError:
            call.stop(NO_MEMORY)
        except Exception:
            call.stop(ABORTED)
            raise
        else:
            task.finish()

    def _receive(self, task: Task) -> Transfer | None:
        task.started = True
        try:
            return Transfer(task.open_targets()[0], task.finish, task)
        except MemoryError:
            task.call.stop(NO_MEMORY)
            return None

    def _keep(self, slot: int, header: Header) -> Transfer | None:
        if not header.length:
            self._offer(_Early(slot, header))
            return None
        payload = np.empty(header.length, np.uint8)
        return Transfer([payload], partial(self._offer, _Early(slot, header, payload)))

    def _offer(self, frame: _Early) -> None:
        """Hand a whole frame to its call, or keep it until the call can take it."""
        slot, header, payload = frame
        key = (header.group, header.call)
        call = self._active.get(key)
        if call is None:
            if not self._is_aborted(header.group):
                self._early.setdefault(key, []).append(frame)
        elif payload is None:
            call.hear_vote(header, awaited=False)
        elif task := call.receiver(slot, header):
            if task.waits:
                self._early.setdefault(key, []).append(frame)
            elif sink := self._receive(task):
                sink.fill(payload.data)
                task.finish()

    def _replay(self, call: Call) -> None:
        """Offer a call its early frames. The votes go first: the segments may wait for them."""
        for frame in sorted(self._early.pop(call.key, []), key=lambda frame: frame.header.kind):
            if call.key not in self._active:
                return
            try:
                self._offer(frame)
            except ProtocolError:
                if stream := self._streams.get(frame.slot):
                    stream.lose(errno.EPROTO)
