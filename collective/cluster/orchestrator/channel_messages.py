"""What the orchestrator hears and says about guests, topics and queues. No value passes through it.

A *participant* is a guest, or a node that has used a topic or a queue. It has a session of its own.
A version of a topic has one *part* for each of its publishers, and mostly just one.
"""

from typing import Annotated

from msgspec import Meta, Struct, structs

from collective.errors import printable
from collective.transport.codec import Message
from collective.transport.listener import Endpoint

MAX_NAME = 255
MAX_PARTS = 1 << 16

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME)]
Number = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]


class Contact(Struct, array_like=True, frozen=True):
    """How to reach a participant, and what to call it. Its `id` lasts as long as it does."""

    id: int
    label: str
    endpoint: Endpoint

    def __post_init__(self) -> None:
        structs.force_setattr(self, "label", printable(self.label, 3 * MAX_NAME))


class Stamp(Struct, array_like=True, frozen=True):
    """It stands for the bytes of one part.

    A *lineage* is a run of parts with one layout from one publisher, which `serial` counts. Only
    within it can one part be sent as its changes from another.
    """

    lineage: int
    serial: int


class Holding(Struct, array_like=True, frozen=True):
    """Part `index` of the `count` that make version `number`.

    Attributes:
        digest: A hash of the whole value's layout, which all of its parts share.
        since: The holder can send the changes from any serial of the lineage from this one on.
        turn: The orchestrator chose the number, and gives the same one to the parts of this turn.
        mesh: A random id that a rank keeps for as long as its mesh lasts, or 0 from anybody else.
    """

    number: Number
    index: Annotated[int, Meta(ge=0)]
    count: Annotated[int, Meta(ge=1, le=MAX_PARTS)]
    digest: int
    stamp: Stamp
    since: int
    turn: int | None = None
    mesh: int = 0

    def __post_init__(self) -> None:
        if self.index >= self.count:
            raise ValueError("a part beyond the last")


class Version(Struct, array_like=True, frozen=True):
    """A version of which every part has a living holder."""

    number: Number
    digest: int
    stamps: Annotated[tuple[Stamp, ...], Meta(min_length=1)]


# A participant says these, and gets no answer.


class Holds(Message, frozen=True):
    """These are all the parts of the topic that the participant has.

    A restarted orchestrator learns only from these which numbers were used. A number without its
    stamps would have it refuse a `Publish` that comes again because its answer was lost.
    """

    topic: Name
    holdings: tuple[Holding, ...]


class Got(Message, frozen=True):
    """The subscriber on the participant's device `seat` has got this version."""

    topic: Name
    seat: int
    name: Name
    number: Number


class Stopped(Message, frozen=True):
    """The participant no longer fetches this part."""

    topic: Name
    stamp: Stamp


class Uses(Message, frozen=True):
    """From now on the participant `gets` from the queue, or else puts into it."""

    queue: Name
    gets: bool


# These are its requests.


class Attach(Message, frozen=True):
    """A session's first request. A `guest` has a name, which must be free. A node has none."""

    job: str
    guest: Name | None
    contact: Contact
    hostname: str
    pid: int
    peer_timeout: Annotated[float, Meta(gt=0)]

    def __post_init__(self) -> None:
        for name in ("job", "hostname"):
            structs.force_setattr(self, name, printable(getattr(self, name), MAX_NAME))


class Beat(Message, frozen=True):
    """Reply at once, which shows that all before it was heard.

    A participant that is silent for its `peer_timeout` counts as lost.
    """


class Publish(Message, frozen=True):
    """Reply with a `Published` attached."""

    topic: Name
    holding: Holding


class Newest(Message, frozen=True):
    """Reply with the newest `Version` attached. If it `waits`, that must be above `after`."""

    topic: Name
    after: int
    waits: bool


class Summon(Message, frozen=True):
    """Send the participant `target` a `CallBack`, and reply whether it is there."""

    target: int
    ticket: int


class Find(Message, frozen=True):
    """Reply with a `Source` attached, or with None if the part has no holder any more.

    Attributes:
        base: The part that the asker has of an earlier version.
        since: As in `Holding`, for the asker once it has the part.
        avoid: The sources that have failed it, the latest last. They are a last resort.
    """

    topic: Name
    stamp: Stamp
    base: Stamp | None
    since: int
    avoid: tuple[int, ...]


class Holders(Message, frozen=True):
    """Reply with a dict attached, of each subscriber's name to the version that it has got."""

    topic: Name


# The orchestrator says these.


class Published(Struct, array_like=True, frozen=True):
    """The part's version has this `number`. `newest` is the newest that is whole.

    Subscribers are fetching the `wanted` versions, or are about to, so their parts should be kept.
    """

    number: Number
    newest: Number | None
    wanted: tuple[Number, ...]


class Source(Struct, array_like=True, frozen=True):
    """Where to fetch a part. Unless it `is_whole` there, the source is fetching it too."""

    contact: Contact
    is_whole: bool


class Getters(Message, frozen=True):
    """A putter hears who the queue's getters are, and again whenever that changes."""

    queue: Name
    contacts: tuple[Contact, ...]


class CallBack(Message, frozen=True):
    """`caller` cannot dial this participant, which should dial that one and quote the ticket."""

    caller: Contact
    ticket: int


class ParticipantStatus(Struct):
    """`query_status` describes the fields. `report` stays encoded, so a bad one spoils no other."""

    id: int
    guest: str | None
    label: str
    hostname: str
    pid: int
    report: bytes | None = None


class TopicStatus(Struct):
    """`query_status` describes the fields."""

    newest: int | None
    subscribers: dict[str, int]


ChannelNews = Holds | Got | Stopped | Uses
ChannelRequest = Attach | Beat | Publish | Newest | Summon | Find | Holders
