"""How the overlay stays in one piece while its nodes close and fail.

Each node keeps a relay to its *successor*, the next in the ring of node ranks that is not known to
be gone. So news can reach every node that stays, and somebody watches each of them.

A node that closes goes on relaying until the nearest node before it that stays has heard its
goodbye, and has said `Passed`. So no goodbye is lost among nodes that close together, and a
successor that no longer listens has died. It need not wait if it has told all who stay itself,
or if they have given it up already.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from collective.protocol.fault import Cause, Fault
from collective.protocol.gossip import Due, Gossip, Send
from collective.protocol.messages import (
    Announcement,
    Bye,
    Exhausted,
    Fence,
    News,
    Passed,
    PeerMessage,
)
from collective.transport import overlay
from collective.transport.codec import ProtocolError

# For each node that is lost, a node looks after up to this many that the loss has cut off.
_ORPHANS_PER_LOSS = 8


class Deliver(NamedTuple):
    origin: int
    content: PeerMessage | Exhausted


class Gone(NamedTuple):
    """This node has said goodbye, or is `lost`. Nobody is to dial it.

    It `may_live` if no more is known than that a connection to it has ended, with or without a
    goodbye. A node that goes on to the next epoch says goodbye on the connections that it ends.
    """

    node: int
    lost: bool
    may_live: bool = False


Effect = Send | Deliver | Gone


class Relay:
    """One node's part in an epoch's overlay. `node_of` gives the node of each world rank."""

    def __init__(self, node: int, node_of: Sequence[int], count: int) -> None:
        self._node, self._node_of, self._count = node, node_of, count
        self.neighbours = overlay.neighbours(node, count)
        self._gossip = Gossip(node, count, self.neighbours)
        self.flush = self._gossip.flush
        self.gone: set[int] = set()
        # Another node has told of this one's loss, so that for all the others it is gone.
        self.is_given_up = False
        # Each lost node has whether it may live.
        self._lost: dict[int, bool] = {}
        self._closed: set[int] = set()
        # No connection to these nodes can be had any more.
        self._ended: set[int] = set()
        self._reachable: set[int] | None = None
        self._passed = self.successor
        # Once this node has said goodbye, these are the nodes that it has not told itself.
        self._untold: set[int] | None = None

    @property
    def has_unsent(self) -> bool:
        return self._gossip.has_unsent

    @property
    def successor(self) -> int:
        """The next node that is not gone, which may be this one."""
        return next(self._round(+1), self._node)

    @property
    def has_left(self) -> bool:
        """Whether this node has said goodbye, and may end its connections."""
        return self._untold is not None and (not self._untold or self.is_given_up)

    def is_watched(self, node: int) -> bool:
        """Return whether this node would hear from the overlay if that one went silent."""
        if self._reachable is None:
            self._reachable = overlay.reachable(self._node, self._count, self.gone)
        return node in self._reachable

    def spread(
        self, content: Announcement, among: Collection[int], fenced: Collection[int] | None = None
    ) -> list[Effect]:
        """Tell these nodes, as `Gossip.say` does. A loss that is known is not told again."""
        if (lost := self._lost_in(content)) and not self._new_among(lost):
            return []
        return [*self._gossip.say(content, among, fenced), *self._lose(lost), *self._pass()]

    def hear(self, sender: int, message: News | Fence) -> list[Effect]:
        """A node that sends news wants news in return. A malformed item is a ProtocolError.

        A node that was lost is not believed. When it is back, it tells how it lost healthy ones.
        """
        if sender in self._lost:
            return []
        is_relay = isinstance(message, News) and sender not in self._ended
        replay = self._gossip.add_relay(sender) if is_relay else []
        return [*replay, *self._deliver(self._gossip.hear(sender, message))]

    def ended(self, node: int, *, said_bye: bool = False) -> list[Effect]:
        """The connection to this node has ended, or will not be made."""
        self._ended.add(node)
        if self._untold is not None:
            self._untold.discard(node)
        effects = self._deliver(self._gossip.cut(node))
        if said_bye:
            effects += self._hear_bye(node, may_live=True) + self._pass()
        return effects

    def mend(self) -> list[Effect]:
        """Make relays of the nodes that need to be. Sending to them has them dialled."""
        return [send for node in self._needed() for send in self._gossip.add_relay(node)]

    def leave(self, connected: Collection[int]) -> list[Effect]:
        """Say goodbye, after all that has been sent to the `connected` nodes."""
        self._untold = set(self._round(+1)) - self._gossip.relays - self._ended
        return [*self._gossip.say(Bye(), range(self._count), connected)]

    def _round(self, direction: int) -> Iterator[int]:
        """Go round the ring of the other nodes that are not gone."""
        others = ((self._node + direction * step) % self._count for step in range(1, self._count))
        return (node for node in others if node not in self.gone)

    def _needed(self) -> list[int]:
        if self._untold is not None:
            earlier = (node for node in self._round(-1) if node not in self._ended)
            return list(islice(earlier, 1 if self._untold else 0))
        needed = list(islice(self._round(+1), 1))
        if self._lost and not self.neighbours.issuperset(needed):
            # Behind a partition, finding them one by one would take a time-out for each.
            orphans = takewhile(lambda node: not self.is_watched(node), self._round(+1))
            needed += islice(orphans, _ORPHANS_PER_LOSS * len(self._lost))
        return [node for node in needed if node not in self._ended]

    def _deliver(self, due: Sequence[Due]) -> list[Effect]:
        effects: list[Effect] = []
        for origin, content in due:
            if isinstance(content, Passed):
                if self._untold:
                    self._untold.clear()
            elif not isinstance(content, Bye):
                effects += [*self._lose(self._lost_in(content)), Deliver(origin, content)]
            else:
                effects += self._hear_bye(origin, may_live=False)
        return effects + self._pass()

    def _hear_bye(self, node: int, *, may_live: bool) -> list[Effect]:
        if node in self._closed:
            return []
        self._closed.add(node)
        return [self._note_gone(node, lost=False, may_live=may_live), Deliver(node, Bye())]

    def _pass(self) -> list[Effect]:
        """Let the nodes go that have closed between this one and its successor."""
        if self._untold is not None or self._passed not in self.gone:
            return []
        before, self._passed = self._passed, self.successor
        run = range(before, before + (self._passed - before) % self._count)
        passed = self._closed.intersection(node % self._count for node in run)
        if not passed or len(self.neighbours) == self._count - 1:
            return []
        return [*self._gossip.say(Passed(), passed)]

    def _lost_in(self, content: Announcement) -> dict[int, bool]:
        if not isinstance(content, Fault) or not content.is_loss:
            return {}
        if not all(0 <= rank < len(self._node_of) for rank in content.ranks):
            raise ProtocolError("the loss of a rank that does not exist")
        nodes = (self._node_of[rank] for rank in content.missing(self._node, self._node_of))
        return dict.fromkeys(sorted(nodes), content.cause is Cause.DISCONNECTED)

    def _new_among(self, lost: dict[int, bool]) -> list[int]:
        """Return the nodes of which this says more than is known."""
        known = self._lost
        return [n for n, may_live in lost.items() if n not in known or known[n] > may_live]

    def _lose(self, lost: dict[int, bool]) -> list[Effect]:
        self.is_given_up |= self._node in lost
        news = {node: lost[node] for node in self._new_among(lost) if node != self._node}
        self._lost |= news
        return [self._note_gone(node, lost=True, may_live=news[node]) for node in news]

    def _note_gone(self, node: int, *, lost: bool, may_live: bool) -> Gone:
        self.gone.add(node)
        self._reachable = None
        if self._untold is not None:
            self._untold.discard(node)
        return Gone(node, lost, may_live)
