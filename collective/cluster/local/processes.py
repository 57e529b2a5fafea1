"""Finding this user's status sockets, and asking at one.

Anybody can bind such a name, so a name proves nothing: the kernel must vouch for its owner.
"""

import contextlib
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from collective.cluster.local import messages
from collective.errors import CollectiveError
from collective.transport import sockets
from collective.transport.codec import Message, ProtocolError
from collective.transport.handshake import PROTOCOL_VERSION
from collective.transport.waiting import patience

_TABLE = Path("/proc/thread-self/net/unix")
# The columns are a slot, two numbers, the flag of a listener, two more, the inode and the name.
_ROW = r"^\S+ \w+ \w+ 00010000 \w+ \w+ +(\d+) @({}-(\d{{1,5}})-(\d{{1,9}})-[0-9a-f]{{16}})$"


class SilentError(Exception):
    """The process is this user's and has a node, but gives no answer. The text says why."""


@dataclass(frozen=True)
class Process:
    """A socket's `name`, with the `version` and the `pid` that the name claims."""

    inode: int
    name: str
    version: int
    pid: int

    async def ask(self, request: Message, expected: Any, seconds: float) -> Any:
        """Return the answer, or None if the socket has closed or is not this user's."""
        try:
            sock = await sockets.dial(self.name)
        except ConnectionError:
            return None
        except BlockingIOError:
            # Its queue is full of earlier queries, as it comes to be in a stopped process.
            if self._holds_socket():
                raise SilentError(_why_silent(self.pid)) from None
            return None
        with sock:
            if (pid := messages.own_process_at(sock)) is None:
                return None
            if self.version != PROTOCOL_VERSION:
                raise SilentError(f"it is of another release, with protocol version {self.version}")
            return await _exchange(sock, pid, request, expected, seconds)

    def _holds_socket(self) -> bool:
        folder = Path(f"/proc/{self.pid}/fd")
        with contextlib.suppress(OSError):
            for link in folder.iterdir() if folder.parent.stat().st_uid == os.geteuid() else ():
                with contextlib.suppress(OSError):
                    if os.readlink(link) == f"socket:[{self.inode}]":
                        return True
        return False


def find() -> list[Process]:
    """Return the sockets of this network namespace whose names claim this user, by pid."""
    try:
        table = _TABLE.read_bytes().decode("latin-1")
    except OSError as error:
        raise CollectiveError(
            f"cannot look for jobs on this host: {_TABLE}: {sockets.explain(error)}. "
            "Pass the job's HOST:PORT."
        ) from None
    rows = re.findall(_ROW.format(f"{messages.PREFIX}-{os.geteuid()}"), table, re.MULTILINE)
    found = {name: Process(int(inode), name, int(v), int(pid)) for inode, name, v, pid in rows}
    return sorted(found.values(), key=lambda process: process.pid)


async def _exchange(
    sock: socket.socket, pid: int, request: Message, expected: Any, seconds: float
) -> Any:
    try:
        async with patience(seconds):
            await messages.write(sock, request)
            return await messages.read(sock, expected, messages.MAX_ANSWER)
    except TimeoutError:
        raise SilentError(_why_silent(pid)) from None
    except ProtocolError as error:
        raise SilentError(f"it sent {error}") from None
    except ConnectionError:
        return None


def _why_silent(pid: int) -> str:
    with contextlib.suppress(OSError, IndexError):
        if Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] in b"Tt":
            return "it is stopped"
    return "it holds the GIL, or is short of time or descriptors"
