"""Rollouts a second from 4 processes to one, through our queue and two others.

Run it in a network of its own, since Ray listens on every interface. Every rollout is checked.
"""

import importlib.util
import json
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import collective
from benchmarks.launching import free_address

PUTTERS, TOKENS = 4, 256
# Each putter puts this many in a round. Ray's queue takes a remote call for each.
_COUNT, _RAY_COUNT = 5000, 250


def rollout(putter: int, number: int) -> dict[str, Any]:
    tokens, logprobs = np.full(TOKENS, number, np.int32), np.zeros(TOKENS, np.float32)
    return {"tokens": tokens, "logprobs": logprobs, "reward": 0.5, "putter": putter}


def _rate(start: Callable[[], object], get: Callable[[], Any], count: int) -> float:
    expected, began = [0] * PUTTERS, time.perf_counter()
    start()
    for _ in range(PUTTERS * count):
        item = get()
        if item["tokens"][-1] != expected[item["putter"]]:
            raise SystemExit("a rollout was lost, repeated or out of order")
        expected[item["putter"]] += 1
    return PUTTERS * count / (time.perf_counter() - began)


def _putter(index: int, address: str, theirs: Any, orders: Any) -> None:
    with collective.attach(address=address, environ=False) as guest:
        ours = guest.queue("rollouts")
        while name := orders.recv():
            for number in range(_COUNT):
                if name == "ours":
                    ours.put(rollout(index, number)).wait()
                else:
                    theirs.put(rollout(index, number))


def _ray(rounds: int) -> float:
    import ray
    from ray.util.queue import Queue

    @ray.remote(num_cpus=0)
    class Putter:
        def run(self, index: int, queue: Queue) -> None:
            for number in range(_RAY_COUNT):
                queue.put(rollout(index, number))

    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)
    try:
        queue, putters = Queue(), [Putter.remote() for _ in range(PUTTERS)]  # type: ignore

        def start() -> None:
            for index, putter in enumerate(putters):
                putter.run.remote(index, queue)

        return statistics.median(
            [_rate(start, queue.get, _RAY_COUNT) for _ in range(rounds + 1)][1:]
        )
    finally:
        ray.shutdown()


def main(rounds: int, with_ray: bool) -> None:
    context, address = multiprocessing.get_context("spawn"), free_address()
    theirs, pipes = context.Queue(), [context.Pipe() for _ in range(PUTTERS)]
    putters = [
        context.Process(target=_putter, args=(index, address, theirs, pipe[1]), daemon=True)
        for index, pipe in enumerate(pipes)
    ]

    def order(name: str | None) -> None:
        for pipe, _ in pipes:
            pipe.send(name)

    with collective.connect(address=address, environ=False) as coordinator:
        ours = coordinator.client.queue("rollouts")
        for putter in putters:
            putter.start()
        gets = {"ours": lambda: ours.get().wait(), "multiprocessing": theirs.get}
        rates = [
            {name: _rate(lambda: order(name), get, _COUNT) for name, get in gets.items()}  # noqa: B023
            for _ in range(rounds + 1)
        ]
        order(None)
        for putter in putters:
            putter.join()
    figures = {name: statistics.median(each[name] for each in rates[1:]) for name in gets}
    if with_ray and importlib.util.find_spec("ray"):
        figures["ray"] = _ray(min(rounds, 5))
    print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] == ["ray"])
