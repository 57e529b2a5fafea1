"""The Python executor's interface: it takes commands, and works in short turns of the loop."""

import asyncio
import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from collective.buffers import Bytes
from collective.latch import Latch, SleepingLatch
from collective.program import Program
from collective.transport import executor
from collective.transport.connection import Connection
from collective.transport.executor import ABORTED, MAX_SLOTS, Ballot, Listener, Plan
from collective.transport.frames import Frame, Header
from collective.transport.python_executor.calls import Calls
from collective.transport.python_executor.plan import PythonPlan, Submission
from collective.transport.python_executor.stream import FrameStream, Transfer

_TURN_COMMANDS = 128
_MAX_SLEEP_SECONDS = 3600.0
# A heartbeat that is this late shows a pause of the process, and not only a busy host.
_PAUSE_SECONDS = 0.25


class PythonExecutor:
    """The `Executor` that runs on the runtime's loop. It has no workers and no shared memory.

    It takes no lock, since a signal handler may interrupt a caller and then wait for the loop.
    Other threads touch only the inbox, by atomic operations, and only the loop writes the flags.
    """

    engine = None

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._events: deque[executor.Event] = deque()
        self._inbox: deque[Callable[[], None]] = deque()
        self._turn_due = self._stopped = False
        self._serials = itertools.count(executor.SERIAL_GAP, executor.SERIAL_GAP)
        # A slot is in this table from `reserve` or `connect` until it is heard `Disconnected`.
        self._streams: dict[int, FrameStream] = {}
        self._calls = Calls(self._streams, self._tell)
        self._paused, self._beat_due = 0.0, time.monotonic() + _PAUSE_SECONDS
        # Until an epoch begins, the beat only serves to notice a pause.
        self._timer = self._loop.call_later(_PAUSE_SECONDS, self._beat, _PAUSE_SECONDS)

    def begin_epoch(self, epoch: int, heartbeat: float, workers: int, crowded: bool) -> None:
        if self._run_inbox():
            self._calls.begin_epoch(epoch)
            self._beat(min(heartbeat / 3, _MAX_SLEEP_SECONDS))

    def reserve(self, slot: int) -> None:
        if self._run_inbox() and slot not in self._streams:
            self._streams[slot] = FrameStream(slot, self)

    def connect(self, slot: int, connection: Connection, lower: bool) -> None:
        if connection.rings is not None:
            raise ValueError("shared-memory connections need the C core")
        if not 0 <= slot < MAX_SLOTS or (slot in self._streams and self._streams[slot].attached):
            raise ValueError(f"slot {slot} is not free")
        if self._run_inbox():
            self._calls.forget_slot(slot)
            self._streams.setdefault(slot, FrameStream(slot, self)).attach(connection.socket)
            self.turn()

    def disconnect(self, slot: int) -> None:
        stream = self._streams.get(slot)
        if stream and stream.attached:
            self._command(stream.close)
        elif stream and self._run_inbox():
            del self._streams[slot]

    def plan(self, program: Program, ballot: Ballot, slots: Sequence[int]) -> Plan:
        return PythonPlan(program, ballot, slots, self._calls.epoch, self._launch)

    def latch(self) -> Latch:
        return SleepingLatch()

    def post(self, slot: int, message: bytes, /) -> None:
        self.post_frame(slot, Header.of_message(message), message)

    def post_frame(self, slot: int, header: Header, payload: bytes = b"", /) -> None:
        if not 0 <= slot < MAX_SLOTS:
            raise ValueError(f"cannot send {len(payload)} bytes to slot {slot}")
        if stream := self._streams.get(slot):
            self._command(partial(stream.send, header, payload))

    def abort(self, group: int, /) -> None:
        self._command(partial(self._calls.abort, group))

    def catch_up(self, group: int, /) -> None:
        self._command(partial(self._read_all, group))

    def divert(self, ticket: executor.Ticket, data: Bytes, /) -> None:
        self._command(partial(self._calls.divert, ticket, data))

    def forget(self, group: int, call: int, /) -> None:
        self._command(partial(self._calls.forget, (group, call)))

    def resume(self, group: int, call: int, instruction: int, step: int, /) -> None:
        command = partial(self._calls.resume, (group, call), instruction, step)
        if not self._command(command):
            # The call has been waiting for its device since `stop`.
            command()

    def last_heard(self, slot: int, /) -> float:
        return self._streams[slot].last_heard if slot in self._streams else 0.0

    def paused(self) -> float:
        return self._paused

    def hang_up(self) -> None:
        self._command(partial(self._calls.abort, None))

    def stop(self) -> None:
        if self._stopped:
            return
        self._stopped = True
        self._timer.cancel()
        self._run_commands(len(self._inbox))
        self._calls.abort(None)
        for stream in self._streams.values():
            stream.close()
        # No task is live any more, so this only empties the queue.
        self._calls.run_reductions()
        while self._events:
            self._tell_next()

    # The streams call the next four methods.

    def accept(self, slot: int, header: Header) -> Transfer | None:
        """It sends no eager message, so it has no use for a refund. Nor does it gather notes."""
        if header.kind in (Frame.HEARTBEAT, Frame.REFUND):
            return None
        if header.kind == Frame.VOTE:
            return self._calls.accept(slot, header._replace(length=0))
        if header.kind not in (Frame.MESSAGE, Frame.ENVELOPE):
            return self._calls.accept(slot, header)
        data = np.empty(header.length, np.uint8)
        return Transfer([data], lambda: self._pass_on(slot, header, data.tobytes()))

    def lost(self, slot: int, error: int) -> None:
        self._tell(executor.Disconnected(slot, error))

    def wanted(self, slot: int) -> None:
        self._tell(executor.Wanted(slot))

    def turn(self) -> None:
        """Do a bounded share of the work, and come back if there is more."""
        try:
            self._run_commands(min(len(self._inbox), _TURN_COMMANDS))
            self._calls.run_reductions()
            for stream in self._streams.values():
                stream.flush(last=self._calls.all_aborted)
        finally:
            if not self._turn_due and self._has_work():
                self._turn_due = True
                self._loop.call_soon(self._take_turn)

    def _read_all(self, group: int) -> None:
        for stream in self._streams.values():
            stream.read_all()
        self._tell(executor.CaughtUp(group))

    def _pass_on(self, slot: int, header: Header, payload: bytes) -> None:
        if header.kind == Frame.MESSAGE:
            self._tell(executor.Arrived(slot, payload))
        else:
            self._tell(executor.Delivered(next(self._serials), header, payload))

    def _has_work(self) -> bool:
        writable = any(stream.can_write() for stream in self._streams.values())
        return writable or bool(self._inbox or self._calls.ready)

    def _launch(self, submission: Submission) -> None:
        if not self._command(partial(self._calls.start, submission)):
            submission.ticket.end(ABORTED)

    def _command(self, command: Callable[[], None]) -> bool:
        """Queue a command from any thread, or return False if it comes too late for `stop`."""
        self._inbox.append(command)
        if self._stopped:
            # If the command has left the inbox, `stop` has taken it.
            with contextlib.suppress(ValueError):
                self._inbox.remove(command)
                return False
        elif not self._turn_due:
            # The loop closes only after `stop`, which has then taken the command.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._wake)
        return True

    def _run_commands(self, count: int) -> None:
        for _ in range(count):
            try:
                command = self._inbox.popleft()
            except IndexError:
                return
            command()

    def _run_inbox(self) -> bool:
        """Run the commands given so far. Return False instead if the executor has stopped."""
        if not self._stopped:
            self._run_commands(len(self._inbox))
        return not self._stopped

    def _wake(self) -> None:
        if self._inbox and not self._turn_due:
            self._take_turn()

    def _take_turn(self) -> None:
        self._turn_due = False
        if not self._stopped:
            self.turn()

    def _beat(self, interval: float) -> None:
        self._timer.cancel()
        self._timer = self._loop.call_later(interval, self._beat, interval)
        if (late := time.monotonic() - self._beat_due) > _PAUSE_SECONDS:
            self._paused += late
        self._beat_due = time.monotonic() + interval
        for stream in self._streams.values():
            quiet = time.monotonic() - stream.last_sent >= interval
            if quiet and stream.attached and not stream.has_output():
                stream.send(Header(Frame.HEARTBEAT))
        self.turn()

    def _tell(self, event: executor.Event) -> None:
        self._events.append(event)
        self._loop.call_soon(self._tell_next)

    def _tell_next(self) -> None:
        if self._events:
            if isinstance(event := self._events.popleft(), executor.Disconnected):
                del self._streams[event.slot]
            self._listener(event)
