"""The messages between a node and the orchestrator. The channel validates each on arrival.

Nodes are named by their ids, which they draw at random. Stored values, reports and rosters travel
as a message's attachment. `stream.py` says how a session outlives its connections.
"""

import enum
from collections.abc import Container
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct, structs

from collective.cluster.orchestrator.channel_messages import (
    CallBack,
    ChannelNews,
    ChannelRequest,
    Getters,
    ParticipantStatus,
    TopicStatus,
)
from collective.config import MAX_DEVICES, MAX_NODES
from collective.errors import printable
from collective.transport.codec import Message
from collective.transport.listener import Endpoint

AgreedOption = Literal["transport", "local_strategy", "global_strategy", "reproducible"]
AGREED_OPTIONS = get_args(AgreedOption)
_MAX_NAME = 255
MAX_ANSWERS = 256
MAX_REPORT = 1 << 20
MAX_QUESTION = 1 << 16

Word = Annotated[str, Meta(max_length=_MAX_NAME, pattern=r"\A[ -~]*\Z")]
Devices = Annotated[tuple[Word, ...], Meta(max_length=MAX_DEVICES)]
RoundTrip = Annotated[float, Meta(ge=0, le=3600)]
NodeRank = Annotated[int, Meta(ge=0, lt=MAX_NODES)]


# From a node.


class Open(Message, frozen=True):
    """A connection's first message. The node has `received` so many messages of this `session`.

    `attempt` rises with each connection, so one that was given up cannot displace its successor.
    """

    node: int
    attempt: int
    session: Word | None
    received: int


class Profile(Message, frozen=True):
    """It opens a node's first session. Its `job` and `hostname` are made safe to print."""

    job: str
    num_nodes: Annotated[int, Meta(ge=1, le=MAX_NODES)]
    node_rank: NodeRank | None
    join: bool
    options: Annotated[dict[AgreedOption, Word | bool], Meta(min_length=len(AGREED_OPTIONS))]
    host: Annotated[str, Meta(max_length=_MAX_NAME)]
    hostname: str
    pid: int
    compiled: bool
    peer_timeout: Annotated[float, Meta(gt=0)] = 30.0

    def __post_init__(self) -> None:
        if not self.join and (self.node_rank or 0) >= self.num_nodes:
            raise ValueError("node_rank is not below num_nodes")
        for name in ("job", "hostname"):
            structs.force_setattr(self, name, printable(getattr(self, name), _MAX_NAME))

    def __str__(self) -> str:
        return f"pid {self.pid} on {self.hostname}"


class Rejoin(Message, frozen=True):
    """It takes the place of `Profile` in any later session. A member attaches its `Roster`.

    Attributes:
        run: The run that the node is in, or waits to join.
        epoch: The node's epoch, if it is in one.
        certain: It has lately read the last session to its end, so no eviction has escaped it.
        ticket: Its open ask, to which the answer is a `Commit` or a `Recall`.
        ready_for: The key of the proposal for which that ask is `Ready`.
        answers: Its epoch's latest answers to `Joiners`, each after its group and count.
    """

    profile: Profile
    run: Word | None = None
    epoch: int | None = None
    certain: bool = False
    ticket: int | None = None
    ready_for: Word | None = None
    answers: Annotated[tuple[tuple[int, int, int], ...], Meta(max_length=MAX_ANSWERS)] = ()


class _Ticketed(Message, frozen=True):
    """A ticket numbers a node's asks, so that both ends can ignore news of an earlier one."""

    ticket: int


class Ask(_Ticketed, frozen=True):
    """The node wants a place in the next epoch, and allows `patience` seconds for connecting.

    If its host `was_cut_off` in this epoch, it gives way to the members that lost it then.
    `round_trip` is the seconds from the node to the orchestrator and back.
    """

    devices: Devices
    min_nodes: int
    patience: Annotated[float, Meta(gt=0)]
    endpoint: Endpoint
    was_cut_off: bool = False
    round_trip: RoundTrip = 0.0


class Ready(_Ticketed, frozen=True):
    """The node is connected to its neighbours in the proposal."""


class Failed(_Ticketed, frozen=True):
    """The node could not connect to `peers`. It is `misconfigured` if its own setup is why.

    Its own id among them says that it has met a limit of its host, and the text then names that.
    """

    peers: dict[int, str]
    misconfigured: bool


class Withdraw(_Ticketed, frozen=True):
    """The node no longer asks."""


class Suspect(Message, frozen=True):
    """The node has lost another one of its epoch.

    Attributes:
        unreachable: The accused went silent, so the two cannot both be in the next epoch. Otherwise
            it was only at fault in a call.
        refused: Their connection ended and a dial was refused, so the accused looks dead. That
            overrides `unreachable`, and is void once the accused answers the orchestrator.
        closed: That connection was closed by the accused's kernel, which no packet filter does.
    """

    epoch: int
    accused: int
    unreachable: bool
    refused: bool = False
    closed: bool = False


class Departed(Message, frozen=True):
    """This member has closed, which it may have been unable to say itself."""

    member: int


class _Keyed(Message, frozen=True):
    key: str


class Set(_Keyed, frozen=True):
    """Store the attachment under the key."""


class Get(_Keyed, frozen=True):
    """Reply with the key's value attached, once it has one."""


class Delete(_Keyed, frozen=True):
    """Remove the key, and reply whether it was set."""


class Add(_Keyed, frozen=True):
    """Add to the key's integer, and reply with the sum."""

    amount: int


class Check(Message, frozen=True):
    """Reply whether all of the keys are set."""

    keys: tuple[str, ...]


class Wait(Message, frozen=True):
    """Reply once each of the keys has been set."""

    keys: tuple[str, ...]


class Joiners(Message, frozen=True):
    """Reply how many joiners waited when the group first put its `count`-th such question."""

    epoch: int
    group: int
    count: int


class Leave(Message, frozen=True):
    """Forget this node, and then reply."""


class Status(Message, frozen=True):
    """Reply with each job's `JobStatus` attached, or after a `Profile` with that job's alone.

    The call's attachment is a question, which every member gets unread.
    """


class Awaited(Message, frozen=True):
    """Reply with an `Absent` attached, which says whom this node's ask waits for."""


StoreRequest = Set | Get | Delete | Add | Check | Wait
MemberRequest = StoreRequest | Joiners
Request = MemberRequest | Leave | Status | Awaited | ChannelRequest


class _Numbered(Message, frozen=True):
    """A node numbers its calls, since they may be answered in any order."""

    number: int


class Call(_Numbered, frozen=True):
    """A request, which the orchestrator answers with a `Reply` or a `Refusal`."""

    request: Request


class Cancel(_Numbered, frozen=True):
    """The node no longer waits for this call."""


# In both directions.


class Ping(Message, frozen=True):
    """It asks for an `Ack`: after many bytes, and whenever a node waits in silence."""


class Ack(Message, frozen=True):
    """The sender has received so many messages of the session."""

    received: int


class Report(_Numbered, frozen=True):
    """It goes to a node with a question attached, and comes back with the node's report."""


# From the orchestrator.


class Waitlisted(Message, frozen=True):
    """The joiner now waits for this run of the job."""

    run: Word


class Member(Struct, array_like=True, frozen=True):
    """A node of an epoch.

    `id` is stable across epochs. `host` is equal exactly for nodes that share a kernel and a
    network namespace. `compiled` says that the node has the C core. `round_trip` is its `Ask`'s.
    """

    id: int
    host: str
    hostname: str
    pid: int
    devices: Devices
    compiled: bool
    round_trip: RoundTrip = 0.0

    def __post_init__(self) -> None:
        structs.force_setattr(self, "hostname", printable(self.hostname, _MAX_NAME))


class Roster(Message, frozen=True):
    """An epoch's nodes in the order of their node ranks. `key` is unique to this proposal.

    `run` is the key of the run's first epoch, and sorts after that of any earlier run. A run that
    was `restored` has outlived an orchestrator, and lost its store's keys.
    """

    epoch: int
    key: str
    patience: float
    members: tuple[Member, ...]
    endpoints: tuple[Endpoint, ...]
    # This is None unless the orchestrator lives in one of these nodes' processes.
    orchestrator_rank: NodeRank | None
    run: Word = ""
    restored: bool = False

    def __post_init__(self) -> None:
        if not (self.orchestrator_rank or 0) < len(self.members) == len(self.endpoints):
            raise ValueError("a malformed roster")

    def ranks(self, ids: Container[int]) -> list[int]:
        """Return the ranks of the members with these ids."""
        owners = (member.id for member in self.members for _ in member.devices)
        return [rank for rank, owner in enumerate(owners) if owner in ids]


class Propose(_Ticketed, frozen=True):
    """Connect to the neighbours in the attached `Roster`, which is encoded once for them all."""

    node_rank: NodeRank


class Commit(_Ticketed, frozen=True):
    """The proposed epoch has begun."""


class Recall(_Ticketed, frozen=True):
    """The ask is void, and the node should ask again."""


class Delay(enum.Enum):
    """What keeps a node from its next epoch. Each value is the wording for a time-out's message."""

    NOT_ARRIVED = "had not arrived"
    NOT_CONNECTED = "had not connected to the other nodes"
    NOT_REFORMING = "had not called reform()"
    EARLIER_RUN = "still ran an earlier job of this name (see join=True)"
    JOB_NOT_STARTED = "the job did not start"
    JOB_NOT_REFORMING = "the job did not call reform()"
    TOO_FEW = "too few nodes were left or had joined for min_nodes={min_nodes}"


class Absent(Message, frozen=True):
    """Whom a node waits for: node ranks at start-up, and later ids.

    An orchestrator that closes sends it to the nodes that wait to start, since they outlive it.
    """

    nodes: tuple[int, ...]
    delay: Delay
    min_nodes: int = 1

    def __str__(self) -> str:
        return self.delay.value.format(min_nodes=self.min_nodes)


class Withdrawn(_Ticketed, frozen=True):
    """The answer to `Withdraw`. No commit of this ask can follow it."""

    absent: Absent


class Cause(enum.Enum):
    """Why a node is dismissed."""

    CONFIG = enum.auto()
    LOST = enum.auto()
    EVICTED = enum.auto()


class Dismiss(Message, frozen=True):
    """The node is refused or evicted, and already forgotten. `node_ranks` are those at fault."""

    cause: Cause
    reason: str
    node_ranks: tuple[int, ...] = ()


class Welcome(Message, frozen=True):
    """The answer to `Open`. Unless `session` is the one asked for, it is new and has no job.

    `incarnation` differs after a restart. An `embedded` orchestrator lives in some node's process.
    `dismissal` is what the node was told in a session that is over.
    """

    incarnation: Word
    embedded: bool
    session: Word
    received: int
    dismissal: Dismiss | None = None


class Reply(_Numbered, frozen=True):
    """The call has succeeded."""

    value: int | bool | None = None


class Refusal(_Numbered, frozen=True):
    """The call was a misuse, and changed nothing."""

    reason: str


class Forgotten(_Numbered, frozen=True):
    """The call has changed nothing, as its answer depends on a key that a restart may have lost."""

    key: str


class NodeStatus(Struct):
    """`query_status` describes the fields. `report` stays encoded, so a bad one spoils no other."""

    id: int
    node_rank: int | None
    ranks: list[int] | None
    hostname: str
    pid: int
    devices: Devices
    compiled: bool
    waiting: bool
    report: bytes | None = None


class JobStatus(Struct):
    """`query_status` describes the fields."""

    phase: Literal["starting", "running", "reforming", "guests only"]
    epoch: int | None
    num_nodes: int
    members: list[NodeStatus]
    missing: list[int]
    joiners: list[NodeStatus]
    next_run: list[NodeStatus]
    participants: list[ParticipantStatus] = []
    topics: dict[str, TopicStatus] = {}
    queues: dict[str, list[int]] = {}


Decision = Propose | Commit | Recall | Withdrawn
_Either = Ping | Ack | Report
_Answer = Reply | Refusal | Forgotten
_Forming = Ask | Ready | Failed | Withdraw
_OfMembership = Profile | Rejoin | _Forming | Suspect | Departed
_ForChannels = Getters | CallBack
ToNode = _Either | Welcome | Waitlisted | Decision | Absent | Dismiss | _Answer | _ForChannels
ToOrchestrator = _Either | Open | _OfMembership | Call | Cancel | ChannelNews
