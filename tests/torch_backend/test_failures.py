"""Our errors, as a user of torch.distributed meets them."""

import os
import pickle
import signal
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import collective
from tests.torch_backend.ranks import all_gather_single, join, numbers, on_ranks, same


def still_in_step(rank):
    dist.all_reduce(x := numbers(rank, 2), dist.ReduceOp.MIN)
    same(x, numbers(0, 2))


def loss(hook=None):
    model = DistributedDataParallel(torch.nn.Linear(3, 2))
    if hook:
        model.register_comm_hook(None, hook)
    return model(torch.ones(1, 3)).sum(), model


@on_ranks(3)
def test_a_mismatch_names_the_rank_and_the_line_and_is_torchs_error_too(rank):
    x = numbers(rank, 3, 2) if rank == 2 else numbers(rank, 2, 3)
    with pytest.raises(collective.MismatchError, match=r"test_failures\.py:\d+") as caught:
        dist.all_reduce(x)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert copy.ranks == (2,) and isinstance(copy, dist.DistBackendError)
    same(x.flatten(), numbers(rank, 6))
    work = dist.all_reduce(x, async_op=True)
    with pytest.raises(collective.MismatchError):
        work.get_future().wait()
    with pytest.raises(RuntimeError, match="MismatchError: all_reduce #2"):
        work.get_future().then(lambda done: done.value()).wait()
    assert not work.is_success() and work.exception().ranks == (2,)
    with pytest.raises(collective.MismatchError, match="sparse tensors differ"):
        dist.all_reduce(x.to_sparse())
    still_in_step(rank)


@on_ranks(2)
def test_one_ranks_bad_arguments_keep_their_place_in_the_order(rank):
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    x = torch.ones(4)
    for complaint, call in {
        "has 7 elements, but must have 8": lambda: all_gather_single(torch.ones(7), x),
        "must hold 2 tensors": lambda: dist.all_gather([x], x),
        "split sizes": lambda: dist.all_to_all_single(x, x.clone(), [1, 2], [2, 2]),
        "do not divide": lambda: dist.all_to_all_single(x[:3], x[:3].clone()),
        "AVG does not fit torch.int64": lambda: dist.all_reduce(x.long(), dist.ReduceOp.AVG),
        "bitwise": lambda: dist.all_reduce(x, dist.ReduceOp.BOR),
        "float8": lambda: dist.all_reduce(x.to(torch.float8_e5m2)),
        "only be summed": lambda: dist.all_reduce(x.to_sparse(), dist._make_nccl_premul_sum(2.0)),
        "no memory": lambda: dist.all_reduce(freed),
        "not a list of 2": lambda: dist.group.WORLD.allreduce([x, x]).wait(),
    }.items():
        kind = collective.UsageError if rank else collective.MismatchError
        with pytest.raises(kind, match=complaint) as caught:
            call() if rank else dist.all_reduce(x)
        assert caught.value.ranks == (1,)
    still_in_step(rank)


@on_ranks(2)
def test_a_call_on_several_tensors_takes_one_place_in_the_order(rank):
    group, x = dist.group.WORLD, torch.ones(2)

    def gathered(*sizes):
        outputs = [torch.zeros(size) for size in sizes]
        return group.all_gather_single_coalesced(outputs, [x] * len(sizes))

    def uneven(size):
        return group.reduce_scatter(torch.zeros(size), [x, torch.ones(3)])

    for work, kind in (
        (gathered(4, 3 if rank else 4), collective.UsageError),
        (gathered(*[4] * (2 + rank)), collective.MismatchError),
        (uneven(2), collective.UsageError),
    ):
        with pytest.raises(kind if rank else collective.MismatchError):
            work.wait()
    still_in_step(rank)


@on_ranks(2)
def test_an_error_names_the_users_line_behind_a_deprecated_name(rank):
    with pytest.raises(collective.MismatchError, match=r"test_failures\.py:\d+"):
        dist.all_gather_into_tensor(torch.ones(2 + 2 * rank), torch.ones(1 + rank))


@on_ranks(2)
def test_a_messages_timeout_counts_from_its_wait(rank):
    group = dist.new_group()
    group.set_timeout(timedelta(seconds=0.2))
    if rank == 0:
        listening = dist.irecv(x := torch.zeros(1), 1, group, tag=1)
        with pytest.raises(collective.CollectiveTimeoutError, match=r"0\.2 s"):
            dist.recv(torch.zeros(1), 1, group, tag=2)
    dist.barrier()
    if rank == 0:
        group.set_timeout(timedelta(seconds=60))
        assert listening.wait() and x.item() == 7
    else:
        group.set_timeout(timedelta(seconds=60))
        dist.send(torch.tensor([7.0]), 0, group, tag=1)


@on_ranks(2)
def test_a_mismatch_leaves_ddps_backward_as_itself(rank):
    value, _model = loss()
    with pytest.raises(collective.MismatchError, match=r"rank 0 .* at test_failures\.py"):
        dist.barrier() if rank else value.backward()


@on_ranks(2)
def test_a_mismatch_leaves_a_communication_hook_with_its_text(rank):
    value, _model = loss(allreduce_hook)
    with pytest.raises(RuntimeError, match=r"all_reduce #\d+|barrier #\d+"):
        dist.barrier() if rank else value.backward()


@on_ranks(2)
def test_a_dead_rank_is_named_from_ddps_backward(rank):
    value, _model = loss()
    dist.send(torch.ones(1), 1) if rank == 0 else dist.recv(torch.ones(1), 0)
    if rank:
        os._exit(0)
    with pytest.raises(collective.PeerLostError, match="rank 1") as caught:
        value.backward()
    assert caught.value.ranks == (1,)


@on_ranks(2)
def test_what_a_rank_had_sent_is_received_after_it_has_gone(rank):
    if rank:
        for size in 3, 100_000:
            dist.send(numbers(rank, size), 0)
        os._exit(0)
    with pytest.raises(collective.PeerLostError, match="rank 1"):
        dist.barrier()
    short, long = torch.empty(3), torch.empty(100_000)
    assert dist.recv(short) == 1
    dist.irecv(long, 1).wait()
    same([short, long], [numbers(1, 3), numbers(1, 100_000)])
    with pytest.raises(collective.PeerLostError, match="rank 1"):
        dist.recv(short, 1)


@on_ranks(2)
def test_an_exception_that_destroys_the_group_reaches_the_others(rank):
    if rank:
        with pytest.raises(KeyError):
            try:
                raise KeyError("no such batch")
            finally:
                dist.destroy_process_group()
    else:
        with pytest.raises(collective.PeerLostError, match="no such batch"):
            dist.barrier()


@on_ranks(3)
def test_a_deadline_names_the_rank_that_is_late(rank):
    groups = [dist.new_group() for _ in range(2)]
    groups[1].set_timeout(timedelta(seconds=0.2))
    if rank != 1:
        with pytest.raises(collective.CollectiveTimeoutError, match="rank 1"):
            dist.monitored_barrier(groups[0], timedelta(seconds=0.2 + 30 * rank))
        dist.send(torch.ones(1), 2) if rank == 0 else dist.recv(torch.ones(1), 0)
        with pytest.raises(collective.CollectiveTimeoutError, match="rank 1"):
            dist.all_reduce(torch.ones(1), group=groups[1])
    still_in_step(rank)


@on_ranks(2, joined=False, COLLECTIVE_CONNECT_TIMEOUT="60", COLLECTIVE_TIMEOUT="600")
def test_torchs_timeout_is_ours(rank, size, folder):
    join(folder, rank, size)
    hasty = dist.new_group(timeout=timedelta(seconds=0.2))
    if rank == 0:
        with pytest.raises(collective.CollectiveTimeoutError, match=r"0\.2 s"):
            dist.barrier(hasty)
    dist.barrier()


@on_ranks(2)
def test_ctrl_c_ends_every_kind_of_wait(rank):
    (plain, _model), (hooked, _other) = loss(), loss(allreduce_hook)
    aside = dist.new_group()
    waits = [
        lambda: dist.all_reduce(torch.ones(1)),
        lambda: dist.recv(torch.ones(1), 1),
        lambda: dist.barrier(async_op=True).get_future().wait(),
        plain.backward,
        hooked.backward,
        dist.new_group,
    ]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for wait in waits if rank == 0 else []:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
            wait()
    dist.barrier(aside)
    dist.group.WORLD.abort()
    with pytest.raises(collective.ClosedError):
        dist.barrier()
