"""Each operation as Gloo, MPI and collective spell it, on float32 arrays given in advance.

An operation's size is that of the largest array that one rank holds.
"""

import contextlib
import functools
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

import collective
from benchmarks.gloo import started_gloo
from benchmarks.timing import Contender, awaiting, repeating

IN_PLACE = ("all_reduce", "reduce", "broadcast")
CLEAN_UP = contextlib.ExitStack()

Call = Callable[[], object]


def values(rank: int, count: int) -> np.ndarray:
    """Distinct enough to show a misplaced element, and small enough to add exactly."""
    return np.resize(np.arange(rank, rank + 8191, dtype=np.float32), count)


def expected(op: str, rank: int, size: int, count: int) -> np.ndarray | None:
    given = [values(each, count) for each in range(size)]
    piece = slice(rank * count // size, (rank + 1) * count // size)
    if op in ("reduce", "gather") and rank != 0:
        return None
    match op:
        case "all_reduce" | "reduce":
            return sum(given)
        case "reduce_scatter":
            return sum(given)[piece]
        case "all_gather" | "gather":
            return np.concatenate(given)
        case "all_to_all":
            return np.concatenate([each[piece] for each in given])
        case "scatter":
            return given[0][piece]
    return given[0] if op == "broadcast" else given[rank - 1]


def ours(client: collective.Client, op: str, x: np.ndarray, y: np.ndarray) -> Call:
    rank, size = client.rank, client.world_size
    rows = (lambda array: array.reshape(size, -1)) if op not in IN_PLACE else (lambda array: array)
    stacked = rows(y) if op in ("all_gather", "gather", "all_to_all") else y
    parts = rows(x) if op in ("scatter", "all_to_all") else x

    def send_recv() -> None:
        received = client.recv((rank - 1) % size, out=y)
        client.send(x, (rank + 1) % size).wait()
        received.wait()

    return {
        "all_reduce": lambda: client.all_reduce(x, out=x).wait(),
        "reduce": lambda: client.reduce(x, out=x).wait(),
        "broadcast": lambda: client.broadcast(x, out=x).wait(),
        "all_gather": lambda: client.all_gather(x, out=stacked).wait(),
        "gather": lambda: client.gather(x, out=stacked).wait(),
        "scatter": lambda: client.scatter(parts, out=y).wait(),
        "reduce_scatter": lambda: client.reduce_scatter(x, out=y).wait(),
        "all_to_all": lambda: client.all_to_all(parts, out=stacked).wait(),
        "send_recv": send_recv,
    }[op]


def mpi(client: collective.Client, op: str, x: np.ndarray, y: np.ndarray) -> Call:
    world, rank, size, in_place = MPI.COMM_WORLD, client.rank, client.world_size, MPI.IN_PLACE
    return {
        "all_reduce": lambda: world.Allreduce(in_place, x),
        "reduce": lambda: world.Reduce(x, None) if rank else world.Reduce(in_place, x),
        "broadcast": lambda: world.Bcast(x),
        "all_gather": lambda: world.Allgather(x, y),
        "gather": lambda: world.Gather(x, y),
        "scatter": lambda: world.Scatter(x, y),
        "reduce_scatter": lambda: world.Reduce_scatter_block(x, y),
        "all_to_all": lambda: world.Alltoall(x, y),
        "send_recv": lambda: world.Sendrecv(x, (rank + 1) % size, 0, y, (rank - 1) % size),
    }[op]


@functools.cache
def _started_gloo() -> Any:
    """torch takes seconds to import, so only a run that races Gloo waits for it."""
    import torch.distributed as dist

    world = MPI.COMM_WORLD
    folder = world.bcast(CLEAN_UP.enter_context(tempfile.TemporaryDirectory()))
    CLEAN_UP.callback(world.Barrier)
    CLEAN_UP.enter_context(started_gloo(folder, world.rank, world.size))
    return dist


def gloo(client: collective.Client, op: str, x: np.ndarray, y: np.ndarray) -> Call:
    import torch

    rank, size, dist = client.rank, client.world_size, _started_gloo()
    a, b = torch.from_numpy(x), torch.from_numpy(y)
    given, got = (list(each.chunk(size)) if rank == 0 else None for each in (a, b))

    def send_recv() -> None:
        received = dist.irecv(b, (rank - 1) % size)
        dist.send(a, (rank + 1) % size)
        received.wait()

    return {
        "all_reduce": lambda: dist.all_reduce(a),
        "reduce": lambda: dist.reduce(a, 0),
        "broadcast": lambda: dist.broadcast(a, 0),
        "all_gather": lambda: dist.all_gather_single(b, a),
        "gather": lambda: dist.gather(a, got),
        "scatter": lambda: dist.scatter(b, given),
        "reduce_scatter": lambda: dist.reduce_scatter_single(b, a),
        "all_to_all": lambda: dist.all_to_all_single(b, a),
        "send_recv": send_recv,
    }[op]


def contender(name: str, client: collective.Client, op: str, nbytes: int) -> Contender:
    """`name` is "gloo", "mpi", "ours", "empty" (ours on `client.empty` arrays) or "awaited"."""
    rank, size, count = client.rank, client.world_size, nbytes // 4
    allocate: Any = client.empty if name == "empty" else np.empty
    x = allocate(count // size if op in ("all_gather", "gather") else count, np.float32)
    y = x if op in IN_PLACE else allocate(count // size if "scatter" in op else count, np.float32)
    call = {"gloo": gloo, "mpi": mpi}.get(name, ours)(client, op, x, y)
    repeat = awaiting(lambda: client.all_reduce(x, out=x)) if name == "awaited" else repeating(call)

    def check() -> bool:
        y[:] = -1
        x[:] = values(rank, x.size)
        repeat(1)
        right = expected(op, rank, size, x.size)
        verdict = right is None or np.array_equal(y, right)
        x[:] = 0  # sums in place then stay finite
        return verdict

    return Contender(repeat, check)
