"""The benchmark's sections. Each measures, and returns a table."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from benchmarks import shaped
from benchmarks.launching import json_lines, measure, run_nodes
from benchmarks.mpis import MPIS

KIB, MIB = 1 << 10, 1 << 20
SIZES = (8, 64 * KIB, MIB, 16 * MIB, 128 * MIB)
LINE_RATE = 1e9
TRANSPORTS = {"shm": "shared memory", "tcp": "TCP"}
PEERS = {"gloo": "Gloo"} | {name: mpi.vendor for name, mpi in MPIS.items()}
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
# Each row has its label, then its function in benchmarks.calls and that function's arguments.
CALLS = {
    "repeated": ("8-byte all-reduce, repeated", "repeated"),
    "name": ("with `name=`", "name"),
    "timeout": ("with `timeout=`", "timeout"),
    "awaited": ("awaited", "awaited"),
    "torch": ("of a torch tensor", "tensor"),
    "float": ("of a Python float", "scalar"),
    "barrier": ("barrier", "barrier"),
    "dict": ("dict of 8 floats", "metrics"),
    "weighted": ("weighted mean", "weighted"),
    "new_size": ("a new size on each call", "new_size"),
    "ragged": ("ragged all-gather", "ragged"),
    "reply_8": ("send and reply, 8 B", "reply", 8),
    "reply_64k": ("send and reply, 64 KiB", "reply", 64 * KIB),
    "reply_1m": ("send and reply, 1 MiB", "reply", MIB),
    "reply_16m": ("send and reply, 16 MiB", "reply", 16 * MIB),
    "reply_nested": ("send and reply, a small nested value", "reply_nested"),
}


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    figures: Any = None
    note: str = ""

    def markdown(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *self.rows]
        table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
        return f"### {self.title}\n\n{table}" + (self.note and f"\n{self.note}\n")


def size_text(nbytes: int) -> str:
    units = (1, "B"), (KIB, "KiB"), (MIB, "MiB")
    unit, name = max(each for each in units if nbytes % each[0] == 0)
    return f"{nbytes // unit} {name}"


def _micros(seconds: float) -> str:
    return f"{seconds * 1e6:,.{(seconds < 100e-6) + (seconds < 10e-6)}f}"


def _timed(seconds: float, ratio: float) -> str:
    return f"{_micros(seconds)} ({ratio:.{2 + (ratio < 0.1)}f}x)"


def cells(times: dict[str, float], names: list[str]) -> list[str]:
    """Microseconds, and for ours also the faster peer's time over it."""
    peers = {name: times[name] for name in ("gloo", "mpi") if name in times}
    return [
        _micros(times[n]) if n in peers else _timed(times[n], min(peers.values()) / times[n])
        for n in names
    ]


def calls(
    rounds: int, rows: Sequence[str] = tuple(CALLS), transports: Sequence[str] = tuple(TRANSPORTS)
) -> list[Table]:
    header, lines = ["call"], [[CALLS[row][0]] for row in rows]
    for transport in transports:
        found = measure(2, transport, rounds, [("short_call", *CALLS[row][1:]) for row in rows])
        header += [f"{name}, {TRANSPORTS[transport]}" for name in ("Open MPI", "collective")]
        for line, times in zip(lines, found, strict=True):
            line += cells(times, ["mpi", "ours"])
    return [Table("Short calls and messages, 2 processes", header, lines)]


def clients(
    rounds: int, sizes: Sequence[int] = SIZES[:4], transports: Sequence[str] = ("shm",)
) -> list[Table]:
    layouts = {
        "threads 1": "threads of 1 process",
        "threads 2": "threads of 2",
        "tasks 1": "tasks of 1 process",
        "tasks 2": "tasks of 2",
        "mpi": "Open MPI, 4 processes",
    }
    header, tables = ["bytes", "4 processes", *layouts.values()], []
    for transport in transports:
        found = measure(4, transport, rounds, [("layouts", transport, n) for n in sizes])
        rows = [
            [size_text(n), _micros(times["ours"])]
            + [_timed(times[name], times[name] / times["ours"]) for name in layouts]
            for n, times in zip(sizes, found, strict=True)
        ]
        title = f"All-reduce by 4 ranks, {TRANSPORTS[transport]}"
        note = "In brackets is the time over that of our 4 processes, so here less is better."
        tables.append(Table(title, header, rows, note=note))
    return tables


def _ours(op: str) -> dict[str, str]:
    awaited = {"awaited": "awaited"} if op == "all_reduce" else {}
    return {"ours": "collective", **awaited, "empty": "on `client.empty()`"}


def _race_peer(
    peer: str, transport: str, cases: Sequence[tuple[str, int]], rounds: int
) -> list[dict[str, float]]:
    """Our times and the peer's, as "peer". A process can load one MPI, so each has a launch."""
    name, mpi = ("gloo", "openmpi") if peer == "gloo" else ("mpi", peer)
    planned = [("operation", op, n, [name, *_ours(op)]) for op, n in cases]
    return [times | {"peer": times[name]} for times in measure(2, transport, rounds, planned, mpi)]


def _why_left_out(peer: str, transport: str) -> str | None:
    if transport not in (MPIS[peer].transports if peer in MPIS else ["tcp"]):
        return f"{PEERS[peer]} is left out: it does not use {TRANSPORTS[transport]} here."
    if peer in MPIS and not MPIS[peer].is_installed():
        return f"{PEERS[peer]} is left out: `make bench-peers` installs it."
    return None


def _against_fastest(
    op: str, transport: str, launches: dict[int, dict[str, dict[str, float]]], note: str
) -> Table:
    """`launches` has, for each size and peer, the times in that peer's launch."""
    rows, figures = [], {}
    for nbytes, by_peer in launches.items():
        # Times drift between launches, so the fastest peer is the one that we lead by least.
        ratios = figures[nbytes] = {
            p: times["peer"] / times["ours"] for p, times in by_peer.items()
        }
        best = min(ratios, key=ratios.__getitem__)
        times = by_peer[best]
        peers = [_timed(by_peer[peer]["peer"], ratio) for peer, ratio in ratios.items()]
        ours = [_timed(times[name], times["peer"] / times[name]) for name in _ours(op)]
        rows.append([size_text(nbytes), *peers, PEERS[best], *ours])
    header = ["bytes", *(PEERS[peer] for peer in by_peer), "fastest", *_ours(op).values()]
    title = f"{op.replace('_', '-').capitalize()}, 2 processes, {TRANSPORTS[transport]}"
    return Table(title, header, rows, figures if op == "all_reduce" else None, note)


def fastest(
    rounds: int,
    ops: Sequence[str] = ("all_reduce", "broadcast", "all_gather"),
    sizes: Sequence[int] = (),
    transports: Sequence[str] = tuple(TRANSPORTS),
    peers: Sequence[str] = tuple(PEERS),
) -> list[Table]:
    sized = {op: sizes or (SIZES if op == "all_reduce" else SIZES[1:]) for op in ops}
    cases = [(op, n) for op in ops for n in sized[op]]
    tables = []
    for transport in transports:
        excuses = {peer: _why_left_out(peer, transport) for peer in peers}
        note = " ".join(filter(None, excuses.values()))
        found = {
            peer: dict(zip(cases, _race_peer(peer, transport, cases, rounds), strict=True))
            for peer in peers
            if not excuses[peer]
        }
        if not found:
            print(note, end="\n\n")
            continue
        for op in ops:
            launches = {n: {peer: found[peer][op, n] for peer in found} for n in sized[op]}
            tables.append(_against_fastest(op, transport, launches, note))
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
            columns.append([cells(times, names) for times in found])
        for (op, nbytes), tcp, shm in zip(chosen, *columns, strict=True):
            rows.append([str(processes), size_text(nbytes) if label == "bytes" else op, *tcp, *shm])
    header = ["Gloo, TCP", "Open MPI, TCP", "collective, TCP", "Open MPI, shm", "collective, shm"]
    return Table(title, ["processes", label, *header], rows)


def crowded(rounds: int, sizes: Sequence[int] = SIZES[:4]) -> list[Table]:
    cases = {processes: [("all_reduce", n) for n in sizes] for processes in (4, 8)}
    title = f"All-reduce with more processes, on {len(os.sched_getaffinity(0))} cores"
    return [_both_transports(title, "bytes", cases, min(rounds, 9))]


def operations(rounds: int, ops: Sequence[str] = OPERATIONS) -> list[Table]:
    cases = {processes: [(op, 16 * MIB) for op in ops] for processes in (2, 4)}
    return [_both_transports("The other operations, 16 MiB", "operation", cases, min(rounds, 9))]


def idle(rounds: int, transports: Sequence[str] = tuple(TRANSPORTS)) -> list[Table]:
    rows = []
    for transport in transports:
        (found,) = json_lines(run_nodes(2, transport, "-m", "benchmarks.alone", "idle"))
        rows.append([TRANSPORTS[transport], *(f"{share:.2%}" for share in found.values())])
    header = ["transport", "making no call", "waiting for a late rank"]
    return [Table("The share of a core that an idle process uses", header, rows)]


def behaviour(rounds: int) -> list[Table]:
    names = ("halves", "fused", "busy_caller", "memory", "loop_lag")
    halves, fused, busy, memory, lag = measure(2, "tcp", rounds, [(name,) for name in names])
    rows = [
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


def bus_rate(hosts: int, rounds: int, variables: Mapping[str, str] | None = None) -> float:
    """The bus bandwidth, in bits a second, of an all-reduce of 32 MiB on links of `LINE_RATE`."""
    nbytes = 32 * MIB
    scenario = "benchmarks.alone", "all_reduce", str(nbytes), str(min(rounds, 5))
    (times,) = shaped.shaped_nodes(hosts, LINE_RATE, *scenario, variables=variables)
    return nbytes * 8 * 2 * (hosts - 1) / hosts / times["ours"]


def line_rate(rounds: int) -> list[Table]:
    rows = []
    for hosts in (2, 4) if shaped.available() else ():
        bus = bus_rate(hosts, rounds)
        rows.append([str(hosts), f"{bus / 1e6:.0f} Mbit/s", f"{bus / LINE_RATE:.1%}"])
    rows = rows or [[shaped.UNAVAILABLE, "", ""]]
    header = ["hosts", "bus bandwidth", "of the line rate"]
    return [Table("All-reduce of 32 MiB on 1 Gbit/s links", header, rows)]
