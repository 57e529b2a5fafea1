"""The C core. `transport/executor.py` says what the engine's methods mean."""

from collections.abc import Sequence
from typing import Any

from collective.latch import Latch
from collective.transport.executor import Plan

class Engine:
    def __init__(self, arena: Any, /) -> None: ...
    def plan(self, words: bytes, /) -> Plan: ...
    def latch(self) -> Latch: ...
    def connect(self, slot: int, socket: int, rings: int, arena: int, lower: bool, /) -> None: ...
    def post(self, slot: int, message: bytes, /) -> None: ...
    def command(self, kind: int, /, *fields: float) -> None:
        """The fields are those of `Command` in `core/engine.h`, in its table's order, or 0."""

    def last_heard(self, slot: int, /) -> float: ...
    def stop(self) -> None: ...
    def fileno(self) -> int: ...
    def events(self) -> list[tuple[int, int, int, int, int, bytes]]: ...

def address(array: Any, /) -> int:
    """Return where an array's first element lies."""

def instruction_sets() -> list[str]:
    """Return the instruction sets that this CPU offers the kernels, best first."""

def select_instruction_set(name: str, /) -> None:
    """Make the whole process use the named instruction set."""

def reduce(
    op: int,
    accumulator: int,
    count: int,
    sources: Sequence[tuple[int, Sequence[Any], float]],
    format: int,
    targets: Sequence[Sequence[Any]],
    divisor: float,
    /,
) -> None:
    """Do what `collective.numpy_kernels.reduce` does, with the same bits."""
