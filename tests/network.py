"""Hosts in network namespaces made here. They reach one another, and nothing else."""

import contextlib
import subprocess

import pytest

from tests.processes import process

_UNSHARE = ["unshare", "--net", "--mount", "--uts"]


class Host:
    """`prefix` runs a command on it. It lasts as long as the process that holds its namespaces."""

    def __init__(self, stack, number=None, switch=None):
        holder = stack.enter_context(process([*_UNSHARE, "sh", "-c", "echo; cat"]))
        assert holder.stdout.readline() == "\n"
        self.prefix = ["nsenter", "-t", str(holder.pid), "-n", "-m", "-u", "--wd=."]
        if switch is None:
            return self.run("ip link add main up type bridge; ip link add island up type bridge")
        self.address, self._port, self._switch = f"10.9.0.{number}", f"port{number}", switch
        cable = f"type veth peer name wire netns {holder.pid}"
        switch.run(f"ip link add {self._port} up master main {cable}")
        self.run(f"""
            ip address add {self.address}/24 dev wire
            ip address add fd09::{number}/64 dev wire nodad
            ip link set lo up
            ip link set wire up
        """)

    def run(self, commands):
        subprocess.run([*self.prefix, "sh", "-ec", commands], check=True)

    def move(self, side):
        """Plug it into "main" or "island". Packets between the two vanish without a word."""
        self._switch.run(f"ip link set {self._port} master {side}")

    def isolate(self):
        """Isolated hosts reach all others, but not one another."""
        self._switch.run(f"ip link set {self._port} type bridge_slave isolated on")


@contextlib.contextmanager
def network(count):
    """Hosts at 10.9.0.1, 10.9.0.2 and so on, and at fd09::1 and so on, on their device `wire`."""
    try:
        probe = "ip link add type veth; ip link add type bridge"
        subprocess.run([*_UNSHARE, "sh", "-ec", probe], check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs iproute2 and the right to make network namespaces")
    with contextlib.ExitStack() as stack:
        switch = Host(stack)
        yield [Host(stack, number, switch) for number in range(1, count + 1)]
