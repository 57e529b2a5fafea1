"""Groups, calls and a network that exist only in memory, for the protocol's machines."""

import random
from collections import defaultdict, deque
from dataclasses import dataclass

from collective.devices.cpu import CPU
from collective.ops.all_reduce import AllReduce
from collective.ops.barrier import Barrier
from collective.planning.topology import Topology
from collective.planning.tuning import Setting
from collective.protocol.group import Group
from collective.protocol.messages import Announcement, Notice, Offer, Packet
from collective.requests.request import Description, RankContext, Request
from collective.transport.codec import Message, decode, encode

EPOCH = 7
WORLD = 100


def world(layout, node=0):
    """The group of all ranks as `node` sees it. `layout` has each node's number of ranks."""
    size = sum(layout)
    setting = Setting(Topology.of([layout]))
    return Group(WORLD, EPOCH, node, tuple(range(size)), ("cpu",) * size, setting)


def subgroup(group, ranks):
    return group.subgroup(0, str(ranks), ranks)


@dataclass(eq=False)
class Call:
    """A `CallView`. One without a request was refused for its arguments."""

    rank: int = 0
    request: Request | None = None
    kind: type[Request] = Barrier
    id: int = 2
    name: str | None = None
    sequence: int | None = 0
    started: float = 0.0
    timeout: float = 5.0
    place: str = "job.py:3"

    @property
    def method(self):
        return self.kind.call

    label = method

    def describe(self):
        if self.request is None:
            return Description(self.method, site=self.place, error="x is no array")
        return self.request.describe(self.place)


def make(kind, group, rank, *arguments, **fields):
    return Call(rank, kind(RankContext(rank, len(group.ranks), CPU), *arguments), kind, **fields)


def all_reduce(group, rank, x, op="sum", weight=None, **fields):
    return make(AllReduce, group, rank, x, op, weight, None, None, **fields)


class Enveloped(Message, frozen=True):
    """This stands for the frame in which an offer travels."""

    content: Offer


def wrapped(message, like=None):
    """The message, which may be a spoilt copy of `like`, in what carries that between nodes."""
    model = message if like is None else like
    if isinstance(model, Offer):
        return Enveloped(message)
    return Notice(message) if isinstance(model, Announcement) else Packet(EPOCH, message)


def carried(message):
    """The message as its receiver gets it."""
    whole = wrapped(message)
    return decode(encode(whole), type(whole)).content


class Network:
    """Runs the events of each channel in order, and interleaves the channels as the seed says."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self._channels = defaultdict(deque)

    def add(self, channel, event, *arguments):
        self._channels[channel].append((event, arguments))

    def run(self):
        for _ in range(100_000):
            if not (busy := [events for events in self._channels.values() if events]):
                return
            event, arguments = self._random.choice(busy).popleft()
            event(*arguments)
        raise AssertionError("the nodes never stop talking")
