"""Starts Ray, so it runs only in the sandbox. Prints what check_ray.py judges."""

import asyncio
import json
import os
import runpy
import socket
import time

import ray

import collective.ray


@ray.remote
class Node:
    async def add_ranks(self, job, rank, **options):
        # This is some launcher's variable, which the job must ignore.
        os.environ["RANK"] = "7"
        try:
            node = await collective.ray.connect(job, num_nodes=2, node_rank=rank, **options)
            async with node:
                return (await asyncio.gather(*(c.all_reduce(c.rank) for c in node.clients)))[0]
        except collective.CollectiveError as error:
            return f"{type(error).__name__}: {error}"

    async def again(self, rank):
        return [await self.add_ranks("again", rank, devices=rank + 1) for _ in range(3)]

    async def join(self, rank):
        self.node = await collective.ray.connect("kept", num_nodes=2, node_rank=rank)

    async def barrier(self):
        try:
            await self.node.client.barrier()
        except collective.CollectiveError as error:
            return f"{type(error).__name__}: {error}"


def main():
    assert socket.gethostname() == "box", "run this through check_ray.py"
    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)
    runpy.run_path("examples/ray_actors.py", run_name="__main__")
    a, b = nodes = [Node.remote() for _ in range(2)]
    found = {"again": ray.get([a.again.remote(0), b.again.remote(1)])}
    pairs = [[a.add_ranks.remote(j, r), b.add_ranks.remote(j, 1 - r)] for r, j in enumerate("xy")]
    found["side by side"] = list(map(ray.get, pairs))
    found["alone"] = ray.get([a.add_ranks.remote(f"{r}", r, connect_timeout=1) for r in range(2)])
    found["address"] = ray.get(a.add_ranks.remote("z", 0, address="localhost:1"))

    first = a.add_ranks.remote("taken", 0)
    while "collective/taken" not in ray.util.list_named_actors():
        time.sleep(0.01)
    found["taken"] = ray.get(b.add_ranks.remote("taken", 0))
    assert ray.get([first, b.add_ranks.remote("taken", 1)]) == [1, 1]

    ray.get([node.join.remote(rank) for rank, node in enumerate(nodes)])
    ray.kill(b)
    found["killed"] = ray.get(a.barrier.remote())
    found["left"] = ray.util.list_named_actors()
    print(f"found: {json.dumps(found, default=int)}\n", end="")


if __name__ == "__main__":
    main()
