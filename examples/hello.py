"""One script for every launcher. See docs/launchers.md.

python examples/hello.py
torchrun --standalone --nproc-per-node 2 examples/hello.py
mpirun -n 2 python examples/hello.py
srun -n 2 python examples/hello.py
"""

import collective


async def main(client: collective.Client) -> None:
    total = await client.all_reduce(client.rank)
    print(f"rank {client.rank} of {client.world_size}: the ranks add up to {total}\n", end="")


if __name__ == "__main__":
    collective.run(main)
