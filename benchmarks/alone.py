"""One node of a job that loads no peer library: `alone.py SCENARIO NUMBER...`."""

import sys
import time

import numpy as np

import collective
from benchmarks.timing import race, run_scenario, summing

_IDLE_SECONDS = 3


def all_reduce(client: collective.Client, nbytes: int, rounds: int) -> dict[str, float]:
    x = np.empty(nbytes // 4, np.float32)
    ours = summing(lambda: client.all_reduce(x, out=x).wait(), [x], client.world_size)
    return race(client, {"ours": ours}, rounds)


def idle(client: collective.Client) -> dict[str, float]:
    """The share of a core that a process uses while its job makes no calls."""
    client.barrier().wait()
    before = time.process_time()
    time.sleep(_IDLE_SECONDS)
    share = (time.process_time() - before) / _IDLE_SECONDS
    return {"cores": client.all_reduce(share, "max").wait()}


if __name__ == "__main__":
    run_scenario(globals()[sys.argv[1]], sys.argv[2:])
