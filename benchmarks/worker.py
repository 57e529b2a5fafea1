"""One process of a benchmark, under an MPI. Rank 0 prints a line of JSON for each scenario."""

import json
import sys

from mpi4py import MPI

import collective
from benchmarks import operations, scenarios
from benchmarks.launching import free_address


def main() -> None:
    vendor, transport, rounds, planned = json.loads(sys.argv[1])
    if (loaded := MPI.get_vendor()[0]) != vendor:
        raise SystemExit(f"mpi4py loaded {loaded}, not {vendor}")
    world = MPI.COMM_WORLD
    address = world.bcast(free_address())
    options = {"address": address, "num_nodes": world.size, "node_rank": world.rank}
    with collective.connect(transport=transport, environ=False, **options) as coordinator:
        client = coordinator.client
        for name, *arguments in planned:
            figures = getattr(scenarios, name)(client, rounds, *arguments)
            if client.is_main:
                print(json.dumps(figures), flush=True)
    operations.CLEAN_UP.close()
    world.Barrier()


if __name__ == "__main__":
    main()
