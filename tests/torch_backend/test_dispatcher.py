"""What torch's dispatcher gives a backend: the profiler, modes, meta tensors and compiling."""

import contextlib
import json
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import collective.torch
from _collective_torch import IS_OLDER
from tests.torch_backend.ranks import all_gather_single, numbers, on_ranks, same
from tests.torch_backend.ranks import reduce_scatter_single as reduce_scatter


def every_call(rank, group=None, device="cpu"):
    """Make each call once, and return what they wrote."""
    written = []

    def new(*shape):
        written.append(numbers(rank, *shape).to(device))
        return written[-1]

    def given(*shape):
        return numbers(rank, *shape).to(device)

    dist.all_reduce(new(2), group=group)
    dist.all_reduce(new(2), dist.ReduceOp.MAX, group, async_op=True).wait()
    dist.broadcast(new(2), 1, group)
    dist.reduce(given(2) if rank else new(2), 0, group=group)
    dist.all_gather([new(2), new(2)], given(2), group)
    all_gather_single(new(4), given(2), group)
    dist.gather(given(2), None if rank else [new(2), new(2)], 0, group)
    dist.scatter(new(2), None if rank else [given(2), given(2) + 1], 0, group)
    dist.reduce_scatter(new(2), [given(2), given(2) + 1], group=group)
    reduce_scatter(new(2), given(4), group=group)
    dist.all_to_all_single(new(4), given(4), group=group)
    dist.recv(new(2), 0, group) if rank else dist.send(given(2), 1, group)
    return written


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            self.names.append(op.name())
        return op(*args, **kwargs or {})


def gradients(group, hook=None):
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(5, 3), process_group=group)
    if hook is not None:
        model._register_builtin_comm_hook(hook)
    model(numbers(dist.get_rank(), 2, 5) / 7).sum().backward()
    return [parameter.grad for parameter in model.parameters()]


@on_ranks(2)
def test_a_mode_sees_the_calls_that_it_sees_on_gloo_and_they_give_the_same(rank):
    found = []
    for group in None, dist.new_group(backend="gloo"):
        with Recording() as mode, CommDebugMode() as counts:
            written = [*every_call(rank, group), *gradients(group)]
            dist.barrier(group)
        # DDP makes one call more on a backend that it knows by name.
        found.append((set(mode.names), set(counts.get_comm_counts()), written))
        assert mode.names[:3] == ["c10d::allreduce_", "c10d::allreduce_", "c10d::broadcast_"]
    assert found[0][:2] == found[1][:2]
    same(found[0][2], found[1][2])


@on_ranks(2)
def test_under_a_mode_a_work_and_an_error_are_still_ours(rank):
    with Recording():
        if rank:
            assert dist.recv(torch.zeros(1)) == 0
        else:
            dist.send(torch.ones(1), 1)
        work = dist.all_reduce(x := numbers(rank, 2), async_op=True)
        while not work.is_completed():
            pass
        same(work.result(), [numbers(0, 2) + numbers(1, 2)])
        dist.group.WORLD.alltoall_base(out := torch.zeros(2), x, [], []).wait()
        same(out, x[rank].repeat(2))
        with pytest.raises(collective.MismatchError, match=r"test_dispatcher\.py:\d+"):
            dist.all_reduce(torch.ones(1 + rank))


@on_ranks(2)
def test_one_thread_calls_under_a_mode_while_another_does_not(rank):
    def exchange():
        for _ in range(300):
            work = dist.isend(torch.ones(4), 1 - rank)
            dist.recv(torch.ones(4), 1 - rank)
            work.wait()

    (thread := threading.Thread(target=exchange)).start()
    with Recording() as mode:
        for _ in range(300):
            dist.all_reduce(x := numbers(rank, 2))
    thread.join()
    same(x, numbers(0, 2) + numbers(1, 2))
    assert mode.names == ["c10d::allreduce_"] * 300


@on_ranks(2)
def test_a_signal_handler_makes_calls_inside_one_that_a_mode_has_passed_on(rank):
    other, both = dist.new_group(), torch.zeros(4)

    def handle(*_):
        all_gather_single(both, numbers(rank, 2), other)

    if rank:
        handle()
    else:
        signal.signal(signal.SIGALRM, handle)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
    with Recording():
        dist.all_reduce(x := numbers(rank, 2))
    same([x, both], [numbers(0, 2) + numbers(1, 2), torch.cat([numbers(0, 2), numbers(1, 2)])])


@on_ranks(2)
def test_an_operator_that_a_mode_adds_is_not_taken_for_the_call(rank):
    added = numbers(rank, 2)

    class Adding(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if op is torch.ops.c10d.allreduce_.default:
                refused = pytest.raises(RuntimeError, match="No backend")
                with refused if IS_OLDER else contextlib.nullcontext():
                    torch.ops.c10d.broadcast_([added], args[1], 1, 0)[1].wait()
            return result

    x = numbers(rank, 3)
    with Adding():
        work = dist.all_reduce(x, async_op=True)
    same(work.get_future().wait(), [numbers(0, 3) + numbers(1, 3)])
    same(added, numbers(rank if IS_OLDER else 1, 2))


@on_ranks(2)
def test_meta_and_fake_tensors_send_nothing(rank):
    before = collective.torch.client().stats.calls
    if rank == 0:
        assert all(x.is_meta for x in every_call(rank, device="meta"))
        with FakeTensorMode():
            every_call(rank)
            fake = torch.ones(3)
        dist.all_reduce(fake)
        assert collective.torch.client().stats.calls == before
    dist.all_reduce(x := numbers(rank, 2))
    same(x, numbers(0, 2) + numbers(1, 2))


@on_ranks(2)
def test_the_profiler_sees_each_call_and_ddps_too(rank):
    model = DistributedDataParallel(torch.nn.Linear(5, 3))
    with torch.profiler.profile(record_shapes=True) as profile:
        every_call(rank)
        model(torch.ones(5)).sum().backward()
    names = [event.name for event in profile.events()]
    assert names.count("c10d::allreduce_") == names.count("collective:all_reduce") == 3
    message = {"c10d::recv_", "collective:recv"} if rank else {"c10d::send", "collective:send"}
    others = {"c10d::broadcast_", "c10d::_allgather_base_", "collective:scatter", "collective:wait"}
    assert message | others <= set(names)


@on_ranks(2)
def test_compiled_code_makes_its_calls(rank):
    def step(x):
        dist.all_reduce(y := x * 2)
        all_gather_single(both := torch.empty(4), y + x)
        return functional.all_reduce(both, "max", dist.group.WORLD) + 1

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    same(compiled(numbers(rank, 2)), step(numbers(rank, 2)))


@on_ranks(2)
def test_wait_tensor_waits_for_an_eager_call_if_torch_is_asked_to_note_those(rank):
    for late in 0, 0.2:
        with functional.allow_inflight_collective_as_graph_input_ctx():
            time.sleep(late * rank)
            dist.all_reduce(x := numbers(rank, 2), async_op=True)
            if not late:
                # The call has then ended, and nothing but torch holds its `Work`.
                dist.barrier()
            same(functional.wait_tensor(x), numbers(0, 2) + numbers(1, 2))


@on_ranks(2)
def test_ddps_hooks_in_cpp_give_gloos_bits(rank):
    gloo, hooks = dist.new_group(backend="gloo"), dist.BuiltinCommHookType
    for hook in hooks.ALLREDUCE, hooks.FP16_COMPRESS:
        same(gradients(None, hook), gradients(gloo, hook))
    assert not torch.equal(gradients(None)[0], gradients(None, hooks.FP16_COMPRESS)[0])


@on_ranks(2)
def test_set_pg_timeout_sets_ours(rank):
    group = dist.new_group()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2), group)
    if rank == 0:
        with pytest.raises(collective.CollectiveTimeoutError, match=r"0\.2 s"):
            dist.barrier(group)
    dist.barrier()


@pytest.mark.skipif(
    IS_OLDER, reason="before 2.14, torch's flight recorder takes no backend in Python"
)
@on_ranks(2)
def test_the_flight_recorder_sees_each_call(rank):
    group = dist.new_group(group_desc="watched")
    dist.all_reduce(torch.ones(3), group=group)
    dist.broadcast(torch.ones(2, 5), 0)
    entries = json.loads(torch._C._distributed_c10d._dump_fr_trace_json())["entries"]
    assert [(e["profiling_name"], e["process_group"][1], e["input_sizes"]) for e in entries] == [
        ("c10d:allreduce", "watched", [[3]]),
        ("c10d:broadcast", "default_pg", [[2, 5]]),
    ]


@pytest.mark.skipif(
    IS_OLDER, reason="before 2.14, torch's operators cannot find a backend in Python"
)
@on_ranks(2)
def test_an_operator_that_is_called_directly_reaches_the_backend(rank):
    [x], work = torch.ops.c10d.broadcast_([numbers(rank, 2)], dist.group.WORLD.boxed(), 1, 0)
    work.wait()
    same(x, numbers(1, 2))
    assert isinstance(dist.group.WORLD._get_backend(x.device), torch._C._distributed_c10d.Backend)
