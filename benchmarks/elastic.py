"""One node of the elastic loop's benchmarks: `elastic.py SCENARIO ROUNDS` prints its figures."""

import itertools
import os
import statistics
import sys
import time

import numpy as np

import collective
from benchmarks.timing import Contender, race, run_scenario, summing
from collective import train

Figures = dict[str, float]

STATE_BYTES, TENSORS = 1 << 30, 64


def step_cost(client: collective.Client, rounds: int) -> Figures:
    """A loop whose steps make one short call, with `Elastic` and without."""
    x = np.zeros(2, np.float32)
    loop = train.Elastic(client, save=dict, load=id).steps(sys.maxsize)

    def calling(times: int) -> None:
        for step in itertools.islice(loop, times):
            with step:
                client.all_reduce(x, out=x).wait()

    def adds_one_call() -> bool:
        before = client.stats.calls
        calling(100)
        return client.stats.calls == before + 200

    calling(1)
    contenders = {
        "call": summing(lambda: client.all_reduce(x, out=x).wait(), [x], client),
        "both": Contender(calling, adds_one_call),
    }
    return race(client, contenders, rounds)


def joining(client: collective.Client, rounds: int) -> Figures | None:
    """The pause that each joiner causes, and a broadcast of the state from rank 0 to it alone.

    A joiner leaves after that broadcast, and the launcher then starts the next.
    """
    size, is_joiner = STATE_BYTES // TENSORS // 4, client.epoch > 0
    state = {} if is_joiner else {f"w{i}": np.full(size, i, np.float32) for i in range(TENSORS)}
    elastic = train.Elastic(client, save=lambda: state, load=state.update)
    founders, pauses, broadcasts = int(os.environ["COLLECTIVE_NUM_NODES"]), [], []
    ended = time.perf_counter()
    for step in elastic.steps(sys.maxsize):
        client, pause = step.client, time.perf_counter() - ended
        with step:
            if client.world_size > founders:
                if is_joiner and any(state[f"w{i}"][-1] != i for i in range(TENSORS)):
                    raise SystemExit("the joiner got a wrong state")
                pauses.append(pause)
                if is_joiner:
                    state.clear()
                    elastic.leave()
                broadcasts.append(_broadcast(client, state, is_joiner))
            time.sleep(0.01)
        if client.is_main and step.number == 0:
            print("ready", flush=True)
        if len(pauses) == rounds and not is_joiner:
            break
        ended = time.perf_counter()
    if is_joiner:
        raise SystemExit
    return {"pause": statistics.median(pauses), "broadcast": statistics.median(broadcasts)}


def _broadcast(client: collective.Client, state: dict[str, np.ndarray], is_joiner: bool) -> float:
    if (pair := client.split(0 if client.is_main or is_joiner else None).wait()) is None:
        return 0.0
    pair.barrier().wait()
    start = time.perf_counter()
    # The root takes no copy, and the joiner gets new arrays, as it does from the loop.
    own = None if is_joiner else state
    received = pair.broadcast(own, out=own).wait()
    pair.barrier().wait()
    seconds = time.perf_counter() - start
    del received
    return seconds


if __name__ == "__main__":
    if os.environ.get("COLLECTIVE_JOIN"):
        # A virtual machine is slow to touch memory anew, so both transfers get what was just freed.
        np.ones(2 * STATE_BYTES, np.uint8)
    run_scenario(globals()[sys.argv[1]], sys.argv[2:])
