"""The C core. `transport/executor.py` says what the engine's methods mean."""

from collections.abc import Sequence
from typing import Any

from collective.latch import Latch
from collective.transport.executor import Plan

class Arena:
    def __init__(self, descriptor: int, most_bytes: int, commits: bool, /) -> None:
        """Borrow an empty file. If it `commits`, an array gets its pages when it is made."""

    def allocate(self, nbytes: int, /) -> Any:
        """Return a buffer that is freed when it is collected, or None once closed or forked."""

    def close(self) -> None: ...

class Bundle:
    """`core/bundle.h` says what it is. Its methods raise OSError as a socket's do."""

    def __init__(self, socket: int, /) -> None: ...
    def encrypt(
        self, cipher: object, key: bytes, dials: bool, records: int, seconds: float, /
    ) -> None:
        """Begin TLS, whose sending key is renewed after so many records or seconds."""

    def shake_hands(self) -> bool:
        """Return whether the TLS handshake is over. If not, call again when more has come."""

    def join(self, other: Bundle, /) -> None: ...
    def read(self, parts: list[Any], /) -> int: ...
    def write(self, parts: list[Any], /) -> int: ...
    def flush(self) -> bool:
        """Return whether a backlog is left that can still be sent."""

    def unsent(self) -> int: ...

class Engine:
    def __init__(self, arena: Arena | None, /) -> None: ...
    def plan(self, words: bytes, /) -> Plan: ...
    def latch(self) -> Latch: ...
    def meeting(self, local_ranks: int, ranks: int, /) -> Meeting: ...
    def matcher(
        self,
        epoch: int,
        group: int,
        rank: int,
        slots: list[int],
        first_transfer: int,
        credit: int,
        eager_bytes: int,
        segment: int,
        window: int,
        /,
    ) -> Matcher:
        """Return a closed matcher. `slots` has each rank's."""

    def connect(
        self, slot: int, socket: int, bundle: Bundle | None, rings: int, arena: int, lower: bool, /
    ) -> None: ...
    def post(self, slot: int, header: bytes, payload: bytes, /) -> None: ...
    def command(self, kind: int, /, *fields: float) -> None:
        """The fields are those of `Command` in `core/engine.h`, in its table's order, or 0."""

    def last_heard(self, slot: int, /) -> float: ...
    def stand_by(self, seconds: float, /) -> None:
        """Have its thread leave the work to a caller that will wait by then. 0 takes that back."""

    def paused(self) -> float: ...
    def stop(self) -> None: ...
    def fileno(self) -> int: ...
    def events(self) -> list[tuple[int, int, int, int, int, tuple[bytes, bytes]]]: ...

class Meeting:
    """Every collective of a node's ranks in a group either joins here, or is declined."""

    def join(self, call: Any, plan: Plan, index: int, buffers: list[list[Any]], /) -> bool:
        """Give the call its ticket and make it LAUNCHED, or else return False."""

    def decline(self, call: int, /) -> None:
        """A rank takes this call to the coordinator, so the others' are RETURNED."""

    def close(self) -> None:
        """Return all calls that lack a rank, and take no more."""

class Matcher:
    """Each method returns False once the engine has stopped."""

    def open(self, returned: int, /) -> bool:
        """Open it, unless it has returned more than this many things by then."""

    def close(self) -> bool: ...
    def relay(self, key: int, /) -> bool:
        """Close it, and then have the listener hear `Relayed`."""

class Submitter:
    def __init__(
        self,
        queue: Any,
        recipes: dict[bytes, Any],
        meeting: Meeting,
        matcher: Matcher | None,
        index: int,
        note_bytes: int,
        /,
    ) -> None: ...
    def submit(self, kind: type, args: tuple[Any, ...], /, *options: Any) -> Any:
        """Do what `CallQueue.submit` does."""

    def keys(self, kind: type, args: tuple[Any, ...], /) -> tuple[bytes | None, bytes | None]:
        """Return the keys of the recipes for exactly such a call, and for its size class."""

def configure(hooks: dict[str, Any], /) -> None:
    """Give the core the classes and functions that `core/py.h` lists as its hooks."""

def address(array: Any, /) -> int:
    """Return where an array's first element lies."""

def instruction_sets() -> list[str]:
    """Return the instruction sets that this CPU offers the kernels, best first."""

def select_instruction_set(name: str, /) -> None:
    """Make the whole process use the named instruction set."""

# These four do what their namesakes in `collective.channels.numpy_changes` do.
def find_changes(old: Any, new: Any, width: int, /) -> bytes | None: ...
def merge_changes(all_gaps: tuple[bytes, ...], count: int, /) -> bytes: ...
def gather_changes(new: Any, gaps: bytes, width: int, /) -> bytes: ...
def apply_changes(new: Any, old: Any, gaps: bytes, values: Any, width: int, /) -> None: ...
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
