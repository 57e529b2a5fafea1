"""One node of a job that loads no peer library: `alone.py SCENARIO NUMBER...`."""

import sys
import time
from collections.abc import Callable

import numpy as np

import collective
from benchmarks.timing import race, run_scenario, summing

_IDLE_SECONDS = 3


def all_reduce(client: collective.Client, nbytes: int, rounds: int) -> dict[str, float]:
    x = np.empty(nbytes // 4, np.float32)
    ours = summing(lambda: client.all_reduce(x, out=x).wait(), [x], client)
    return race(client, {"ours": ours}, rounds)


def idle(client: collective.Client) -> dict[str, float]:
    """The share of a core that a process uses with no call pending, and while a call waits."""

    def share(pause: Callable[[], object]) -> float:
        client.barrier().wait()
        before = time.process_time()
        pause()
        return client.all_reduce((time.process_time() - before) / _IDLE_SECONDS, "max").wait()

    def late_barrier() -> None:
        time.sleep(_IDLE_SECONDS if client.is_main else 0)
        client.barrier().wait()

    return {"no call": share(lambda: time.sleep(_IDLE_SECONDS)), "waiting": share(late_barrier)}


if __name__ == "__main__":
    run_scenario(globals()[sys.argv[1]], sys.argv[2:])
