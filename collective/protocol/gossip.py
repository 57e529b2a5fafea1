"""How news reaches every node, though each talks to only a few.

A node passes each item on to its relays once, in the order in which it learned of them. So every
node learns of an item after all that its origin knew, and a cause arrives ahead of its effects. An
item arrives as long as any path of live relays is left. Items travel in batches, so when all nodes
speak at once there are far fewer messages than items.

An item can overtake what its origin has sent on a direct connection. If that must not happen, the
origin also puts a fence on that connection, and the node there holds the item until it has both.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from typing import NamedTuple

from collective.protocol.messages import Announcement, Fence, Item, News, Notice
from collective.transport.codec import ProtocolError, decode, encode

# A new relay is sent this many of the latest items, and this many more for each node.
_LOG_ITEMS, _LOG_ITEMS_PER_NODE = 1024, 8


class Send(NamedTuple):
    node: int
    message: News | Fence


class Due(NamedTuple):
    """This node is to act on an item now."""

    origin: int
    content: Announcement


class Gossip:
    """One epoch's news, as `node` knows it. `relays` are the nodes with which it exchanges news."""

    def __init__(self, node: int, count: int, relays: Iterable[int]) -> None:
        self._node, self._count = node, count
        self.relays = set(relays)
        self._serials = [0] * count
        self._log: deque[Item] = deque(maxlen=_LOG_ITEMS + _LOG_ITEMS_PER_NODE * count)
        # Each item that is yet to be passed on has the relays that are known to have it.
        self._unsent: dict[tuple[int, int], tuple[Item, set[int]]] = {}
        self._fences: defaultdict[int, float] = defaultdict(float)
        self._held: defaultdict[int, deque[tuple[int, Announcement]]] = defaultdict(deque)

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def say(
        self, content: Announcement, among: Iterable[int], fenced: Collection[int] | None = None
    ) -> list[Send]:
        """Tell the nodes `among` at once. The `fenced` hear it after what was sent to them so far.

        Items with a `fenced`, even an empty one, are also delivered in their order.
        """
        serial = self._serials[self._node] + 1
        fences = None if fenced is None else self._mask(fenced)
        self._learn(Item(self._node, serial, self._mask(among), fences, encode(Notice(content))))
        direct = [Send(node, Fence(serial)) for node in fenced or () if node not in self.relays]
        return self.flush() + direct

    def hear(self, sender: int, message: News | Fence) -> list[Due]:
        """Return what is for this node. A malformed item is a ProtocolError, and stops here."""
        self._fences[sender] = max(self._fences[sender], message.fence)
        due = self._release(sender)
        for item in message.items if isinstance(message, News) else ():
            if item.origin >= self._count:
                raise ProtocolError("news from a node that does not exist")
            if item.serial > self._serials[item.origin]:
                content = decode(item.notice, Notice).content
                self._learn(item)
                due += self._accept(item, content) if self._names_me(item.among) else ()
            if unsent := self._unsent.get((item.origin, item.serial)):
                unsent[1].add(sender)
        return due

    def flush(self) -> list[Send]:
        """Pass on what has been learned since the last time."""
        unsent, self._unsent, sends = self._unsent.values(), {}, []
        for relay in sorted(self.relays):
            if items := tuple(item for item, holders in unsent if relay not in holders):
                sends.append(Send(relay, News(items, self._serials[self._node])))
        return sends

    def add_relay(self, node: int) -> list[Send]:
        """Exchange news with one more node. It is sent the log, since it may have missed any."""
        if node in self.relays:
            return []
        self.relays.add(node)
        return [Send(node, News(tuple(self._log), self._serials[self._node]))]

    def cut(self, node: int) -> list[Due]:
        """Nothing more will come from this node directly."""
        self.relays.discard(node)
        self._fences[node] = float("inf")
        return self._release(node)

    def _learn(self, item: Item) -> None:
        self._serials[item.origin] = item.serial
        self._log.append(item)
        self._unsent[item.origin, item.serial] = item, {item.origin}

    def _accept(self, item: Item, content: Announcement) -> list[Due]:
        if item.fenced is None:
            return [Due(item.origin, content)]
        if not self._names_me(item.fenced):
            # Its origin has no connection to this node, so no fence that it promised will come.
            self._fences[item.origin] = max(self._fences[item.origin], item.serial)
        self._held[item.origin].append((item.serial, content))
        return self._release(item.origin)

    def _release(self, origin: int) -> list[Due]:
        held, due = self._held.get(origin), []
        while held and held[0][0] <= self._fences[origin]:
            due.append(Due(origin, held.popleft()[1]))
        return due

    def _mask(self, nodes: Iterable[int]) -> bytes:
        return sum(1 << node for node in set(nodes)).to_bytes(-(-self._count // 8), "little")

    def _names_me(self, mask: bytes) -> bool:
        return bool(int.from_bytes(mask, "little") >> self._node & 1)
