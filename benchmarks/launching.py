"""Starts a benchmark's processes, all on loopback."""

import functools
import json
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.mpis import MPIS

ROOT = Path(__file__).resolve().parent.parent

ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(ROOT),
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


@functools.cache
def loopback_only() -> list[str]:
    """A prefix that gives a command a network of its own, or nothing where that is not allowed.

    The MPIs are told to dial only loopback, but their launchers listen on every interface.
    """
    prefix = ["env", "unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    return [] if subprocess.run([*prefix, "true"], capture_output=True).returncode else prefix


def measure(
    processes: int,
    transport: str,
    rounds: int,
    planned: Sequence[Sequence[Any]],
    peer: str = "openmpi",
) -> list[dict[str, float]]:
    """The figures of each (scenario, *arguments). The MPI uses the same `transport` as we do."""
    mpi = MPIS[peer]
    orders = json.dumps([mpi.vendor, transport, rounds, planned])
    worker = [sys.executable, "-m", "benchmarks.worker", orders]
    output = subprocess.run(
        [*loopback_only(), *mpi.launcher(processes, transport), *worker],
        cwd=ROOT,
        env=ENVIRONMENT,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        timeout=900,
    ).stdout
    return json_lines(output)


def run_nodes(count: int, transport: str, *arguments: str) -> str:
    """The output of `collective run`."""
    return subprocess.run(
        [sys.executable, "-m", "collective", "run", "--nodes", str(count), *arguments],
        cwd=ROOT,
        env=ENVIRONMENT | {"COLLECTIVE_TRANSPORT": transport},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        timeout=900,
    ).stdout


def json_lines(output: str) -> list[Any]:
    lines = (line.removeprefix("[node 0] ") for line in output.splitlines())
    return [json.loads(line) for line in lines if line.startswith("{")]
