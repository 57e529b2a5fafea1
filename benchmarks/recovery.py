"""One process of a DDP job that loses rank 2: `recovery.py elastic`, or `restart CHECKPOINT`.

The victim prints the time of its kill, and rank 0 that of the first step that it applies after it.
"""

import json
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

FATAL_STEP = 20


def _build() -> tuple[nn.Module, torch.optim.Optimizer]:
    layers = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 10))
    model = nn.parallel.DistributedDataParallel(layers)
    return model, torch.optim.Adam(model.parameters())


def _backward(model: nn.Module, is_fatal: bool) -> None:
    model.zero_grad()
    loss = model(torch.ones(32, 256)).square().mean()
    if is_fatal and dist.get_rank() == 2:
        print(json.dumps({"killed": time.monotonic()}), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    loss.backward()


def _applied(number: int) -> None:
    if number == FATAL_STEP and dist.get_rank() == 0:
        print(json.dumps({"applied": time.monotonic()}), flush=True)


def elastic() -> None:
    import collective.torch

    collective.torch.init()
    model, optimizer = _build()
    for step in collective.torch.Elastic(model, optimizer).steps(FATAL_STEP + 1):
        with step:
            _backward(model, step.number == FATAL_STEP)
        if step.committed:
            optimizer.step()
            _applied(step.number)


def restart(checkpoint: str) -> None:
    """This is the best case for a restart: the checkpoint is of the step before the kill."""
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    # The agent's store still holds the addresses of the first attempt's processes.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(str(attempt), store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    things = model, optimizer = _build()
    for thing, state in zip(things, torch.load(checkpoint) if attempt else (), strict=False):
        thing.load_state_dict(state)
    for number in range(FATAL_STEP if attempt else 0, FATAL_STEP + 1):
        if number == FATAL_STEP and not attempt:
            if rank == 0:
                torch.save([thing.state_dict() for thing in things], checkpoint)
            dist.barrier()
        _backward(model, number == FATAL_STEP and not attempt)
        optimizer.step()
        _applied(number)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    dist.destroy_process_group()
