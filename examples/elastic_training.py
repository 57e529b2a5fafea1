"""Training that loses a node to `kill -9`, gains another, and needs no checkpoint for either.

    python examples/elastic_training.py

That starts an orchestrator and three nodes on this host, and plays the part of fate. On a cluster,
run `collective serve` somewhere, and `elastic_training.py node` on each host, with
COLLECTIVE_ADDRESS, COLLECTIVE_TOKEN and COLLECTIVE_NUM_NODES set.
A latecomer adds COLLECTIVE_JOIN=1.
"""

import hashlib
import itertools
import os
import socket
import subprocess
import sys

import numpy as np
from numpy.typing import NDArray

import collective
from collective.train import sync_state

STEPS, BATCH, FEATURES, NODES = 300, 64, 32, 3
TRUTH = np.linspace(-1, 1, FEATURES)

Array = NDArray[np.float64]


def gradient(weights: Array, step: int, client: collective.Client) -> tuple[Array, int]:
    """Of the squared error on this rank's share of the step's batch, and the share's size."""
    x = np.random.default_rng(step).normal(size=(BATCH, FEATURES))[client.rank :: client.world_size]
    return 2 * x.T @ (x @ weights - x @ TRUTH) / len(x), len(x)


def train(client: collective.Client) -> Array:
    weights, step = (np.zeros(FEATURES), 0) if client.epoch == 0 else (None, -1)
    while True:
        try:
            # After a failure some ranks may be a step ahead, and a joiner has nothing yet.
            weights, step = sync_state(client, weights, step).wait()
            if client.is_main:
                print(f"epoch {client.epoch}: {client.world_size} ranks at step {step}", flush=True)
            while step < STEPS and not (step % 10 == 0 and client.joiners().wait()):
                own, count = gradient(weights, step, client)
                weights = weights - 0.02 * client.all_reduce(own, "mean", weight=count).wait()
                step += 1
                await_fate(client, step)
            if step == STEPS:
                client.barrier().wait()
                return weights
        except (collective.PeerLostError, collective.CollectiveTimeoutError) as error:
            print(f"rank {client.rank}: {str(error).splitlines()[0]}", flush=True)
        client = client.reform().wait()


def node() -> None:
    with collective.connect() as coordinator:
        weights = train(coordinator.client)
        digest = hashlib.sha256(weights.tobytes()).hexdigest()[:16]
        error = np.abs(weights - TRUTH).max()
        print(f"rank {coordinator.client.rank}: error {error:.1e}, weights {digest}", flush=True)


# The rest stages the show. A real job has none of it.


def await_fate(client: collective.Client, step: int) -> None:
    """These steps take microseconds, so the job would be over before anything could befall it."""
    if "STAGED" not in os.environ:
        return
    if step == 100 and client.epoch == 0 and client.is_main:
        print("node 0 is at step 100", flush=True)
        sys.stdin.read()
    while step == 200 and client.world_size < NODES and not client.joiners().wait():
        pass


def read(process: subprocess.Popen[str], lines: int | None = None) -> str:
    """Return the next lines of its output, or all that is left."""
    assert process.stdout is not None
    return "".join(itertools.islice(process.stdout, lines))


def show() -> None:
    # While this socket lives, the kernel gives its port only to a listener that names it.
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    address = f"127.0.0.1:{holder.getsockname()[1]}"
    started = []

    def start(*arguments: str, **options: object) -> subprocess.Popen[str]:
        options = {"address": address, "num_nodes": NODES, "serve": False, **options}
        variables = {f"COLLECTIVE_{name.upper()}": str(value) for name, value in options.items()}
        env = os.environ | variables | {"STAGED": "1"}
        command, pipe = [sys.executable, *arguments], subprocess.PIPE
        started.append(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=env))
        return started[-1]

    try:
        start("-m", "collective", "serve", "--address", address, serve=True)
        victim, *nodes = [start(__file__, "node", node_rank=rank) for rank in range(NODES)]
        print(read(victim, 2) + f"kill -9 {victim.pid}")
        victim.kill()
        print(read(nodes[0], 2) + "starting a joiner")
        nodes.append(start(__file__, "node", join=True))
        outputs = [read(each) for each in nodes]
        print(*outputs, sep="", end="")
        if any(each.wait() for each in nodes) or len({text.split()[-1] for text in outputs}) != 1:
            sys.exit("the ranks did not end with the same weights")
        print(f"all {len(nodes)} ranks ended with identical weights")
    finally:
        holder.close()
        for each in started:
            each.kill()
            each.wait()


if __name__ == "__main__":
    node() if sys.argv[1:] == ["node"] else show()
