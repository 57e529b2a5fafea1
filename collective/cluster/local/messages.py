"""What passes over a process's status socket: one request, and one answer."""

import os
import socket
import struct
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from collective.cluster.orchestrator.messages import MAX_QUESTION, Devices, Roster
from collective.transport import sockets
from collective.transport.codec import Message, ProtocolError, decode, encode

# A socket's name goes on with the user's id, the protocol's version, the pid and a random part.
PREFIX = "collective-status"
MAX_REQUEST = 2 * MAX_QUESTION
MAX_ANSWER = 128 << 20
# A node waits this long for the orchestrator, which itself waits a second for the members.
RELAY_SECONDS = 2.5

_PIECE = 1 << 18
_LENGTH = struct.Struct("!I")
_CREDENTIALS = struct.Struct("iII")

Question = Annotated[bytes, Meta(max_length=MAX_QUESTION)]


class Describe(Message, frozen=True):
    """Answer with a list of a `LocalNode` for each node of the process."""

    question: Question


class Relay(Message, frozen=True):
    """Have this node ask its orchestrator for the job's status, and answer with `Relayed`."""

    node: int
    question: Question


class LocalNode(Struct):
    """What a node knows without the orchestrator. `number` tells it from its process's others.

    Until it has a `roster`, `node_rank` and `num_nodes` are those of its options. `role` is what
    the code that started it calls it.
    """

    number: int
    job: str
    address: str | None
    num_nodes: int
    node_rank: int | None
    join: bool
    hostname: str
    pid: int
    devices: Devices
    compiled: bool
    role: str | None
    roster: Roster | None
    report: bytes | None


class Relayed(Struct):
    """The orchestrator's encoded reply, or why there is none. If it was `slow`, it is to all."""

    reply: bytes = b""
    error: str | None = None
    slow: bool = False


def own_process_at(sock: socket.socket) -> int | None:
    """Return the pid at the other end, if the kernel vouches that it is this user's."""
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, user, _ = _CREDENTIALS.unpack(credentials)
    return int(pid) if user == os.geteuid() and not _stands_for_anybody(user) else None


def _stands_for_anybody(user: int) -> bool:
    """In a user namespace, all users whom it does not map have one id, which may be ours too."""
    try:
        if user != int(Path("/proc/sys/kernel/overflowuid").read_bytes()):
            return False
        return Path("/proc/self/uid_map").read_bytes().split()[2:] != [b"%d" % (2**32 - 1)]
    except FileNotFoundError:
        return False


async def write(sock: socket.socket, message: object) -> None:
    data = encode(message)
    await sockets.send(sock, _LENGTH.pack(len(data)))
    for start in range(0, len(data), _PIECE):
        await sockets.send(sock, data[start : start + _PIECE])


async def read(sock: socket.socket, expected: Any, most: int) -> Any:
    """Return a value of the `expected` type, or raise ProtocolError or OSError."""
    (length,) = _LENGTH.unpack(await sockets.receive(sock, _LENGTH.size))
    if length > most:
        raise ProtocolError(f"a message of {length} bytes")
    data = bytearray()
    while len(data) < length:
        data += await sockets.receive_some(sock, min(length - len(data), _PIECE))
    return decode(bytes(data), expected)
