"""A network in two buckets under DDP, with an optimizer and a scheduler that both have state."""

import torch
import torch._dynamo  # An optimizer imports this, and no joiner should have to.
import torch.distributed as dist
from torch import nn

import collective.torch
from collective import train

BATCH, INPUTS = 30, 64
MOST_RANKS = 1


def connect(program, ranks, **options):
    collective.torch.init(**options)
    try:
        program(collective.torch.client())
    finally:
        dist.destroy_process_group()


class Model:
    def __init__(self):
        torch.set_num_threads(1)
        torch.manual_seed(0)
        self._net = nn.Sequential(nn.Linear(INPUTS, 200), nn.Tanh(), nn.Linear(200, 50)).double()
        self._optimizer = torch.optim.Adam(self._net.parameters(), lr=1e-5)
        self._scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(self._optimizer, 70)

    def elastic(self, client, first, last):
        self._ddp = nn.parallel.DistributedDataParallel(self._net, bucket_cap_mb=0.05)
        things = first, self._ddp, self._optimizer, self._scheduler, last
        self._elastic = collective.torch.Elastic(*things)
        return self._elastic

    def backward(self, number, midway):
        self._optimizer.zero_grad()
        x, y = train.shard_batch(self._elastic, _batch(number))
        with self._net[0].weight.register_hook(lambda _: midway()):
            (_loss(self._ddp(x), y) * dist.get_world_size()).backward()

    def apply(self, midway):
        self._optimizer.step()
        midway()
        self._scheduler.step()

    def step_alone(self, number):
        self._optimizer.zero_grad()
        x, y = _batch(number)
        _loss(self._net(x), y).backward()
        self.apply(lambda: None)

    def weights(self):
        return nn.utils.parameters_to_vector(self._net.parameters()).detach().numpy()


def _loss(output, y):
    return (output - y).square().sum() / BATCH


def _batch(number):
    generator = torch.Generator().manual_seed(number)
    return [torch.randn(BATCH, n, generator=generator, dtype=torch.float64) for n in (INPUTS, 50)]
