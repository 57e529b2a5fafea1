"""The node: this process's end of the network in one epoch. It owns the connections and the
executor."""

import asyncio
import contextlib
import errno
import importlib.util
import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import msgpack

from collective.actors.runtime import Runtime
from collective.cluster.rendezvous import Formation
from collective.transport.arena import Arena
from collective.transport.executor import SELF, Executor

# A peer counts as silent only if it still is this much later. This process may itself have been
# stopped, and not yet have read what came meanwhile.
_CONFIRM_SECONDS = 0.3


def has_compiled_core() -> bool:
    """The variable lets the tests run the twin where there is a C core."""
    forced = os.environ.get("_COLLECTIVE_NO_CORE") == "1"
    return not forced and importlib.util.find_spec("collective._core") is not None


class Owner(Protocol):
    def finished(self, group: int, call: int, state: int) -> None: ...

    def reduce(self, group: int, call: int, instruction: int, step: int) -> None: ...

    def lose(self, nodes: Sequence[int], reason: str) -> None:
        """These nodes have gone without a word."""


class Node:
    """Messages between nodes are msgpack arrays that start with their kind."""

    def __init__(
        self,
        runtime: Runtime,
        formation: Formation,
        peer_timeout: float,
        arena: Arena | None,
        owner: Owner,
    ) -> None:
        self.rank = formation.node_rank
        self.members = formation.members
        self.shares_memory = any(
            connection.rings is not None for connection in formation.connections.values()
        )
        self.handlers: dict[str, Callable[..., None]] = {}
        self._runtime, self._owner, self._peer_timeout = runtime, owner, peer_timeout
        self._connections = formation.connections
        self._open = set(formation.connections)
        self._gone: set[int] = set()  # lost, or said that they would go
        self._all_ended = asyncio.Event()
        self._doubted_since: float | None = None
        self._heartbeat = min(peer_timeout / 4, max(0.5, len(self.members) / 32))
        self.slots = [SELF if node == self.rank else node for node in range(len(self.members))]
        neighbours = sum(member.host == self.members[self.rank].host for member in self.members)
        cores = len(os.sched_getaffinity(0))
        try:
            self.executor = self._make_executor(arena)
            workers, crowded = max(0, cores // neighbours - 1), neighbours > cores
            self.executor.begin_epoch(formation.epoch, self._heartbeat, workers, crowded)
            for peer, connection in self._connections.items():
                self.executor.connect(peer, connection, self.rank < peer)
        except BaseException:
            self._gone |= self._open
            if hasattr(self, "executor"):
                self.executor.stop()
            self._close_sockets()
            raise
        finally:
            for connection in self._connections.values():
                for descriptor in {connection.rings, connection.arena} - {None}:
                    os.close(descriptor)  # type: ignore[arg-type]

    @property
    def peers(self) -> set[int]:
        """The nodes that are still there."""
        return self._open - self._gone

    def name(self, node: int) -> str:
        member = self.members[node]
        return f"node {node}, pid {member.pid} on {member.hostname}"

    def post(self, nodes: Iterable[int], *message: Any) -> None:
        if recipients := [node for node in nodes if node in self._open]:
            packed = msgpack.packb(message, unicode_errors="surrogatepass")
            for node in recipients:
                self.executor.post(node, packed)

    def excuse(self, node: int) -> None:
        """The end of this node's connection will be no news."""
        self._gone.add(node)

    def check_silence(self) -> None:
        now = time.monotonic()
        silences = {node: now - self.executor.last_heard(node) for node in self.peers}
        if max(silences.values(), default=0) <= self._peer_timeout:
            self._doubted_since = None
        elif self._doubted_since is None:
            self._doubted_since = now
        elif now - self._doubted_since >= _CONFIRM_SECONDS:
            # Nodes that were cut off together were last heard up to a heartbeat apart.
            least = self._peer_timeout - self._heartbeat
            nodes = sorted(node for node, seconds in silences.items() if seconds > least)
            self._lose(nodes, f"went silent for {self._peer_timeout:g} s: stopped, or cut off")

    async def close(self, linger: float) -> None:
        """Give the peers `linger` seconds to read what was sent. Every call is aborted."""
        try:
            self._open -= self._gone
            self._gone |= self._open
            self.executor.hang_up()
            if self._open:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._all_ended.wait(), linger)
        finally:
            self.executor.stop()
            self._open.clear()
            self._close_sockets()

    # The executor's listener. An exception must not cost it the events that follow.

    def finished(self, group: int, call: int, state: int) -> None:
        self._guard(self._owner.finished, group, call, state)

    def reduce(self, group: int, call: int, instruction: int, step: int) -> None:
        self._guard(self._owner.reduce, group, call, instruction, step)

    def message(self, peer: int, data: bytes) -> None:
        try:
            kind, *fields = msgpack.unpackb(data, use_list=False, unicode_errors="surrogatepass")
            handler = self.handlers[kind]
        except (KeyError, TypeError, ValueError, msgpack.UnpackException):
            self._lose([peer], "sent a message that makes no sense")
        else:
            self._guard(handler, peer, *fields)

    def lost(self, peer: int, error: int) -> None:
        self._open.discard(peer)
        if not self._open:
            self._all_ended.set()
        ended = error in (0, errno.ECONNRESET, errno.EPIPE)
        why = (
            "its connection ended, as when a process dies" if ended else os.strerror(error).lower()
        )
        self._lose([peer], f"was lost: {why}")

    def _lose(self, nodes: Sequence[int], reason: str) -> None:
        if news := [node for node in nodes if node not in self._gone]:
            self._gone.update(news)
            self._guard(self._owner.lose, news, f"({'; '.join(map(self.name, news[:4]))}) {reason}")

    def _guard(self, handler: Callable[..., None], *args: Any) -> None:
        try:
            handler(*args)
        except Exception as error:
            self._runtime.crash(error)

    def _make_executor(self, arena: Arena | None) -> Executor:
        me = self.members[self.rank]
        if not me.compiled:
            from collective.transport.python_executor import PythonExecutor

            return PythonExecutor(self)
        from collective.transport.compiled import CompiledExecutor

        return CompiledExecutor(self, arena.memory if arena else None)

    def _close_sockets(self) -> None:
        for connection in self._connections.values():
            connection.socket.close()
