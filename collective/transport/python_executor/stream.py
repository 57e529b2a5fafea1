"""The frames of one TCP connection, written from and read into their calls' own buffers.

No asyncio transport stands in between, since one would keep views of a call's buffers for longer
than anybody can tell. Each turn makes one system call, so a connection cannot starve the loop.
"""

import asyncio
import contextlib
import errno
import socket
import time
from collections import deque
from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import Protocol

from collective.buffers import Bytes
from collective.transport import sockets
from collective.transport.bundle import Bundle, Socket
from collective.transport.codec import ProtocolError
from collective.transport.frames import HEADER_BYTES, Header

_STAGE_BYTES = 16 << 10
_BATCH_BYTES = 256 << 10
_BATCH_FRAMES = 64
_MAX_PARTS = 512
_UNSENT_CHECK_SECONDS = 0.001
# A peer that keeps on writing must not hold up `read_all`.
_MAX_READS = 1 << 14


class Segment(Protocol):
    """A task whose memory a frame borrows."""

    def live(self) -> bool:
        """Return False once its call has begun to stop."""

    def frame(self) -> tuple[Header, list[Bytes]]: ...

    def is_parting(self) -> bool:
        """Return whether it counts as sent only once it has left this host."""

    def finish(self) -> None: ...


class Transfer:
    """Bytes on their way. `done` is called after the last of them."""

    def __init__(
        self,
        parts: Iterable[Bytes | bytes],
        done: Callable[[], None] | None = None,
        segment: Segment | None = None,
    ) -> None:
        views = (memoryview(part) if isinstance(part, bytes) else part.data for part in parts)
        self.parts = deque(view for view in views if view)
        self.size = self.left = sum(map(len, self.parts))
        self.done = done
        self.segment = segment

    def advance(self, size: int) -> None:
        self.left -= size
        while size and size >= len(self.parts[0]):
            size -= len(self.parts.popleft())
        if size:
            self.parts[0] = self.parts[0][size:]

    def fill(self, data: memoryview) -> None:
        while data:
            size = min(len(data), len(self.parts[0]))
            self.parts[0][:size], data = data[:size], data[size:]
            self.advance(size)

    def withdrawn(self) -> bool:
        return self.segment is not None and not self.segment.live()


class Owner(Protocol):
    def accept(self, slot: int, header: Header) -> Transfer | None:
        """Act on a header, and say where its payload goes, if anywhere."""

    def lost(self, slot: int, error: int) -> None: ...

    def wanted(self, slot: int) -> None: ...

    def turn(self) -> None:
        """Do the work that the connection has made possible, and flush."""


class FrameStream:
    """Borrows a socket from `attach` until it tells its owner `lost`. It never waits for a call.

    Until it is attached, it only queues what is sent. A bundle must have one lane.
    """

    _socket: Socket
    _fd: int

    def __init__(self, slot: int, owner: Owner) -> None:
        self.last_heard = self.last_sent = 0.0
        self._slot, self._owner = slot, owner
        self.attached = self._open = self._wanted = False
        self._write_closed = False
        # The socket is full, and the loop watches it for room.
        self._blocked = False
        self._rereading = False
        self._error = 0
        # Control frames go first. Then come the segments that carry a step onward, which frees
        # their temporaries, and last the fresh ones. `_sending` is the batch being written.
        self._control: deque[Transfer] = deque()
        self._segments: tuple[deque[Segment], ...] = (deque(), deque())
        self._sending: deque[Transfer] = deque()
        # These have been written, and wait until the kernel has sent that many bytes in all.
        self._parting: deque[tuple[int, Segment]] = deque()
        self._written = 0
        self._parting_timer: asyncio.TimerHandle | None = None
        # The input is amid a header (`_staged`), a payload (`_incoming`) or an unwanted one.
        self._staged = b""
        self._incoming: Transfer | None = None
        self._skip = 0
        self._loop = asyncio.get_running_loop()

    def attach(self, sock: Socket) -> None:
        self.last_heard = self.last_sent = time.monotonic()
        self._socket, self._fd = sock, sock.fileno()
        self.attached = self._open = True
        self._loop.add_reader(self._fd, self._readable)
        # TLS may have read ahead already, which the loop cannot see.
        if isinstance(sock, Bundle):
            self._read_again_soon()

    def send(self, header: Header, payload: bytes = b"") -> None:
        """Queue a control frame. One for a connection that has gone is dropped."""
        if not self._write_closed:
            self._control.append(Transfer((header.pack(), payload)))

    def send_segment(self, segment: Segment, *, onward: bool) -> None:
        if not self._write_closed:
            self._segments[not onward].append(segment)

    def has_output(self) -> bool:
        return not self._write_closed and bool(
            self._sending or self._control or any(self._segments)
        )

    def can_write(self) -> bool:
        return self._open and not self._blocked and self.has_output()

    def flush(self, *, last: bool = False) -> None:
        """Write what the socket takes of one batch. With `last`, an empty queue ends the output."""
        if not (self.attached or self._wanted) and self.has_output():
            self._wanted = True
            self._owner.wanted(self._slot)
        if self.can_write():
            if not self._sending:
                self._fill_batch()
            if self._sending:
                self._write()
        if last and self._open and not self._write_closed and not self.has_output():
            self._shut(socket.SHUT_WR)

    def close(self) -> None:
        """Write what the socket takes without waiting, and end the connection."""
        while self.can_write():
            self.flush()
        self.lose(0)

    def read_all(self) -> None:
        """Read what has reached this host."""
        for _ in range(_MAX_READS):
            if not (self._open and self._try_to_read()):
                return

    def divert(self, segment: Segment, parts: list[Bytes]) -> None:
        """If this segment is being read, read the rest of it into these parts instead."""
        if (incoming := self._incoming) is not None and incoming.segment is segment:
            self._incoming = Transfer(parts, incoming.done, segment)
            self._incoming.advance(incoming.size - incoming.left)

    def withdraw(self) -> None:
        """Let go of the memory of the calls that are stopping."""
        self._parting = deque(each for each in self._parting if each[1].live())
        if self._incoming is not None and self._incoming.withdrawn():
            self._skip, self._incoming = self._incoming.left, None
        batch, self._sending = self._sending, deque()
        for frame in batch:
            if not frame.withdrawn():
                self._sending.append(frame)
            elif frame.left < frame.size:
                # A frame that has begun must end, so the rest of it is copied.
                self._sending.append(Transfer([b"".join(frame.parts)]))

    def lose(self, error: int) -> None:
        """End the connection. The calls that need it stall until the node aborts them."""
        if self._open:
            self._finish_sent()
            self._open = False
            self._loop.remove_reader(self._fd)
            self._shut(socket.SHUT_RDWR)
            self._incoming = None
            self._owner.lost(self._slot, error)

    def _shut(self, how: int) -> None:
        self._write_closed = True
        self._unblock()
        self._sending, self._control, self._segments = deque(), deque(), (deque(), deque())
        with contextlib.suppress(OSError):
            self._socket.shutdown(how)

    def _fill_batch(self) -> None:
        size = 0
        while size < _BATCH_BYTES and len(self._sending) < _BATCH_FRAMES:
            if self._control:
                frame = self._control.popleft()
            elif queue := self._segments[0] or self._segments[1]:
                if not (segment := queue.popleft()).live():
                    continue
                header, payload = segment.frame()
                frame = Transfer((header.pack(), *payload), segment.finish, segment)
            else:
                return
            self._sending.append(frame)
            size += frame.size

    def _write(self) -> None:
        parts = islice(chain.from_iterable(frame.parts for frame in self._sending), _MAX_PARTS)
        try:
            written = self._socket.sendmsg(list(parts), (), socket.MSG_NOSIGNAL)
        except BlockingIOError:
            self._blocked = True
            self._loop.add_writer(self._fd, self._writable)
            return
        except OSError as error:
            # What has arrived is still read: the peer's last words may say why it left.
            self._error = error.errno or 0
            self._shut(socket.SHUT_RDWR)
            self._read_again_soon()
            return
        self.last_sent = time.monotonic()
        while written:
            frame = self._sending[0]
            size = min(written, frame.left)
            frame.advance(size)
            written -= size
            self._written += size
            if not frame.left:
                self._sending.popleft()
                if frame.segment and frame.segment.is_parting():
                    self._parting.append((self._written, frame.segment))
                elif frame.done:
                    frame.done()
        self._finish_sent()

    def _finish_sent(self) -> None:
        """If this process died, a reset would make the kernel discard what it has not sent."""
        if not self._parting or not self._open:
            return
        sent = self._written
        with contextlib.suppress(OSError):
            sent -= sockets.unsent(self._socket)
        while self._parting and self._parting[0][0] <= sent:
            self._parting.popleft()[1].finish()
        if self._parting and self._parting_timer is None:
            self._parting_timer = self._loop.call_later(_UNSENT_CHECK_SECONDS, self._check_unsent)

    def _check_unsent(self) -> None:
        self._parting_timer = None
        self._finish_sent()

    def _unblock(self) -> None:
        if self._blocked:
            self._blocked = False
            self._loop.remove_writer(self._fd)

    def _writable(self) -> None:
        self._unblock()
        self._owner.turn()

    def _read_again_soon(self) -> None:
        """After a reset uvloop calls a reader only once, so read on until it would block."""
        if not self._rereading:
            self._rereading = True
            self._loop.call_soon(self._read_again)

    def _read_again(self) -> None:
        self._rereading = False
        if self._open:
            self._readable()

    def _readable(self) -> None:
        if self._try_to_read():
            self._read_again_soon()
        elif self._open:
            return
        self._owner.turn()

    def _try_to_read(self) -> bool:
        """Return whether any bytes came."""
        try:
            if self._read():
                self.last_heard = time.monotonic()
                return True
            self.lose(self._error)
        except BlockingIOError:
            pass
        except OSError as error:
            self.lose(error.errno or 0)
        except ProtocolError:
            self.lose(errno.EPROTO)
        except MemoryError:
            self.lose(errno.ENOMEM)
        return False

    def _read(self) -> int:
        if (incoming := self._incoming) is not None:
            size = self._socket.recvmsg_into(list(islice(incoming.parts, _MAX_PARTS)))[0]
            self._finish_sent()
            incoming.advance(size)
            self._finish_if_whole(incoming)
            return size
        data = self._socket.recv(max(_STAGE_BYTES, min(self._skip, _BATCH_BYTES)))
        # A peer may say that it has left, which must not find a send that it took unfinished.
        self._finish_sent()
        self._parse(memoryview(self._staged + data))
        return len(data)

    def _parse(self, data: memoryview) -> None:
        while data and self._open:
            if (incoming := self._incoming) is not None:
                size = min(len(data), incoming.left)
                incoming.fill(data[:size])
                self._finish_if_whole(incoming)
            elif self._skip:
                size = min(len(data), self._skip)
                self._skip -= size
            elif len(data) >= HEADER_BYTES:
                size, header = HEADER_BYTES, Header.unpack(data)
                self._incoming = self._owner.accept(self._slot, header)
                self._skip = header.length if self._incoming is None else 0
            else:
                break
            data = data[size:]
        self._staged = bytes(data)

    def _finish_if_whole(self, incoming: Transfer) -> None:
        if not incoming.left:
            self._incoming = None
            if incoming.done:
                incoming.done()
