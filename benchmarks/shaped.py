"""Jobs across network namespaces whose links `tc` limits. It takes root, `ip` and `tc`."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from benchmarks.launching import ENVIRONMENT, ROOT, json_lines

UNAVAILABLE = "not run: making network namespaces takes root, `ip` and `tc`"


def available() -> bool:
    tools = all(shutil.which(tool) for tool in ("ip", "tc", "unshare"))
    return tools and subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode == 0


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


@contextlib.contextmanager
def _hosts(count: int, bits_per_second: float) -> Iterator[list[str]]:
    """Namespaces on a switch that lives in one more, so that nothing touches the machine's own."""
    switch, *hosts = (f"collective-{os.getpid()}-{index}" for index in range(count + 1))
    with contextlib.ExitStack() as stack:
        for name in (switch, *hosts):
            _run(f"ip netns add {name}")
            stack.callback(_run, f"ip netns delete {name}")
        _run(f"ip -n {switch} link add name switch up type bridge")
        for index, host in enumerate(hosts):
            _run(f"ip -n {host} link add eth0 type veth peer name port{index} netns {switch}")
            _run(f"ip -n {switch} link set port{index} master switch up")
            _run(f"ip -n {host} address add 192.0.2.{index + 1}/24 dev eth0")
            _run(f"ip -n {host} link set eth0 up")
            _run(f"ip -n {host} link set lo up")
            limit = f"tbf rate {bits_per_second:.0f}bit burst 256kb latency 50ms"
            _run(f"tc -n {host} qdisc add dev eth0 root {limit}")
        yield hosts


def shaped_nodes(count: int, bits_per_second: float, module: str, *args: str) -> list[Any]:
    """Run `python -m module` as the nodes of one job, and return the JSON lines of node 0.

    Each node is a host of its own, and sends at most `bits_per_second`, headers included.
    """
    job = {
        "COLLECTIVE_ADDRESS": "192.0.2.1:29400",
        "COLLECTIVE_NUM_NODES": str(count),
        "COLLECTIVE_TOKEN": secrets.token_hex(16),
    }
    with _hosts(count, bits_per_second) as hosts, contextlib.ExitStack() as stack:
        nodes = []
        for rank, host in enumerate(hosts):
            node = subprocess.Popen(
                ["ip", "netns", "exec", host, sys.executable, "-m", module, *args],
                cwd=ROOT,
                env=ENVIRONMENT | job | {"COLLECTIVE_NODE_RANK": str(rank)},
                stdout=subprocess.DEVNULL if rank else subprocess.PIPE,
                text=True,
            )
            nodes.append(stack.enter_context(node))
            stack.callback(node.kill)
        output = nodes[0].communicate(timeout=600)[0]
        if any(node.wait(60) for node in nodes):
            raise SystemExit(f"{module} failed")
    return json_lines(output)
