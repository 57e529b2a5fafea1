"""torch.distributed's calls, on three processes."""

import functools
import gc
import operator
import threading
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import collective
from tests.torch_backend.ranks import (
    PATIENCE,
    all_gather_single,
    numbers,
    on_ranks,
    reduce_scatter_single,
    same,
)

RANKS = range(3)


def total(*shape, **options):
    return sum(numbers(rank, *shape, **options) for rank in RANKS)


@on_ranks(3)
def test_every_op_on_every_dtype(rank):
    arithmetic = {ReduceOp.SUM: operator.add, ReduceOp.PRODUCT: operator.mul}
    order = {ReduceOp.MIN: torch.minimum, ReduceOp.MAX: torch.maximum}
    bits = {ReduceOp.BAND: operator.and_, ReduceOp.BOR: operator.or_, ReduceOp.BXOR: operator.xor}
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    for dtype in [*floats, torch.int8, torch.uint8, torch.int32, torch.int64]:
        for op, reduce in (arithmetic | order | ({} if dtype in floats else bits)).items():
            dist.all_reduce(x := numbers(rank, 5, dtype=dtype), op)
            exact = functools.reduce(reduce, (numbers(r, 5, dtype=torch.int64) for r in RANKS))
            same(x, exact.to(dtype))
    for op, reduce in (arithmetic | order | bits).items():
        flags = [torch.arange(8) >> r & 1 == 1 for r in RANKS]
        dist.all_reduce(x := flags[rank].clone(), op)
        same(x, functools.reduce(reduce, flags))
    dist.all_reduce(x := numbers(rank, 4) * 1j, ReduceOp.AVG)
    same(x, numbers(1, 4) * 1j)
    dist.all_reduce(x := numbers(rank, 4), dist._make_nccl_premul_sum(0.5))
    same(x, total(4) / 2)


@on_ranks(3)
def test_odd_tensors_are_written_in_place_and_nothing_else_is(rank):
    base = numbers(rank, 4, 3)
    dist.all_reduce(base[:, 1])
    same(base[:, 1], total(4, 3)[:, 1])
    same(base[:, ::2], numbers(rank, 4, 3)[:, ::2])
    for shape in [(), (0,), (1, 0, 2), (300_001,)]:
        dist.all_reduce(x := torch.nn.Parameter(numbers(rank, *shape)))
        same(x.detach(), total(*shape))
    with torch.inference_mode():
        all_gather_single(out := torch.empty(2, 6).T, numbers(rank, 4))
        same(out, torch.cat([numbers(r, 4) for r in RANKS]).view(6, 2))
    dist.broadcast(x := numbers(rank, 6, dtype=torch.float8_e4m3fn), 2)
    same(x.float(), numbers(2, 6))


@on_ranks(3)
def test_float8_goes_through_the_calls_that_move(rank):
    def of(source, *shape):
        return numbers(source, *shape).to(torch.float8_e5m2)

    def blank(*shape):
        return torch.zeros(shape, dtype=torch.float8_e5m2)

    def same_bits(got, expected):
        assert got.dtype == expected.dtype
        same(got.view(torch.uint8), expected.view(torch.uint8))

    everybody = torch.stack([of(r, 3) for r in RANKS])
    all_gather_single(out := blank(3, 3).T, of(rank, 3))
    same_bits(out.contiguous(), everybody)
    dist.all_gather(list(out := blank(3, 3)), of(rank, 3))
    same_bits(out, everybody)
    dist.gather(of(rank, 3), list(out := blank(3, 3)) if rank == 1 else None, 1)
    same_bits(out if rank == 1 else everybody, everybody)
    dist.scatter(out := blank(3), None if rank else list(everybody))
    same_bits(out, everybody[rank])
    dist.all_to_all_single(out := blank(3), of(rank, 3))
    same_bits(out, everybody[:, rank])
    sending = dist.isend(of(rank, 3), (rank + 1) % 3)
    dist.recv(out := blank(3), (rank - 1) % 3)
    sending.wait()
    same_bits(out, everybody[rank - 1])
    with pytest.raises(collective.MismatchError, match=r"(?s)float8_e4m3fn.*float8_e5m2"):
        dist.broadcast(blank(3) if rank else blank(3).view(torch.float8_e4m3fn), 0)


@on_ranks(3)
def test_a_tensor_can_still_be_resized_afterwards(rank):
    for call in dist.all_reduce, lambda x: dist.broadcast(x, 0):
        call(x := numbers(rank, 4))
        assert x.resize_(1000).untyped_storage().resize_(0).nbytes() == 0


@on_ranks(3)
def test_rooted_calls(rank):
    dist.broadcast(x := numbers(rank, 2, 3).T, 1)
    same(x, numbers(1, 2, 3).T)
    dist.reduce(x := numbers(rank, 5), 2)
    same(x, total(5) if rank == 2 else numbers(rank, 5))
    slots = [torch.empty(2, 2) for _ in RANKS] if rank == 1 else None
    dist.gather(numbers(rank, 2, 2), slots, 1)
    if slots:
        same(slots, [numbers(r, 2, 2) for r in RANKS])
    slots = [torch.empty(r + 1) for r in RANKS] if rank == 1 else None
    dist.gather(numbers(rank, rank + 1), slots, 1)
    if slots:
        same(slots, [numbers(r, r + 1) for r in RANKS])
    dist.scatter(x := torch.empty(3), [numbers(r, 3) for r in RANKS] if rank == 2 else None, 2)
    same(x, numbers(rank, 3))


@on_ranks(3)
def test_all_gather_in_each_form(rank):
    dist.all_gather(slots := [torch.empty(r + 1) for r in RANKS], numbers(rank, rank + 1))
    same(slots, [numbers(r, r + 1) for r in RANKS])
    dist.all_gather(slots := [torch.empty(1) for _ in RANKS], numbers(rank))
    same(slots, [numbers(r, 1) for r in RANKS])
    stack = torch.stack([numbers(r, 2, 4) for r in RANKS])
    for shape in (3, 2, 4), (6, 4):
        all_gather_single(out := torch.empty(shape), numbers(rank, 2, 4))
        same(out, stack.view(shape))
    out = torch.zeros(24)
    all_gather_single(out, out.chunk(3)[rank].copy_(stack[rank].view(-1)))
    same(out, stack.view(-1))


@on_ranks(3)
def test_reduce_scatter_in_each_form(rank):
    for shape in (3, 2, 4), (6, 4):
        reduce_scatter_single(out := torch.empty(4, 2).T, numbers(rank, *shape))
        same(out, total(3, 2, 4)[rank])
    dist.reduce_scatter(out := torch.empty(4), list(numbers(rank, 3, 4)), ReduceOp.AVG)
    same(out, numbers(1, 3, 4)[rank])
    dist.reduce_scatter(out := torch.empty(rank + 1), list(numbers(rank, 6).split([1, 2, 3])))
    same(out, total(6).split([1, 2, 3])[rank])


@on_ranks(3)
def test_all_to_all_in_each_form(rank):
    dist.all_to_all_single(out := torch.empty(6, 2), numbers(rank, 6, 2))
    same(out, torch.cat([numbers(r, 6, 2).chunk(3)[rank] for r in RANKS]))
    # Rank 0's rows are equal both ways, so it gives no sizes.
    rows = [[2, 2, 2], [2, 0, 5], [2, 1, 3]]
    sent, received = rows[rank], [row[rank] for row in rows]
    wanted = [numbers(r, sum(rows[r]), 2).split(rows[r])[rank] for r in RANKS]
    x, out = numbers(rank, sum(sent), 2), torch.empty(sum(received), 2)
    dist.all_to_all_single(out, x, *((received, sent) if rank else ()))
    same(out, torch.cat(wanted))
    dist.all_to_all(slots := [torch.empty(2, n).T for n in received], list(x.split(sent)))
    same(slots, wanted)


@on_ranks(3)
def test_coalesced_calls(rank):
    coalescing = dist.distributed_c10d._coalescing_manager
    for device in None, torch.device("cpu"):
        xs = [numbers(rank, 2), numbers(rank, 3, dtype=torch.int64)]
        with coalescing(device=device, async_ops=True) as batch:
            for x in xs:
                dist.all_reduce(x)
        batch.wait()
        same(xs, [total(2), total(3, dtype=torch.int64)])
        with coalescing(device=device):
            for out in (outs := [torch.empty(3), torch.empty(6)]):
                all_gather_single(out, numbers(rank, len(out) // 3))
        same(outs, [torch.cat([numbers(r, n) for r in RANKS]) for n in (1, 2)])
        with coalescing(device=device):
            for out in (outs := [torch.empty(1), torch.empty(2)]):
                reduce_scatter_single(out, numbers(rank, 3 * len(out)))
        same(outs, [total(3 * n).chunk(3)[rank] for n in (1, 2)])


@on_ranks(3)
def test_a_sparse_all_reduce_is_the_dense_one(rank):
    for dtype in torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.bool:
        dense = [(numbers(r, 5, 2) * (torch.arange(5) % 3 < r)[:, None]).to(dtype) for r in RANKS]
        for dimensions in 1, 2:
            dist.all_reduce(x := dense[rank].to_sparse(dimensions))
            assert x.is_coalesced()
            same(x.to_dense(), sum(dense[1:], dense[0]))


@on_ranks(3)
def test_objects(rank):
    dist.all_gather_object(found := [None] * 3, {"rank": "x" * 100 * rank})
    assert found == [{"rank": "x" * 100 * r} for r in RANKS]
    dist.broadcast_object_list(found := [rank, str(rank)], 1)
    assert found == [1, "1"]
    dist.gather_object(rank, found := [None] * 3 if rank == 2 else None, 2)
    assert found == ([0, 1, 2] if rank == 2 else None)
    dist.scatter_object_list(found := [None], ["a", "bb", "ccc"], 0)
    assert found == [["a", "bb", "ccc"][rank]]
    if rank == 0:
        dist.send_object_list([{1}, None], 1)
    elif rank == 1:
        assert dist.recv_object_list(found := [0, 0], 0) == 0 and found == [{1}, None]


@on_ranks(3)
def test_messages_match_by_tag_and_have_no_shape(rank):
    after, before = (rank + 1) % 3, (rank - 1) % 3
    first, second = torch.empty(3, 2).T, torch.empty(4)
    batch = [
        dist.P2POp(dist.isend, numbers(rank, 6), after, tag=1),
        dist.P2POp(dist.isend, numbers(rank, 2, 2).T, after, tag=2),
        dist.P2POp(dist.irecv, second, before, tag=2),
        dist.P2POp(dist.irecv, first, before, tag=1),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    same([first, second], [numbers(before, 2, 3), numbers(before, 2, 2).T.flatten()])
    if rank:
        dist.send(numbers(rank, 4), 0)
    else:
        found = {dist.recv(second): second.tolist() for _ in range(2)}
        assert found == {r: numbers(r, 4).tolist() for r in (1, 2)}


@on_ranks(3)
def test_overlapping_groups_and_one_of_gloo(rank):
    members = [[0, 1], [1, 2], [0, 2], [1], [2]]
    groups = [dist.new_group(ranks) for ranks in members]
    works = [
        (dist.all_reduce(x := numbers(rank, 3), group=group, async_op=True), x, ranks)
        for group, ranks in list(zip(groups, members, strict=True))[:: 1 if rank else -1]
        if rank in ranks
    ]
    for work, x, ranks in works:
        work.wait()
        same(x, sum(numbers(r, 3) for r in ranks))
    dist.monitored_barrier(dist.new_group(backend="gloo"))
    if rank:
        alone = dist.new_group([1, 2], use_local_synchronization=True, group_desc="pair")
        dist.broadcast(x := numbers(rank, 2), 2, alone)
        same(x, numbers(2, 2))
        assert (alone.group_desc, alone.name()) == ("pair", "collective")
        dist.destroy_process_group(alone)
    dist.monitored_barrier(dist.new_group())
    dist.monitored_barrier()


@on_ranks(3)
def test_the_groups_short_signatures(rank):
    group = dist.group.WORLD
    group.allreduce(x := numbers(rank, 2), op=ReduceOp.MAX).wait()
    same(x, numbers(2, 2))
    group.broadcast(x := numbers(rank, 2), 1, timedelta(seconds=PATIENCE)).wait()
    same(x, numbers(1, 2))
    group.reduce(x := numbers(rank, 2), 2, ReduceOp.MIN).wait()
    same(x, numbers(0 if rank == 2 else rank, 2))
    group.allgather(slots := [torch.empty(2) for _ in RANKS], numbers(rank, 2)).wait()
    same(slots, [numbers(r, 2) for r in RANKS])
    group.barrier().wait()


@on_ranks(3)
def test_a_future_completes_with_nobody_waiting_and_its_callback_may_wait_for_another(rank):
    def again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().then(twice).wait()

    def twice(done):
        return 2 * done.value()[0]

    finished = threading.Event()
    future = dist.all_reduce(numbers(rank, 4), async_op=True).get_future().then(again)
    future.add_done_callback(lambda _: finished.set())
    assert finished.wait(PATIENCE)
    same(future.value(), 6 * total(4))


@on_ranks(3)
def test_a_barrier_waits_for_the_collectives_before_it(rank):
    dist.all_reduce(large := numbers(rank, 2_000_000), async_op=True)
    all_gather_single(strided := torch.empty(2, 3).T, numbers(rank, 2), async_op=True)
    dist.barrier()
    same(
        [large[-9:].clone(), strided],
        [total(2_000_000)[-9:], numbers(0, 2) + 3 * torch.arange(3)[:, None]],
    )


@on_ranks(2)
def test_a_wait_that_gives_up_leaves_the_call_going(rank):
    if rank:
        dist.recv(torch.empty(1), 0)
    work = dist.all_reduce(x := numbers(rank, 2), async_op=True)
    if not rank:
        with pytest.raises(TimeoutError, match="the call goes on") as caught:
            work.wait(timedelta(milliseconds=10))
        assert isinstance(caught.value, RuntimeError) and not work.is_completed()
        dist.send(torch.ones(1), 1)
    assert work.wait() and work.is_completed() and work.is_success()
    same([x, *work.result()], [numbers(0, 2) + numbers(1, 2)] * 2)


@on_ranks(2)
def test_finished_calls_keep_no_tensor_alive(rank):
    gc.disable()
    watched = []
    for wait in "wait", "get_future", None:
        work = dist.all_reduce(x := numbers(rank, 9), async_op=True)
        watched.append(weakref.ref(x))
        if wait:
            work.wait() if wait == "wait" else work.get_future().wait()
    del work, x
    for _ in range(1000):
        dist.all_reduce(alive := torch.tensor([ref() is not None for ref in watched]))
        if not alive.any():
            return
    raise AssertionError(f"still alive: {alive}")
