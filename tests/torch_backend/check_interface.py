"""The corners of torch's interface to a backend: its classes, its switches and a process's end."""

import multiprocessing.forkserver
import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils import data

import collective
from _collective_torch import IS_OLDER
from tests.torch_backend import ranks
from tests.torch_backend.ranks import join, numbers, on_ranks, same
from tests.torch_backend.test_groups import sums
from tests.torch_backend.test_training import batch, network, train

CPU = torch.device("cpu")
MOMENT, LONG = timedelta(seconds=0.1), timedelta(seconds=ranks.PATIENCE)
from_2_14 = pytest.mark.skipif(IS_OLDER, reason="this is new in torch 2.14")


@pytest.fixture(autouse=True, scope="module")
def _preloaded():
    """This has an effect only if no other module has started the server of forks."""
    ranks.context([__name__, "collective.torch", "torch._dynamo"])
    multiprocessing.forkserver.ensure_running()


def both_groups():
    return dist.new_group(backend="gloo"), dist.new_group()


def overloads(rank, group):
    """Call the methods in each of the ways that torch's own take, and return what they wrote."""
    written, x, top = [], numbers(rank, 2), dist.ReduceOp.MAX

    def new(size=2):
        written.append(numbers(rank, size))
        return written[-1]

    for work in (
        group.broadcast(new(), 1),
        group.broadcast(tensor=new(), root=1),
        group.broadcast(tensors=[new()]),
        group.allreduce(tensor=new()),
        group.allreduce([new()], op=top, timeout=LONG),
        group.allreduce_coalesced(tensors=[new(), new(3)]),
        group.reduce(tensor=x.clone() if rank else new(), root=0, op=top),
        group.allgather([new(), new()], input_tensor=x),
        group.allgather(input_tensors=[x], output_tensors=[[new(), new()]]),
        group._allgather_base(input=x, output=new(4)),
        group.allgather_coalesced(output_lists=[[new()], [new()]], input_list=[x]),
        group.gather([] if rank else [new(), new()], x, 0),
        group.scatter(output_tensor=new(), input_tensors=[] if rank else [x, 2 * x], root=0),
        group.reduce_scatter(new(), [x, 2 * x]),
        group._reduce_scatter_base(outputTensor=new(1), inputTensor=x),
        group.alltoall_base(new(), x, input_split_sizes=[], output_split_sizes=[1, 1]),
        group.recv(tensors=[new()], srcRank=0, tag=3) if rank else group.send([x], 1, tag=3),
        group.barrier(opts=dist.BarrierOptions()),
    ):
        work.wait()
    group.monitored_barrier(timeout=LONG, wait_all_ranks=True)
    return written


@on_ranks(2)
def test_a_groups_methods_take_their_arguments_by_place_and_by_name(rank):
    same(*[overloads(rank, group) for group in both_groups()])


@on_ranks(2)
def test_a_groups_backend_can_be_called_directly(rank):
    backend = dist.group.WORLD._get_backend(CPU)
    backend.allreduce([x := numbers(rank, 2)]).wait()
    same(x, numbers(0, 2) + numbers(1, 2))
    backend.broadcast(x := numbers(rank, 2), 1).wait()
    same(x, numbers(1, 2))


@on_ranks(1)
def test_what_a_group_and_its_backend_say_of_themselves(rank):
    def said(group):
        backend = group._get_backend(CPU)
        return (
            *(group.rank(), group.size(), group.group_desc, group.bound_device_id),
            *(group._has_hooks(), group._enable_collectives_timing(), CPU in group._device_types),
            *(backend.rank(), backend.size(), backend.options._timeout, backend.supports_shrinking),
        )

    gloo, ours = (dist.new_group(timeout=LONG, backend=name) for name in ("gloo", None))
    assert said(ours) == said(gloo)


@on_ranks(2)
def test_what_is_not_offered_is_refused_and_the_group_goes_on(rank):
    world = dist.group.WORLD
    with pytest.raises(collective.UsageError, match="new_group"):
        world.split_group([0, 1])
    with pytest.raises(collective.UsageError, match="new_group"):
        world.merge_remote_group(dist.HashStore(), 2)
    with pytest.raises(TypeError, match="does not support shrinking"):
        dist.shrink_group([1 - rank])
    if not IS_OLDER:
        assert not dist._supports_reconfigure()
        with pytest.raises(RuntimeError, match="does not support reconfigure"):
            dist._reconfigure(1, ["one", "other"])
    sums(rank, None, [0, 1])


@on_ranks(2)
def test_a_work_holds_what_gloos_does(rank):
    def held(group):
        def new():
            return numbers(rank, 2)

        for work in (
            dist.all_reduce(new(), group=group, async_op=True),
            dist.broadcast(new(), 1, group, async_op=True),
            dist.all_gather([new(), new()], new(), group, async_op=True),
            dist.gather(new(), None if rank else [new(), new()], 0, group, async_op=True),
            dist.scatter(new(), None if rank else [new(), new()], 0, group, async_op=True),
            dist.all_to_all_single(new(), new(), group=group, async_op=True),
        ):
            yield work.wait(LONG), work.is_completed(), work.is_success()
            # Before torch 2.13, Gloo cannot answer this.
            assert group.name() == "gloo" or work.exception() is None
            yield work.synchronize(), work.result(), work.get_future().wait()

    same(*[list(held(group)) for group in both_groups()])


@on_ranks(1)
def test_a_wait_takes_seconds_as_gloos_does(rank):
    assert all(dist.barrier(group, async_op=True).wait(60.0) for group in both_groups())


@on_ranks(1)
def test_a_blocking_methods_work_holds_its_results_as_gloos_does(rank):
    options = dist.AllreduceOptions()
    options.asyncOp = False
    same(
        *[group.allreduce([torch.ones(2)], options).get_future().wait() for group in both_groups()]
    )


@on_ranks(2)
def test_futures_are_waited_for_together(rank):
    def summed(group=None):
        return dist.all_reduce(numbers(rank, 2), group=group, async_op=True).get_future()

    wanted = [[numbers(0, 2) + numbers(1, 2)]] * 2
    same(torch.futures.wait_all([summed(), summed()]), wanted)
    same([each.wait() for each in torch.futures.collect_all([summed(), summed()]).wait()], wanted)
    for wait in torch.futures.wait_all, lambda futures: torch.futures.collect_all(futures).wait():
        distributed_c10d._set_pg_timeout(MOMENT, doomed := dist.new_group())
        if rank == 0:
            with pytest.raises(collective.CollectiveTimeoutError, match="rank 1"):
                wait([summed(doomed)])
        dist.barrier()


@on_ranks(2)
def test_the_compiler_traces_nothing_of_ours(rank):
    from torch._dynamo import convert_frame

    model = DistributedDataParallel(network())
    model.register_comm_hook(None, _summing)

    @torch.compile(backend="eager")
    def step(x):
        dist.barrier()
        # From 2.14 on, the compiler cannot trace this for any backend.
        dist.monitored_barrier() if IS_OLDER else None
        dist.all_reduce(x, async_op=True).wait()
        dist.all_reduce(x, async_op=True).get_future().wait()
        dist.recv(x, 0) if rank else dist.send(x + 1, 1)
        model(batch(rank, 0)).sum().backward()
        return x

    same(step(numbers(rank, 2)), 2 * (numbers(0, 2) + numbers(1, 2)) + rank)
    seen = {code().co_filename for code in convert_frame.input_codes.seen if code()}
    package = os.path.dirname(collective.__file__)
    assert __file__ in seen
    assert not [name for name in seen if name.startswith(package) or "_collective_torch" in name]


def _summing(state, bucket):
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda f: f.value()[0])


@on_ranks(3)
def test_groups_in_any_order_of_ranks(rank):
    own, _ = dist.new_subgroups_by_enumeration([[2, 0], [1]])
    sums(rank, own, [1] if rank == 1 else [0, 2])
    if "sort_ranks" in dist.new_group.__wrapped__.__code__.co_varnames:
        group = dist.new_group([2, 0, 1], sort_ranks=False)
        dist.all_gather_object(order := [None] * 3, rank, group)
        assert order == [2, 0, 1] and order[group.rank()] == rank
        dist.broadcast(x := numbers(rank, 2), 2, group)
        same(x, numbers(2, 2))
        if rank == 2:
            dist.send(x, 1, group)
        elif rank == 1:
            assert dist.recv(x, group=group) == 2


@pytest.mark.parametrize("level", ["INFO", "DETAIL"])
@on_ranks(2, joined=False, TORCH_DIST_INIT_BARRIER="1")
def test_torchs_switches_for_debugging(rank, size, folder, level):
    dist.set_debug_level(getattr(dist.DebugLevel, level))
    join(folder, rank, size)
    model = DistributedDataParallel(network(), process_group=dist.new_group())
    assert_close(train(model, [rank]), train(network(), [0, 1]))
    with pytest.raises(collective.MismatchError):
        dist.all_reduce(torch.ones(1 + rank))


@on_ranks(2, joined=False)
def test_an_abort_ends_the_calls_in_flight_and_a_job_can_begin_again(rank, size, folder):
    join(folder, rank, size)
    group = dist.new_group()
    if rank == 0:
        work = dist.barrier(group, async_op=True)
        distributed_c10d._abort_process_group(group)
        with pytest.raises(collective.ClosedError):
            work.wait()
    sums(rank, None, [0, 1])
    if rank:
        dist.send(torch.ones(1), 0)
        with pytest.raises(collective.PeerLostError, match="rank 0"):
            dist.recv(torch.ones(1), 0)
    else:
        dist.recv(torch.ones(1), 1)
    distributed_c10d._abort_process_group()
    os.makedirs(f"{folder}/again", exist_ok=True)
    join(f"{folder}/again", rank, size)
    sums(rank, None, [0, 1])


@from_2_14
@on_ranks(2)
def test_hooks_before_and_after_each_call_see_what_they_see_on_gloo(rank):
    def seen_on(group):
        seen = []
        group.register_pre_hook(1, lambda call: seen.append((call.name, str(call.input_tensors))))
        group.register_post_hook(1, lambda call: seen.append((call.name, call.work.wait())))
        dist.all_reduce(numbers(rank, 2), group=group)
        dist.broadcast(numbers(rank, 2), 0, group, async_op=True).wait()
        dist.barrier(group)
        group.unregister_pre_hook(1)
        group.unregister_post_hook(1)
        return seen

    gloo, ours = map(seen_on, both_groups())
    assert ours == gloo and len(ours) == 6


@from_2_14
@on_ranks(2, TORCH_DIST_NAN_CHECK="1")
def test_a_nan_is_caught_before_it_is_sent(rank):
    with pytest.raises(RuntimeError, match="NaN found"):
        dist.all_reduce(torch.tensor([torch.nan]))
    sums(rank, None, [0, 1])


@from_2_14
@on_ranks(2)
def test_gather_single_and_set_timeout(rank):
    dist.gather_single(numbers(rank, 2), out := torch.zeros(4) if rank else None, 1)
    dist.set_timeout(MOMENT, group := dist.new_group())
    if rank:
        same(out, torch.cat([numbers(0, 2), numbers(1, 2)]))
        with pytest.raises(collective.CollectiveTimeoutError, match=r"0\.1 s"):
            dist.barrier(group)
    dist.barrier()


@on_ranks(2)
def test_a_loaders_workers_are_forked_while_the_group_is_in_use(rank):
    rows = torch.arange(8.0)
    sampler = data.DistributedSampler(rows, shuffle=False)
    loader = data.DataLoader(
        rows, 2, sampler=sampler, num_workers=2, multiprocessing_context="fork"
    )
    for _ in range(2):
        work, found = dist.all_reduce(x := numbers(rank, 2), async_op=True), []
        for row in loader:
            dist.all_reduce(row)
            found += row.tolist()
        work.wait()
        assert found == [1, 5, 9, 13]
        same(x, numbers(0, 2) + numbers(1, 2))


@on_ranks(2, joined=False, TP_SOCKET_IFNAME="lo")
def test_a_distributed_optimizer_over_rpc_beside_ddp(rank, size, folder):
    from torch.distributed import autograd, optim, rpc

    join(folder, rank, size)
    options = rpc.TensorPipeRpcBackendOptions(
        num_worker_threads=2,
        init_method=f"file://{folder}/rpc",
        _transports=["uv"],
        _channels=["basic"],
    )
    rpc.init_rpc(str(rank), rank=rank, world_size=size, rpc_backend_options=options)
    model = DistributedDataParallel(network())
    optimizer = optim.DistributedOptimizer(
        torch.optim.SGD, list(map(rpc.RRef, model.parameters())), lr=0.1
    )
    for step in range(3):
        with autograd.context() as context:
            x = rpc.rpc_sync(str(1 - rank), batch, (rank, step))
            autograd.backward(context, [model(x).square().mean()])
            optimizer.step(context)
    assert_close(list(model.parameters()), train(network(), [0, 1]))
    rpc.shutdown()


_CARELESS = """
import sys, torch, torch.distributed as dist, collective.torch
rank = int(sys.argv[2])
dist.init_process_group("collective", f"file://{sys.argv[1]}/store", rank=rank, world_size=2)
group = dist.new_group()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
model(torch.ones(2)).sum().backward()
future = dist.all_reduce(torch.ones(2), group=group, async_op=True).get_future()
print(future.then(lambda done: done.value()[0].tolist()).wait())
unanswered = dist.irecv(torch.ones(1), 1 - rank)
dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future().then(lambda done: None)
"""


def test_a_process_may_end_without_destroying_its_groups(tmp_path):
    command = [sys.executable, "-W", "ignore", "-c", _CARELESS, tmp_path]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen([*command, rank], **options) for rank in "01"]
    try:
        outputs = [process.communicate(timeout=ranks.PATIENCE)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert outputs == ["[2.0, 2.0]\n"] * 2
    assert [process.returncode for process in processes] == [0, 0]
