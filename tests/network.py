"""Hosts in network namespaces made here. They reach one another, and nothing else."""

import contextlib
import shutil
import subprocess

import pytest

from tests.processes import process

_UNSHARE = ["unshare", "--net", "--mount", "--uts"]
_ENTER = """
import ctypes, os
for kind in "net", "uts":
    with open(f"/proc/{pid}/ns/{{kind}}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
"""


class Host:
    """It lasts as long as the process that holds its namespaces.

    `prefix` runs a command on it, and the Python code `entry` moves a forked process to it.
    """

    def __init__(self, stack, number=None, switch=None):
        holder = stack.enter_context(process([*_UNSHARE, "sh", "-c", "echo; cat"]))
        assert holder.stdout.readline() == "\n"
        self.prefix = ["nsenter", "-t", str(holder.pid), "-n", "-m", "-u", "--wd=."]
        self.entry = _ENTER.format(pid=holder.pid)
        if switch is None:
            return self.run("ip link add main up type bridge; ip link add island up type bridge")
        self.address, self._port, self._switch = f"10.9.0.{number}", f"port{number}", switch
        cable = f"type veth peer name wire netns {holder.pid}"
        switch.run(f"ip link add {self._port} up master main {cable}")
        self.run(f"""
            echo host{number} > /proc/sys/kernel/hostname
            ip address add {self.address}/24 dev wire
            ip address add fd09::{number}/64 dev wire nodad
            ip link set lo up
            ip link set wire up
        """)

    def run(self, commands):
        subprocess.run([*self.prefix, "sh", "-ec", commands], check=True)

    def filter(self, rules):
        """Load these rules into its packet filter."""
        if not shutil.which("nft"):
            pytest.skip("needs nftables")
        subprocess.run([*self.prefix, "nft", "-f", "-"], input=rules, text=True, check=True)

    def reset(self, which):
        """Reset the TCP connections that `which`, a filter of ss, selects. Return how many."""
        command = [*self.prefix, "ss", "-HtnK", "state", "established", which]
        return len(subprocess.check_output(command).splitlines())

    def move(self, side):
        """Plug it into "main" or "island". Packets between the two vanish without a word."""
        self._switch.run(f"ip link set {self._port} master {side}")

    def plug(self, state):
        """Set its port of the switch "up" or "down", as plugging or pulling its cable does."""
        self._switch.run(f"ip link set {self._port} {state}")

    def isolate(self):
        """Isolated hosts reach all others, but not one another."""
        self._switch.run(f"ip link set {self._port} type bridge_slave isolated on")


@contextlib.contextmanager
def network(count):
    """Hosts host1, host2 and so on, at 10.9.0.1 and fd09::1 and so on, on their device `wire`."""
    try:
        probe = "ip link add type veth; ip link add type bridge"
        subprocess.run([*_UNSHARE, "sh", "-ec", probe], check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs iproute2 and the right to make network namespaces")
    with contextlib.ExitStack() as stack:
        switch = Host(stack)
        yield [Host(stack, number, switch) for number in range(1, count + 1)]
