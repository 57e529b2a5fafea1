"""Ray actors that fit one line together, each on its own data.

python examples/ray_actors.py
"""

import numpy as np
import ray
from numpy.typing import NDArray

import collective.ray

WORKERS = 2


class Worker:
    async def fit(self, rank: int, size: int) -> NDArray[np.float64]:
        x = np.random.default_rng(rank).normal(size=(256, 2))
        y = x @ [2.0, -3.0]
        weights = np.zeros(2)
        async with await collective.ray.connect("fit", num_nodes=size, node_rank=rank) as node:
            for _ in range(100):
                gradient = x.T @ (x @ weights - y) / len(x)
                weights -= 0.2 * await node.client.all_reduce(gradient, "mean")
        return weights


def main() -> None:
    actor = ray.remote(Worker)
    workers = [actor.remote() for _ in range(WORKERS)]
    fits = [worker.fit.remote(rank, WORKERS) for rank, worker in enumerate(workers)]
    for rank, weights in enumerate(ray.get(fits)):
        print(f"rank {rank}: weights {weights.round(3).tolist()}")


if __name__ == "__main__":
    main()
