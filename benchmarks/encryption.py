"""The benchmark's section on what `encrypt` costs. As a program, this module is one node of it."""

import secrets
import sys
import tempfile
from collections.abc import Sequence

import numpy as np

import collective
from benchmarks import shaped
from benchmarks.gloo import gloo_sum, started_gloo
from benchmarks.launching import free_address, json_lines, run_nodes
from benchmarks.tables import LINE_RATE, MIB, Table, bus_rate, cells, size_text
from benchmarks.timing import chosen, race, run_scenario, summing

_SIZES = 8, MIB, 16 * MIB, 64 * MIB, 256 * MIB
_CONTENDERS = {"gloo": "Gloo, in the clear", "clear": "collective", "encrypted": "`encrypt=True`"}


def _on_loopback(client: collective.Client, rounds: int, *sizes: int) -> dict[int, object]:
    """The client's job is in the clear, and the same processes form an encrypted one beside it."""

    def race_at(nbytes: int) -> dict[str, float]:
        x = np.empty(nbytes // 4, np.float32)
        calls = {
            "gloo": gloo_sum(x),
            "clear": lambda: client.all_reduce(x, out=x).wait(),
            "encrypted": lambda: encrypted.all_reduce(x, out=x).wait(),
        }
        return race(client, {n: summing(call, [x], client) for n, call in calls.items()}, rounds)

    with tempfile.TemporaryDirectory() as own_folder:
        terms = [own_folder, free_address(), secrets.token_hex(16)]
        folder, address, token = client.all_gather(terms, ragged=True).wait()[0]
        place = {"address": address, "num_nodes": client.num_nodes, "node_rank": client.node_rank}
        with (
            started_gloo(folder, client.rank, client.world_size),
            collective.connect(
                transport="tcp", encrypt=True, token=token, environ=False, **place
            ) as job,
        ):
            encrypted = job.client
            figures = {nbytes: race_at(nbytes) for nbytes in sizes}
        # The folder must outlast every rank's use of it.
        client.barrier().wait()
    return figures


def _loopback(rounds: int, sizes: Sequence[int]) -> Table:
    output = run_nodes(2, "tcp", "-m", __name__, *map(str, (rounds, *sizes)))
    (found,) = json_lines(output)
    rows = [[size_text(n), *cells(found[str(n)], list(_CONTENDERS))] for n in sizes]
    title = "All-reduce with and without encryption, 2 processes, TCP"
    return Table(title, ["bytes", *_CONTENDERS.values()], rows)


def _line_rate(rounds: int) -> Table:
    title = "All-reduce of 32 MiB on 1 Gbit/s links, with and without encryption"
    if not shaped.available():
        return Table(title, [shaped.UNAVAILABLE], [])
    rows = []
    for hosts in 2, 4:
        rates = [bus_rate(hosts, rounds, {"COLLECTIVE_ENCRYPT": flag}) for flag in "01"]
        rows.append([str(hosts), *(f"{r / 1e6:.0f} Mbit/s: {r / LINE_RATE:.1%}" for r in rates)])
    note = "Each cell has the bus bandwidth, and its share of the line rate."
    return Table(title, ["hosts", "in the clear", "`encrypt=True`"], rows, note=note)


def encryption(
    rounds: int, only: Sequence[str] = ("*",), sizes: Sequence[int] = _SIZES
) -> list[Table]:
    parts = {"line_rate": lambda: _line_rate(rounds), "loopback": lambda: _loopback(rounds, sizes)}
    return [parts[name]() for name in chosen(list(parts), only)]


if __name__ == "__main__":
    run_scenario(_on_loopback, sys.argv[1:])
