"""Jobs across network namespaces whose links `tc` limits. It takes root, `ip` and `tc`."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.launching import ENVIRONMENT, ROOT, json_lines

UNAVAILABLE = "not run: making network namespaces takes root, `ip` and `tc`"
NO_DELAY = "not run: delaying packets takes root, `ip`, `tc`, `vde_switch` and `wirefilter`"


def available() -> bool:
    tools = all(shutil.which(tool) for tool in ("ip", "tc", "unshare"))
    return tools and subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode == 0


def can_delay() -> bool:
    return available() and all(shutil.which(tool) for tool in ("vde_switch", "wirefilter"))


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def _delay(stack: contextlib.ExitStack, switch: str, port: str, seconds: float) -> None:
    """Lead a port to the switch through two taps, between which each packet waits."""
    _run(f"ip -n {switch} link add name detour up type bridge")
    _run(f"ip -n {switch} link set {port} master detour")
    for tap, bridge in ("near", "detour"), ("far", "switch"):
        _run(f"ip -n {switch} tuntap add {tap} mode tap")
        _run(f"ip -n {switch} link set {tap} master {bridge} up")
    hub = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "hub")

    def start(command: str) -> None:
        """Each program ends with its input."""
        inside = ["ip", "netns", "exec", switch, *command.split()]
        program = subprocess.Popen(
            inside, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        stack.callback(stack.enter_context(program).kill)

    start(f"vde_switch --hub --tap near --sock {hub}")
    deadline = time.monotonic() + 10
    while not os.path.exists(f"{hub}/ctl") and time.monotonic() < deadline:
        time.sleep(0.01)
    start(f"wirefilter -v {hub}:tap://far -d {seconds * 1e3:g}")


@contextlib.contextmanager
def _hosts(count: int, bits_per_second: float, round_trip: float = 0) -> Iterator[list[str]]:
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
        if round_trip:
            _delay(stack, switch, "port0", round_trip / 2)
        yield hosts


def shaped_nodes(
    count: int, bits_per_second: float, module: str, *args: str, round_trip: float = 0
) -> list[Any]:
    """Run `python -m module` as the nodes of one job, and return the JSON lines of node 0.

    Each node is a host of its own, and sends at most `bits_per_second`, headers included. The
    `round_trip`, in seconds, is between node 0 and any other.
    """
    job = {
        "COLLECTIVE_ADDRESS": "192.0.2.1:29400",
        "COLLECTIVE_NUM_NODES": str(count),
        "COLLECTIVE_TOKEN": secrets.token_hex(16),
    }
    with _hosts(count, bits_per_second, round_trip) as hosts, contextlib.ExitStack() as stack:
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
