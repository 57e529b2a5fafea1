"""Non-blocking sockets that a forked child does not inherit.

The loop's own ways to dial and listen are avoided: they resolve names in a pool of threads that
outlives them, and they hide their descriptors from the fork hook.
"""

import asyncio
import contextlib
import errno
import fcntl
import logging
import math
import os
import select
import socket
import struct
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any

from collective.address import Address
from collective.limits import limit_met
from collective.transport.bundle import ALTERED, Bundle, Socket
from collective.transport.waiting import Tasks, patience

log = logging.getLogger("collective.transport")

# A stranger is an accepted connection that has not yet shown that it belongs. It has this long.
STRANGER_SECONDS = 5.0
# An acceptor with this many strangers drops the oldest, once that has had `_CROWDED_SECONDS`.
MAX_STRANGERS = 128
_CROWDED_SECONDS = 0.5
# The kernel doubles its pause after each SYN that is lost, so a dial tries afresh this often.
_FRESH_DIAL_SECONDS = 0.25
# Linux has this option from 6.15. It caps TCP's back-off, at one second or more.
_TCP_RTO_MAX_MS = 44
# These are `tcpi_retransmits` and `tcpi_probes`, which any acknowledgement sets back to 0.
_UNANSWERED = struct.Struct("2xBB")
# This is `tcpi_min_rtt`, in microseconds. It has all bits set until there is a sample.
_MIN_RTT = struct.Struct("148xi")
# This asks Linux how many bytes a TCP socket has taken and not yet sent.
_SIOCOUTQNSD = 0x894B

_tracked: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()
# This keeps a fork from falling between making a socket and tracking it.
_tracking = threading.RLock()
_FORK_SECONDS = 0.05


def _disarm_in_child() -> None:
    # The descriptors are replaced rather than closed, because objects in the child still hold their
    # numbers, and may close them later.
    _tracking.release()
    descriptors = [fd for sock in list(_tracked) if (fd := sock.fileno()) >= 0]
    _tracked.clear()
    if descriptors:
        null = os.open(os.devnull, os.O_RDWR)
        for fd in descriptors:
            os.dup2(null, fd, inheritable=False)
        os.close(null)


os.register_at_fork(
    before=_tracking.acquire, after_in_parent=_tracking.release, after_in_child=_disarm_in_child
)


@contextlib.contextmanager
def closed_on_failure(sock: Socket) -> Iterator[None]:
    try:
        yield
    except BaseException:
        sock.close()
        raise


@contextlib.contextmanager
def aborted_on_failure(sock: Socket) -> Iterator[None]:
    """A failure resets the connection, so that what was still to be sent does not arrive later."""
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        sock.close()
        raise


def _track(make: Callable[[], socket.socket]) -> socket.socket:
    # A signal handler may have interrupted a fork's hooks, and wait for this socket.
    is_held = _tracking.acquire(timeout=_FORK_SECONDS)
    try:
        sock = make()
        _tracked.add(sock)
    finally:
        if is_held:
            _tracking.release()
    with closed_on_failure(sock):
        sock.setblocking(False)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Dialled sockets need it too, or their TIME_WAIT would keep a listener off that port.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return sock


def _open(where: Address | str) -> tuple[socket.socket, Any]:
    if isinstance(where, str):
        return _track(lambda: socket.socket(socket.AF_UNIX)), f"\0{where}"
    family, _, _, _, target = socket.getaddrinfo(
        where.host.encode(), where.port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST
    )[0]
    return _track(lambda: socket.socket(family)), target


def listen(where: Address | str) -> socket.socket:
    """Listen at an IP address, or at a name in the abstract Unix namespace."""
    sock, target = _open(where)
    with closed_on_failure(sock):
        if sock.family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        sock.bind(target)
        sock.listen(4096)
    return sock


async def dial(where: Address | str, *, within: float = math.inf) -> socket.socket:
    """Connect to an IP address, or to a name in the abstract Unix namespace.

    The first attempt stays open, however long the round trip is. A second one beside it is made
    anew again and again, so a path that comes back is found soon, and `within` so many seconds.
    """
    attempts, seconds = [_attempt(where)], min(within, _FRESH_DIAL_SECONDS)
    try:
        while (sock := await _first_writable(attempts, seconds)) is None:
            if len(attempts) > 1:
                attempts.pop().close()
            with contextlib.suppress(OSError):
                attempts.append(_attempt(where))
        code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        # A dial to a free local port can be given that very port, and connect to itself.
        if code == 0 and sock.getsockname() == sock.getpeername():
            code = errno.ECONNREFUSED
        if code:
            raise OSError(code, os.strerror(code))
        attempts.remove(sock)
        return sock
    finally:
        for attempt in attempts:
            attempt.close()


def _attempt(where: Address | str) -> socket.socket:
    sock, target = _open(where)
    with closed_on_failure(sock):
        if (code := sock.connect_ex(target)) not in (0, errno.EINPROGRESS):
            raise OSError(code, os.strerror(code))
    return sock


async def _first_writable(socks: Sequence[socket.socket], seconds: float) -> socket.socket | None:
    loop, ready = asyncio.get_running_loop(), asyncio.Queue[socket.socket | None]()
    timer = loop.call_later(seconds, ready.put_nowait, None)
    try:
        for sock in socks:
            loop.add_writer(sock.fileno(), ready.put_nowait, sock)
        return await ready.get()
    finally:
        timer.cancel()
        for sock in socks:
            loop.remove_writer(sock.fileno())


def local_address(sock: Socket) -> Address:
    return _numeric(sock.getsockname())


def peer_address(sock: Socket) -> Address:
    return _numeric(sock.getpeername())


def _numeric(name: Any) -> Address:
    host, port = socket.getnameinfo(name, socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)
    return Address(host, int(port))


def keep_alive(sock: Socket, seconds: float) -> None:
    """Have the kernel end the connection about `seconds` after the other host has vanished."""
    interval = int(min(max(seconds, 10), 3600) / 5)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 4)


def cap_back_off(sock: Socket, seconds: float) -> None:
    """Have the kernel retransmit at least this often, if it can be told to."""
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.IPPROTO_TCP, _TCP_RTO_MAX_MS, int(1000 * min(max(seconds, 1), 120)))


def is_unanswered(sock: Socket) -> bool:
    """Return whether the other host acknowledges nothing, as in an outage.

    The kernel of a process that is merely stopped goes on acknowledging.
    """
    # One probe may simply be on its way.
    return any(retransmits or probes > 1 for retransmits, probes in _tcp_info(sock, _UNANSWERED))


def round_trip(sock: Socket) -> float:
    """Return the least seconds that the kernel has measured to the other host and back, or 0."""
    return min((max(micros, 0) / 1e6 for (micros,) in _tcp_info(sock, _MIN_RTT)), default=0.0)


def _tcp_info(sock: Socket, fields: struct.Struct) -> Iterator[tuple[int, ...]]:
    for each in sock.sockets if isinstance(sock, Bundle) else [sock]:
        with contextlib.suppress(OSError, struct.error):
            yield fields.unpack(each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, fields.size))


def unsent(sock: Socket) -> int:
    """Return how many of the bytes that it has taken are yet to leave this host."""
    if isinstance(sock, Bundle):
        return sock.unsent()
    return int.from_bytes(fcntl.ioctl(sock.fileno(), _SIOCOUTQNSD, bytes(4)), sys.byteorder)


def explain(error: BaseException) -> str:
    """Word a failure as a clause of a message."""
    if limit := limit_met(error):
        return limit
    if isinstance(error, OSError) and error.errno == errno.EBADMSG:
        return ALTERED
    if isinstance(error, OSError) and error.strerror:
        return error.strerror[0].lower() + error.strerror[1:]
    return str(error) or ("no answer" if isinstance(error, TimeoutError) else repr(error))


async def readable(sock: Socket) -> None:
    """Wait for more to come. A bundle may hold bytes, so it must have been read dry first."""
    if isinstance(sock, Bundle) and sock.is_striped:
        return await sock.stirred(select.EPOLLIN)
    loop = asyncio.get_running_loop()
    return await _ready(sock.fileno(), loop.add_reader, loop.remove_reader)


async def writable(sock: Socket) -> None:
    if isinstance(sock, Bundle) and sock.is_striped:
        return await sock.stirred(select.EPOLLOUT)
    loop = asyncio.get_running_loop()
    return await _ready(sock.fileno(), loop.add_writer, loop.remove_writer)


async def _ready(fd: int, watch: Callable[..., object], unwatch: Callable[[int], object]) -> None:
    ready = asyncio.Event()
    watch(fd, ready.set)
    try:
        await ready.wait()
    finally:
        unwatch(fd)


async def receive_some(sock: Socket, limit: int) -> bytes:
    """Read between 1 and `limit` bytes. The end of the stream is a ConnectionResetError."""
    while True:
        with contextlib.suppress(BlockingIOError):
            if data := sock.recv(limit):
                return data
            raise ConnectionResetError(errno.ECONNRESET, "the connection was closed")
        await readable(sock)


async def receive(sock: Socket, size: int) -> bytes:
    """Read exactly `size` bytes, and not one more."""
    data = b""
    while len(data) < size:
        data += await receive_some(sock, size - len(data))
    return data


async def send(sock: Socket, data: bytes) -> None:
    while data:
        try:
            data = data[sock.send(data, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            await writable(sock)


def drop_sent(unsent: deque[memoryview], sent: int) -> None:
    """Take so many bytes off the front of a queue."""
    while unsent and sent >= len(unsent[0]):
        sent -= len(unsent.popleft())
    if sent:
        unsent[0] = unsent[0][sent:]


class Acceptor:
    """Owns `listeners`, and passes each connection to `admit`.

    If `admit` returns, it has taken the socket. If it raises, stalls or is crowded out, the socket
    is closed here. `exhausted` hears of each failure to accept that a limit of the host has caused.
    """

    def __init__(
        self,
        listeners: Sequence[socket.socket],
        admit: Callable[[socket.socket], Coroutine[Any, Any, None]],
        tasks: Tasks,
        exhausted: Callable[[OSError], object] = lambda _: None,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._listeners = list(listeners)
        self._admit, self._exhausted = admit, exhausted
        self._tasks = tasks
        # Each stranger's task maps to the time at which it came, so the oldest is first.
        self._strangers: dict[asyncio.Task[None], float] = {}
        self._pause: asyncio.TimerHandle | None = None
        self._resume()

    def close(self) -> None:
        """The ports are free at once; connections not yet admitted close as their tasks end."""
        if self._pause is not None:
            self._pause.cancel()
        while self._listeners:
            listener = self._listeners.pop()
            self._loop.remove_reader(listener.fileno())
            listener.close()
        for task in self._strangers:
            task.cancel()

    def _resume(self) -> None:
        self._pause = None
        for listener in self._listeners:
            self._loop.add_reader(listener.fileno(), self._accept, listener)

    def _rest(self) -> None:
        for listener in self._listeners:
            self._loop.remove_reader(listener.fileno())
        self._pause = self._pause or self._loop.call_later(0.02, self._resume)

    def _accept(self, listener: socket.socket) -> None:
        if len(self._strangers) >= MAX_STRANGERS:
            oldest, came = next(iter(self._strangers.items()))
            if self._loop.time() - came < _CROWDED_SECONDS:
                return self._rest()
            oldest.cancel()
            return None
        try:
            sock = _track(lambda: listener.accept()[0])
        except (BlockingIOError, ConnectionError):
            return None
        except OSError as error:
            log.debug("cannot accept a connection: %s", explain(error))
            self._rest()
            if limit_met(error):
                self._exhausted(error)
            return None
        # A task that is cancelled before it starts runs no code, so a callback cleans up after it.
        undo = contextlib.ExitStack()
        task = self._tasks.spawn(self._screen(undo.enter_context(sock), undo))
        self._strangers[task] = self._loop.time()
        task.add_done_callback(self._strangers.pop)
        task.add_done_callback(lambda _: undo.close())
        return None

    async def _screen(self, sock: socket.socket, undo: contextlib.ExitStack) -> None:
        try:
            async with patience(STRANGER_SECONDS):
                await self._admit(sock)
                undo.pop_all()
        except OSError as error:
            with contextlib.suppress(OSError):
                log.info("dropped a connection from %r: %s", sock.getpeername(), explain(error))
