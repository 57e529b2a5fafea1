"""torch's parallel wrappers over the backend, each against one process that sees all the data."""

import copy

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.torch_backend.ranks import join, numbers, on_ranks, same


def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 32), nn.Linear(32, 4))


def batch(rank, step):
    return torch.randn(4, 6, generator=torch.Generator().manual_seed(10 * step + rank))


def train(model, ranks, optimizer=None, data=batch, steps=range(3)):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for step in steps:
        optimizer.zero_grad()
        model(torch.cat([data(rank, step) for rank in ranks])).square().mean().backward()
        optimizer.step()
    return weights(model)


def weights(model):
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


@on_ranks(2)
def test_ddp_with_each_of_its_options(rank):
    wanted = train(network(), [0, 1])
    for option in "gradient_as_bucket_view", "find_unused_parameters", "static_graph":
        model = network()
        if rank:
            # DDP starts from rank 0's weights.
            nn.init.zeros_(model[0].weight)
        model = DistributedDataParallel(model, bucket_cap_mb=0.001, **{option: True})
        assert_close(train(model, [rank]), wanted)


@on_ranks(2)
def test_ddp_with_checkpoints(rank):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x.requires_grad_(), use_reentrant=True)

    model = DistributedDataParallel(Checkpointed(*network()), bucket_cap_mb=0.001)
    assert_close(train(model, [rank]), train(network(), [0, 1]))


@on_ranks(2)
def test_ddp_with_sparse_gradients(rank):
    def data(rank, step):
        return torch.tensor([rank, step, 5])

    model = nn.Sequential(nn.Embedding(8, 6, sparse=True), network())
    wanted = train(copy.deepcopy(model), [0, 1], data=data)
    assert_close(train(DistributedDataParallel(model), [rank], data=data), wanted)


@on_ranks(2)
def test_ddp_with_uneven_inputs_as_on_gloo(rank):
    found = []
    for group in None, dist.new_group(backend="gloo"):
        model = DistributedDataParallel(network(), process_group=group)
        with model.join():
            train(model, [rank], steps=range(2 + 2 * rank))
        found.append(weights(model))
    same(*found)


@on_ranks(2)
def test_ddps_communication_hooks_as_on_gloo(rank):
    def power(group):
        options = {"start_powerSGD_iter": 2, "min_compression_rate": 1}
        return powerSGD_hook.PowerSGDState(group, **options), powerSGD_hook.powerSGD_hook

    def halves(group):
        return group, default_hooks.fp16_compress_hook

    groups = dist.group.WORLD, dist.new_group(backend="gloo")
    for hook in halves, power:
        found = []
        for group in groups:
            model = DistributedDataParallel(network(), process_group=group)
            model.register_comm_hook(*hook(group))
            found.append(train(model, [rank], steps=range(5)))
        same(*found)


@on_ranks(2)
def test_a_hook_that_calls_from_its_callbacks_never_mixes_up_equal_buckets(rank):
    layers = nn.Sequential(*[nn.Linear(128, 128) for _ in range(8)])
    model = DistributedDataParallel(layers, bucket_cap_mb=0.06)
    state = powerSGD_hook.PowerSGDState(dist.group.WORLD, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    torch.manual_seed(rank)
    for _ in range(20):
        model.zero_grad()
        model(torch.randn(16, 128)).sum().backward()
        own = torch.cat([parameter.grad.flatten() for parameter in layers.parameters()])
        dist.all_gather(both := [torch.empty_like(own) for _ in range(2)], own)
        same(*both)


@on_ranks(2)
def test_a_rank_that_has_joined_keeps_a_hooks_calls_in_the_same_order(rank):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = nn.ParameterList(torch.zeros(128, 128) for _ in range(3))

        def forward(self, x):
            return sum((table * x * 10**i).sum() for i, table in enumerate(self.tables))

    def sum_twice(state, bucket):
        def again(_):
            dist.all_reduce(bucket.buffer(), async_op=True).get_future().wait()
            return bucket.buffer().div_(2)

        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(again)

    model = DistributedDataParallel(Scaled(), bucket_cap_mb=0.06)
    model.register_comm_hook(None, sum_twice)
    with model.join():
        for step in range(3 if rank else 8):
            model.zero_grad()
            model(torch.ones(1)).backward()
            active = 2 if step < 3 else 1
            for i, table in enumerate(model.parameters()):
                assert table.grad.unique().tolist() == [active * 10**i]


@on_ranks(2)
def test_a_sharded_optimizer(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    assert_close(train(model, [rank], optimizer), train(network(), [0, 1]))
    optimizer.consolidate_state_dict()


@on_ranks(4)
def test_fully_shard_on_a_mesh_of_replicas_and_shards(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", "shard"))
    model = network()
    for module in model[0], model[2], model:
        fully_shard(module, mesh=mesh)
    assert_close(train(model, [rank]), train(network(), range(4)))


@on_ranks(2, joined=False)
def test_tensor_parallelism_and_its_checkpoint(rank, size, folder):
    from torch.distributed import checkpoint as saving
    from torch.distributed.tensor import parallel

    join(folder, rank, size)
    mesh, wanted = init_device_mesh("cpu", (2,)), train(network(), [0])
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model, fresh = (parallel.parallelize_module(network(), mesh, plan) for _ in range(2))
    assert_close(train(model, [0]), wanted)
    saving.save(model.state_dict(), checkpoint_id=f"{folder}/saved")
    saving.load(fresh.state_dict(), checkpoint_id=f"{folder}/saved")
    assert_close(weights(fresh), wanted)


@on_ranks(2)
def test_a_pipeline(rank):
    from torch.distributed import pipelining

    whole, x = network(), batch(0, 0)
    part = copy.deepcopy(whole[2:] if rank else whole[:2])
    stage = pipelining.PipelineStage(part, rank, 2, torch.device("cpu"))
    schedule = pipelining.Schedule1F1B(stage, 2, nn.functional.mse_loss)
    schedule.step(target=torch.ones(4, 4)) if rank else schedule.step(x)
    nn.functional.mse_loss(whole(x), torch.ones(4, 4)).backward()
    wanted = whole[2:] if rank else whole[:2]
    assert_close([p.grad for p in part.parameters()], [p.grad for p in wanted.parameters()])


@on_ranks(2)
def test_functional_collectives(rank):
    group, x, both = dist.group.WORLD, numbers(rank, 4), [numbers(r, 4) for r in (0, 1)]
    same(functional.all_reduce(x, "sum", group) + 0, sum(both))
    same(functional.broadcast(x, 1, group) + 0, both[1])
    same(functional.all_gather_tensor(x, 0, group) + 0, torch.cat(both))
    same(functional.reduce_scatter_tensor(x, "max", 0, group) + 0, both[1].chunk(2)[rank])
    swapped = functional.all_to_all_single(x, None, None, group)
    same(swapped + 0, torch.cat([each.chunk(2)[rank] for each in both]))
    dist.all_reduce(lazy := functional.all_reduce(x, "sum", group))
    same(lazy + 0, 2 * sum(both))
