"""One process of a benchmark, under mpirun. Rank 0 prints a line of JSON for each scenario."""

import json
import os
import sys
import tempfile

import torch
import torch.distributed as dist
from mpi4py import MPI

import collective
from benchmarks import scenarios
from benchmarks.launching import free_address


def main() -> None:
    transport, rounds, planned = json.loads(sys.argv[1])
    world = MPI.COMM_WORLD
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        address, meeting = world.bcast((free_address(), os.path.join(folder, "gloo")))
        dist.init_process_group("gloo", f"file://{meeting}", rank=world.rank, world_size=world.size)
        options = {"address": address, "num_nodes": world.size, "node_rank": world.rank}
        with collective.connect(transport=transport, environ=False, **options) as coordinator:
            client = coordinator.client
            for name, *arguments in planned:
                figures = getattr(scenarios, name)(client, rounds, *arguments)
                if client.is_main:
                    print(json.dumps(figures), flush=True)
        dist.destroy_process_group()
        world.Barrier()


if __name__ == "__main__":
    main()
