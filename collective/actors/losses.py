"""Finding out which peers are lost, and telling the coordinator and the orchestrator."""

import errno
import os
import time
from collections.abc import Sequence

from collective.actors import messages as m
from collective.actors.knocks import Knocks
from collective.actors.peers import Peer, PeerTable
from collective.cluster.formation import Formation
from collective.protocol.fault import Cause, Fault
from collective.protocol.faults import CutOff, Suspect
from collective.protocol.relay import Relay
from collective.protocol.silence import (
    AskWitness,
    Dead,
    DismissWitness,
    Effect,
    Knock,
    Sign,
    Silence,
    Verdict,
)
from collective.transport.executor import Executor
from collective.transport.sockets import explain, is_unanswered

# An error says where this many of the nodes at fault run.
_NAMED = 4
# A connection ends in these ways when its peer dies, and also when only the network has failed it.
_RESETS = 0, errno.ECONNRESET, errno.ECONNABORTED, errno.EPIPE, errno.ETIMEDOUT, errno.EHOSTUNREACH


class Losses:
    """Shows `protocol/silence.py` the peers' signs of life, and applies its effects.

    Once this node `is_leaving`, it reports nothing more.
    """

    # These are the current epoch's.
    _formation: Formation
    _knocks: Knocks
    _relay: Relay

    def __init__(
        self, mail: m.Mailboxes, executor: Executor, peers: PeerTable, timeout: float
    ) -> None:
        self._mail, self._executor, self._peers = mail, executor, peers
        self._silence = Silence(timeout, 0, [""])
        self.is_leaving = False

    def prepare(self, formation: Formation, relay: Relay) -> float:
        """Leave the last epoch for this one. Return how long a connection may stay quiet in it."""
        self._formation, self._relay, timeout = formation, relay, self._silence.timeout
        self._knocks = Knocks(formation.mesh, formation.epoch, timeout, self._mail.node)
        hosts = [member.host for member in formation.members]
        paused = self._executor.paused()
        self._silence = Silence(timeout, formation.node_rank, hosts, paused, relay.gone)
        return self._silence.heartbeat

    def handle(self, message: m.Tick | m.Knocked | m.Witnessed) -> None:
        match message:
            case m.Tick():
                self._review()
            case m.Knocked(epoch, node, reply) if epoch == self._peers.epoch:
                self._apply(self._silence.replied(time.monotonic(), node, reply))
            case m.Witnessed(epoch, reachable) if epoch == self._peers.epoch:
                self._silence.witnessed(reachable)

    def ended(self, peer: Peer) -> None:
        """The connection to this peer has ended."""
        if peer.errno == errno.ENOMEM:
            # The fault is this node's own.
            self._mail.lifecycle.put(m.Crashed(MemoryError("no memory for a frame")))
        elif peer.errno and peer.errno not in _RESETS:
            self.lose([peer], Cause.LOST, explain(OSError(peer.errno, os.strerror(peer.errno))))
        else:
            how = "its connection ended, as when a process dies or a connection is reset"
            self.lose([peer], Cause.DISCONNECTED, how)

    def lose(self, peers: Sequence[Peer], cause: Cause, how: str = "") -> None:
        """Give these peers up, or else this node's own host if that is what has been cut off."""
        nodes = [peer.node for peer in peers if peer.node is not None and not peer.excused]
        for peer in peers:
            peer.excused = True
        if not nodes or self.is_leaving:
            return
        if self._relay.is_given_up:
            # The others turn this node's dials away, which is no fault of theirs.
            nodes = [node for node in nodes if node in self._relay.neighbours]
        now, members, epoch = time.monotonic(), self._formation.members, self._peers.epoch
        own = members[self._formation.node_rank].host
        far = dict.fromkeys(members[n].hostname for n in nodes if members[n].host != own)
        if is_cut_off := bool(far) and self._silence.is_cut_off(now):
            # The fault says this too, but it would come after the suspicions.
            self._mail.lifecycle.put(CutOff(epoch))
        for node in nodes:
            if cause is Cause.DISCONNECTED:
                self._apply(self._silence.ended(now, node))
            else:
                self._mail.lifecycle.put(Suspect(epoch, node, unreachable=True))
        if is_cut_off:
            near = [node for node, member in enumerate(members) if member.host == own]
            self.declare(near, Cause.CUT_OFF, f"it lost {', '.join(list(far)[:_NAMED])}")
            nodes = [node for node in nodes if node in near]
        self.declare(nodes, cause, how)

    def declare(self, nodes: Sequence[int], cause: Cause, how: str) -> None:
        """Break the groups that hold these nodes' ranks."""
        if nodes and not self.is_leaving:
            members = {node: self._formation.members[node] for node in nodes[:_NAMED]}
            names = (f"node {n}, pid {each.pid} on {each.hostname}" for n, each in members.items())
            fault = Fault(cause, (), "; ".join(names), how, self._silence.timeout)
            self._mail.coordinator.put(m.Lost(nodes, fault))

    def _review(self) -> None:
        now, silence = time.monotonic(), self._silence
        peers = self._peers.awaited().items()
        signs = {node: self._sign(peer, now) for node, peer in peers if self._is_due(node, peer)}
        effects = silence.review(now, self._executor.paused(), signs)
        self._mail.node.put_later(silence.next_review(now), m.Tick())
        self._apply(effects)

    def _is_due(self, node: int, peer: Peer) -> bool:
        """The other end needs its GIL to put a new connection to use, so others watch it first."""
        is_in_use = self._executor.last_heard(peer.slot) > peer.dialled_at
        return is_in_use or not self._relay.is_watched(node)

    def _sign(self, peer: Peer, now: float) -> Sign:
        last_heard = self._executor.last_heard(peer.slot)
        if now - last_heard <= self._silence.heartbeat or peer.socket is None:
            return Sign(last_heard)
        return Sign(last_heard, is_unanswered(peer.socket))

    def _apply(self, effects: Sequence[Effect]) -> None:
        for effect in effects:
            match effect:
                case Knock(node):
                    self._knocks.start(node)
                case AskWitness(node):
                    self._knocks.ask_witness(node)
                case DismissWitness():
                    self._knocks.end(None)
                case Dead(node) if not self.is_leaving:
                    epoch, peer = self._peers.epoch, self._peers.by_node[node]
                    closed = peer.shares_memory or peer.errno in (0, errno.EPIPE)
                    self._mail.lifecycle.put(
                        Suspect(epoch, node, False, refused=True, closed=closed)
                    )
                case Verdict(nodes, cause):
                    self._lose_silent(nodes, cause)

    def _lose_silent(self, nodes: Sequence[int], cause: Cause) -> None:
        peers = [self._peers.by_node[node] for node in nodes]
        for node, peer in zip(nodes, peers, strict=True):
            self._knocks.end(node)
            # If its connection has ended, it was lost before, but may have been healthy then.
            peer.excused &= peer.is_connected
        seconds = self._silence.timeout
        self.lose(peers, cause, f"it answers, but its connection was silent for {seconds:g} s")
        for peer in peers if cause is Cause.DISCONNECTED else ():
            self._peers.drop(peer)
