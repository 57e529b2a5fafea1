"""The benchmark's sections. Each measures, and returns a table."""

import time
from typing import Any, NamedTuple

from benchmarks import shaped
from benchmarks.launching import json_lines, measure, run_nodes

KIB, MIB = 1 << 10, 1 << 20
SIZES = (8, 64 * KIB, MIB, 16 * MIB, 128 * MIB)
OPERATIONS = (
    "reduce",
    "broadcast",
    "all_gather",
    "gather",
    "scatter",
    "reduce_scatter",
    "all_to_all",
    "send_recv",
)


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    figures: Any = None

    def markdown(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *self.rows]
        return f"### {self.title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def size_text(nbytes: int) -> str:
    unit, name = max(each for each in [(1, "B"), (KIB, "KiB"), (MIB, "MiB")] if each[0] <= nbytes)
    return f"{nbytes // unit} {name}"


def _micros(seconds: float) -> str:
    return f"{seconds * 1e6:,.{int(seconds < 100e-6)}f}"


def _cells(times: dict[str, float], names: list[str]) -> list[str]:
    """Microseconds, and for ours also the faster peer's time over it."""
    peers = {name: times[name] for name in ("gloo", "mpi") if name in times}
    return [
        _micros(times[name])
        + ("" if name in peers else f" ({min(peers.values()) / times[name]:.2f}x)")
        for name in names
    ]


HEADINGS = {
    "gloo": "Gloo",
    "mpi": "Open MPI",
    "ours": "collective",
    "awaited": "awaited",
    "empty": "on `client.empty()`",
}


def all_reduce(rounds: int) -> list[Table]:
    tables = []
    for transport, title, names in (
        ("tcp", "TCP", ["gloo", "mpi", "ours", "awaited"]),
        ("shm", "shared memory", ["mpi", "ours", "awaited", "empty"]),
    ):
        found = measure(
            2, transport, rounds, [("operation", "all_reduce", n, names) for n in SIZES]
        )
        rows = [
            [size_text(n), *_cells(times, names)] for n, times in zip(SIZES, found, strict=True)
        ]
        header = ["bytes", *(HEADINGS[name] for name in names)]
        tables.append(Table(f"All-reduce, 2 processes, {title}", header, rows, found))
    return tables


def _both_transports(
    title: str, label: str, cases: dict[int, list[tuple[str, int]]], rounds: int
) -> Table:
    """`cases` has the (operation, bytes) for each number of processes."""
    rows = []
    for processes, chosen in cases.items():
        columns = []
        for transport, names in (("tcp", ["gloo", "mpi", "ours"]), ("shm", ["mpi", "ours"])):
            found = measure(
                processes, transport, rounds, [("operation", *case, names) for case in chosen]
            )
            columns.append([_cells(times, names) for times in found])
        for (op, nbytes), tcp, shm in zip(chosen, *columns, strict=True):
            rows.append([str(processes), size_text(nbytes) if label == "bytes" else op, *tcp, *shm])
    header = ["Gloo, TCP", "Open MPI, TCP", "collective, TCP", "Open MPI, shm", "collective, shm"]
    return Table(title, ["processes", label, *header], rows)


def crowded(rounds: int) -> list[Table]:
    cases = {processes: [("all_reduce", n) for n in SIZES[2:]] for processes in (4, 8)}
    return [_both_transports("All-reduce with more processes", "bytes", cases, min(rounds, 9))]


def operations(rounds: int) -> list[Table]:
    cases = {processes: [(op, 16 * MIB) for op in OPERATIONS] for processes in (2, 4)}
    messages = {2: [("send_recv", n) for n in (KIB, MIB)]}
    return [
        _both_transports("The other operations, 16 MiB", "operation", cases, rounds),
        _both_transports("Shorter messages: a send and a recv", "bytes", messages, rounds),
    ]


def behaviour(rounds: int) -> list[Table]:
    names = ("halves", "fused", "busy_caller", "memory", "loop_lag")
    halves, fused, busy, memory, lag = measure(2, "tcp", rounds, [(name,) for name in names])
    (idle,) = json_lines(run_nodes(2, "tcp", "-m", "benchmarks.alone", "idle"))
    (local,) = measure(4, "shm", rounds, [("local_clients",)])
    rows = [
        [
            "4 clients in one process, 16 MiB",
            f"{local['mpi'] / local['ours']:.2f}x as fast as 4 Open MPI ranks over shared memory",
        ],
        *(
            [f"{name}, 16 MiB", f"{halves[name] / halves['float32']:.2f}x float32's time"]
            for name in ("float16", "bfloat16")
        ),
        ["a dict of 200 arrays of 64 KiB", f"{fused['dict'] / fused['one']:.2f}x one array's time"],
        [
            "128 MiB while the caller runs plain Python",
            f"{busy['busy'] / busy['idle']:.2f}x the idle time",
        ],
        ["memory beyond the arrays, 1 GiB in place", f"{memory['bytes'] / MIB:.1f} MiB a process"],
        ["the loop's worst lag in a 1 GiB broadcast", f"{lag['seconds'] * 1e3:.1f} ms"],
        ["an idle job", f"{idle['cores']:.2%} of a core for each process"],
        ["32 processes start, all-reduce 1 MiB and end", f"{_many_nodes(32):.0f} s"],
    ]
    return [
        Table(
            "Behaviour (2 processes over TCP, unless it says otherwise)", ["case", "result"], rows
        )
    ]


def _many_nodes(count: int) -> float:
    start = time.perf_counter()
    run_nodes(count, "auto", "-m", "benchmarks.alone", "all_reduce", str(MIB), "1")
    return time.perf_counter() - start


def line_rate(rounds: int) -> list[Table]:
    rows, nbytes, rate = [], 32 * MIB, 1e9
    for hosts in (2, 4) if shaped.available() else ():
        (times,) = shaped.shaped_nodes(
            hosts, rate, "benchmarks.alone", "all_reduce", str(nbytes), str(min(rounds, 5))
        )
        bus = nbytes * 8 * 2 * (hosts - 1) / hosts / times["ours"]
        rows.append([str(hosts), f"{bus / 1e6:.0f} Mbit/s", f"{bus / rate:.1%}"])
    rows = rows or [[shaped.UNAVAILABLE, "", ""]]
    header = ["hosts", "bus bandwidth", "of the line rate"]
    return [Table("All-reduce of 32 MiB on 1 Gbit/s links", header, rows)]
