"""A relay on loopback that records, and can alter, every TCP connection that this process dials.

Only the address that is dialled changes. The bytes are the product's own, on real sockets.
"""

import contextlib
import ctypes
import socket
import struct
import threading
from unittest import mock

import psutil

from collective.address import Address
from collective.transport import sockets
from collective.transport.handshake import Purpose

# This is the clear opening, as `collective.transport.handshake` describes it.
_OPENING = struct.Struct("!15sHB??BII32s")
ENCRYPTS_AT = 19
RECORD_HEADER = 5
ALERT, HANDSHAKE, SEALED = 21, 22, 23
_LIBC = ctypes.CDLL(None)


class Flow:
    """One direction of a connection. `pieces` has what its sender wrote, before any change.

    The first piece is the clear opening. If that says `encrypts`, each later one is a TLS record.
    """

    def __init__(self):
        self.pieces = []
        self.purpose = self.encrypts = self.rank = None

    def __bytes__(self):
        return b"".join(self.pieces)

    def __len__(self):
        return sum(map(len, self.pieces))

    @property
    def records(self):
        return self.pieces[1:]

    def read(self, file):
        """Return the next piece, or nothing at the end."""
        if not self.pieces:
            if len(piece := file.read(_OPENING.size)) == _OPENING.size:
                _, _, self.purpose, _, self.encrypts, _, _, self.rank, _ = _OPENING.unpack(piece)
        elif self.encrypts:
            piece = file.read(RECORD_HEADER)
            piece += file.read(int.from_bytes(piece[3:]))
        else:
            piece = file.read1(1 << 16)
        if piece:
            self.pieces.append(piece)
        return piece


class Link:
    """One TCP connection. `up` is what its dialler sends, and `down` what its listener does."""

    def __init__(self, near, far):
        self.up, self.down, self.is_open = Flow(), Flow(), True
        self.sockets, self._lock = (near, far), threading.Lock()

    def reset(self):
        """Connecting a TCP socket to no address aborts it, even while a thread waits on it."""
        for sock in self.sockets:
            with self._lock, contextlib.suppress(OSError):
                _LIBC.connect(sock.fileno(), bytes(16), 16)
                sock.shutdown(socket.SHUT_RDWR)

    def close(self):
        with self._lock:
            for sock in self.sockets:
                sock.close()
        self.is_open = False


class Relay(contextlib.ExitStack):
    """`alter(link, flow, piece)` returns the bytes to pass on in a piece's place. It may wait.

    With a `buffer` of so many bytes, a flow that waits soon holds up its sender.
    """

    def __init__(self, alter=lambda link, flow, piece: piece, buffer=None):
        super().__init__()
        self.alter, self.links = alter, []
        self._buffer, self._dial = buffer, sockets.dial
        self._doors, self._acceptors, self._carriers = {}, [], []
        self._lock, self._earlier = threading.Lock(), _established()

    def __enter__(self):
        self.callback(self._stop)
        self.enter_context(mock.patch.object(sockets, "dial", self._dial_through))
        return self

    def between_peers(self):
        """The connections, open or not, between nodes and guests, in the order of their dials."""
        return [link for link in self.links if link.up.purpose == Purpose.CONNECTION]

    def with_orchestrator(self):
        return [link for link in self.links if link.up.purpose == Purpose.ORCHESTRATOR]

    def lanes(self):
        return [link for link in self.between_peers() if link.is_open]

    def flows(self):
        return [flow for link in self.links for flow in (link.up, link.down)]

    def bypasses(self):
        """This process's TCP connections of which neither end is the relay's."""
        ours = {door.getsockname() for door in self._doors.values()}
        for link in self.links:
            with contextlib.suppress(OSError):
                ours.add(link.sockets[1].getsockname())
        return [ends for ends in _established() - self._earlier if not ours & set(ends)]

    async def _dial_through(self, where, **how):
        if not isinstance(where, str):
            where = self._door_to(tuple(where))
        return await self._dial(where, **how)

    def _door_to(self, target):
        with self._lock:
            # Further streams are dialled at the address that the first one has reached.
            if target in [door.getsockname() for door in self._doors.values()]:
                return Address(*target)
            if target not in self._doors:
                door = self._doors[target] = self._limited(socket.create_server(("127.0.0.1", 0)))
                self._acceptors.append(_started(self._accept, door, target))
            return Address(*self._doors[target].getsockname())

    def _limited(self, sock):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._buffer:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, self._buffer)
        return sock

    def _accept(self, door, target):
        with contextlib.suppress(OSError):
            while True:
                near, far = door.accept()[0], self._limited(socket.socket())
                if far.connect_ex(target):
                    near.close()
                    far.close()
                    continue
                self.links.append(link := Link(near, far))
                self._carriers.append(_started(self._carry, link))

    def _carry(self, link):
        near, far = link.sockets
        with contextlib.closing(link):
            back = _started(self._pump, link, link.down, far, near)
            self._pump(link, link.up, near, far)
            back.join()

    def _pump(self, link, flow, source, sink):
        try:
            with source.makefile("rb") as file:
                while piece := flow.read(file):
                    sink.sendall(self.alter(link, flow, piece))
            sink.shutdown(socket.SHUT_WR)
        except OSError:
            link.reset()

    def _stop(self):
        for door in self._doors.values():
            door.shutdown(socket.SHUT_RDWR)
        for thread in self._acceptors:
            thread.join()
        for link in self.links:
            link.reset()
        for thread in self._carriers:
            thread.join()
        for door in self._doors.values():
            door.close()


def _established():
    found = psutil.Process().net_connections("tcp")
    return {(each.laddr, each.raddr) for each in found if each.status == psutil.CONN_ESTABLISHED}


def _started(work, *arguments):
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def flipped(piece, at):
    return piece[:at] + bytes([piece[at] ^ 1]) + piece[at + 1 :]
