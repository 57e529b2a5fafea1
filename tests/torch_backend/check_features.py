"""torch's wrappers, optimizers and checkpoints, each of which must give what it gives on Gloo."""

import copy
import functools
import io
import multiprocessing.forkserver
import os
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint, optim, pipelining
from torch.distributed._shard import sharded_tensor, sharding_spec
from torch.distributed.algorithms import Join
from torch.distributed.algorithms import ddp_comm_hooks as hooks
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from _collective_torch import REPLACE, replace_if_asked
from tests.torch_backend import ranks
from tests.torch_backend.ranks import join, numbers, on_ranks, same
from tests.torch_backend.test_training import batch, network, train, weights


@pytest.fixture(autouse=True, scope="module")
def _preloaded():
    """This has an effect only if no other module has started the server of forks."""
    ranks.context([__name__, "collective.torch", "torch._dynamo"])
    multiprocessing.forkserver.ensure_running()


def as_on_gloo(size, replacing=False):
    """Run `body(rank, folder)` in a default group of each backend, and compare what it yields.

    With `replacing` it also runs on ours under Gloo's name, for which torch has paths of its own.
    """
    ways = [("gloo", ""), ("collective", ""), *[("gloo", "gloo")] * replacing]

    def decorate(body):
        def compare(rank, size, folder):
            found = []
            for backend, replaced in ways:
                os.environ[REPLACE] = replaced
                replace_if_asked()
                os.makedirs(own := f"{folder}/{len(found)}", exist_ok=True)
                join(own, rank, size, backend=backend)
                assert dist.group.WORLD.name() == ("collective" if found else "gloo")
                torch.manual_seed(0)
                try:
                    found.append([copy.deepcopy(each) for each in body(rank, own)])
                    assert found[0]
                    assert_close(found[-1], found[0])
                except Exception as error:
                    error.add_note(f"The backend was {backend}, with {REPLACE}={replaced}.")
                    raise
                dist.barrier()
                dist.destroy_process_group()

        functools.update_wrapper(compare, body)
        del compare.__wrapped__
        return on_ranks(size, joined=False)(compare)

    return decorate


def trained(model, rank, optimizer=None, steps=4):
    return [w.detach() for w in train(model, [rank], optimizer, steps=range(steps))]


def chunks(dim, *owners):
    return sharding_spec.ChunkShardingSpec(dim, [f"rank:{rank}/cpu" for rank in owners])


def gathered(tensor):
    out = None if dist.get_rank() else torch.empty(tensor.size())
    tensor.gather(0, out)
    return out


@as_on_gloo(3, replacing=True)
def test_sharded_tensors(rank, folder):
    from torch.distributed._shard import _shard_tensor

    for spec in chunks(0, 0, 1, 2), chunks(1, 2, 0, 1):
        tensor = _shard_tensor(numbers(rank, 7, 5), spec, src_rank=1)
        yield tensor.local_tensor(), gathered(tensor)
    even = _shard_tensor(numbers(rank, 6, 3), chunks(1, 0, 1, 2))
    yield gathered(even.reshard(chunks(0, 0, 1, 2)))
    place = sharding_spec.ShardMetadata([2 * rank, 0], [2, 3], f"rank:{rank}/cpu")
    own = [sharded_tensor.Shard(numbers(rank, 2, 3), place)]
    tensor = sharded_tensor.init_from_local_shards(own, 6, 3)
    yield gathered(tensor.clone())
    yield gathered(
        sharded_tensor.ShardedTensor._init_from_local_tensor(
            numbers(rank, 2, 3), chunks(0, 0, 1, 2), 6, 3
        )
    )
    yield gathered(pickle.loads(pickle.dumps(tensor)))


@as_on_gloo(2, replacing=True)
def test_a_sharded_tensor_of_which_a_rank_has_nothing(rank, folder):
    place = sharding_spec.ShardMetadata([0, 0], [2, 3], "rank:0/cpu")
    tensor = sharded_tensor.ones(sharding_spec.EnumerableShardingSpec([place]), 2, 3)
    assert tensor.device.type == "cpu"
    yield gathered(tensor.to(torch.float32))


@as_on_gloo(2)
def test_a_sharded_embedding_and_its_optimizer(rank, folder):
    from torch.distributed._shard import shard_parameter, sharded_optim

    for dim in 0, 1:
        shard_parameter(model := nn.Embedding(8, 6), "weight", chunks(dim, 0, 1))
        named = dict(sharded_optim.named_params_with_sharded_tensor(model))
        optimizer = sharded_optim.ShardedOptimizer(named, torch.optim.SGD, lr=0.1)
        (out := model(torch.tensor([rank, 5, 7]))).sum().backward()
        optimizer.step()
        yield out.detach(), model.weight.local_tensor().detach()


@as_on_gloo(2)
def test_checkpoints_are_resharded_and_saved_in_the_background(rank, folder):
    mesh, whole = init_device_mesh("cpu", (2,)), numbers(0, 5, 6)
    state = {"x": distribute_tensor(whole, mesh, [Shard(0)]), "step": 7}
    state["old"] = sharded_tensor.full(chunks(0, 0, 1), (4, 4), 1.0 + rank)
    checkpoint.save(state, checkpoint_id=f"{folder}/now")
    fresh = {"old": sharded_tensor.zeros(chunks(1, 0, 1), 4, 4)}
    checkpoint.load(fresh, checkpoint_id=f"{folder}/now")
    yield gathered(fresh["old"])
    # torch cannot stage a `ShardedTensor`.
    del state["old"]
    apart = dist.new_group()
    saving = checkpoint.async_save(state, checkpoint_id=f"{folder}/later", process_group=apart)
    yield trained(DistributedDataParallel(network()), rank)
    saving.result()
    checkpoint.async_save(state, checkpoint_id=f"{folder}/default").result()
    for name in "now", "later", "default":
        fresh = {"x": distribute_tensor(0 * whole, mesh, [Shard(1)]), "step": 0}
        checkpoint.load(fresh, checkpoint_id=f"{folder}/{name}")
        same(fresh["x"].full_tensor(), whole)
        yield fresh["step"]
    with pytest.raises(checkpoint.CheckpointException):
        checkpoint.load({f"absent{rank}": whole}, checkpoint_id=f"{folder}/now")


@as_on_gloo(2)
def test_a_full_state_dict_is_gathered_and_broadcast_from_rank_0(rank, folder):
    def sharded():
        model = fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))
        return model, torch.optim.Adam(model.parameters())

    model, optimizer = sharded()
    wanted = trained(model, rank, optimizer)
    options = states.StateDictOptions(full_state_dict=True, cpu_offload=True)
    full, moments = states.get_state_dict(model, optimizer, options=options)
    yield full, moments.get("state")
    model, optimizer = sharded()
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    states.set_model_state_dict(model, full, options=options)
    states.set_optimizer_state_dict(model, optimizer, moments, options=options)
    same(weights(model), wanted)
    yield trained(model, rank, optimizer)


@as_on_gloo(2)
def test_zero_with_buckets_and_uneven_inputs(rank, folder):
    for view in False, True:
        model = DistributedDataParallel(network())
        zero = optim.ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.Adam, parameters_as_bucket_view=view
        )
        with Join([model, zero]):
            trained(model, rank, zero, 2 + 2 * rank)
        yield weights(model)
        zero.consolidate_state_dict(1)
        yield zero.state_dict()["state"] if rank else None


@on_ranks(2)
def test_zero_overlaps_with_ddp_which_torch_refuses_to_gloo(rank):
    from torch.distributed.algorithms.ddp_comm_hooks import ddp_zero_hook as zero_hooks

    for make in zero_hooks.hook_with_zero_step, zero_hooks.hook_with_zero_step_interleaved:
        for shard_buckets in False, True:
            model = DistributedDataParallel(network(), bucket_cap_mb=0.001)
            zero = optim.ZeroRedundancyOptimizer(
                model.parameters(), torch.optim.SGD, overlap_with_ddp=True, lr=0.1
            )
            hook = make(hooks.default_hooks.allreduce_hook, model, zero, shard_buckets)
            model.register_comm_hook(None, hook)
            # The first two steps only lay out the buckets.
            found = train(model, [rank], zero, steps=range(6))
            assert_close(found, train(network(), [0, 1], steps=range(2, 6)))


@as_on_gloo(4)
def test_local_sgd_and_its_averagers(rank, folder):
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local
    from torch.distributed.algorithms.model_averaging import averagers, hierarchical_model_averager

    pair, _ = dist.new_subgroups(2)
    for averager in (
        averagers.PeriodicModelAverager(2, warmup_steps=1),
        hierarchical_model_averager.HierarchicalModelAverager({2: 2, 4: 4}, warmup_steps=1),
    ):
        model = DistributedDataParallel(network())
        model.register_comm_hook(local.PostLocalSGDState(None, pair, 1), local.post_localSGD_hook)
        plain = torch.optim.SGD(model.parameters(), lr=0.1)
        yield trained(model, rank, optim.PostLocalSGDOptimizer(plain, averager), 6)


@as_on_gloo(2)
def test_an_optimizer_in_backward(rank, folder):
    model = DistributedDataParallel(network(), bucket_cap_mb=0.001)
    model._register_fused_optim(torch.optim.SGD, 0.1)
    for step in range(3):
        model.zero_grad()
        model(batch(rank, step)).square().mean().backward()
    yield weights(model)


@as_on_gloo(2, replacing=True)
def test_collectives_that_autograd_passes_through(rank, folder):
    import torch.distributed._functional_collectives as functional
    from torch.distributed.nn import functional as calls

    world = dist.group.WORLD
    for call in (
        lambda x: calls.broadcast(x, 1, world),
        lambda x: calls.reduce(x, 1, group=world) * rank,
        lambda x: calls.all_reduce(x, group=world),
        lambda x: torch.cat(calls.gather(x, 1, world)),
        lambda x: calls.scatter([x, 2 * x], 1, world),
        lambda x: torch.cat(calls.all_gather(x, world)),
        lambda x: calls.reduce_scatter(torch.empty(4), [x, 2 * x], group=world),
        lambda x: torch.cat(calls.all_to_all(list(torch.empty(2, 4)), [x, 2 * x], world)),
        lambda x: calls.all_to_all_single(
            torch.empty(2 + 4 * rank), x, [1 + 2 * rank] * 2, [1, 3], world
        ),
        lambda x: functional.all_to_all_single_autograd(x, None, None, world),
        lambda x: functional.all_gather_tensor_autograd(x, 0, world),
        lambda x: functional.reduce_scatter_tensor_autograd(x, "sum", 0, world),
    ):
        out = call(x := numbers(rank, 4).requires_grad_())
        out.square().sum().backward()
        yield out.tolist(), x.grad.tolist()


@as_on_gloo(2)
def test_replicate(rank, folder):
    from torch.distributed._composable import replicate

    yield trained(replicate(network()), rank)
    yield trained(replicate(network(), device_mesh=init_device_mesh("cpu", (2,))), rank)


@as_on_gloo(2)
def test_the_first_fsdp(rank, folder):
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, StateDictType

    for strategy in "FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD":
        model = FullyShardedDataParallel(
            network(), device_id=torch.device("cpu"), sharding_strategy=ShardingStrategy[strategy]
        )
        optimizer = torch.optim.Adam(model.parameters())
        yield trained(model, rank, optimizer), model.clip_grad_norm_(1.0), model.state_dict()
        yield FullyShardedDataParallel.optim_state_dict(model, optimizer)["state"]
    model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"))
    with FullyShardedDataParallel.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        yield [gathered(each) for each in model.state_dict().values()]


@as_on_gloo(4)
def test_dtensors_are_redistributed_on_slices_of_a_mesh(rank, folder):
    mesh = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("a", "b", "c"))
    places = Shard(0), Shard(1), Replicate()
    square, flat = mesh["a", "c"], mesh["a", "c"]._flatten("all")
    for each in square, flat, mesh["c"], mesh["b"]:
        sums = DTensor.from_local(numbers(rank, 5, 3), each, [Partial()] * each.ndim)
        for first in places:
            tensor = sums.redistribute(each, [first] * each.ndim)
            for second in places:
                yield tensor.redistribute(each, [second, Shard(0)][: each.ndim]).to_local()
        yield (
            distribute_tensor(numbers(rank, 4, 4), each, [Shard(1)] * each.ndim).max().full_tensor()
        )
    yield DTensor.from_local(numbers(rank, 2), flat, [Partial("avg")]).full_tensor()


@as_on_gloo(2)
def test_every_pipeline_schedule(rank, folder):
    from torch.distributed.pipelining import schedules

    for name in (
        *("GPipe", "1F1B", "Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble"),
        # In torch 2.11 a rank sends to itself in these, which Gloo cannot do.
        *(("ZBVZeroBubble", "DualPipeV") if torch.__version__ >= "2.12" else ()),
    ):
        kind = schedules.get_schedule_class(name)
        is_single = issubclass(kind, schedules.PipelineScheduleSingle)
        count = 2 if is_single else 4
        own = [rank, 3 - rank] if "V" in name else list(range(rank, count, 2))
        parts = [nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(count)]
        stages = [pipelining.PipelineStage(parts[i], i, count, torch.device("cpu")) for i in own]
        schedule = kind(stages[0] if is_single else stages, 4, loss_fn=nn.functional.mse_loss)
        for step in range(2):
            given = [batch(0, step)] if 0 in own else []
            schedule.step(*given, target=torch.ones(4, 6) if count - 1 in own else None)
        yield [parameter.grad for i in own for parameter in parts[i].parameters()]


@as_on_gloo(2)
def test_each_communication_hook(rank, folder):
    """The hooks for bfloat16, for quantizing and for batched PowerSGD fail on Gloo too."""
    power, default = hooks.powerSGD_hook, hooks.default_hooks

    def state():
        return power.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)

    for pair in (
        (None, hooks.debugging_hooks.noop_hook),
        (None, default.fp16_compress_wrapper(default.allreduce_hook)),
        (state(), power.powerSGD_hook),
    ):
        model = DistributedDataParallel(network())
        model.register_comm_hook(*pair)
        yield trained(model, rank)
    model = DistributedDataParallel(network())
    hooks.register_ddp_comm_hook(hooks.DDPCommHookType.ALLREDUCE, model)
    yield trained(model, rank)


@as_on_gloo(2)
def test_a_ddp_model_is_copied_and_pickled(rank, folder):
    for hook in None, hooks.default_hooks.fp16_compress_hook:
        model = DistributedDataParallel(network())
        if hook:
            model.register_comm_hook(None, hook)
            assert model._get_ddp_logging_data()["comm_hook"] == hook.__qualname__
        trained(model, rank)
        yield trained(copy.deepcopy(model), rank)
        torch.save(model, saved := io.BytesIO())
        yield trained(torch.load(io.BytesIO(saved.getvalue()), weights_only=False), rank)


@as_on_gloo(2)
def test_ddp_moves_to_another_group(rank, folder):
    model = DistributedDataParallel(network(), process_group=(first := dist.new_group()))
    yield trained(model, rank)
    dist.barrier()
    dist.destroy_process_group(first)
    for backend in None, "gloo", None:
        model._update_process_group(dist.new_group(backend=backend))
        yield trained(model, rank)


@as_on_gloo(2)
def test_compiled_ddp_and_dtensors(rank, folder):
    torch.compiler.reset()
    for hook in None, hooks.default_hooks.fp16_compress_hook:
        model = DistributedDataParallel(network())
        if hook:
            model.register_comm_hook(None, hook)
        yield trained(torch.compile(model, backend="aot_eager"), rank)
    mesh = init_device_mesh("cpu", (2,))

    @torch.compile(backend="aot_eager", fullgraph=True)
    def product(x):
        tensor = DTensor.from_local(x, mesh, [Shard(0)], run_check=False)
        return (tensor.t() @ tensor).redistribute(mesh, [Shard(0)]).full_tensor()

    (out := product(x := numbers(rank, 2, 4).requires_grad_())).sum().backward()
    yield out.tolist(), x.grad.tolist()
