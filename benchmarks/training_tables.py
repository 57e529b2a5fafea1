"""The benchmark's sections on training."""

import re

from benchmarks import shaped
from benchmarks.launching import json_lines, run_nodes
from benchmarks.tables import MIB, TRANSPORTS, Table

_GIGABIT = 1e9


def _millis(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f} ms"


def reducer(rounds: int) -> list[Table]:
    rows = []
    for transport, name in TRANSPORTS.items():
        output = run_nodes(2, transport, "-m", "benchmarks.training", "buckets", str(rounds))
        (found,) = json_lines(output)
        step, allocated = found["reducer"], found["allocated"] / MIB
        text = (
            f"{_millis(step)}: {step / found['apart']:.2f}x the time of one flat all-reduce into "
            f"another array, and {step / found['in place']:.2f}x in place"
        )
        rows.append([f"a step over {name}", f"{text}. It allocates {allocated:.1f} MiB"])
    rows += _on_slow_links(min(rounds, 5)) if shaped.available() else [[shaped.UNAVAILABLE, ""]]
    exact, rounded = _accuracy(), _accuracy("--compress", "int8")
    rows.append(["the digits example's accuracy", f"{exact} in float32, {rounded} with int8"])
    title = "The reducer: ResNet-50's 161 gradients, 102 MB, 2 processes"
    return [Table(title, ["case", "result"], rows)]


def _on_slow_links(rounds: int) -> list[list[str]]:
    (overlap,), (compression,) = (
        shaped.shaped_nodes(2, _GIGABIT, "benchmarks.training", scenario, str(rounds))
        for scenario in ("overlap", "compression")
    )
    link, backward, rows = overlap["link"], overlap["backward"], []
    for spread in "arithmetic", "size":
        both = overlap[spread]
        text = (
            f"{_millis(link)} of sending and {_millis(backward)} of backward take {_millis(both)}"
        )
        hidden = f"{(link + backward - both) / link:.0%} is hidden"
        rows.append([f"overlap at 1 Gbit/s, backward spread by {spread}", f"{text}: {hidden}"])
    for name, label in ("all_reduce", "one all-reduce"), ("reducer", "a step with error feedback"):
        plain, int8 = compression[f"{name} None"], compression[f"{name} int8"]
        text = f"{_millis(int8)}, {plain / int8:.2f}x as fast as float32"
        rows.append([f"int8 at 1 Gbit/s, {label}", text])
    return rows


def _accuracy(*flags: str) -> str:
    output = run_nodes(2, "tcp", "--devices", "2", "examples/train_digits.py", *flags)
    return re.findall(r"accuracy: (\S+)", output)[0]
