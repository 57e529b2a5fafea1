"""One node of a job that needs no peer library: `alone.py BYTES ROUNDS` times an all-reduce."""

import json
import sys

import numpy as np

import collective
from benchmarks.timing import race, summing


def main(nbytes: int, rounds: int) -> None:
    with collective.connect() as coordinator:
        client, x = coordinator.client, np.empty(nbytes // 4, np.float32)
        ours = summing(lambda: client.all_reduce(x, out=x).wait(), [x], client.world_size)
        figures = race(client, {"ours": ours}, rounds)
        if client.is_main:
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
