"""What it costs one node to plan its part of a call, on clusters of any size. No job is started.

Each figure is for a group's first plan, with nothing cached. The time is the thread's own.
"""

import gc
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.tables import MIB, Table
from collective.formats import Format
from collective.ops.all_gather import AllGather
from collective.ops.all_reduce import AllReduce
from collective.ops.all_to_all import AllToAll
from collective.ops.broadcast import Broadcast
from collective.ops.gather import Gather
from collective.ops.reduce import Reduce
from collective.ops.reduce_scatter import ReduceScatter
from collective.ops.scan import Scan
from collective.ops.scatter import Scatter
from collective.planning.levels import views
from collective.planning.lowering import lower
from collective.planning.topology import Topology
from collective.planning.tuning import Setting
from collective.program import Program
from collective.requests.request import Request, Signature
from collective.values.tree import alone

NODES = 16, 256, 1024
STRATEGIES = "auto", "centralized", "tree:2", "ring", "halving_doubling"
# A rank's share of a call has this many elements.
SHARES = 1, 1 << 12, 1 << 20


def signatures(size: int, share: int) -> dict[type[Request], Signature]:
    part, whole = (Format.FLOAT32.value, (share,)), alone((Format.FLOAT32.value, (share * size,)))
    return {
        AllReduce: (whole, "sum", False, None),
        ReduceScatter: (whole, "sum"),
        AllGather: ((alone(part),), False),
        AllToAll: (False, ((part,) * size,)),
        Reduce: (whole, "sum", 0),
        Broadcast: (0, whole, ()),
        Gather: ((alone(part),), 0, False),
        Scatter: (0, (part,) * size),
        Scan: (whole, "sum", False),
    }


def plan(kind: type[Request], signature: Signature, nodes: int, strategy: str) -> Program:
    """Plan the part of node 0, which is the root and so the busiest."""
    views.clear()
    setting = Setting(Topology(tuple(range(nodes)), tuple(range(nodes))), "auto", strategy)
    return lower(kind.flows(signature, setting), setting, 0, {0: 0}, {0: 1})


def variants(kind: type[Request], nodes: int) -> Iterator[Callable[[], Program]]:
    for share in SHARES:
        for strategy in STRATEGIES:
            yield partial(plan, kind, signatures(nodes, share)[kind], nodes, strategy)


def seconds(planner: Callable[[], Program], rounds: int) -> float:
    """Return the best of some runs."""
    times = []
    for _ in range(rounds):
        start = time.thread_time()
        planner()
        times.append(time.thread_time() - start)
    return min(times)


def peak_bytes(planner: Callable[[], Program]) -> int:
    gc.collect()
    tracemalloc.start()
    try:
        planner()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def planning(rounds: int) -> list[Table]:
    rows = []
    for kind in signatures(1, 1):
        row = [f"`{kind.call}`"]
        for nodes in NODES:
            slowest = max(seconds(each, rounds) for each in variants(kind, nodes))
            largest = max(map(peak_bytes, variants(kind, nodes)))
            row.append(f"{slowest * 1e3:.1f} ms, {largest / MIB:.2f} MiB")
        rows.append(row)
    title = "One node's first plan of a call: the worst over all sizes and strategies"
    return [Table(title, ["call", *(f"{nodes:,} nodes" for nodes in NODES)], rows)]
