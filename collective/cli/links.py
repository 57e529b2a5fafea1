"""`collective bench links`: the round trip and the bandwidth between each two hosts of a job.

As a program, this module is one node of it.
"""

import itertools
import json
import socket
import statistics
import sys
import time
from typing import Any

import numpy as np
import xxhash

from collective.cli.exits import plain_errors
from collective.client import Client
from collective.errors import CollectiveError
from collective.extension import ranks_by_host
from collective.runner import run

Data = dict[str, Any]

MAX_BYTES = 256 << 20

_FIRST_BYTES = 64 << 10
_MIN_PINGS, _MAX_PINGS, _PING_SECONDS = 5, 200, 0.1
# A transfer is long enough once it lasts so many round trips, within these bounds in seconds.
_ROUND_TRIPS, _MIN_SECONDS, _MAX_SECONDS = 15, 0.2, 3
# The bytes repeat with a prime period, so that a misplaced piece shows.
_PERIOD = 65521


def measure_links(as_json: bool, max_bytes: int, options: Data) -> int:
    """Be one node of the job, with one device. Returns the exit code."""
    for report in filter(None, run(_rank, as_json, max_bytes, **options)):
        if as_json:
            print(json.dumps(report, indent=2))
    return 0


def _rank(client: Client, as_json: bool, max_bytes: int) -> Data | None:
    hosts = ranks_by_host(client)
    ranks = [host[0] for host in hosts] if len(hosts) > 1 else hosts[0][:2]
    own = {"hostname": socket.gethostname(), "node_rank": client.node_rank}
    ends: list[Data] = client.all_gather(own, ragged=True).wait()
    width = max(len(_name(ends[rank])) for rank in ranks)
    if printing := client.is_main and not as_json:
        _print_heading(len(hosts), client.num_nodes, width)
    links = []
    for pair in itertools.combinations(ranks, 2):
        for source, target in pair, pair[::-1]:
            found = None
            if client.rank == source:
                found = _probe(client, target, max_bytes)
            elif client.rank == target:
                _answer(client, source)
            # The other ranks wait here, so only one link is busy at a time.
            figures: Data = client.broadcast(found, root=source).wait()
            links.append({"from": ends[source], "to": ends[target], **figures})
            if printing:
                _print_row(links[-1], width)
    report = {"hosts": len(hosts), "nodes": client.num_nodes, "links": links}
    return report if client.is_main else None


def _probe(client: Client, target: int, max_bytes: int) -> Data:
    round_trip = _round_trip(client, target)
    enough = min(max(_ROUND_TRIPS * round_trip, _MIN_SECONDS), _MAX_SECONDS)
    size = min(_FIRST_BYTES, max_bytes)
    while (seconds := _transfer(client, target, size)) < enough and size < max_bytes:
        size = min(int(size * min(4, 1.5 * enough / seconds)), max_bytes)
    # The windows may still have been growing during the first transfer of this size.
    seconds = min(seconds, _transfer(client, target, size))
    client.send(None, target).wait()
    # The first byte's way there and the answer's way back are delay, and not a lack of bandwidth.
    busy = seconds - min(round_trip, seconds / 2)
    return {"round_trip_ms": round_trip * 1e3, "bytes_per_second": size / busy, "bytes": size}


def _round_trip(client: Client, target: int) -> float:
    """Return the median of the pings, except the first, which may have to connect."""
    times: list[float] = []
    while len(times) <= _MIN_PINGS or (len(times) <= _MAX_PINGS and sum(times) < _PING_SECONDS):
        started = time.perf_counter()
        client.send(0, target).wait()
        client.recv(target).wait()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def _transfer(client: Client, target: int, size: int) -> float:
    """Return the seconds from sending so many bytes until hearing that all have arrived."""
    client.send(size, target).wait()
    data = np.resize(np.random.default_rng().integers(1, 256, _PERIOD, np.uint8), size)
    client.recv(target).wait()
    started = time.perf_counter()
    client.send(data, target).wait()
    client.recv(target).wait()
    seconds = time.perf_counter() - started
    # Asking only now keeps the target from hashing while its answer is on the way out.
    client.send(None, target).wait()
    digest: str = client.recv(target).wait()
    if digest != xxhash.xxh3_64_hexdigest(data.data):
        raise CollectiveError(f"node {target} got wrong bytes from node {client.rank}.")
    return seconds


def _answer(client: Client, source: int) -> None:
    """Follow the source's orders: 0 for a ping, the size of a transfer, or None for the end."""
    size: int | None
    while (size := client.recv(source).wait()) is not None:
        if size:
            _receive(client, source, size)
        else:
            client.send(None, source).wait()


def _receive(client: Client, source: int, size: int) -> None:
    # Filling the array maps its pages before the clock starts.
    data = np.full(size, 0, np.uint8)
    arrival = client.recv(source, out=data)
    client.send(None, source).wait()
    arrival.wait()
    client.send(None, source).wait()
    client.recv(source).wait()
    client.send(xxhash.xxh3_64_hexdigest(data.data), source).wait()


def _name(end: Data) -> str:
    return f"{end['hostname']} (node {end['node_rank']})"


def _line(width: int, source: str, target: str, *figures: str) -> str:
    return f"{source:{width}}  {target:{width}}" + "".join(f" {each:>11}" for each in figures)


def _print_heading(hosts: int, nodes: int, width: int) -> None:
    print(f"# links  hosts: {hosts}  nodes: {nodes}  round trip: the median")
    if nodes == 1:
        print("# The job has one node, so there is no link to measure.")
        return
    if hosts == 1:
        print("# The job has one host, so this is the link between two of its nodes.")
    print("# " + _line(width, "from", "to", "round trip", "bandwidth", "bandwidth", "size"))
    print("# " + _line(width, "", "", "(ms)", "(MB/s)", "(Gbit/s)", "(B)"), flush=True)


def _print_row(link: Data, width: int) -> None:
    rate = link["bytes_per_second"]
    figures = f"{link['round_trip_ms']:.3f}", f"{rate / 1e6:.1f}", f"{rate * 8 / 1e9:.3f}"
    ends = _name(link["from"]), _name(link["to"])
    print("  " + _line(width, *ends, *figures, str(link["bytes"])), flush=True)


if __name__ == "__main__":
    with plain_errors():
        as_json, max_bytes = json.loads(sys.argv[1])
        measure_links(as_json, max_bytes, {})
