"""`collective.torch.init`, and DDP in an elastic loop. `make chaos` adds seeded faults."""

import contextlib
import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.optim import lr_scheduler

import collective.torch
from collective import train
from tests.meeting import free_address
from tests.processes import eventually
from tests.torch_backend.ranks import on_ranks, same
from tests.train.elastic_kit import await_ranks

STEPS, BATCH = 8, 12


def meet(rank, folder, founders, **options):
    """Rank 0 names the address, and the ranks beyond the `founders` join once they are called."""
    notice = Path(folder, "address")
    if rank == 0:
        Path(folder, "draft").write_text(free_address())
        Path(folder, "draft").rename(notice)
    eventually((notice if rank < founders else Path(folder, "called")).exists)
    place = {"node_rank": rank} if rank < founders else {"join": True}
    collective.torch.init(address=notice.read_text(), num_nodes=founders, **place, **options)


class Net(nn.Module):
    """The norm's statistics count the tries at a step, and do not bear on the result."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 600), nn.Tanh(), nn.Linear(600, 300), nn.Tanh())
        self.head, self.norm = nn.Linear(300, 1), nn.BatchNorm1d(4, affine=False)

    def forward(self, x):
        self.norm(x)
        return self.head(self.layers(x))


def build(seed):
    torch.manual_seed(seed)
    net = Net().double()
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    phases = [lr_scheduler.ConstantLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [1])]
    return net, optimizer, lr_scheduler.SequentialLR(optimizer, phases, [6])


def batch(number):
    return torch.randn(BATCH, 4, generator=torch.Generator().manual_seed(number)).double()


def undisturbed():
    net, optimizer, scheduler = build(0)
    for number in range(STEPS):
        optimizer.zero_grad()
        net(batch(number)).square().mean().backward()
        optimizer.step()
        scheduler.step()
    return net


WRAPPERS = {
    "plain": {},
    "views and unused": {"gradient_as_bucket_view": True, "find_unused_parameters": True},
    "static": {"static_graph": True},
    "hook": {},
}


@pytest.mark.parametrize("kind", WRAPPERS)
@on_ranks(4, joined=False)
def test_ddp_goes_on_through_a_death_in_backward_a_join_and_a_leave(rank, size, folder, kind):
    meet(rank, folder, founders=3)
    net, optimizer, scheduler = build(rank)
    model = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.5, **WRAPPERS[kind])
    if kind == "hook":
        model.register_comm_hook(dist.group.WORLD, allreduce_hook)
    dist.barrier()
    elastic, sizes = collective.torch.Elastic(model, optimizer, scheduler), {}
    signal.signal(signal.SIGTERM, lambda *_: elastic.leave())
    for step in elastic.steps(STEPS):
        assert (dist.get_rank(), dist.get_world_size()) == (
            step.client.rank,
            step.client.world_size,
        )
        with step:
            if (rank, step.number) == (1, 2):
                net.layers[0].weight.register_hook(lambda _: os._exit(0))
            if (rank, step.number) == (2, 6):
                signal.raise_signal(signal.SIGTERM)
            model(train.shard_batch(elastic, batch(step.number))).square().mean().backward()
            if step.number == 4:
                Path(folder, "called").touch()
                await_ranks(step, 3)
        if step.committed:
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            sizes[step.number] = dist.get_world_size()
    assert sizes.items() <= dict(enumerate([3, 3, 2, 2, 3, 3, 3, 2])).items()
    if rank != 2:
        torch.testing.assert_close(*(list(n.parameters()) for n in (net, undisturbed())))
        assert net.norm.num_batches_tracked == STEPS and scheduler.last_epoch == STEPS


@on_ranks(3, joined=False)
def test_groups_end_with_their_epoch_and_new_ones_include_the_joiner(rank, size, folder):
    meet(rank, folder, founders=2, timeout=30)
    if rank == 2:
        with pytest.raises(collective.UsageError, match="before its elastic loop"):
            dist.new_group()
    else:
        old = dist.new_group([0, 1])
        assert dist.get_backend() == "collective" and dist.get_rank(old) == rank
    for step in collective.torch.Elastic().steps(1):
        with step:
            Path(folder, "called").touch()
            await_ranks(step, 3)
            for backend in None, "gloo":
                dist.all_reduce(x := torch.ones(1), group=dist.new_group(backend=backend))
                same(x, torch.tensor([3.0]))
            dist.broadcast_object_list(names := [f"rank {rank}"], src=2)
            assert names == ["rank 2"] and dist.get_process_group_ranks(None) == [0, 1, 2]
    with pytest.raises(collective.ClosedError) if rank < 2 else contextlib.nullcontext():
        rank < 2 and old.allreduce([x]).wait()


@on_ranks(3, joined=False)
def test_layouts_sparse_moments_powersgd_and_compiled_code_survive_a_join(rank, size, folder):
    meet(rank, folder, founders=2)
    conv = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    table, dense = nn.Embedding(9, 2, sparse=True), nn.Linear(20, 20)
    models = [nn.parallel.DistributedDataParallel(net) for net in (conv, table, dense)]
    models[2].register_comm_hook(PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook)
    others = [*table.parameters(), *dense.parameters()]
    optimizers = torch.optim.Adam(conv.parameters(), fused=True), torch.optim.SGD(others, 0.1, 0.9)
    world_size = torch.compile(lambda x: x * dist.get_world_size(), backend="eager")
    for step in collective.torch.Elastic(*models, *optimizers).steps(8):
        with step:
            if step.number == 4:
                Path(folder, "called").touch()
                await_ranks(step, 3)
            assert world_size(torch.ones(1)) == step.client.world_size
            inputs = torch.randn(2, 3, 4, 4), torch.tensor([rank, 5]), torch.randn(2, 20)
            for model, x in zip(models, inputs, strict=True):
                model.zero_grad()
                model(x).sin().sum().backward()
        for optimizer in optimizers if step.committed else ():
            optimizer.step()
    for parameter in (*conv.parameters(), *others):
        own = parameter.detach().contiguous()
        same(own, collective.torch.client().broadcast(own).wait())


@on_ranks(2)
def test_it_also_runs_on_a_group_from_init_process_group(rank):
    net = nn.Linear(2, 2)
    nn.init.constant_(net.weight, rank + 1)
    for step in collective.torch.Elastic(net).steps(1):
        with step:
            if step.client.epoch == 0:
                step.client.recv(timeout=0).wait()
            dist.all_reduce(x := net.weight.detach().clone())
    same(x, torch.full((2, 2), 2.0))


@on_ranks(1, joined=False)
def test_misuse_is_refused(rank, size, folder):
    with pytest.raises(collective.UsageError, match="no default group"):
        collective.torch.Elastic()
    with pytest.raises(collective.ConfigError, match="one rank"):
        collective.torch.init(devices=2)
    collective.torch.init(timeout=float("inf"))
    with pytest.raises(collective.UsageError, match="already"):
        collective.torch.init()
    with pytest.raises(collective.UsageError, match="has no state_dict"):
        collective.torch.Elastic({})
    dist.destroy_process_group()
    collective.torch.init()
    assert dist.get_world_size() == 1
