"""The ranks of a job of processes, laid out again as threads or tasks of fewer processes."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import uvloop

import collective
from benchmarks.launching import free_address
from benchmarks.timing import Contender, Held, checked_sum

Repeat = Callable[[int], object]


def _threads(ranks: Sequence[Held], stack: ExitStack) -> Repeat:
    def calls(client: collective.Client, x: np.ndarray, times: int) -> None:
        for _ in range(times):
            client.all_reduce(x, out=x).wait()

    def repeat(times: int) -> None:
        for future in [pool.submit(calls, *rank, times) for rank in ranks]:
            future.result()

    pool = stack.enter_context(ThreadPoolExecutor(len(ranks)))
    return repeat


def _tasks(ranks: Sequence[Held], stack: ExitStack) -> Repeat:
    async def calls(client: collective.Client, x: np.ndarray, times: int) -> None:
        for _ in range(times):
            await client.all_reduce(x, out=x)

    async def repeat(times: int) -> None:
        await asyncio.gather(*(calls(*rank, times) for rank in ranks))

    loop = uvloop.new_event_loop()
    stack.callback(loop.close)
    return lambda times: loop.run_until_complete(repeat(times))


def contenders(
    judge: collective.Client, processes: int, transport: str, nbytes: int, stack: ExitStack
) -> dict[str, Contender]:
    """All-reduces by as many ranks as `judge` has, in its first `processes`. The others sleep."""
    address = judge.broadcast(free_address() if judge.is_main else None).wait()
    drivers = {f"threads {processes}": _threads, f"tasks {processes}": _tasks}
    if judge.rank >= processes:
        return dict.fromkeys(drivers, Contender(lambda times: None, lambda: True))
    job = collective.connect(
        address=address if processes > 1 else None,
        num_nodes=processes,
        node_rank=judge.rank,
        devices=judge.world_size // processes,
        transport=transport,
        environ=False,
    )
    ranks = [(c, np.zeros(nbytes // 4, np.float32)) for c in stack.enter_context(job).clients]
    return {name: checked_sum(driver(ranks, stack), ranks) for name, driver in drivers.items()}
