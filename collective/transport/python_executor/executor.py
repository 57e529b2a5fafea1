"""The twin's face: it takes commands from any thread, and works in short turns of the loop."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from collective.latch import Latch, SleepingLatch
from collective.program import Program
from collective.transport.connection import Connection
from collective.transport.executor import ABORTED, Agreement, Listener, Plan
from collective.transport.python_executor.calls import Calls
from collective.transport.python_executor.frames import MAX_MESSAGE_BYTES, Frame, Header
from collective.transport.python_executor.link import Link, Transfer
from collective.transport.python_executor.plan import PythonPlan, Submission

_TURN_COMMANDS = 128


class PythonExecutor:
    def __init__(
        self,
        node_rank: int,
        connections: Mapping[int, Connection],
        listener: Listener,
        heartbeat: float,
    ) -> None:
        """No connection stays silent for longer than `heartbeat` seconds, as long as the loop
        runs."""
        if any(connection.rings is not None for connection in connections.values()):
            raise ValueError("shared-memory connections need the C core")
        self._node_rank = node_rank
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._events: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()  # guards the next three
        self._inbox: deque[Callable[[], None]] = deque()
        self._turn_due = False
        self._stopped = False
        self._links = {
            peer: Link(peer, connection.socket, self) for peer, connection in connections.items()
        }
        self._calls = Calls(self._links, listener, self._tell)
        self._pulse = min(heartbeat / 3, 3600)
        self._timer = self._loop.call_later(self._pulse, self._beat)

    def plan(self, program: Program, agreement: Agreement) -> Plan:
        return PythonPlan(program, agreement, self._node_rank, len(self._links) + 1, self._launch)

    def latch(self) -> Latch:
        return SleepingLatch()

    def post(self, peer: int, message: bytes, /) -> None:
        if not 0 <= peer <= len(self._links) or not 0 < len(message) <= MAX_MESSAGE_BYTES:
            raise ValueError(f"cannot send {len(message)} bytes to node {peer}")
        if link := self._links.get(peer):
            self._command(partial(link.send, Header(Frame.MESSAGE, length=len(message)), message))

    def abort(self, group: int, /) -> None:
        self._command(partial(self._calls.abort, group))

    def forget(self, group: int, call: int, /) -> None:
        self._command(partial(self._calls.forget, (group, call)))

    def resume(self, group: int, call: int, instruction: int, step: int, /) -> None:
        command = partial(self._calls.resume, (group, call), instruction, step)
        if not self._command(command):
            command()  # the call has been waiting for its device since `stop`

    def last_heard(self, peer: int, /) -> float:
        return self._links[peer].last_heard

    def hang_up(self) -> None:
        self._command(self._hang_up)

    def stop(self) -> None:
        with self._lock:
            if self._stopped:
                return
            self._stopped = True
        self._timer.cancel()
        while self._inbox:
            self._inbox.popleft()()
        self._hang_up()
        for link in self._links.values():
            link.flush()
            link.lose(0)
        self._calls.run_reductions()  # none is live: this empties the queue
        while self._events:
            self._tell_next()

    # The links call the next three.

    def accept(self, peer: int, header: Header) -> Transfer | None:
        if header.kind == Frame.HEARTBEAT:
            return None
        if header.kind != Frame.MESSAGE:
            return self._calls.accept(peer, header)
        data = np.empty(header.length, np.uint8)
        return Transfer(
            [data], lambda: self._tell(partial(self._listener.message, peer, data.tobytes()))
        )

    def lost(self, peer: int, error: int) -> None:
        self._tell(partial(self._listener.lost, peer, error))

    def turn(self) -> None:
        """Do a bounded share of the work, and come back if there is more."""
        more = True
        try:
            for _ in range(min(len(self._inbox), _TURN_COMMANDS)):
                self._inbox.popleft()()
            self._calls.run_reductions()
            for link in self._links.values():
                link.flush()
            more = self._has_work()
        finally:
            if more:
                with self._lock:
                    self._ask_for_turn()

    def _has_work(self) -> bool:
        writable = any(link.can_write() for link in self._links.values())
        return writable or bool(self._inbox) or self._calls.has_reductions()

    def _launch(self, submission: Submission) -> None:
        if not self._command(partial(self._calls.start, submission)):
            submission.ticket.end(ABORTED)

    def _command(self, command: Callable[[], None]) -> bool:
        """Returns False, and drops the command, once the executor has stopped."""
        with self._lock:
            if not self._stopped:
                self._ask_for_turn()
                self._inbox.append(command)
            return not self._stopped

    def _ask_for_turn(self) -> None:
        if not self._turn_due:
            self._loop.call_soon_threadsafe(self._take_turn)
            self._turn_due = True

    def _take_turn(self) -> None:
        with self._lock:
            self._turn_due = False
        if not self._stopped:
            self.turn()

    def _hang_up(self) -> None:
        self._calls.abort(None)
        for link in self._links.values():
            link.closing = True

    def _beat(self) -> None:
        self._timer = self._loop.call_later(self._pulse, self._beat)
        for link in self._links.values():
            if time.monotonic() - link.last_sent >= self._pulse and not link.has_output():
                link.send(Header(Frame.HEARTBEAT))
        self.turn()

    def _tell(self, event: Callable[[], None]) -> None:
        self._events.append(event)
        self._loop.call_soon(self._tell_next)

    def _tell_next(self) -> None:
        if self._events:
            self._events.popleft()()
