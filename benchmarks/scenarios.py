"""What is measured apart from the plain operations. Each returns its figures by name."""

import asyncio
import contextlib
import time
from typing import Any

import numpy as np

import collective
from benchmarks import calls, clients, operations
from benchmarks.timing import Contender, race, summing

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
Figures = dict[str, float]


def _in_place(client: collective.Client, value: Any) -> Contender:
    arrays = list(value.values()) if isinstance(value, dict) else [value]
    return summing(lambda: client.all_reduce(value, out=value).wait(), arrays, client)


def operation(
    client: collective.Client, rounds: int, op: str, nbytes: int, names: list[str]
) -> Figures:
    return race(
        client, {name: operations.contender(name, client, op, nbytes) for name in names}, rounds
    )


def short_call(client: collective.Client, rounds: int, row: str, *arguments: int) -> Figures:
    ours, mpi = getattr(calls, row)(client, *arguments)
    return race(client, {"mpi": mpi, "ours": ours}, rounds)


def halves(client: collective.Client, rounds: int) -> Figures:
    import ml_dtypes  # It is slow to load, and no other scenario needs it.

    dtypes = [np.dtype(each) for each in (np.float32, np.float16, ml_dtypes.bfloat16)]
    arrays = {str(dtype): np.empty(16 * MIB // dtype.itemsize, dtype) for dtype in dtypes}
    return race(client, {name: _in_place(client, x) for name, x in arrays.items()}, rounds)


def fused(client: collective.Client, rounds: int) -> Figures:
    many = {f"layer{i}": np.empty(16 * KIB, np.float32) for i in range(200)}
    one = np.empty(200 * 16 * KIB, np.float32)
    return race(client, {"dict": _in_place(client, many), "one": _in_place(client, one)}, rounds)


def busy_caller(client: collective.Client, rounds: int) -> Figures:
    x = np.empty(32 * MIB, np.float32)

    def compute_meanwhile() -> None:
        work = client.all_reduce(x, out=x)
        while not work.done():
            sum(i * i for i in range(2000))

    busy = summing(compute_meanwhile, [x], client)
    return race(client, {"idle": _in_place(client, x), "busy": busy}, rounds)


def layouts(client: collective.Client, rounds: int, transport: str, nbytes: int) -> Figures:
    """An all-reduce by this job's processes, and by as many ranks in one process and in two."""
    contenders = {
        name: operations.contender(name, client, "all_reduce", nbytes) for name in ("mpi", "ours")
    }
    with contextlib.ExitStack() as stack:
        for processes in 1, 2:
            contenders |= clients.contenders(client, processes, transport, nbytes, stack)
        return race(client, contenders, rounds)


def memory(client: collective.Client, rounds: int) -> Figures:
    """How far the peak of resident memory rises during a 1 GiB all-reduce in place."""
    x = np.ones(GIB // 4, np.float32)
    with open("/proc/self/clear_refs", "w") as control:
        control.write("5")  # the peak starts again from what is resident now
    before = _peak_bytes()
    client.all_reduce(x, out=x).wait()
    risen = _peak_bytes() - before
    if not (x == client.world_size).all():
        raise SystemExit("the all-reduce gave a wrong result")
    return {"bytes": client.all_reduce(risen, "max").wait()}


def _peak_bytes() -> int:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * KIB for line in status if line.startswith("VmHWM"))


def loop_lag(client: collective.Client, rounds: int) -> Figures:
    """The longest that a 1 ms sleep overran during a 1 GiB broadcast into a new array."""
    x = np.ones(GIB // 4, np.float32) if client.is_main else None

    async def measure() -> float:
        worst, last = 0.0, time.perf_counter()
        work = client.broadcast(x)
        while not work.done():
            await asyncio.sleep(0.001)
            worst, last = max(worst, time.perf_counter() - last - 0.001), time.perf_counter()
        if not ((await work) == 1).all():
            raise SystemExit("the broadcast gave a wrong result")
        return worst

    client.barrier().wait()
    return {"seconds": client.all_reduce(asyncio.run(measure()), "max").wait()}
