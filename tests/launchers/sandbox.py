"""Where the real launchers run: namespaces that have no way out."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.processes import ROOT

# When the first process of this PID namespace ends, the kernel kills every daemon left in it.
_UNSHARE = ["unshare", "--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--mount-proc"]
# The host's own name is at 127.0.1.1, as on Debian. n1 and n2 are for Slurm's two nodes.
_HOSTS = """
127.0.0.1 localhost
127.0.1.1 box
127.0.0.1 n1
127.0.0.1 n2
192.0.2.11 far1
192.0.2.12 far2
"""
_SET_UP = """
    ip link set lo up
    ip address add 127.0.0.2/8 dev lo
    hostname box
    mount --bind "$1" /etc/hosts
    mount -t tmpfs none /run
    echo
    while read line; do :; done
"""
_FAR_HOSTS = """
    ip link add wire up type bridge
    ip address add 192.0.2.1/24 dev wire
    for n in 1 2; do
        ip netns add far$n
        ip link add port$n up master wire type veth peer name wire netns far$n
        ip -n far$n address add 192.0.2.1$n/24 dev wire
        ip -n far$n link set wire up
        ip -n far$n link set lo up
    done
"""
# Like ssh, it passes on none of the caller's settings.
_SSH = """#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
host=$1; shift
exec ip netns exec "$host" unshare --uts env -i PATH="$PATH" HOME="$HOME" TMPDIR=/run \\
    sh -c "hostname $host; $*"
"""


class Sandbox(contextlib.ExitStack):
    """Its processes reach nothing outside it, inherit no variable, and end with it."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.variables = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin",
            "PYTHONPATH": str(ROOT),
            "HOME": str(folder),
            "TMPDIR": "/run",
            "COLLECTIVE_CONNECT_TIMEOUT": "60",
            "COLLECTIVE_TIMEOUT": "60",
        }

    def __enter__(self):
        (self.folder / "hosts").write_text(_HOSTS)
        command = [*_UNSHARE, "sh", "-ec", _SET_UP, "sh", self.folder / "hosts"]
        pipe = subprocess.PIPE
        try:
            self._holder = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)
        except OSError as error:
            pytest.skip(f"needs unshare: {error}")
        if not self._holder.stdout.readline():
            reason = self._holder.communicate()[1].decode().strip()
            pytest.skip(f"needs iproute2 and the right to make namespaces: {reason}")
        holder = f"/proc/{self._holder.pid}/ns"
        self._prefix = [
            *["nsenter", "-t", str(self._holder.pid), "-n", "-m", "-u", "-i"],
            *[f"--pid={holder}/pid_for_children", f"--wdns={ROOT}"],
        ]
        devices = json.loads(self.run("ip -json link show up"))
        assert [device["ifname"] for device in devices] == ["lo"]
        return self

    def __exit__(self, *how):
        self._holder.communicate(timeout=30)
        return super().__exit__(*how)

    def start(self, command, **variables):
        """Returns a function that waits for the command, checks its code, and gives its output."""
        log = self.folder / f"{len(list(self.folder.glob('*.log')))}.log"
        with log.open("w") as output:
            child = subprocess.Popen(
                [*self._prefix, *shlex.split(command)],
                env=self.variables | {name: str(value) for name, value in variables.items()},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self.callback(child.wait, 30)

        def finish(succeeds=True):
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(100)
            code, text = child.poll(), log.read_text()
            assert code is not None and (code == 0) == succeeds, f"{command}: {code}\n{text}"
            return text

        return finish

    def run(self, command, succeeds=True, **variables):
        return self.start(command, **variables)(succeeds)

    def add_far_hosts(self):
        """Makes far1 and far2, each on a device `wire`, and returns a stand-in for ssh to them."""
        self.run(f"sh -ec {shlex.quote(_FAR_HOSTS)}")
        ssh = self.folder / "enter"
        ssh.write_text(_SSH)
        ssh.chmod(0o755)
        return ssh


def greeted(text, size):
    """Whether every rank of examples/hello.py printed the right sum."""
    lines = (f"rank {r} of {size}: the ranks add up to {sum(range(size))}\n" for r in range(size))
    return all(line in text for line in lines)


def took(text, steps, size):
    """Whether every rank of tests/launchers/node.py took this many steps."""
    return all(f"step {n}: {rank}/{size}\n" in text for n in range(steps) for rank in range(size))
