"""Turning an authenticated Unix connection into a shared-memory connection.

The dialler offers the rings and its arena, and the listener answers with its arena. Each message
is one byte. The listener finishes first, as it does in the handshake, and the mesh relies on that.
If either side fails, it hangs up and the dialler tries TCP, whose connection replaces this one.
"""

import array
import contextlib
import errno
import fcntl
import os
import socket
from collections.abc import Iterator

from collective.transport import sockets
from collective.transport.connection import RINGS_FILE_BYTES, Connection

# With its size sealed, no peer can turn another's access to the rings into a SIGBUS.
_SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL


async def offer(sock: socket.socket, arena: int | None) -> Connection:
    """Play the dialler's side. A failure closes every descriptor but `sock` and `arena`."""
    with _closed_on_failure() as held:
        rings = os.memfd_create("collective-rings", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        held.append(rings)
        os.ftruncate(rings, RINGS_FILE_BYTES)
        fcntl.fcntl(rings, fcntl.F_ADD_SEALS, _SEALS)
        await _send(sock, [rings] if arena is None else [rings, arena])
        await _receive(sock, held, most=1)
    return Connection(sock, *held)


async def accept(sock: socket.socket, arena: int | None) -> Connection:
    """Play the listener's side. A failure closes every descriptor but `sock` and `arena`."""
    with _closed_on_failure() as held:
        await _receive(sock, held, most=2)
        sealed = held and fcntl.fcntl(held[0], fcntl.F_GET_SEALS) & _SEALS == _SEALS
        if not sealed or os.fstat(held[0]).st_size != RINGS_FILE_BYTES:
            raise OSError(errno.EPROTO, "the rings are not a sealed file of the right size")
        await _send(sock, [] if arena is None else [arena])
    return Connection(sock, *held)


@contextlib.contextmanager
def _closed_on_failure() -> Iterator[list[int]]:
    held: list[int] = []
    try:
        yield held
    except BaseException:
        for fd in held:
            os.close(fd)
        raise


async def _send(sock: socket.socket, fds: list[int]) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
    await sockets.writable(sock)
    sock.sendmsg([bytes([len(fds)])], rights, socket.MSG_NOSIGNAL)


async def _receive(sock: socket.socket, held: list[int], most: int) -> None:
    await sockets.readable(sock)
    count, ancillary, _, _ = sock.recvmsg(1, socket.CMSG_SPACE(8), socket.MSG_CMSG_CLOEXEC)
    fds = array.array("i")
    for level, kind, data in ancillary:
        if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
            fds.frombytes(data)
    held += fds
    if not count:
        raise OSError(errno.EPROTO, "the other node could not set up its side")
    if count[0] != len(fds) or len(fds) > most:
        raise OSError(errno.EPROTO, f"{len(fds)} of {count[0]} descriptors arrived")
