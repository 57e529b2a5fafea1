"""One epoch's connections: the overlay while it is formed, and then any other on demand.

While an epoch is formed, the two ends of a pair probe their old connection separately, and may
judge it differently. Only the dialler's judgement makes a new one. The listener accepts that until
the epoch is committed, even if it has already reported that it is ready, and records it before the
dialler can learn that it succeeded. A commit needs the dialler's report, so it finds both ends with
the same connection. If only the listener has lost the old one, nobody dials, and the listener
reports a failure.

On demand either end may dial, or both at once, and either may give up half-way. So after the
handshake the higher node says that it is ready, and the lower chooses the first connection on which
it hears that. Neither uses a connection that has not been chosen.
"""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import NamedTuple

from collective.config import Config
from collective.transport import overlay, sockets
from collective.transport.connection import Connection
from collective.transport.connector import Connector, DialError, MeshSpec, Outcome
from collective.transport.waiting import Tasks, patience

# After one connection fails, the others have this long to show whether they fail too.
_GATHER_SECONDS = 0.25
_READY, _CHOSEN = b"r", b"c"


class Probe(NamedTuple):
    """Asks whether the connection to the member with this id can be kept for the epoch `key`.

    The answer is True once the connection has answered a ping, and False if it ends first. If there
    is none, the answer is False at once, except that a `patient` probe waits for one that the old
    epoch may still be making. It may wait for ever, and may be cancelled.
    """

    member: int
    key: str
    patient: bool


class Mesh:
    """Listens from the start until it is closed, and owns each new connection until it is taken.

    `on_demand` holds the ids of the members whose connections some call has needed. The next mesh
    keeps those too. Closing the mesh cancels its `tasks`.
    """

    _spec: MeshSpec

    def __init__(
        self,
        config: Config,
        host: str,
        hosts: Sequence[str],
        *,
        arena: int | None,
        compiled: bool,
        probe: Callable[[Probe], Awaitable[bool]],
    ) -> None:
        self.closed = False
        self.tasks = Tasks()
        self.on_demand: set[int] = set()
        self._probe = probe
        # These are the nodes that the formation connects, and those that it still waits for.
        self._first: set[int] = set()
        self._awaited: set[int] = set()
        self._chosen: set[int] = set()
        self._connections: dict[int, Connection] = {}
        self._receiver: Callable[[int, Connection], object] = self._keep
        self._failures: dict[int, str] = {}
        self._progress = asyncio.Event()
        self.connector = Connector(
            config, host, hosts, self.tasks, arena=arena, compiled=compiled, accepted=self._accepted
        )

    async def build(self, spec: MeshSpec, seconds: float, used: Collection[int]) -> dict[int, str]:
        """Keep or make the overlay's connections, and keep those to the members that were `used`.

        Returns why any failed, by the peer's id.
        """
        self._spec, self._first = spec, first_peers(spec)
        self.connector.specify(spec)
        self.on_demand.update(id for id in spec.ids if id in used)
        self._awaited = self._first | {peer for peer, id in enumerate(spec.ids) if id in used}
        for peer in sorted(self._awaited):
            self.tasks.spawn(self._connect(peer))
        try:
            async with patience(seconds):
                while self._awaited and not self._failures:
                    await self._progress.wait()
                    self._progress.clear()
        except TimeoutError:
            silent = f"no connection was made within {seconds:g} s"
            return {spec.ids[peer]: silent for peer in sorted(self._awaited)}
        if self._failures:
            await asyncio.sleep(_GATHER_SECONDS)
        return dict(self._failures)

    def take(self) -> dict[int, Connection]:
        """Hand the new connections' sockets and descriptors to the caller."""
        connections, self._connections = self._connections, {}
        return dict(sorted(connections.items()))

    def serve(self, receiver: Callable[[int, Connection], object]) -> None:
        """Hand every further connection to `receiver`, with its node rank."""
        self._receiver = receiver
        for peer, connection in self.take().items():
            receiver(peer, connection)

    async def dial(self, peer: int, seconds: float) -> None:
        """Try once to connect to a node on demand, or raise DialError. Each step gets `seconds`."""
        choosing = self._consider(peer, await self.connector.dial(peer, seconds))
        # The choice goes on after a time-out, since the peer may yet make it.
        with contextlib.suppress(TimeoutError):
            async with patience(seconds):
                await asyncio.wait([choosing])
        if peer not in self._chosen:
            raise DialError(Outcome.STALLED, "its process did not answer")

    def close(self) -> None:
        self.closed = True
        self.connector.close()
        self.tasks.cancel()
        for connection in self.take().values():
            discard(connection)

    def _keep(self, peer: int, connection: Connection) -> None:
        # A peer dials again only when it has given up its earlier connection.
        if peer in self._connections:
            discard(self._connections[peer])
        self._connections[peer] = connection
        self._settle(peer)

    def _settle(self, peer: int) -> None:
        self._awaited.discard(peer)
        self._progress.set()

    async def _connect(self, peer: int) -> None:
        spec, is_needed = self._spec, peer in self._first
        dials = is_needed and _dials(spec, spec.node_rank, peer)
        kept = await self._probe(Probe(spec.ids[peer], spec.key, is_needed and not dials))
        if kept or not is_needed:
            self._settle(peer)
        elif dials:
            try:
                self._keep(peer, await self.connector.dial(peer))
            except DialError as error:
                self._failures[spec.ids[peer]] = str(error)
                self._progress.set()

    def _accepted(self, peer: int, connection: Connection) -> None:
        if peer not in self._first:
            self._consider(peer, connection)
        elif _dials(self._spec, peer, self._spec.node_rank):
            self._receiver(peer, connection)
        else:
            discard(connection)

    def _consider(self, peer: int, connection: Connection) -> asyncio.Task[None]:
        # A task that is cancelled before it starts runs no code, so a callback cleans up after it.
        undo = contextlib.ExitStack()
        undo.callback(discard, connection)
        task = self.tasks.spawn(self._choose(peer, connection, undo))
        task.add_done_callback(lambda _: undo.close())
        return task

    async def _choose(self, peer: int, connection: Connection, undo: contextlib.ExitStack) -> None:
        sock, chooses = connection.socket, self._spec.node_rank < peer
        with contextlib.suppress(OSError):
            if not chooses:
                await sockets.send(sock, _READY)
            word = await sockets.receive(sock, 1)
            if word != (_READY if chooses else _CHOSEN) or peer in self._chosen:
                return
            if chooses:
                # A fresh socket has room for one byte, so no other choice can come in between.
                await sockets.send(sock, _CHOSEN)
            undo.pop_all()
            self._chosen.add(peer)
            self.on_demand.add(self._spec.ids[peer])
            self._receiver(peer, connection)


def first_peers(spec: MeshSpec) -> set[int]:
    """Return the nodes to which a formation connects this one.

    They are its neighbours, and the nodes of any pair in which only one could dial the other later.
    """
    own, peers = spec.endpoints[spec.node_rank], enumerate(spec.endpoints)
    hidden = own.is_hidden
    one_way = {peer for peer, its in peers if its.host != own.host and its.is_hidden != hidden}
    return overlay.neighbours(spec.node_rank, len(spec.endpoints)) | one_way


def discard(connection: Connection) -> None:
    connection.socket.close()
    close_files(connection)


def close_files(connection: Connection) -> None:
    """Close the descriptors of the shared memory, which an executor needs only to map it."""
    for fd in (connection.rings, connection.arena):
        if fd is not None:
            os.close(fd)


def _dials(spec: MeshSpec, a: int, b: int) -> bool:
    """Say whether `a` dials `b` in a formation: the lower does, unless only it can be reached."""
    hidden_a, hidden_b = spec.endpoints[a].is_hidden, spec.endpoints[b].is_hidden
    return a < b if hidden_a == hidden_b else hidden_a
