"""What participants say to one another. A connection has an end that asks, and one that serves."""

from typing import Annotated

from msgspec import Meta

from collective.channels.memory import Location
from collective.cluster.orchestrator.channel_messages import Name, Stamp
from collective.transport.codec import Message

_Count = Annotated[int, Meta(ge=0)]
_Seconds = Annotated[float, Meta(gt=0)]


class Answer(Message, frozen=True):
    """The dialler is answering a `CallBack`, so it is the end that serves."""

    ticket: int


class Beat(Message, frozen=True):
    """The end that serves has nothing to say yet, and is not stalled."""


# A part of a topic is fetched. The connection can then be used again.


class Pull(Message, frozen=True):
    """Send this part, from the chunk `start` on, and a `Beat` whenever `beat` seconds pass.

    Attributes:
        base: The asker has the part with this serial in the same lineage.
        manifest: It has a manifest with this checksum, which need not be sent.
        may_share: It is on the same host, and would rather be told where the part lies.
    """

    topic: Name
    stamp: Stamp
    start: _Count
    base: int | None
    manifest: int | None
    may_share: bool
    beat: _Seconds


class Missing(Message, frozen=True):
    """The source has no such part, or has given up fetching it."""


class Heading(Message, frozen=True):
    """The payload is the manifest with this checksum. Without a `location`, chunks follow."""

    checksum: int
    location: Location | None


class Chunk(Message, frozen=True):
    """The payload is the next chunk, whose bytes have this checksum.

    With a `width`, it is instead so many bytes of `gaps`, and then the elements that they name.
    """

    checksum: int
    width: _Count | None = None
    gaps: _Count = 0


class Done(Message, frozen=True):
    """The asker has the part, so the source need not keep it for that."""


# A putter feeds a getter, for as long as the connection lasts.


class Feed(Message, frozen=True):
    """The putter with this id opens the connection. The getter speaks every `beat` seconds."""

    queue: Name
    putter: int
    beat: _Seconds


class Items(Message, frozen=True):
    """The payload holds these items end to end. The putter has `heard` so many accounts."""

    serials: tuple[int, ...]
    sizes: tuple[_Count, ...]
    heard: _Count


class Recall(Message, frozen=True):
    """Another getter waits. Until more items come, give back all that no `get` has claimed."""


class Account(Message, frozen=True):
    """What has become of the putter's items since the last account.

    Attributes:
        taken: A `get` has returned these. A connection's first account repeats the unheard ones.
        held: Only the first has this. The getter has these items, and none of the others.
        returned: It no longer has these.
        is_hungry: A `get` waits there, until more items come.
        is_last: The getter has closed, and keeps nothing.
    """

    taken: tuple[int, ...] = ()
    held: tuple[int, ...] | None = None
    returned: tuple[int, ...] = ()
    is_hungry: bool = False
    is_last: bool = False


Opening = Answer | Pull | Feed
