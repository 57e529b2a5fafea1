"""Stages the elastic examples: it kills a node, and later starts a joiner. No real job needs it."""

import json
import os
import socket
import subprocess
import sys
import time

import numpy as np

import collective

NODES, DEATH, JOIN = 3, 100, 200

_epochs: set[int] = set()


def await_fate(client: collective.Client, step: int) -> None:
    """These steps are so short that the job would be over before anything could befall it."""
    if "STAGED" not in os.environ:
        return
    if client.epoch not in _epochs and client.is_main:
        print(f"{client.world_size} ranks from step {step}", flush=True)
    _epochs.add(client.epoch)
    if step == DEATH and client.epoch == 0 and client.is_main:
        print(f"node 0 is at step {step}", flush=True)
        sys.stdin.read()
    while step == JOIN and client.world_size < NODES and not client.joiners().wait():
        pass
    if step >= JOIN and client.world_size < NODES:
        time.sleep(0.02)


def stage(script: str, undisturbed: list[float]) -> None:
    """Run `script node` as a job. Each node's last line of output is its weights."""
    # While this socket lives, the kernel gives its port only to a listener that names it.
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    address = f"127.0.0.1:{holder.getsockname()[1]}"
    started: list[subprocess.Popen[str]] = []

    def start(*arguments: str, **options: object) -> subprocess.Popen[str]:
        options = {"address": address, "num_nodes": NODES, "serve": False, **options}
        variables = {f"COLLECTIVE_{name.upper()}": str(value) for name, value in options.items()}
        env = os.environ | variables | {"STAGED": "1"}
        command, pipe = [sys.executable, *arguments], subprocess.PIPE
        started.append(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=env))
        return started[-1]

    try:
        start("-m", "collective", "serve", "--address", address, serve=True)
        victim, *nodes = [start(script, "node", node_rank=rank) for rank in range(NODES)]
        print(_line(victim), _line(victim), f"kill -9 {victim.pid}", sep="\n", flush=True)
        victim.kill()
        print(_line(nodes[0]), "starting a joiner", sep="\n", flush=True)
        nodes.append(start(script, "node", join=True))
        print(_line(nodes[0]))
        error = np.abs(np.subtract([json.loads(_line(each)) for each in nodes], undisturbed)).max()
        if any(each.wait() for each in nodes) or error > 1e-9:
            sys.exit(f"the run has failed, and its weights are off by {error:.0e}")
        print(f"{len(nodes)} ranks ended with the weights of one undisturbed process ± {error:.0e}")
    finally:
        holder.close()
        for each in started:
            each.kill()
            each.wait()


def _line(process: subprocess.Popen[str]) -> str:
    assert process.stdout is not None
    return process.stdout.readline().rstrip()
