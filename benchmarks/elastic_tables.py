"""The benchmark's sections on elastic training and DiLoCo."""

import contextlib
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import shaped
from benchmarks.launching import (
    ENVIRONMENT,
    ROOT,
    free_address,
    json_lines,
    loopback_only,
    run_nodes,
)
from benchmarks.tables import TRANSPORTS, Table

_BITS_PER_SECOND, _ROUND_TRIP = 100e6, 0.05
_PATIENCE = 300

Start = Callable[..., subprocess.Popen[str]]


def elastic(rounds: int) -> list[Table]:
    rows, few = [], min(rounds, 5)
    for transport, name in TRANSPORTS.items():
        output = run_nodes(2, transport, "-m", "benchmarks.elastic", "step_cost", str(rounds))
        (found,) = json_lines(output)
        added, call = found["both"] - found["call"], found["call"]
        text = f"adds one call and {added * 1e6:.1f} µs, {added / call:.1f}x an 8-byte all-reduce"
        rows.append([f"an undisturbed step, {name}", text])
    ours, theirs = ([run() for _ in range(few)] for run in (_reform, _restart))
    ratio = statistics.median(theirs) / statistics.median(ours)
    rows.append(["from a kill to the next step, DDP", f"{_spread(ours)}: {ratio:.0f}x as fast"])
    rows.append(["the same, restarted by torchrun", _spread(theirs)])
    for transport, name in TRANSPORTS.items():
        for holders in 1, 2:
            found = _joining(holders, transport, few)
            ratio = found["pause"] / found["broadcast"]
            text = f"{found['pause'] * 1e3:,.0f} ms, {ratio:.2f}x the time of a broadcast"
            rows.append([f"a joiner loads 1 GiB from {holders}, {name}", text])
    return [Table("Elastic training", ["case", "result"], rows)]


def _spread(seconds: list[float]) -> str:
    return f"{statistics.median(seconds) * 1e3:,.0f} ms (worst {max(seconds) * 1e3:,.0f})"


@contextlib.contextmanager
def _job(count: int, transport: str, *arguments: str) -> Iterator[Start]:
    """Yield what starts a node with these options. No launcher ends the others when one dies."""
    common = {"address": free_address(), "num_nodes": count, "transport": transport}
    with contextlib.ExitStack() as stack:

        def start(**options: object) -> subprocess.Popen[str]:
            variables = {f"COLLECTIVE_{n.upper()}": str(v) for n, v in (common | options).items()}
            node = subprocess.Popen(
                [sys.executable, "-m", *arguments],
                cwd=ROOT,
                env=ENVIRONMENT | variables,
                stdout=subprocess.PIPE,
                text=True,
            )
            stack.callback(stack.enter_context(node).kill)
            return node

        yield start


def _gap(output: str) -> float:
    times = {name: when for line in json_lines(output) for name, when in line.items()}
    return float(times["applied"] - times["killed"])


def _reform() -> float:
    with _job(3, "tcp", "benchmarks.recovery", "elastic") as start:
        nodes = [start(node_rank=rank) for rank in range(3)]
        return _gap("".join(node.communicate(timeout=_PATIENCE)[0] for node in nodes))


def _restart() -> float:
    torchrun = "-m torch.distributed.run --nproc-per-node 3 --max-restarts 1"
    place = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    with tempfile.TemporaryDirectory() as folder:
        script = "-m", "benchmarks.recovery", "restart", f"{folder}/checkpoint"
        command = [*loopback_only(), sys.executable, *torchrun.split(), *place.split(), *script]
        options: Any = {"capture_output": True, "text": True, "timeout": _PATIENCE}
        return _gap(
            subprocess.run(command, cwd=ROOT, env=ENVIRONMENT, check=True, **options).stdout
        )


def _joining(holders: int, transport: str, rounds: int) -> Any:
    with _job(holders, transport, "benchmarks.elastic", "joining", str(rounds)) as start:
        first, *_ = [start(node_rank=rank) for rank in range(holders)]
        assert first.stdout is not None and first.stdout.readline() == "ready\n"
        for _ in range(rounds):
            if start(join=True).wait(_PATIENCE):
                raise SystemExit("a joiner failed")
        return json_lines(first.communicate(timeout=_PATIENCE)[0])[0]


def diloco(rounds: int) -> list[Table]:
    from benchmarks.diloco import DELAY, STEPS

    title = "DiLoCo: 2 hosts, 100 Mbit/s and a round trip of 50 ms"
    if not shaped.can_delay():
        return [Table(title, [shaped.NO_DELAY], [])]

    def on_link(*arguments: object) -> Any:
        terms = _BITS_PER_SECOND, "benchmarks.diloco", *map(str, arguments)
        return shaped.shaped_nodes(2, *terms, round_trip=_ROUND_TRIP)[0]

    seeds = min(rounds, 5)
    # The link has no bearing on the weights, and all of these steps would take long over it.
    output = run_nodes(2, "tcp", "-m", "benchmarks.diloco", "lockstep", str(seeds), str(STEPS))
    runs = {
        "in lockstep": on_link("lockstep", 1, 20) | {"accuracy": json_lines(output)[0]["accuracy"]},
        "DiLoCo": on_link("diloco", seeds, 0, 0),
        f"with `delay={DELAY}`": on_link("diloco", seeds, DELAY, 0),
        "and in an elastic loop": on_link("diloco", seeds, DELAY, 1),
    }
    shares = "working", "computing", "accuracy"
    rows = [
        [name, f"{run['step'] * 1e3:.1f} ms", *(f"{run[share]:.1%}" for share in shares)]
        for name, run in runs.items()
    ]
    note = f"One way took {runs['DiLoCo']['barrier'] * 1e3:.0f} ms, as timed by barriers."
    return [
        Table(title, ["training", "a step", "computing", "on a core", "accuracy"], rows, note=note)
    ]
