"""Jobs across network namespaces whose links `tc` limits. It takes root, `ip` and `tc`."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from benchmarks.launching import ENVIRONMENT, ROOT, json_lines

UNAVAILABLE = "not run: making network namespaces takes root, `ip` and `tc`"
NO_DELAY = "not run: delaying packets takes root, `ip`, `tc` and `/dev/net/tun`"

FIRST_HOST = "192.0.2.1"
_QUEUE_SECONDS = 0.05


def available() -> bool:
    tools = all(shutil.which(tool) for tool in ("ip", "tc", "unshare"))
    return tools and subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode == 0


def can_delay() -> bool:
    return available() and os.access("/dev/net/tun", os.R_OK | os.W_OK)


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def _delay(
    stack: contextlib.ExitStack, switch: str, bits_per_second: float, seconds: float, loss: float
) -> None:
    """Lead the first port to the switch through two taps, between which each packet waits."""
    capacity = int(bits_per_second / 8 * (seconds + _QUEUE_SECONDS)) + (1 << 20)
    terms = f"near far --delay {seconds} --capacity {capacity} --loss {loss}".split()
    line = subprocess.Popen(
        ["ip", "netns", "exec", switch, sys.executable, "-m", "benchmarks.delay_line", *terms],
        cwd=ROOT,
        env=ENVIRONMENT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    stack.callback(stack.enter_context(line).kill)
    if not line.stdout or not line.stdout.readline():
        raise SystemExit("the delay line did not start")
    _run(f"ip -n {switch} link add name detour up type bridge")
    _run(f"ip -n {switch} link set port0 master detour")
    for tap, bridge in ("near", "detour"), ("far", "switch"):
        # A tap's own queue must hold what arrives while the delay line waits for a core.
        _run(f"ip -n {switch} link set {tap} master {bridge} txqueuelen 10000 up")


@contextlib.contextmanager
def _hosts(
    count: int, bits_per_second: float, round_trip: float = 0, loss: float = 0
) -> Iterator[list[str]]:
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
            limit = f"tbf rate {bits_per_second:.0f}bit burst 256kb latency {_QUEUE_SECONDS}s"
            _run(f"tc -n {host} qdisc add dev eth0 root {limit}")
        if round_trip or loss:
            _delay(stack, switch, bits_per_second, round_trip / 2, loss)
        yield hosts


def shaped_nodes(
    count: int,
    bits_per_second: float,
    module: str,
    *args: str,
    round_trip: float = 0,
    loss: float = 0,
    variables: Mapping[str, str] | None = None,
    timeout: float = 600,
) -> list[Any]:
    """Run `python -m module` as the nodes of one job, and return the JSON lines of node 0.

    Each node is a host of its own, and sends at most `bits_per_second`, headers included. The
    `round_trip`, in seconds, is between node 0 and any other, and so is the `loss`, a share of the
    packets in each direction. The nodes get `variables` in their environment.
    """
    job = {
        "COLLECTIVE_ADDRESS": f"{FIRST_HOST}:29400",
        "COLLECTIVE_NUM_NODES": str(count),
        "COLLECTIVE_TOKEN": secrets.token_hex(16),
        "GLOO_SOCKET_IFNAME": "eth0",
        **(variables or {}),
    }
    with _hosts(count, bits_per_second, round_trip, loss) as hosts, contextlib.ExitStack() as stack:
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
        output = nodes[0].communicate(timeout=timeout)[0]
        if any(node.wait(60) for node in nodes):
            raise SystemExit(f"{module} failed")
    return json_lines(output)
