"""The shapes of the jobs, and the hosts that they run on."""

import re
import subprocess
import sys
from typing import NamedTuple

import pytest

from tests.network import network
from tests.variant import HAS_TLS


class Layout(NamedTuple):
    """A job has `nodes` or one more before each fault. Its orchestrator has a host of its own.

    `veterans` of the nodes are spared the fatal faults, and so is the orchestrator unless it
    `restarts`: leaks show in them. Veterans sink to the lowest ranks, so some jobs have none.
    """

    nodes: int
    hosts: int
    transport: str
    veterans: int
    restarts: bool
    encrypt: bool = False
    streams: int | str = "auto"

    def __str__(self):
        hosts = f"{self.hosts} hosts" if self.hosts > 1 else "a host"
        notes = ", encrypted" if self.encrypt else ""
        notes += "" if self.streams == "auto" else f", {self.streams} streams"
        return f"{self.nodes} nodes on {hosts}, {self.transport}{notes}"


# Among 6 nodes or more, some pairs have to dial.
LAYOUTS = [
    Layout(
        nodes=4, hosts=4, transport="tcp", veterans=2, restarts=True, encrypt=HAS_TLS, streams=2
    ),
    Layout(nodes=7, hosts=4, transport="auto", veterans=2, restarts=False),
    Layout(nodes=3, hosts=3, transport="auto", veterans=0, restarts=True),
    Layout(nodes=4, hosts=1, transport="shm", veterans=2, restarts=False),
    Layout(
        nodes=6, hosts=6, transport="tcp", veterans=0, restarts=True, encrypt=HAS_TLS, streams=3
    ),
]

_RESET_PROBE = """
import socket, subprocess
listener = socket.create_server(("127.0.0.1", 0))
connection = socket.create_connection(listener.getsockname(), timeout=1)
subprocess.run(["ss", "-Kt", "dst", "%s:%d" % listener.getsockname()])
try:
    connection.recv(1)
except ConnectionError:
    print("it was reset")
"""


def abilities():
    """Return which of "hosts" and "resets" this user has on this machine."""
    try:
        with network(1) as (host,):
            command = [*host.prefix, sys.executable, "-I", "-S", "-c", _RESET_PROBE]
            probe = subprocess.run(command, capture_output=True, text=True)
    except pytest.skip.Exception:
        return set()
    return {"hosts", "resets"} if "it was reset" in probe.stdout else {"hosts"}


class Connection(NamedTuple):
    """One end of an established TCP connection, with its process."""

    local: str
    remote: str
    pid: int


class Site:
    """What the faults do to one `tests.network.Host`."""

    def __init__(self, host, name):
        self.name, self.address, self.entry, self.move = name, host.address, host.entry, host.move
        self._host = host

    def connections(self):
        command = [*self._host.prefix, "ss", "-Htnp", "state", "established"]
        lines = subprocess.check_output(command, text=True)
        found = re.findall(r"(\S+:\d+) +(\S+:\d+) +users:.*?pid=(\d+)", lines)
        return sorted(Connection(local, remote, int(pid)) for local, remote, pid in found)

    def reset(self, connection):
        """Abort this end, which sends a reset to the other. Return whether it was still there."""
        return self._host.reset(f"src {connection.local} dst {connection.remote}") == 1

    def is_backing_off(self):
        """Return whether an established connection still waits to retransmit."""
        command = [*self._host.prefix, "ss", "-Htni", "state", "established"]
        return b"backoff:" in subprocess.check_output(command)
