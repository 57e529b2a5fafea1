"""A node's table of peers. Its connections last from one epoch to the next."""

import asyncio
import itertools
import os
import socket
from collections.abc import Iterable
from dataclasses import dataclass, field

from collective.cluster.formation import Formation
from collective.protocol.messages import Bye, Packet, PeerMessage, Ping, Pong
from collective.transport.codec import encode
from collective.transport.executor import SELF, Executor


@dataclass(eq=False)
class Peer:
    """Another node, and this node's connection to it.

    Attributes:
        node: Its node rank in the current epoch, or None if this connection is no part of that.
        errno: How the connection ended, once it has.
        excused: It is lost already or has said goodbye, so the end of its connection is no news.
        early: What it has said in the next epoch, which it began before this node did.
        probes: The waits for its `Pong`.
    """

    slot: int
    socket: socket.socket
    shares_memory: bool
    node: int | None = None
    errno: int | None = None
    excused: bool = False
    early: list[Packet] = field(default_factory=list)
    probes: "list[asyncio.Future[bool]]" = field(default_factory=list)

    def answer_probes(self, works: bool) -> None:
        while self.probes:
            if not (probe := self.probes.pop()).done():
                probe.set_result(works)


class PeerTable:
    """The table owns the sockets. `by_slot` holds a peer until the executor has let go of it."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self.epoch = -1
        self.by_member: dict[int, Peer] = {}
        self.by_node: dict[int, Peer] = {}
        self.by_slot: dict[int, Peer] = {}

    def adopt(self, formation: Formation) -> list[int]:
        """Take an epoch's new connections, and end those that it has no use for.

        Returns the executor's slot for each node rank.
        """
        members, new = formation.members, formation.connections
        kept = {member.id for node, member in enumerate(members) if node not in new}
        for member in self.by_member.keys() - kept:
            peer = self.by_member.pop(member)
            peer.node = None
            if peer.errno is None:
                self.post([peer], Bye())
                self._executor.disconnect(peer.slot)
        self.epoch = formation.epoch
        free = (slot for slot in itertools.count() if slot not in self.by_slot)
        for node, connection in new.items():
            peer = Peer(next(free), connection.socket, connection.rings is not None)
            self.by_member[members[node].id] = self.by_slot[peer.slot] = peer
        try:
            for node, connection in new.items():
                slot = self.by_member[members[node].id].slot
                self._executor.connect(slot, connection, formation.node_rank < node)
        finally:
            for connection in new.values():
                for descriptor in filter(None, (connection.rings, connection.arena)):
                    os.close(descriptor)
        others = (node for node in range(len(members)) if node != formation.node_rank)
        self.by_node = {node: self.by_member[members[node].id] for node in others}
        # A kept connection may have ended since its probe, and its slot may be another's by now.
        slots, unused = [SELF] * len(members), next(free)
        for node, peer in self.by_node.items():
            peer.node, peer.excused = node, False
            slots[node] = peer.slot if peer.errno is None else unused
        return slots

    def post(self, peers: Iterable[Peer], content: PeerMessage | Ping | Pong) -> None:
        if slots := [peer.slot for peer in peers if peer.errno is None]:
            packet = encode(Packet(self.epoch, content))
            for slot in slots:
                self._executor.post(slot, packet)

    def release(self, slot: int, errno: int) -> Peer:
        """The executor has let go of a connection."""
        peer = self.by_slot.pop(slot)
        peer.errno = errno
        peer.socket.close()
        peer.answer_probes(False)
        return peer

    def awaited(self) -> dict[int, Peer]:
        """Return the epoch's peers that should still be there, by node rank."""
        return {node: peer for node, peer in self.by_node.items() if not peer.excused}
