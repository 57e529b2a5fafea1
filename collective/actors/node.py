"""The node: the actor that is this process's end of the network, from `connect` to `close`."""

import asyncio
import errno
import importlib.util
import os
import time
from collections.abc import Sequence

from collective.actors import messages as m
from collective.actors.peers import Peer, PeerTable
from collective.actors.runs import Runs
from collective.actors.runtime import Runtime
from collective.calls.plans import PlanCache
from collective.config import Config
from collective.protocol.deadlines import Silence
from collective.protocol.fault import Cause, Fault
from collective.protocol.group import Group
from collective.protocol.messages import Bye, Packet, Ping, Pong
from collective.transport.arena import Arena
from collective.transport.codec import ProtocolError, decode
from collective.transport.executor import Arrived, Disconnected, Executor, Finished, Reducible

# The peers get this long to read this node's last bytes.
_LINGER_SECONDS = 5.0


def has_compiled_core() -> bool:
    """The variable lets the tests run the Python executor where there is a C core."""
    forced = os.environ.get("_COLLECTIVE_NO_CORE") == "1"
    return not forced and importlib.util.find_spec("collective._core") is not None


class Node:
    """Owns the executor and the table of peers, runs programs, and carries control messages.

    It is made on the runtime's loop.
    """

    def __init__(self, runtime: Runtime, config: Config, compiled: bool, arena: Arena | None):
        self._mail, self._config = runtime.mail, config
        self._executor = self._make_executor(compiled, arena)
        self._peers = PeerTable(self._executor)
        self._runs = Runs(runtime, self._executor)
        self._silence = Silence(config.peer_timeout, 1)
        self._names: Sequence[str] = ()
        self._stopped: asyncio.Future[None] | None = None

    def handle(self, message: m.ToNode) -> None:
        peers = self._peers
        match message:
            case m.Run():
                self._runs.start(message)
            case m.Staged():
                self._runs.staged(message)
            case Finished():
                self._runs.finished(message)
            case Arrived(slot, data):
                self._read(peers.by_slot[slot], data)
            case m.Post(epoch, nodes, content) if epoch == peers.epoch:
                peers.post([peers.by_node[node] for node in nodes], content)
            case m.Veto(plans, call):
                plans.veto.submit(call, [[], []], (), 1.0, None, 0)
            case m.Forget(group, call):
                self._executor.forget(group, call)
            case Reducible():
                self._runs.reduce(message)
            case m.Reduced():
                self._runs.reduced(message)
            case m.Tick():
                self._check_silence()
            case m.Abort(group):
                self._executor.abort(group)
            case Disconnected(slot, number) if slot in peers.by_slot:
                self._disconnected(peers.release(slot, number))
            case m.Probe(member, reply):
                self._probe(peers.by_member.get(member), reply)
            case m.Begin():
                self._begin(message)
            case m.HangUp():
                self._hang_up(message)
            case m.Stop():
                self._stop()

    def _make_executor(self, compiled: bool, arena: Arena | None) -> Executor:
        if not compiled:
            from collective.transport.python_executor.executor import PythonExecutor

            return PythonExecutor(self._mail.node.put_now)
        from collective.transport.compiled import CompiledExecutor

        return CompiledExecutor(self._mail.node.put_now, arena.memory if arena else None)

    def _begin(self, begin: m.Begin) -> None:
        formation = begin.formation
        members, host = formation.members, formation.members[formation.node_rank].host
        self._names = [
            f"node {n}, pid {its.pid} on {its.hostname}" for n, its in enumerate(members)
        ]
        self._silence = Silence(self._config.peer_timeout, len(members))
        cores = len(os.sched_getaffinity(0))
        neighbours = sum(member.host == host for member in members)
        workers, crowded = max(0, cores // neighbours - 1), neighbours > cores
        try:
            self._executor.begin_epoch(formation.epoch, self._silence.heartbeat, workers, crowded)
            slots = self._peers.adopt(formation)
            shared = any(peer.shares_memory for peer in self._peers.by_node.values())
            plans = PlanCache(Group.world(formation, self._config), self._executor, slots, shared)
        except Exception as error:
            return begin.reply.set_exception(error)
        self._mail.coordinator.put(m.Connected(begin, plans))
        for peer in self._peers.by_node.values():
            early, peer.early = peer.early, []
            for packet in early:
                self._receive(peer, packet)
            if peer.errno is not None:
                self._disconnected(peer)

    def _read(self, peer: Peer, data: bytes) -> None:
        try:
            self._receive(peer, decode(data, Packet))
        except ProtocolError:
            self._lose([peer], Cause.MALFORMED)

    def _receive(self, peer: Peer, packet: Packet) -> None:
        """Hold a message of the next epoch, and drop one of an epoch that is over."""
        content, epoch = packet.content, self._peers.epoch
        if isinstance(content, Ping):
            self._peers.post([peer], Pong())
        elif isinstance(content, Pong):
            peer.answer_probes(True)
        elif packet.epoch >= epoch and peer.node is not None:
            peer.excused |= isinstance(content, Bye)
            if packet.epoch > epoch:
                peer.early.append(packet)
            else:
                self._mail.coordinator.put(m.Heard(peer.node, content))

    def _probe(self, peer: Peer | None, reply: "asyncio.Future[bool]") -> None:
        if peer is not None and peer.errno is None:
            peer.probes.append(reply)
            self._peers.post([peer], Ping())
        elif not reply.done():
            reply.set_result(False)

    def _check_silence(self) -> None:
        now, peers = time.monotonic(), self._peers.awaited()
        last_heard = {node: self._executor.last_heard(peer.slot) for node, peer in peers.items()}
        self._mail.node.put_later(self._silence.pause(now, last_heard), m.Tick())
        self._lose([peers[node] for node in self._silence.review(now, last_heard)], Cause.SILENT)

    def _disconnected(self, peer: Peer) -> None:
        how = "its connection ended, as when a process dies"
        if peer.errno and peer.errno not in (errno.ECONNRESET, errno.EPIPE):
            how = os.strerror(peer.errno).lower()
        self._lose([peer], Cause.LOST, how)
        if self._stopped is not None and not self._peers.awaited():
            self._stop()

    def _lose(self, peers: Sequence[Peer], cause: Cause, how: str = "") -> None:
        nodes = [peer.node for peer in peers if peer.node is not None and not peer.excused]
        for peer in peers:
            peer.excused = True
        if nodes and self._stopped is None:
            subject = "; ".join(self._names[node] for node in nodes[:4])
            fault = Fault(cause, (), subject, how, self._silence.timeout)
            self._mail.coordinator.put(m.Lost(nodes, fault))

    def _hang_up(self, hang_up: m.HangUp) -> None:
        self._stopped = hang_up.reply
        for node, peer in self._peers.by_node.items():
            peer.excused |= node in hang_up.suspects
        self._peers.post(self._peers.by_node.values(), Bye())
        self._executor.hang_up()
        self._mail.node.put_later(_LINGER_SECONDS if self._peers.awaited() else 0, m.Stop())

    def _stop(self) -> None:
        if self._stopped is not None and not self._stopped.done():
            self._stopped.set_result(None)
            self._executor.stop()
            for peer in self._peers.by_slot.values():
                peer.socket.close()
                peer.excused = True
