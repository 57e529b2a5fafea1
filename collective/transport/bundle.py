"""A connection that is encrypted, or spread over several TCP connections, in a socket's guise."""

import asyncio
import contextlib
import errno
import logging
import os
import select
import socket
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from collective import _core

log = logging.getLogger("collective.transport")

ALTERED = (
    "an encrypted record failed its check, so something on the path has altered, dropped or "
    "replayed bytes"
)
_TROUBLE = select.EPOLLERR | select.EPOLLHUP
# Without a descriptor for a poller, the lanes are tried this often.
_RETRY_SECONDS = 0.002


class Bundle:
    """Owns `sock`, which is its first lane, and each that joins it. `core/bundle.h` does the work.

    It differs from a socket in two ways. It may hold bytes that it has read ahead, so it must be
    read until it would block before anybody waits for more. And it may take bytes for which the
    kernel has no room. It sends those as the loop runs, unless it is closed first.
    """

    def __init__(self, sock: socket.socket) -> None:
        from collective import _core

        self.sockets = [sock]
        self.fileno, self.getsockname = sock.fileno, sock.getsockname
        self.getpeername = sock.getpeername
        self._core: _core.Bundle | None = _core.Bundle(sock.fileno())
        self._loop = asyncio.get_running_loop()
        self._poller: select.epoll | None = None
        self._retry: asyncio.TimerHandle | None = None
        self._stirred = {select.EPOLLIN: asyncio.Event(), select.EPOLLOUT: asyncio.Event()}
        self._ends_after_backlog = self._has_warned = False

    @property
    def core(self) -> "_core.Bundle":
        if self._core is None:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        return self._core

    @property
    def is_striped(self) -> bool:
        """With several lanes, `fileno` is only the first one's, and `stirred` does the waiting."""
        return len(self.sockets) > 1

    def join(self, other: "Socket") -> None:
        """Take over a connection that has one lane. If this fails, that is still the caller's."""
        lane = other if isinstance(other, Bundle) else Bundle(other)
        self._stop_watching()
        self.core.join(lane.hand_over())
        self.sockets += lane.sockets

    def hand_over(self) -> "_core.Bundle":
        """Leave the reading and the writing to somebody else. The sockets stay with this object."""
        core, self._core = self.core, None
        self._stop_watching()
        return core

    def close(self) -> None:
        self._core = None
        self._stop_watching()
        for sock in self.sockets:
            sock.close()

    def shutdown(self, how: int) -> None:
        self._ends_after_backlog = how == socket.SHUT_WR and self._flush()
        for sock in () if self._ends_after_backlog else self.sockets:
            sock.shutdown(how)

    def setsockopt(self, level: int, option: int, value: Any) -> None:
        for sock in self.sockets:
            sock.setsockopt(level, option, value)

    def recv(self, limit: int) -> bytes:
        room = np.empty(limit, np.uint8)
        return room[: self._checked(self.core.read, [room])].tobytes()

    def recvmsg_into(self, parts: Iterable[Any]) -> tuple[int]:
        return (self._checked(self.core.read, parts),)

    def send(self, data: bytes, flags: int = 0) -> int:
        return self.sendmsg([data])

    def sendmsg(self, parts: Iterable[Any], ancillary: object = (), flags: int = 0) -> int:
        sent = self._checked(self.core.write, parts)
        self._flush()
        return sent

    def unsent(self) -> int:
        return self.core.unsent()

    async def stirred(self, event: int) -> None:
        """Wait for EPOLLIN or EPOLLOUT on any lane, after a read or a write that would block."""
        self._watch()
        self._stirred[event].clear()
        await self._stirred[event].wait()

    def _checked(self, transfer: Callable[[list[Any]], int], parts: Iterable[Any]) -> int:
        """A session with the orchestrator, or a topic, goes on over a new connection unnoticed."""
        try:
            return transfer(list(parts))
        except OSError as error:
            if error.errno == errno.EBADMSG and not self._has_warned:
                self._has_warned, peer = True, "a peer"
                with contextlib.suppress(OSError):
                    peer = self.getpeername()[0]
                log.warning("ending a connection with %s: %s", peer, ALTERED)
            raise

    def _flush(self) -> bool:
        """Return whether a backlog is left, which is then seen to."""
        if has_backlog := self.core.flush():
            self._watch()
        return has_backlog

    def _watch(self) -> None:
        if self._poller is None and self._retry is None:
            try:
                self._start_poller()
            except OSError:
                self._retry = self._loop.call_later(_RETRY_SECONDS, self._try_again)

    def _start_poller(self) -> None:
        events = select.EPOLLET | select.EPOLLOUT | select.EPOLLIN * self.is_striped
        with contextlib.ExitStack() as undo:
            poller = undo.enter_context(select.epoll())
            for sock in self.sockets:
                poller.register(sock, events)
            self._loop.add_reader(poller.fileno(), self._poll, poller)
            self._poller = poller
            undo.pop_all()

    def _stop_watching(self) -> None:
        if (poller := self._poller) is not None:
            self._poller = None
            self._loop.remove_reader(poller.fileno())
            poller.close()
        if (retry := self._retry) is not None:
            self._retry = None
            retry.cancel()
        for stirred in self._stirred.values():
            stirred.set()

    def _try_again(self) -> None:
        self._retry = None
        self._stir(select.EPOLLIN | select.EPOLLOUT)

    def _poll(self, poller: select.epoll) -> None:
        happened = 0
        for _, events in poller.poll(0, len(self.sockets)):
            happened |= events
        self._stir(happened)

    def _stir(self, happened: int) -> None:
        for event, stirred in self._stirred.items():
            if happened & (event | _TROUBLE):
                stirred.set()
        if not self._flush() and self._ends_after_backlog:
            with contextlib.suppress(OSError):
                self.shutdown(socket.SHUT_WR)


Socket: TypeAlias = socket.socket | Bundle
