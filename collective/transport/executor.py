"""The interface of an executor, which runs all of a node's active calls over its connections.

An executor lives from a node's `connect` to its `close`, across epochs. It knows each peer by a
*slot*, a small number that the node chooses. The node may give a slot to another connection once it
has heard `Disconnected` for it, but not in an epoch whose plans name that slot.

Every call opens with an agreement among its nodes on a digest. Gated instructions wait for it, so a
call on which the nodes differ changes no buffer. A call is known by its group and its id, each
below 2**63, and an id is used once in a group.

A group's id holds its epoch (see `group_id`). A group is *stale*, and counts as aborted, unless it
is of the current epoch or the next. Frames of the next epoch are held until their calls start,
because a peer may begin that epoch first on a connection that was kept.

A call that only sends, and to one peer, is DONE only once its bytes have left this host or lie in
shared memory, so that they outlive this process.

The C core (`compiled.py`) and the Python executor put the same bytes on a TCP connection.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Final, NamedTuple, Protocol

from collective.buffers import Bytes
from collective.latch import Latch
from collective.program import Program
from collective.transport.connection import Connection
from collective.transport.frames import Header

if TYPE_CHECKING:
    from collective._core import Engine

# These are a call's states. In all but the first, nothing touches its buffers any more.
RUNNING: Final = 0
DONE: Final = 1
MISMATCHED: Final = 2
ABORTED: Final = 3
NO_MEMORY: Final = 4
# The C core hands the call to the coordinator, and has not run it.
RETURNED: Final = 5

# What the C core keeps for a group's messages is forgotten under this id, which no call has.
MATCHER_ID: Final = (1 << 63) - 1

# Slots are below MAX_SLOTS. In a table of them, SELF stands for this node.
MAX_SLOTS: Final = 1 << 16
SELF: Final = -1

# Between two envelopes that arrive, there is room for the serials of this many local ones.
SERIAL_GAP: Final = 1 << 40

_HASH_BITS = 55


def group_id(epoch: int, hash: int) -> int:
    """Return the id of a group: the epoch's low 8 bits, above the hash's low 55."""
    return (epoch % 256) << _HASH_BITS | hash % (1 << _HASH_BITS)


def epochs_ahead(group: int, epoch: int) -> int:
    """Return how far the group's epoch is past `epoch`, modulo 256. Above 1, it is stale."""
    return ((group >> _HASH_BITS) - epoch) % 256


def plan_epoch(group: int, epoch: int) -> int:
    """Return the only epoch in which a plan made in `epoch` may run, or -1 if there is none.

    The whole number keeps a plan stale when its group's 8 bits come round again.
    """
    return -1 if epochs_ahead(group, epoch) else epoch


def slot_of(node: int, slots: Sequence[int]) -> int:
    """Return a node's slot. An unknown node gets SELF, which no send or receive may name."""
    return slots[node] if 0 <= node < len(slots) else SELF


class Ballot(NamedTuple):
    """What a call's nodes vote on.

    `nodes` holds node ranks, in the same order on each of them. A `digest` of None makes the call
    end as MISMATCHED on every node, whatever the others say. Nodes with a `balance` also agree only
    if the exclusive or of their balances is 0. An executor that cannot check that votes against.
    """

    group: int
    nodes: tuple[int, ...]
    digest: int | None
    balance: int | None = None

    def place(self, slots: Sequence[int]) -> int:
        """Return this node's index in `nodes`."""
        return self.nodes.index(slots.index(SELF))

    def recipients(self, slots: Sequence[int]) -> list[int]:
        """Return the slot to which this node sends its vote in each round."""
        place, count = self.place(slots), len(self.nodes)
        rounds = range((count - 1).bit_length())
        return [slots[self.nodes[(place + (1 << k)) % count]] for k in rounds]


class Ticket(Protocol):
    """A submitted call, which any thread may use.

    Dropping a ticket neither blocks nor cancels. The call runs on, the executor holds its buffers
    until it has ended, and the listener hears of it as it would have.
    """

    def state(self) -> int: ...

    def wait(self, seconds: float, /) -> int:
        """Block until the call ends or the time is up, and return its state."""

    def watch(self) -> int:
        """Return the state. If that is RUNNING, the listener will hear of the call's end."""

    def delay(self) -> tuple[float, int]:
        """Return how long an ended call waited for other nodes, and the last rank to arrive."""

    def launched(self) -> bool:
        """Return False while other ranks of this node are still to join the call."""

    def nbytes(self) -> int:
        """Return the size of a call that the C core made, as far as it is known, and else 0."""

    def collect(self, call: Any, seconds: float, /) -> bool:
        """Wait for a call that the C core made, and end it if it is DONE. Return whether so."""


class Receipt(Ticket, Protocol):
    """The ticket of a message that the C core sends or receives."""

    def transfer(self) -> int:
        """Return the id of the message's transfer."""

    def envelope(self) -> tuple[int, tuple[bytes, bytes]] | None:
        """Return the serial and the frame that a receive has been matched to."""

    def result(self) -> Any:
        """Return the value of a receive that is DONE."""


class Plan(Protocol):
    """A program made ready to run any number of times in one epoch. Any thread may submit it."""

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


class Finished(NamedTuple):
    """A call has ended that was watched, or that did not end as DONE."""

    group: int
    call: int
    state: int


class Arrived(NamedTuple):
    """The peer has posted a message."""

    slot: int
    data: bytes


class Disconnected(NamedTuple):
    """A connection has ended, with this errno or 0. This comes once for each `connect`.

    The executor has let go of the socket, the mappings and the slot. The calls that need the
    connection stall until they are aborted.
    """

    slot: int
    errno: int


class Reducible(NamedTuple):
    """A delegated reduction can run. Even an aborted call does not end before `resume`."""

    group: int
    call: int
    instruction: int
    step: int


class Wanted(NamedTuple):
    """Something waits to be sent to a reserved slot. This comes once for each reservation."""

    slot: int


class Delivered(NamedTuple):
    """An envelope is for the coordinator. Serials rise in the order of arrival, with gaps."""

    serial: int
    header: Header
    payload: bytes

    @classmethod
    def of(cls, count: int, header: bytes, payload: bytes) -> "Delivered":
        return cls(count * SERIAL_GAP, Header.unpack(header), payload)


class Relayed(NamedTuple):
    """The C core has closed the group's matcher, and has returned all that it held."""

    group: int
    key: int


class CaughtUp(NamedTuple):
    """The listener has heard of all that had come for the group by its `catch_up`."""

    group: int


class Diverted(NamedTuple):
    """A call no longer touches the buffer that it was receiving into."""

    group: int
    call: int


Event = (
    Finished | Arrived | Disconnected | Reducible | Wanted | Delivered | Relayed | CaughtUp
    | Diverted
)  # fmt: skip
# It hears an executor's events on the runtime's loop, in order, and inside no call but `stop`.
Listener = Callable[[Event], None]


class Executor(Protocol):
    """Is made on the runtime's loop and, but for `plan` and `latch`, used only there.

    Commands take effect in the order in which they are given, and so do submissions.
    """

    @property
    def engine(self) -> "Engine | None":
        """The C core's engine, if this executor is that."""

    def begin_epoch(self, epoch: int, heartbeat: float, workers: int, crowded: bool) -> None:
        """Make the earlier epochs' groups and plans stale. Connections stay as they are.

        This comes before any `connect` or `plan` of the epoch. The first may have any number.

        Args:
            heartbeat: No connection stays silent for longer than this many seconds.
            workers: Up to this many more threads share large local reductions.
            crowded: The host has more nodes than cores, so a waiting thread yields at once.
        """

    def reserve(self, slot: int) -> None:
        """Let a free slot stand for a peer that is not connected yet.

        What is sent to it waits, in order, until `connect`. `disconnect` drops that and ends the
        reservation, with no event.
        """

    def connect(self, slot: int, connection: Connection, lower: bool) -> None:
        """Put a connection in a free or reserved slot. `lower` is true at just one of its ends.

        The caller may close `connection.rings` and `connection.arena` on return. The socket is
        borrowed until the slot is `Disconnected`, or until `stop`, after which this does nothing.

        Raises:
            OSError: The connection could not be opened. The slot stays as it was, with no event.
            ValueError: The slot is not free.
        """

    def disconnect(self, slot: int) -> None:
        """End a connection, after writing as much of its queue as it takes without waiting.

        Its zero-copy descriptors are revoked, and `Disconnected` follows, if the slot is open.
        """

    def plan(self, program: Program, ballot: Ballot, slots: Sequence[int]) -> Plan:
        """Prepare a program. `slots[node_rank]` is that node's slot, or SELF for this node.

        A slot need not be open: the calls that need it then stall until they are aborted.
        """

    def latch(self) -> Latch:
        """Return a latch whose waiter, like a ticket's, may do the executor's work meanwhile."""

    def post(self, slot: int, message: bytes, /) -> None:
        """Send a message, or drop it if the slot is neither open nor reserved.

        It follows the votes sent so far, and overtakes queued segments.
        """

    def post_frame(self, slot: int, header: Header, payload: bytes = b"", /) -> None:
        """Send an ENVELOPE or a REFUND, as `post` sends a message."""

    def abort(self, group: int, /) -> None:
        """End the group's calls, later ones too, and from now on drop its frames but envelopes."""

    def catch_up(self, group: int, /) -> None:
        """Read all that has reached this host, close the group's matcher, and tell `CaughtUp`."""

    def divert(self, ticket: Ticket, data: Bytes, /) -> None:
        """Have a call that only receives one message on the CPU go on into `data`, of its size.

        That gets what has come so far. `Diverted` follows, unless the call ends first.
        """

    def forget(self, group: int, call: int, /) -> None:
        """Drop the frames that have come for a call since it mismatched, and those that will."""

    def resume(self, group: int, call: int, instruction: int, step: int, /) -> None:
        """Report that a delegated reduction has run."""

    def last_heard(self, slot: int, /) -> float:
        """Return when a byte last came or, before any, when the slot was connected.

        The clock is `time.monotonic`. The answer means nothing once `Disconnected` has been heard.
        """

    def paused(self) -> float:
        """Return for how many seconds in all the executor could not run, as in a stopped process.

        A pause counts from a moment after it has ended, and short ones do not count.
        """

    def hang_up(self) -> None:
        """Abort every group for good, and end each connection after what is queued for it.

        `Disconnected` follows for each connection when its peer has ended it too.
        """

    def stop(self) -> None:
        """Abort every group, tell the listener what is left to tell, and let go of everything.

        A call submitted afterwards is ABORTED at once, and nobody hears of it.
        """
