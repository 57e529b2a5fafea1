"""The executor in the C core, joined to the runtime's loop."""

import asyncio
import logging
import os
from array import array
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

from collective import _core
from collective.buffers import Bytes
from collective.limits import limit_met
from collective.program import Program
from collective.transport import executor
from collective.transport.bundle import Bundle
from collective.transport.connection import Connection
from collective.transport.executor import Ballot, Listener, Plan, plan_epoch, slot_of
from collective.transport.frames import Header

log = logging.getLogger("collective.transport")

# These are the codes of `core/engine.h`.
_FINISHED, _MESSAGE, _LOST, _REDUCE, _WANTED, _ENVELOPE, _RELAYED, _UNMAPPED = range(8)
_CAUGHT_UP, _DIVERTED, _STARVED = range(8, 11)
_BEGIN_EPOCH, _ABORT, _FORGET, _RESUME, _DISCONNECT, _HANG_UP, _RESERVE, _CATCH_UP = range(8)


class CompiledExecutor:
    """The `Executor` that runs on a thread of its own, or on a waiting caller's, without the GIL.

    Peers on this host read segments that lie in `arena` in place.
    """

    def __init__(self, listener: Listener, arena: _core.Arena | None = None) -> None:
        self._engine = engine = _core.Engine(arena)
        self._listener = listener
        self._epoch = 0
        self._has_warned = False
        self._events: deque[tuple[int, int, int, int, int, tuple[bytes, bytes]]] = deque()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(engine.fileno(), self._tell)
        self.latch = engine.latch
        self.last_heard, self.paused = engine.last_heard, engine.paused
        self.abort = partial(engine.command, _ABORT)
        self.catch_up = partial(engine.command, _CATCH_UP)
        self.forget = partial(engine.command, _FORGET)
        self.hang_up = partial(engine.command, _HANG_UP)

    @property
    def engine(self) -> _core.Engine:
        return self._engine

    def begin_epoch(self, epoch: int, heartbeat: float, workers: int, crowded: bool) -> None:
        self._engine.command(_BEGIN_EPOCH, 0, epoch, workers, crowded, heartbeat)
        self._epoch = epoch

    def connect(self, slot: int, connection: Connection, lower: bool) -> None:
        rings, arena = (-1 if fd is None else fd for fd in (connection.rings, connection.arena))
        connection.free_room()
        sock = connection.socket
        bundle = sock.hand_over() if isinstance(sock, Bundle) else None
        self._engine.connect(slot, sock.fileno(), bundle, rings, arena, lower)

    def reserve(self, slot: int) -> None:
        self._engine.command(_RESERVE, 0, 0, slot)

    def disconnect(self, slot: int) -> None:
        self._engine.command(_DISCONNECT, 0, 0, slot)

    def plan(self, program: Program, ballot: Ballot, slots: Sequence[int]) -> Plan:
        return self._engine.plan(_encode(program, ballot, slots, self._epoch))

    def post(self, slot: int, message: bytes, /) -> None:
        self.post_frame(slot, Header.of_message(message), message)

    def post_frame(self, slot: int, header: Header, payload: bytes = b"", /) -> None:
        self._engine.post(slot, header.pack(), payload)

    def divert(self, ticket: Any, data: Bytes, /) -> None:
        ticket.divert(data)

    def resume(self, group: int, call: int, instruction: int, step: int, /) -> None:
        self._engine.command(_RESUME, group, call, instruction, step)
        # A stopped engine has no descriptor with which to wake the loop.
        if self._engine.fileno() < 0:
            self._loop.call_soon(self._tell)

    def stop(self) -> None:
        if self._engine.fileno() >= 0:
            self._loop.remove_reader(self._engine.fileno())
            self._engine.stop()
            self._tell()

    def _tell(self) -> None:
        """Pass on the events. The queue keeps the rest in order if the listener stops or raises."""
        listener, events = self._listener, self._events
        events.extend(self._engine.events())
        try:
            while events:
                kind, number, detail, group, call, frame = events.popleft()
                if kind == _FINISHED:
                    listener(executor.Finished(group, call, detail))
                elif kind == _MESSAGE:
                    listener(executor.Arrived(number, frame[1]))
                elif kind == _ENVELOPE:
                    listener(executor.Delivered.of(call, *frame))
                elif kind == _RELAYED:
                    listener(executor.Relayed(group, call))
                elif kind == _LOST:
                    listener(executor.Disconnected(number, detail))
                elif kind == _WANTED:
                    listener(executor.Wanted(number))
                elif kind == _CAUGHT_UP:
                    listener(executor.CaughtUp(group))
                elif kind == _DIVERTED:
                    listener(executor.Diverted(group, call))
                elif kind == _STARVED:
                    error = MemoryError("no memory for a peer's frame")
                    self._loop.call_exception_handler({"message": str(error), "exception": error})
                elif kind == _UNMAPPED:
                    self._warn_of_copies(OSError(detail, os.strerror(detail)))
                else:
                    listener(executor.Reducible(group, call, number, detail))
        finally:
            if events:
                self._loop.call_soon(self._tell)

    def _warn_of_copies(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("peers' client.empty() arrays will be copied, as %s", limit_met(error))


def _encode(program: Program, ballot: Ballot, slots: Sequence[int], epoch: int) -> bytes:
    """Return the words that `core/plan.c` reads."""
    places = [place for each in program.instructions for place in each.sources + each.targets]
    buffers = max([2] + [place.buffer + 1 for place in places])
    # With several clients, arithmetic rather than the connections bounds a large call.
    parallel = buffers > 2 and program.steps > 1 and not program.delegated
    group, nodes, digest, balance = ballot
    recipients = ballot.recipients(slots)
    words = [plan_epoch(group, epoch), group, digest or 0, digest is None]
    words += [len(recipients), *recipients, program.delegated, parallel, program.steps]
    words += [program.window, program.scratch_offsets[-1], buffers, len(program.instructions)]
    for each, scratch_offset in zip(program.instructions, program.scratch_offsets, strict=False):
        words += [each.kind, each.count, each.segment, each.gated, slot_of(each.peer, slots)]
        words += [each.tag, each.op, each.accumulator, each.divisor, scratch_offset]
        for side in (each.sources, each.targets):
            words.append(len(side))
            for place in side:
                words += place
        words += [len(each.after), *each.after]
    if balance is not None:
        words += [len(nodes), ballot.place(slots), balance]
    return array("q", words).tobytes()
