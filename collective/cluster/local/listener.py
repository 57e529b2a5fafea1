"""A process's status socket, at which all of its nodes answer.

Its name is in the abstract Unix namespace, so nothing outlives the process, even after `kill -9`.
It takes one descriptor and no thread: each node's loop watches it, and any of them may accept.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import socket
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar, cast

from collective.cluster.local import messages
from collective.cluster.local.messages import Describe, LocalNode, Relay, Relayed
from collective.errors import CollectiveError
from collective.transport import sockets
from collective.transport.codec import ProtocolError
from collective.transport.handshake import PROTOCOL_VERSION
from collective.transport.waiting import Tasks

T = TypeVar("T")

log = logging.getLogger("collective")

# No more than this many queries are left waiting for a silent orchestrator.
_MAX_RELAYED = 8


class _Shared:
    """The socket is open while there are `listings`. Only runtimes' threads take the lock."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.numbers = itertools.count()
        self.listings: dict[int, Listing] = {}
        self.socket: socket.socket | None = None


_shared = _Shared()
# The child's copy of the socket is disarmed in `transport/sockets.py`.
os.register_at_fork(after_in_child=lambda: _Shared.__init__(_shared))


class _Borrowed:
    """A listener that its acceptor does not close."""

    def __init__(self, listener: socket.socket) -> None:
        self.fileno, self.accept = listener.fileno, listener.accept

    def close(self) -> None:
        pass


class Listing:
    """Shows one node at the socket, for the length of an `async with` block on the node's loop.

    `describe` gets the listing's number and a question. `status` is that of the node's rendezvous.
    """

    def __init__(
        self,
        describe: Callable[[int, bytes], LocalNode],
        status: Callable[[bytes], Awaitable[bytes]],
    ) -> None:
        self._describe, self._status = describe, status
        self._shared, self._number = _shared, next(_shared.numbers)
        self._loop = asyncio.get_running_loop()
        self._tasks = Tasks()
        self._acceptor: sockets.Acceptor | None = None
        self._relayed = 0

    async def __aenter__(self) -> None:
        shared = self._shared
        parts = messages.PREFIX, os.geteuid(), PROTOCOL_VERSION, os.getpid(), os.urandom(8).hex()
        try:
            with shared.lock:
                shared.socket = shared.socket or sockets.listen("-".join(map(str, parts)))
                shared.listings[self._number] = self
                listener = cast(socket.socket, _Borrowed(shared.socket))
        except OSError as error:
            log.info("`collective status` will need an address: %s", sockets.explain(error))
        else:
            self._acceptor = sockets.Acceptor([listener], self._serve, self._tasks)

    async def __aexit__(self, *_: object) -> None:
        if self._acceptor is None:
            return
        self._acceptor.close()
        with (shared := self._shared).lock:
            del shared.listings[self._number]
            if not shared.listings and shared.socket is not None:
                shared.socket.close()
                shared.socket = None
        # What other loops have handed to this one becomes a task, which ends with the loop.
        await asyncio.sleep(0)
        await self._tasks.close()

    async def _serve(self, sock: socket.socket) -> None:
        with sock, contextlib.suppress(OSError, ProtocolError):
            if messages.own_process_at(sock) is None:
                return
            answer: list[LocalNode] | Relayed
            match await messages.read(sock, Describe | Relay, messages.MAX_REQUEST):
                case Describe(question):
                    answer = await self._on_each(None, lambda each: each._described(question))
                case Relay(number, question):
                    relayed = await self._on_each(number, lambda each: each._relay(question))
                    answer = relayed[0] if relayed else Relayed(error="the node has closed.")
            await messages.write(sock, answer)

    async def _on_each(
        self, only: int | None, job: Callable[["Listing"], Coroutine[Any, Any, T]]
    ) -> list[T]:
        """Run `job` on the listings' own loops, and leave out those that close meanwhile."""
        with self._shared.lock:
            futures = [
                asyncio.wrap_future(asyncio.run_coroutine_threadsafe(job(each), each._loop))
                for number, each in self._shared.listings.items()
                if only in (None, number)
            ]
        outcomes = await asyncio.gather(*futures, return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                log.error("cannot report this node's status", exc_info=outcome)
        return [outcome for outcome in outcomes if not isinstance(outcome, BaseException)]

    async def _described(self, question: bytes) -> LocalNode:
        return self._describe(self._number, question)

    async def _relay(self, question: bytes) -> Relayed:
        """A query that is late is not withdrawn, so that those which are left can be counted."""
        relayed = Relayed(error="the orchestrator does not answer.", slow=True)

        async def ask() -> None:
            nonlocal relayed
            try:
                relayed = Relayed(await self._status(question))
            except CollectiveError as error:
                relayed = Relayed(error=str(error))
            finally:
                self._relayed -= 1

        if self._relayed < _MAX_RELAYED:
            self._relayed += 1
            await asyncio.wait([self._tasks.spawn(ask())], timeout=messages.RELAY_SECONDS)
        return relayed
