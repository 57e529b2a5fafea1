"""A participant's connections to the others, through its node's listener and handshake.

Each transfer of a part has a connection to itself, and so has each pair of a putter and a getter.
None of them carries a collective. So weights never queue ahead of an all-reduce, and a stalled
transfer is ended by closing its connection, which breaks no group.
"""

import asyncio
import contextlib
import itertools
import logging
import socket
from collections.abc import Awaitable, Callable

from collective.channels.messages import Answer, Feed, Opening, Pull
from collective.cluster.orchestrator.channel_messages import CallBack, Contact, Summon
from collective.cluster.orchestrator.participation import Participation
from collective.errors import CollectiveError
from collective.limits import few_descriptors
from collective.transport import handshake, sockets
from collective.transport.bundle import Socket
from collective.transport.codec import ProtocolError
from collective.transport.connector import DialError, Outcome, dial_any, tune, widen
from collective.transport.listener import Admit, Listener
from collective.transport.pipe import LocalPipe, Pipe, SocketPipe
from collective.transport.sockets import explain
from collective.transport.waiting import Tasks, patience

log = logging.getLogger("collective.channels")

# A participant gives this in the handshake, where a node gives its node rank.
_NO_RANK = (1 << 32) - 1
# So many connections are kept for the next version.
_MAX_IDLE = 16
_HINT = "a firewall needs the option ports, and NAT needs advertise too"


class Peers:
    """A tenant of `listener`. `serve` is given each request that comes, with its connection."""

    def __init__(
        self,
        listener: Listener,
        own: Contact,
        session: Participation,
        serve: Callable[[Pipe, Pull | Feed], Awaitable[None]],
        tasks: Tasks,
    ) -> None:
        self._listener, self._config, self._own = listener, listener.config, own
        self._session, self._serve, self._tasks = session, serve, tasks
        self._idle: list[tuple[int, SocketPipe]] = []
        self._tickets = itertools.count()
        self._summoned: dict[int, asyncio.Future[SocketPipe]] = {}
        # These could not be dialled, and have called back.
        self._hidden: dict[int, None] = {}
        self._has_warned = False
        listener.add(self)

    def close(self) -> None:
        self._listener.remove(self)
        while self._idle:
            self._idle.pop()[1].close()

    def is_near(self, contact: Contact) -> bool:
        return contact.endpoint.host == self._own.endpoint.host

    # This participant asks.

    async def connect(self, contact: Contact, seconds: float) -> Pipe:
        """Return a connection, or raise OSError. Each step gets so many seconds.

        A participant that cannot be dialled, as behind NAT, is asked to dial this one.
        """
        if contact.id == self._own.id:
            near, far = LocalPipe.pair()
            self._host(far)
            return near
        for entry in [entry for entry in self._idle if entry[0] == contact.id]:
            self._idle.remove(entry)
            if entry[1].is_idle():
                return entry[1]
            entry[1].close()
        if limit := few_descriptors():
            raise OSError(f"{self._own.label} can make no connection, as {limit}")
        obstacle = "it listens on loopback alone"
        if contact.id in self._hidden:
            obstacle = "it could not be dialled"
            del self._hidden[contact.id]
        elif self.is_near(contact) or not contact.endpoint.is_hidden:
            try:
                return await self._dial(contact, seconds)
            except DialError as error:
                if error.outcome in (Outcome.STALLED, Outcome.EXHAUSTED) or self.is_near(contact):
                    raise OSError(str(error)) from None
                obstacle = str(error)
        if (pipe := await self._summon(contact, seconds)) is None:
            raise OSError(f"{obstacle}, and it did not call back; {_HINT}")
        self._hidden[contact.id] = None
        if len(self._hidden) > 64 * _MAX_IDLE:
            del self._hidden[next(iter(self._hidden))]
        return pipe

    def keep(self, contact: Contact, pipe: Pipe) -> None:
        """Take back a connection whose request is over."""
        if not isinstance(pipe, SocketPipe):
            return pipe.close()
        self._idle.append((contact.id, pipe))
        if len(self._idle) > _MAX_IDLE:
            self._idle.pop(0)[1].close()
        return None

    async def _dial(self, contact: Contact, seconds: float) -> SocketPipe:
        async def introduce(sock: socket.socket) -> handshake.Proven:
            purpose, terms = handshake.Purpose.CONNECTION, self._listener.terms(sock)
            return await handshake.introduce(sock, purpose, terms, _context(contact), _NO_RANK)

        addresses = contact.endpoint.seen_from(self._own.endpoint.host)
        proven = await dial_any(addresses, seconds, seconds, introduce)
        return self._pipe(await widen(proven, self._listener, seconds))

    async def _summon(self, contact: Contact, seconds: float) -> SocketPipe | None:
        ticket, answered = next(self._tickets), asyncio.get_running_loop().create_future()
        self._summoned[ticket] = answered
        try:
            with contextlib.suppress(TimeoutError, CollectiveError):
                async with patience(2 * seconds):
                    if (await self._session.call(Summon(contact.id, ticket)))[0]:
                        await asyncio.wait([answered])
        except BaseException:
            if answered.done():
                answered.result().close()
            raise
        finally:
            del self._summoned[ticket]
        return answered.result() if answered.done() else None

    # Others ask.

    def contexts(self, dialler: int) -> dict[bytes, Admit]:
        return {_context(self._own): self._admit} if dialler == _NO_RANK else {}

    def exhausted(self, error: OSError) -> None:
        self._warn(explain(error))

    def _warn(self, limit: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s refuses connections for topics and queues: %s", self._own.label, limit)

    def call_back(self, call: CallBack) -> None:
        async def answer() -> None:
            with contextlib.suppress(DialError):
                pipe = await self._dial(call.caller, self._config.peer_timeout)
                self._host(pipe, Answer(call.ticket))

        if limit := few_descriptors():
            return self._warn(limit)
        self._tasks.spawn(answer())
        return None

    async def _admit(self, sock: Socket, dialler: int) -> None:
        if limit := few_descriptors():
            self._warn(limit)
            raise ConnectionRefusedError(limit)
        self._host(self._pipe(sock))

    def _pipe(self, sock: Socket) -> SocketPipe:
        tune(sock, self._config.peer_timeout)
        sockets.keep_alive(sock, self._config.peer_timeout)
        return SocketPipe(sock)

    def _host(self, pipe: Pipe, answer: Answer | None = None) -> None:
        # A task that is cancelled before it starts runs no code, so a callback cleans up after it.
        undo = contextlib.ExitStack()
        undo.callback(pipe.close)
        self._tasks.spawn(self._listen(pipe, answer, undo)).add_done_callback(
            lambda _: undo.close()
        )

    async def _listen(self, pipe: Pipe, answer: Answer | None, undo: contextlib.ExitStack) -> None:
        try:
            if answer is not None:
                await pipe.send(answer)
            while not isinstance(request := (await pipe.receive(Opening))[0], Answer):
                await self._serve(pipe, request)
        except OSError as error:
            log.debug("a connection for a topic or a queue ended: %s", explain(error))
        except (ProtocolError, MemoryError) as error:
            log.warning("dropped a connection for a topic or a queue: %s", explain(error))
        else:
            answered = self._summoned.get(request.ticket)
            if answered and not answered.done() and isinstance(pipe, SocketPipe):
                undo.pop_all()
                answered.set_result(pipe)


def _context(listener: Contact) -> bytes:
    return f"participant {listener.id}".encode()
