"""A DDP model, its optimizer and its scheduler outlive a `kill -9`, and take in a joiner.

    python examples/elastic_ddp.py

That starts an orchestrator and three processes on this host, and plays the part of fate. On a
cluster, run `elastic_ddp.py node` as `elastic_training.py` describes.
"""

import signal
import sys

import torch
import torch.distributed as dist
from fate import await_fate, stage
from torch import nn

import collective.torch
from collective import train

STEPS, BATCH = 300, 50


def build() -> tuple[nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler]:
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).double()
    optimizer = torch.optim.AdamW(network.parameters(), lr=0.01)
    return network, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)


def batch(number: int) -> torch.Tensor:
    return torch.randn(BATCH, 8, generator=torch.Generator().manual_seed(number)).double()


def loss_of(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
    """This is the part of the whole batch's mean loss that falls on `x`."""
    target = x[:, :1] * x[:, 1:2] + x[:, 2:3]
    return nn.functional.mse_loss(model(x), target, reduction="sum") / BATCH


def fit() -> nn.Module:
    network, optimizer, scheduler = build()
    collective.torch.init()
    model = nn.parallel.DistributedDataParallel(network)
    elastic = collective.torch.Elastic(model, optimizer, scheduler)
    signal.signal(signal.SIGTERM, lambda *_: elastic.leave())
    for step in elastic.steps(STEPS):
        await_fate(step.client, step.number)
        with step:
            optimizer.zero_grad()
            loss = loss_of(model, train.shard_batch(elastic, batch(step.number)))
            # DDP divides by the number of ranks, whose shares may be uneven.
            (loss * dist.get_world_size()).backward()
        if step.committed:
            optimizer.step()
            scheduler.step()
    dist.destroy_process_group()
    return network


def undisturbed() -> nn.Module:
    network, optimizer, scheduler = build()
    for number in range(STEPS):
        optimizer.zero_grad()
        loss_of(network, batch(number)).backward()
        optimizer.step()
        scheduler.step()
    return network


def weights_of(network: nn.Module) -> list[float]:
    return list(nn.utils.parameters_to_vector(network.parameters()).tolist())


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:] == ["node"]:
        print(weights_of(fit()))
    else:
        stage(__file__, weights_of(undisturbed()))
