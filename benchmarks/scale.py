"""Many real nodes on this host, through start, calls, a kill, `reform()` and closing.

Each node is a process, forked from one that has imported the package, and the orchestrator is one
more. All nodes are let into a step together, and the step lasts until the last has finished it.
"""

import asyncio
import contextlib
import gc
import json
import mmap
import multiprocessing
import os
import re
import signal
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

import collective
from benchmarks.launching import ENVIRONMENT, ROOT, free_address
from benchmarks.tables import KIB, MIB, TRANSPORTS, Table
from collective.extension import serve

STEPS = {
    "start": "start",
    "first": "first all-reduce of 8 B",
    "small": "each later one",
    "first_large": "first of 1 MiB",
    "large": "each later one",
    "kill": "from `kill -9` to the last error",
    "reform": "`reform()` and a call",
    "close": "close",
}
REPEATS = {"small": 50, "large": 3}
MAX_NODES = 256
MAX_SECONDS = 300
# The run is given up when it has taken this much of the host's memory, or left it this little.
MAX_BYTES, MIN_FREE_BYTES = 14 << 30, 1 << 30
# Over this many nodes one launch takes so long that there is only one.
_MANY_NODES, _LAUNCHES = 64, 3


def scale(
    rounds: int, nodes: Sequence[int] = (16, 64), transports: Sequence[str] = tuple(TRANSPORTS)
) -> list[Table]:
    cases = [(transport, count) for transport in transports for count in nodes]
    columns = []
    for transport, count in cases:
        launches = 1 if count > _MANY_NODES else min(rounds, _LAUNCHES)
        runs = [_launch(count, transport) for _ in range(launches)]
        median = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        times = [f"{median[step] * 1e3:,.{int(median[step] < 0.1)}f}" for step in STEPS]
        most = [str(max(run[key] for run in runs)) for key in ("descriptors", "after_reform")]
        columns.append([*times, *most, f"{median['memory'] / MIB:.1f}"])
    labels = [f"{label}, ms" for label in STEPS.values()]
    labels += ["most descriptors in a node", "the same after `reform()`", "MiB for each node"]
    header = ["nodes", *(f"{count}, {TRANSPORTS[transport]}" for transport, count in cases)]
    rows = [list(row) for row in zip(labels, *columns, strict=True)]
    return [Table("Many nodes on one host", header, rows)]


def _launch(count: int, transport: str) -> dict[str, float]:
    """A fresh interpreter does the forking, since it has no threads and little else in memory."""
    command = [sys.executable, "-m", "benchmarks.scale", str(count), transport]
    how = {"stdin": subprocess.DEVNULL, "timeout": MAX_SECONDS + 30}
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=ENVIRONMENT, **how))


def node(rank: int, count: int, transport: str, address: str) -> Iterator[None]:
    """Make one of the `STEPS` for each item, and check its results."""
    options = {"address": address, "num_nodes": count, "transport": transport, "environ": False}
    coordinator = collective.connect(node_rank=rank, **options)
    client = coordinator.client
    yield
    for size, later in (2, REPEATS["small"]), (MIB // 4, REPEATS["large"]):
        x, out = np.full(size, rank, np.float32), np.empty(size, np.float32)
        for calls in 1, later:
            out[:] = 0
            for _ in range(calls):
                client.all_reduce(x, out=out).wait()
            assert (out == sum(range(count))).all()
            yield
    while rank == count // 2:
        signal.pause()
    try:
        client.barrier().wait()
    except collective.PeerLostError as error:
        assert error.ranks == (count // 2,) and "was lost" in str(error), error
    yield
    client = client.reform().wait()
    assert client.all_reduce(1).wait() == client.world_size == count - 1
    yield
    coordinator.close().wait()
    yield


class Job(contextlib.ExitStack):
    """The processes, which end with it. It directs them without giving them a descriptor."""

    def __init__(self, count: int, transport: str) -> None:
        super().__init__()
        self._count, self._transport = count, transport
        context = multiprocessing.get_context("fork")
        self._gates = [context.Semaphore(0) for _ in range(len(STEPS) + 1)]
        self._done = context.Semaphore(0)
        self._ends = np.frombuffer(mmap.mmap(-1, 8 * count))
        self._free_before = _kibibytes("/proc/meminfo", "MemAvailable")
        self._deadline = time.monotonic() + MAX_SECONDS
        self.pids: list[int] = []

    def start(self) -> None:
        address = free_address()
        config = collective.Config(address=address)
        # The collector would write to every page that the children share.
        gc.freeze()
        self._fork(lambda: asyncio.run(serve(config, lambda _: self._done.release())))
        self._await(1)
        for rank in range(self._count):
            self.pids.append(self._fork(partial(self._follow, rank, address)))
        self._await(self._count)

    def step(self, index: int, victim: int | None = None) -> float:
        """Return the seconds that a step takes. The `victim` is killed once the others wait."""
        started = time.monotonic()
        for _ in self.pids:
            self._gates[index].release()
        if victim is not None:
            time.sleep(0.2 + self._count / 200)
            started = time.monotonic()
            os.kill(self.pids.pop(victim), signal.SIGKILL)
        self._await(len(self.pids))
        return float(self._ends.max() - started)

    def descriptors(self) -> int:
        return max(len(os.listdir(f"/proc/{pid}/fd")) for pid in self.pids)

    def memory(self) -> float:
        """Return a node's mean bytes. A page that several hold is divided among them."""
        sizes = (_kibibytes(f"/proc/{pid}/smaps_rollup", "Pss") for pid in self.pids)
        return statistics.mean(sizes) * KIB

    def _follow(self, rank: int, address: str) -> None:
        steps = node(rank, self._count, self._transport, address)
        for gate in self._gates:
            self._done.release()
            gate.acquire()
            next(steps)
            self._ends[rank] = time.monotonic()

    def _fork(self, job: Callable[[], object]) -> int:
        if pid := os.fork():
            self.callback(os.waitpid, pid, 0)
            self.callback(os.kill, pid, signal.SIGKILL)
            return pid
        try:
            # It must not outlive a parent that was killed.
            signal.alarm(MAX_SECONDS)
            job()
        except BaseException:
            traceback.print_exc()
            self._ends[:] = np.nan
        finally:
            os._exit(1)

    def _await(self, count: int) -> None:
        while count:
            if self._done.acquire(timeout=0.1):
                count -= 1
                continue
            free = _kibibytes("/proc/meminfo", "MemAvailable")
            if free * KIB < MIN_FREE_BYTES or (self._free_before - free) * KIB > MAX_BYTES:
                raise MemoryError(f"{self._count} nodes need too much of this host's memory")
            if time.monotonic() > self._deadline or np.isnan(self._ends).any():
                raise RuntimeError(f"{count} of {self._count} nodes did not finish a step")


def _kibibytes(path: str, field: str) -> int:
    return int(re.findall(rf"^{field}: +(\d+)", Path(path).read_text(), re.MULTILINE)[0])


def measure(count: int, transport: str) -> dict[str, float]:
    figures: dict[str, float] = {}
    with Job(count, transport) as job:
        job.start()
        for index, step in enumerate(STEPS):
            seconds = job.step(index, count // 2 if step == "kill" else None)
            figures[step] = seconds / REPEATS.get(step, 1)
            if step == "large":
                figures |= {"descriptors": job.descriptors(), "memory": job.memory()}
            elif step == "reform":
                figures["after_reform"] = job.descriptors()
    return figures


if __name__ == "__main__":
    print(json.dumps(measure(int(sys.argv[1]), sys.argv[2])))
