"""`collective bench`: a sweep over sizes. As a program, this module is one node of it."""

import json
import re
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from collective.cli import links
from collective.cli.cases import OPERATIONS, Case, Inputs, make_case
from collective.cli.exits import plain_errors
from collective.cli.launch import launch
from collective.cli.plot import check_plot, draw
from collective.client import Client
from collective.errors import CollectiveError, ConfigError
from collective.extension import NAMES, dtype_of, place_node
from collective.runner import run

Data = dict[str, Any]

_SECONDS = 0.2
_MAX_ITERS = 20_000
_LINK_FLAGS = "--nodes", "--max-bytes", "--json"
_COLUMNS = "{:>12} {:>12} {:>10} {:>6} {:>5}"
_RESULTS = " {:>9} {:>7} {:>7} {:>6}"


@dataclass
class Sweep:
    """What to time, checked, with the operation and the dtype in their one spelling."""

    op: str
    dtype: str
    sizes: list[int]
    iters: int | None
    shared: bool
    as_json: bool
    plot: str | None

    def __post_init__(self) -> None:
        names = {name.replace("_", ""): name for name in OPERATIONS}
        names |= {"send": "send_recv", "recv": "send_recv"}
        if (op := names.get(re.sub(r"[-_/]", "", self.op.lower()))) is None:
            choices = ", ".join([*OPERATIONS, "links"])
            raise ConfigError(f"unknown operation {self.op!r}. Choose from {choices}.")
        dtypes = [each for each in NAMES if each != "bool"]
        if self.dtype.lower() not in dtypes:
            raise ConfigError(f"--dtype must be one of {', '.join(dtypes)}; not {self.dtype!r}.")
        if self.plot is not None:
            check_plot(Path(self.plot), op)
        self.op, self.dtype = op, self.dtype.lower()
        self.sizes = [0] if op == "barrier" else self.sizes


def read_sizes(listed: str | None, least: str, most: str, factor: int) -> list[int]:
    if listed is not None:
        return [_read_size(text) for text in listed.split(",")]
    sizes, last = [_read_size(least)], _read_size(most)
    if sizes[0] > last:
        raise ConfigError(f"--min-bytes {least} is above --max-bytes {most}.")
    while sizes[-1] < last:
        sizes.append(min(sizes[-1] * factor, last))
    return sizes


def _read_size(text: str) -> int:
    match = re.fullmatch(r"\s*([0-9]{1,12}(?:\.[0-9]+)?)\s*(?:([kmg])i?)?b?\s*", text.lower())
    size = int(float(match[1]) * 1024 ** " kmg".index(match[2] or " ")) if match else 0
    if not 0 < size <= 1 << 40:
        raise ConfigError(f"{text!r} is not a size from 1 byte to 1024G, such as 512, 64K or 1.5M.")
    return size


def benchmark(sweep: Sweep, options: Data) -> int:
    """Start the nodes, unless this process has been started as one. Returns the exit code."""
    if _is_node(options):
        return _node(sweep, options)
    return _start_nodes(__name__, vars(sweep), options)


def benchmark_links(flags: Data, options: Data) -> int:
    """As `benchmark`, for `links`. `flags` holds those that the user gave, by their long names."""
    if others := [flag for flag in flags if flag not in _LINK_FLAGS]:
        raise ConfigError(f"links takes no {others[0]}. Its flags are {', '.join(_LINK_FLAGS)}.")
    most = _read_size(flags["--max-bytes"]) if "--max-bytes" in flags else links.MAX_BYTES
    # A node's other devices would add nothing, since its ranks share its connections.
    as_json, options = "--json" in flags, {**options, "devices": 1}
    if _is_node(options):
        return links.measure_links(as_json, most, options)
    return _start_nodes(links.__name__, [as_json, most], options)


def _is_node(options: Data) -> bool:
    if "num_nodes" in options:
        return False
    config = place_node(**options).config
    return bool(config.address) or config.node_rank is not None or config.devices != 1


def _start_nodes(module: str, orders: object, options: Data) -> int:
    command = [sys.executable, "-m", module, json.dumps(orders)]
    return launch(command, {"num_nodes": 2, **options}, label_stdout=False)


def _node(sweep: Sweep, options: Data) -> int:
    for report in filter(None, run(_rank, sweep, **options)):
        if sweep.as_json:
            print(json.dumps(report, indent=2))
        if sweep.plot:
            draw(report, sweep.plot)
        if report["wrong"]:
            raise CollectiveError(f"{report['wrong']:,} elements were wrong.")
    return 0


def _rank(client: Client, sweep: Sweep) -> Data | None:
    operation, dtype, ranks = OPERATIONS[sweep.op], dtype_of(sweep.dtype), client.world_size
    inputs = Inputs(client, dtype, sweep.shared)
    bus = operation.phases * (ranks - 1) / ranks if operation.phases else 1
    unit = ranks if operation.divided else 1
    counts = [size and max(size // dtype.itemsize // unit, 1) * unit for size in sweep.sizes]
    rows: list[Data] = []
    if printing := client.is_main and not sweep.as_json:
        _print_heading(client, sweep)
    for count in dict.fromkeys(counts):
        row: Data = {"bytes": count * dtype.itemsize, "count": count, "in_place": None}
        for mode in ("out_of_place", "in_place")[: 1 + operation.in_place]:
            case = make_case(client, sweep.op, inputs, count, mode == "in_place")
            wrong, iters, seconds = _measure(client, case, sweep.iters)
            del case
            algbw = row["bytes"] / seconds / 1e9
            row[mode] = {"time_us": seconds * 1e6, "algbw": algbw, "busbw": algbw * bus}
            row[mode] |= {"wrong": wrong, "iters": iters}
        rows.append(row)
        if printing:
            _print_row(row, sweep)
    modes = [row[mode] for row in rows for mode in ("out_of_place", "in_place") if row[mode]]
    wrong = sum(mode["wrong"] for mode in modes)
    if printing:
        print(f"# Wrong elements: {wrong}")
    report = {"op": sweep.op, "dtype": sweep.dtype, "ranks": ranks, "nodes": client.num_nodes}
    return {**report, "wrong": wrong, "rows": rows} if client.is_main else None


def _measure(client: Client, case: Case, iters: int | None) -> tuple[int, int, float]:
    """Return all ranks' wrong elements, the calls timed, and the slowest rank's time per call."""
    case.call()
    wrong = client.all_reduce(case.wrong()).wait()
    estimate = _time(client, case, 2)
    if iters is None:
        estimate = _time(client, case, int(min(max(_SECONDS / 8 / estimate, 1), _MAX_ITERS)))
        iters = int(min(max(_SECONDS / estimate, 3), _MAX_ITERS))
    return wrong, iters, _time(client, case, iters)


def _time(client: Client, case: Case, iters: int) -> float:
    call = case.call
    client.barrier().wait()
    started = time.perf_counter()
    for _ in range(iters):
        call()
    return float(client.all_reduce((time.perf_counter() - started) / iters, "max").wait())


def _print_heading(client: Client, sweep: Sweep) -> None:
    print(f"# {sweep.op}  ranks: {client.world_size}  nodes: {client.num_nodes}", end="")
    print(f"  device: {client.device}  time: the slowest rank's mean")
    print(f"#{'':48}{'out-of-place':^33}{'in-place':^33}".rstrip())
    for left, right in (
        (("size", "count", "type", "redop", "root"), ("time", "algbw", "busbw", "#wrong")),
        (("(B)", "(elements)", "", "", ""), ("(us)", "(GB/s)", "(GB/s)", "")),
    ):
        print("#" + (_COLUMNS.format(*left) + _RESULTS.format(*right) * 2)[1:].rstrip())


def _print_row(row: Data, sweep: Sweep) -> None:
    operation = OPERATIONS[sweep.op]
    redop, root = "sum" if operation.reduces else "none", 0 if operation.rooted else -1
    line = _COLUMNS.format(row["bytes"], row["count"], sweep.dtype, redop, root)
    for mode in (row["out_of_place"], row["in_place"]):
        if mode is None:
            line += _RESULTS.format(*["N/A"] * 4)
        else:
            speeds = f"{mode['time_us']:.1f}", f"{mode['algbw']:.2f}", f"{mode['busbw']:.2f}"
            line += _RESULTS.format(*speeds, mode["wrong"])
    print(line, flush=True)


if __name__ == "__main__":
    with plain_errors():
        _node(Sweep(**json.loads(sys.argv[1])), {})
