"""The executor in the C core, joined to the runtime's loop."""

import asyncio
import mmap
from array import array
from collections import deque
from collections.abc import Mapping

from collective import _core
from collective.program import Program
from collective.transport.connection import Connection
from collective.transport.executor import Agreement, Listener, Plan

_FINISHED, _MESSAGE, _LOST, _REDUCE = range(4)


class CompiledExecutor:
    def __init__(
        self,
        node_rank: int,
        connections: Mapping[int, Connection],
        listener: Listener,
        heartbeat: float,
        *,
        arena: mmap.mmap | None = None,
        workers: int = 0,
        crowded: bool = False,
    ) -> None:
        """No connection stays silent for longer than `heartbeat` seconds.

        Up to `workers` more threads share large local reductions. On a `crowded` host, one with
        more nodes than cores, a waiting thread gives its core away at once.
        """
        ends = [
            (
                peer,
                connection.socket.fileno(),
                _or_none(connection.rings),
                _or_none(connection.arena),
            )
            for peer, connection in connections.items()
        ]
        engine = _core.Engine(
            len(connections) + 1, node_rank, ends, arena, heartbeat, workers, crowded
        )
        self._engine = engine
        self._node_rank = node_rank
        self._listener = listener
        self._events: deque[tuple[int, int, int, int, int, bytes]] = deque()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(engine.fileno(), self._tell)
        self.latch = engine.latch
        self.post = engine.post
        self.abort = engine.abort
        self.forget = engine.forget
        self.last_heard = engine.last_heard
        self.hang_up = engine.hang_up

    def plan(self, program: Program, agreement: Agreement) -> Plan:
        return self._engine.plan(_encode(program, agreement, self._node_rank))

    def resume(self, group: int, call: int, instruction: int, step: int, /) -> None:
        self._engine.resume(group, call, instruction, step)
        if self._engine.fileno() < 0:  # a stopped engine has no bell
            self._loop.call_soon(self._tell)

    def stop(self) -> None:
        if self._engine.fileno() >= 0:
            self._loop.remove_reader(self._engine.fileno())
            self._engine.stop()
            self._tell()

    def _tell(self) -> None:
        """The queue keeps the order, and the later events, if the listener stops us or raises."""
        listener, events = self._listener, self._events
        events.extend(self._engine.events())
        try:
            while events:
                kind, number, detail, group, call, data = events.popleft()
                if kind == _FINISHED:
                    listener.finished(group, call, detail)
                elif kind == _MESSAGE:
                    listener.message(number, data)
                elif kind == _LOST:
                    listener.lost(number, detail)
                else:
                    listener.reduce(group, call, number, detail)
        finally:
            if events:
                self._loop.call_soon(self._tell)


def _or_none(descriptor: int | None) -> int:
    return -1 if descriptor is None else descriptor


def _encode(program: Program, agreement: Agreement, node_rank: int) -> "array[int]":
    """The words that `core/plan.c` reads."""
    places = [
        place
        for instruction in program.instructions
        for place in instruction.sources + instruction.targets
    ]
    buffers = max([2] + [place.buffer + 1 for place in places])
    # With several clients, arithmetic rather than the connections bounds a large call.
    parallel = buffers > 2 and program.steps > 1 and not program.delegated
    recipients = agreement.recipients(node_rank)
    words = [agreement.group, agreement.digest or 0, agreement.digest is None]
    words += [len(recipients), *recipients, program.delegated, parallel, program.steps]
    words += [program.window, program.scratch_offsets[-1], buffers, len(program.instructions)]
    for instruction, scratch_offset in zip(
        program.instructions, program.scratch_offsets, strict=False
    ):
        words += [
            instruction.kind,
            instruction.count,
            instruction.segment,
            instruction.gated,
            instruction.peer,
            instruction.tag,
        ]
        words += [instruction.op, instruction.accumulator, instruction.divisor, scratch_offset]
        for side in (instruction.sources, instruction.targets):
            words.append(len(side))
            for place in side:
                words += place
        words += [len(instruction.after), *instruction.after]
    return array("q", words)
