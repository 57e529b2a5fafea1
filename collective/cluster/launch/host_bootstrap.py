"""A bootstrap store for the processes of one user on one host."""

import asyncio
import contextlib
import errno
import hashlib
import os
import socket
import struct

from collective.cluster.launch.bootstrap import BootstrapStore
from collective.errors import ConfigError
from collective.transport import sockets
from collective.transport.waiting import Tasks

_CREDENTIALS = struct.Struct("iII")
_LENGTH = struct.Struct("!H")


class HostBootstrap(BootstrapStore):
    """A socket in the abstract Unix namespace, so nothing outlives node 0, even after `kill -9`.

    Anybody can bind or dial such a name, so each end has the kernel vouch for the other's user.
    """

    def __init__(self, key: str) -> None:
        super().__init__("this host's meeting socket", "127.0.0.1")
        digest = hashlib.sha256(key.encode(errors="replace")).hexdigest()[:32]
        self._socket = f"collective-bootstrap-{os.geteuid()}-{digest}"

    async def show(self, notice: bytes) -> None:
        async def hand_over(sock: socket.socket) -> None:
            if _user_of(sock) == os.geteuid():
                await sockets.send(sock, _LENGTH.pack(len(notice)) + notice)
            sock.close()

        try:
            listener = sockets.listen(self._socket)
        except OSError as error:
            reason = sockets.explain(error)
            if error.errno == errno.EADDRINUSE:
                reason = "another process is node 0 of the same launch, or has its MASTER_PORT"
            raise self._refusal(reason) from None
        tasks = Tasks()
        acceptor = sockets.Acceptor([listener], hand_over, tasks)
        try:
            await asyncio.Event().wait()
        finally:
            acceptor.close()
            await tasks.close()

    async def read(self) -> bytes:
        pause = 0.001
        while True:
            with (
                contextlib.suppress(ConnectionError, BlockingIOError),
                await sockets.dial(self._socket) as sock,
            ):
                if (user := _user_of(sock)) != os.geteuid():
                    raise self._refusal(f"it belongs to another user (uid {user})")
                (length,) = _LENGTH.unpack(await sockets.receive(sock, _LENGTH.size))
                return await sockets.receive(sock, length)
            await asyncio.sleep(pause := min(pause * 1.2, 0.1))

    def _refusal(self, reason: str) -> ConfigError:
        return ConfigError(
            f"cannot meet at {self.name}: {reason}. "
            "Give this job an address of its own, as COLLECTIVE_ADDRESS=127.0.0.1:PORT."
        )


def _user_of(sock: socket.socket) -> int:
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[1])
