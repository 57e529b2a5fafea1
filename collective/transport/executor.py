"""What an executor does: it runs programs over a node's connections, all active calls interleaved.

Every call opens with an agreement among its nodes on a digest. Gated instructions wait for it, so a
call on which the nodes differ changes no buffer. A call is known by its group and its id, each
below 2**63; an id is used once in a group.

The C core (`compiled.py`) and its twin (`twin/`) put the same bytes on a TCP connection.
"""

from typing import Any, Final, NamedTuple, Protocol

from collective.latch import Latch
from collective.program import Program

# A call's states. In all but the first, nothing touches its buffers any more.
RUNNING: Final = 0
DONE: Final = 1
MISMATCHED: Final = 2  # some node's digest differed, or it mismatched outright
ABORTED: Final = 3
NO_MEMORY: Final = 4


class Agreement(NamedTuple):
    group: int
    nodes: tuple[int, ...]  # in the same order on each of them
    digest: int | None  # None: mismatch, whatever the others say

    def recipients(self, node: int) -> list[int]:
        """Where `node` sends its vote in each round."""
        place, count = self.nodes.index(node), len(self.nodes)
        return [self.nodes[(place + (1 << k)) % count] for k in range((count - 1).bit_length())]


class Ticket(Protocol):
    """A submitted call. Any thread may use it. It holds the call's buffers."""

    def state(self) -> int: ...

    def wait(self, seconds: float, /) -> int:
        """Block until the call ends or the time is up, and return its state."""

    def watch(self) -> int:
        """Return the state. If that is RUNNING, the listener will hear of the call's end."""

    def delay(self) -> tuple[float, int]:
        """Of an ended call: how long it waited for other nodes, and the last rank to arrive."""


class Plan(Protocol):
    """A program made ready to run any number of times. Any thread may submit it."""

    def submit(
        self,
        call: int,
        buffers: list[list[Any]],
        weights: tuple[float, ...],
        divisor: float,
        scratch: Any,
        latest: int,
        /,
    ) -> Ticket:
        """Start a call. `latest` is the rank that arrived last on this node.

        A delegated program takes `scratch`, and its `buffers` are not looked at.
        """

    def submit_pair(
        self, call: int, source: Any, target: Any, divisor: float, latest: int, /
    ) -> Ticket | None:
        """`submit` for two buffers of one array each, which it checks.

        It starts nothing and returns None unless both are dense and long enough, the target is
        writable, and they are either the same memory or apart.
        """


class Listener(Protocol):
    """Hears from an executor: on the runtime's loop, in order, and never inside a call to it."""

    def finished(self, group: int, call: int, state: int) -> None:
        """A call has ended that was watched, or that did not end as DONE."""

    def message(self, peer: int, data: bytes) -> None: ...

    def lost(self, peer: int, error: int) -> None:
        """A connection has ended, with this errno or 0. The calls that need it stall until
        aborted."""

    def reduce(self, group: int, call: int, instruction: int, step: int) -> None:
        """A delegated reduction can run. Its call does not end, even if aborted, before
        `resume`."""


class Executor(Protocol):
    """Made on the runtime's loop, and but for `plan` and `latch` used only there.

    It borrows the connections. What it is told takes effect in the order of telling, submissions
    too.
    """

    def plan(self, program: Program, agreement: Agreement) -> Plan: ...

    def latch(self) -> Latch:
        """One whose waiter, like a ticket's, may do the executor's work meanwhile."""

    def post(self, peer: int, message: bytes, /) -> None:
        """Send a message. It follows the votes sent so far, and overtakes queued segments."""

    def abort(self, group: int, /) -> None:
        """End the group's calls, later ones too, and drop its frames from now on."""

    def forget(self, group: int, call: int, /) -> None:
        """Drop the frames that came for a call after it had mismatched."""

    def resume(self, group: int, call: int, instruction: int, step: int, /) -> None: ...

    def last_heard(self, peer: int, /) -> float:
        """When a byte last came from the peer, by `time.monotonic`."""

    def hang_up(self) -> None:
        """Abort every group, and end each connection after what is queued. `lost` follows for
        each."""

    def stop(self) -> None:
        """Abort every group, tell the listener what is left to tell, and let go of everything.

        A call submitted afterwards is ABORTED at once, and nobody hears of it.
        """
