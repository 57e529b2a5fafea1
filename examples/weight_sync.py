"""A trainer broadcasts versioned weights to workers that keep answering requests meanwhile.

    python examples/weight_sync.py

A worker receives into a second set of arrays, and swaps the two when the broadcast is done. So no
request waits for the network, and none sees half of one version and half of another.
"""

import asyncio
import multiprocessing
import socket
import sys
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

import collective

WORKERS = 2
VERSIONS = 10
WIDTH = 1024


class Model(TypedDict):
    version: int
    weight: NDArray[np.float32]
    bias: NDArray[np.float32]


def blank_model() -> Model:
    return {
        "version": 0,
        "weight": np.zeros((WIDTH, WIDTH), np.float32),
        "bias": np.zeros(WIDTH, np.float32),
    }


async def train(client: collective.Client) -> None:
    model = blank_model()
    for version in range(1, VERSIONS + 1):
        # A stand-in for a training step, after which the answer to any request is known.
        model["weight"] += 1 / WIDTH
        model["bias"] += 1
        model["version"] = version
        await client.broadcast(model, out=model)
    print(f"trainer: published {VERSIONS} versions of {model['weight'].nbytes >> 20} MiB")


class Worker:
    def __init__(self) -> None:
        self.model = blank_model()

    def answer(self, request: NDArray[np.float32]) -> tuple[int, NDArray[np.float32]]:
        """It does not await, so the model cannot be swapped half-way."""
        return self.model["version"], self.model["weight"] @ request + self.model["bias"]

    async def follow(self, client: collective.Client) -> None:
        spare = blank_model()
        while self.model["version"] < VERSIONS:
            await client.broadcast(out=spare)
            self.model, spare = spare, self.model


async def serve(client: collective.Client) -> None:
    worker, answered, wrong = Worker(), 0, 0
    following = asyncio.create_task(worker.follow(client))
    while not following.done():
        version, answer = worker.answer(np.ones(WIDTH, np.float32))
        answered += 1
        wrong += not (answer == 2 * version).all()
        await asyncio.sleep(0.001)  # until the next request
    await following
    print(
        f"worker {client.rank}: serves version {worker.model['version']}; "
        f"answered {answered} requests while updating, {wrong} wrong"
    )


def node(address: str, node_rank: int) -> None:
    role = train if node_rank == 0 else serve
    collective.run(role, address=address, num_nodes=1 + WORKERS, node_rank=node_rank)


def main() -> None:
    # While this socket lives, the kernel gives its port only to a listener that names it.
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    address = f"127.0.0.1:{holder.getsockname()[1]}"
    spawn = multiprocessing.get_context("spawn")
    nodes = [spawn.Process(target=node, args=(address, rank)) for rank in range(1 + WORKERS)]
    for process in nodes:
        process.start()
    for process in nodes:
        process.join()
    holder.close()
    sys.exit(any(process.exitcode for process in nodes))


if __name__ == "__main__":
    main()
