"""A node's table of peers. Its connections last from one epoch to the next."""

import asyncio
import itertools
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from collective.cluster.formation import Formation
from collective.protocol.messages import Bye, Content, Packet, Ping
from collective.transport.bundle import Socket
from collective.transport.codec import encode
from collective.transport.connection import Connection
from collective.transport.executor import SELF, Executor
from collective.transport.mesh import Probe, close_files, discard, first_peers


@dataclass(eq=False)
class Peer:
    """Another node, and this node's connection to it.

    Attributes:
        socket: This is None while the slot is only reserved.
        node: Its node rank in the current epoch, or None if this connection is no part of that.
        errno: How the connection ended, once it has, or 0 if it will never be made.
        wanted: Something has waited in the slot while that was reserved.
        dialled_at: When the connection was made, if that was on demand.
        kept_for: The key of the latest proposed epoch for which either end has probed it.
        excused: It is lost already or has said goodbye, so the end of its connection is no news.
        said_bye: It has said so on this connection.
        early: What it has said in the next epoch, which it began before this node did.
        probes: The waits for its `Pong`.
    """

    slot: int
    socket: Socket | None = None
    shares_memory: bool = False
    node: int | None = None
    errno: int | None = None
    wanted: bool = False
    dialled_at: float = -math.inf
    kept_for: str = ""
    excused: bool = False
    said_bye: bool = False
    early: list[Packet] = field(default_factory=list)
    probes: "list[asyncio.Future[bool]]" = field(default_factory=list)

    @property
    def is_connected(self) -> bool:
        return self.socket is not None and self.errno is None

    @property
    def is_reserved(self) -> bool:
        return self.socket is None and self.errno is None

    def answer_probes(self, works: bool) -> None:
        while self.probes:
            if not (probe := self.probes.pop()).done():
                probe.set_result(works)


class PeerTable:
    """The table owns the sockets. `by_slot` holds a peer until the executor has let go of it.

    `want` is called for a peer whose reserved slot has been posted to.
    """

    def __init__(self, executor: Executor, want: Callable[[Peer], None]) -> None:
        self._executor, self._want = executor, want
        self.epoch = self._own_rank = -1
        self.by_member: dict[int, Peer] = {}
        self.by_node: dict[int, Peer] = {}
        self.by_slot: dict[int, Peer] = {}
        self._connected: dict[int, Peer] = {}

    def adopt(self, formation: Formation) -> list[int]:
        """Take an epoch's new connections, end those that it does not keep, and reserve the rest.

        Returns the executor's slot for each node rank.
        """
        new, old = formation.connections, self.by_member
        self.by_member, self.by_node = {}, {}
        # A kept connection may have ended since its probe, and the epoch's plans still need a slot.
        free = (slot for slot in itertools.count() if slot not in self.by_slot)
        slots, reserved = [SELF] * len(formation.members), []
        needed = first_peers(formation.mesh.spec)
        for node, member in enumerate(formation.members):
            if node == formation.node_rank:
                continue
            if node not in new and _can_keep(old.get(member.id), formation.key, node in needed):
                peer = old.pop(member.id)
                slots[node] = peer.slot if peer.errno is None else next(free)
            else:
                reserved.append(peer := Peer(next(free)))
                slots[node] = peer.slot
            peer.node, peer.excused, peer.said_bye = node, False, False
            self.by_member[member.id] = self.by_node[node] = peer
        for peer in old.values():
            peer.node = None
            if peer.is_connected:
                self.post([peer], Bye())
            self.drop(peer)
        self.epoch, self._own_rank = formation.epoch, formation.node_rank
        self._connected = {n: peer for n, peer in self.by_node.items() if peer.is_connected}
        try:
            for peer in reserved:
                self._executor.reserve(peer.slot)
                self.by_slot[peer.slot] = peer
            while new:
                self.install(*new.popitem())
        finally:
            for connection in new.values():
                discard(connection)
        return slots

    def install(self, node: int, connection: Connection, *, on_demand: bool = False) -> None:
        """Put a connection in a node's reserved slot. On an OSError it is closed."""
        peer = self.by_node[node]
        try:
            self._executor.connect(peer.slot, connection, self._own_rank < node)
        except OSError:
            connection.socket.close()
            raise
        finally:
            close_files(connection)
        peer.socket, peer.shares_memory = connection.socket, connection.rings is not None
        peer.dialled_at = time.monotonic() if on_demand else -math.inf
        self._connected[node] = peer
        if peer.probes:
            self.post([peer], Ping(peer.kept_for))

    def post(self, peers: Iterable[Peer], content: Content) -> None:
        if peers := [peer for peer in peers if peer.errno is None]:
            packet = encode(Packet(self.epoch, content))
            for peer in peers:
                self._executor.post(peer.slot, packet)
                if peer.socket is None:
                    self._want(peer)

    def probe(self, probe: Probe, reply: "asyncio.Future[bool]") -> None:
        peer = self.by_member.get(probe.member)
        if peer is not None and (peer.is_connected or (peer.is_reserved and probe.patient)):
            peer.kept_for = probe.key
            peer.probes.append(reply)
            if peer.is_connected:
                self.post([peer], Ping(probe.key))
        elif not reply.done():
            reply.set_result(False)

    def drop(self, peer: Peer) -> None:
        """End a connection, or give up a reserved slot with all that waits in it."""
        if peer.errno is None:
            peer.errno = 0
            self._executor.disconnect(peer.slot)
            if peer.socket is None:
                self.release(peer.slot, 0)

    def release(self, slot: int, errno: int) -> Peer:
        """The executor has let go of a slot."""
        peer = self.by_slot.pop(slot)
        peer.errno = errno
        if peer.socket is not None:
            peer.socket.close()
        if peer.node is not None:
            self._connected.pop(peer.node, None)
        peer.answer_probes(False)
        return peer

    def connected(self) -> dict[int, Peer]:
        """Return the epoch's peers that have a connection, by node rank."""
        return dict(self._connected)

    def awaited(self) -> dict[int, Peer]:
        """Return those of them that should still be there."""
        return {node: peer for node, peer in self._connected.items() if not peer.excused}


def _can_keep(peer: Peer | None, key: str, is_needed: bool) -> bool:
    """Both ends keep a connection that either has probed. An unused reservation needs no word.

    If the connection has ended since, the epoch breaks only where it cannot begin without. One on
    demand also ends when the other node has left the old epoch in the middle of making it.
    """
    if peer is None:
        return False
    if peer.socket is None:
        return peer.is_reserved and not peer.wanted
    return peer.kept_for == key and (peer.errno is None or is_needed)
