"""What the executors do while all goes well: agreement, results, order and waiting."""

import asyncio
import math
import random
import weakref
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from collective.formats import Format, Op
from collective.program import CALL_DIVISOR, TEMPORARY, Instruction, Kind, Place, Program
from collective.transport.executor import DONE, MAX_SLOTS, MISMATCHED, RUNNING
from tests.executor_kit import (
    BARRIER,
    DIGEST,
    F32,
    GROUP,
    PATIENCE,
    all_reduce,
    chunked,
    cluster,  # noqa: F401
    ended,
    exchange,
    only,
    receiving,
    round_trip,
    sending,
    total,
    until,
    values,
)

# ruff: noqa: F811


@pytest.mark.parametrize("size", range(1, 10))
async def test_nodes_agree_only_once_the_last_has_called(cluster, size):
    nodes = cluster(size)
    for call, last in enumerate(nodes):
        tickets = [node.start(BARRIER, call) for node in nodes if node is not last]
        if size > 1:
            await round_trip(last, nodes[last.rank - 1])
        assert all(ticket.state() == RUNNING for ticket in tickets)
        assert await ended(last.start(BARRIER, call), *tickets) == [DONE] * size
    await all_reduce(nodes, exchange, 3, call=size)
    await all_reduce(nodes, chunked, 5, call=size + 1, segment=2)


@pytest.mark.parametrize("size", [1, 2, 3, 5, 8])
async def test_one_mismatch_stops_every_node_and_no_buffer_changes(cluster, size):
    nodes = cluster(size)
    cases = [(odd, digest) for odd in range(size) for digest in (None, DIGEST + 1)[:size]]
    for call, (odd, digest) in enumerate(cases):
        arrays = [values(rank, 9 if rank == odd else 4) for rank in range(size)]
        tickets = []
        for rank in random.Random(call).sample(range(size), size):
            x, own = arrays[rank], digest if rank == odd else DIGEST
            tickets.append(nodes[rank].start(exchange(rank, size, x.size), call, x, x, digest=own))
        assert await ended(*tickets) == [MISMATCHED] * size
        for rank, x in enumerate(arrays):
            assert np.array_equal(x, values(rank, x.size))
    await all_reduce(nodes, exchange, 4, call=len(cases))
    expected = {(GROUP, call): MISMATCHED for call in range(len(cases))}
    await until(lambda: all(node.outcomes == expected for node in nodes))


async def test_a_group_may_hold_some_of_the_nodes_in_any_order(cluster):
    nodes, members = cluster(5), (4, 1, 2)
    tickets = [nodes[rank].start(BARRIER, 0, nodes=members) for rank in members]
    assert await ended(*tickets) == [DONE] * 3


@pytest.mark.parametrize(("size", "window"), [(2, 1), (2, 2), (3, 3), (4, 9)])
async def test_many_steps_pass_through_a_small_window(cluster, size, window):
    nodes = cluster(size)
    await all_reduce(nodes, chunked, 2003, segment=17, window=window)
    await all_reduce(nodes, exchange, 503, call=1, segment=17, window=window)


@pytest.mark.parametrize("segment", [1 << 16, 150_001, 700_001])
async def test_segments_may_be_smaller_or_larger_than_a_ring(cluster, segment):
    await all_reduce(cluster(2), chunked, 3_000_001, segment=segment)


async def test_an_ungated_segment_too_large_to_go_early_waits_for_the_agreement(cluster):
    await all_reduce(cluster(2), exchange, 300_000)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
async def test_narrow_floats_are_rounded_once(cluster, dtype):
    await all_reduce(cluster(3), chunked, 1001, dtype=dtype, segment=64)


async def test_buffers_may_be_many_pieces_of_any_dtype_cut_anywhere(cluster):
    nodes, count, rng = cluster(2), 60_000, np.random.default_rng(0)

    def pieces(array):
        data = array.view(np.uint8)
        head = [data[:2].view(ml_dtypes.bfloat16).reshape(()), np.empty((1, 0, 2))]
        head.append(data[2:34].view(np.complex64).reshape(2, 2))
        return head + np.split(data[34:], np.sort(rng.integers(0, data.size - 34, 3000)))

    inputs = [values(rank, count) for rank in range(2)]
    outputs = [np.zeros(count, np.float32) for _ in nodes]
    tickets = [
        node.start(chunked(node.rank, 2, count, segment=25_000), 0, pieces(x), pieces(out))
        for node, x, out in zip(nodes, inputs, outputs, strict=True)
    ]
    assert await ended(*tickets) == [DONE] * 2
    assert all(np.array_equal(out, total(inputs)) for out in outputs)


async def test_a_reduction_takes_weights_a_divisor_and_several_targets(cluster):
    (node,) = cluster(1)
    a, b, outs = values(0, 100), values(1, 100), np.zeros((2, 100), np.float32)
    sources = (Place(0, 0, F32, weight=1), Place(1, 0, F32, weight=0))
    targets = (Place(2, 0, F32), Place(2, 400, F32))
    instruction = Instruction(
        Kind.REDUCE, 100, 32, sources, targets, accumulator=F32, divisor=CALL_DIVISOR
    )
    ticket = node.plan(Program((instruction,))).submit(
        0, [[a], [b], [outs]], (3.0, 0.5), 7.0, None, 0
    )
    assert await ended(ticket) == [DONE]
    assert (outs == (a * 0.5 + b * 3) / 7).all()


@only("tcp", "shm")
async def test_worker_threads_give_the_same_bits(cluster):
    (node,) = cluster(1, workers=3)
    count, inputs = 1 << 20, [values(seed, 1 << 20) for seed in range(4)]
    places = [Place(buffer, 0, F32) for buffer in range(5)]
    partial = Place(TEMPORARY, 0, F32)
    instructions = (
        Instruction(Kind.REDUCE, count, 4096, tuple(places[:3]), (partial,), accumulator=F32),
        Instruction(
            Kind.REDUCE, count, 4096, (partial, places[3]), (places[4],), (0,), accumulator=F32
        ),
    )
    outs = np.zeros((4, count), np.float32)
    tickets = [node.start(Program(instructions, 8), call, *inputs, outs[call]) for call in range(4)]
    assert tickets[0].wait(PATIENCE) == DONE
    assert await ended(*tickets) == [DONE] * 4
    assert (outs == total(inputs)).all()


async def test_calls_started_in_opposite_orders_all_finish(cluster):
    nodes, count, calls = cluster(2), 200_000, range(6)
    arrays = {(rank, call): values((rank, call), count) for rank in range(2) for call in calls}
    expected = [total([arrays[0, call], arrays[1, call]]) for call in calls]
    tickets = []
    for node, order in zip(nodes, (calls, calls[::-1]), strict=True):
        for call in order:
            x, program = arrays[node.rank, call], chunked(node.rank, 2, count, segment=8192)
            tickets.append(node.start(program, call // 2, x, x, group=call % 2))
    assert set(await ended(*tickets)) == {DONE}
    assert all(np.array_equal(x, expected[call]) for (_, call), x in arrays.items())


async def test_thousands_of_calls_may_be_in_flight(cluster):
    nodes, calls = cluster(2), 2000
    arrays = [values(rank, (calls, 2)) for rank in range(2)]
    expected, tickets = total(arrays), []
    for node, rows in zip(nodes, arrays, strict=True):
        plan = node.plan(exchange(node.rank, 2, 2))
        order = random.Random(node.rank).sample(range(calls), calls)
        tickets += [
            plan.submit(call, [[rows[call]], [rows[call]]], (), 1.0, None, 0) for call in order
        ]
    assert set(await ended(*tickets)) == {DONE}
    assert all(np.array_equal(rows, expected) for rows in arrays)


async def test_several_threads_submit_and_wait_at_once(cluster):
    nodes, threads, calls = cluster(2), 3, 100

    def work(node, group):
        plan = node.plan(exchange(node.rank, 2, 1), group=group)
        for call in range(calls):
            x = np.array([call + group * node.rank], np.float32)
            assert (
                plan.submit(call, [[x], [x]], (), 1.0, None, 0).wait(math.inf if call % 2 else 99)
                == DONE
            )
            assert x[0] == 2 * call + group

    await asyncio.gather(*(asyncio.to_thread(work, n, g) for n in nodes for g in range(threads)))


async def test_a_wait_that_runs_out_leaves_the_call_running(cluster):
    a, b = cluster(2)
    ticket = a.start(BARRIER, 0)
    waits = [asyncio.to_thread(ticket.wait, seconds) for seconds in (-1, 0, 0.005, 0.02)]
    assert await asyncio.gather(*waits) == [RUNNING] * 4
    assert await ended(b.start(BARRIER, 0), ticket) == [DONE] * 2


async def test_calls_go_on_while_threads_wait_on_latches_and_each_latch_frees_its_own(cluster):
    a, b = cluster(2)
    latches = [a.executor.latch() for _ in range(3)]
    await asyncio.to_thread(latches[0].wait, 0.005)
    waiters = [asyncio.create_task(asyncio.to_thread(each.wait, 999)) for each in latches]
    for call, (latch, waiter) in enumerate(zip(latches, waiters, strict=True)):
        assert await ended(a.start(BARRIER, call), b.start(BARRIER, call)) == [DONE] * 2
        assert not waiter.done()
        latch.open()
        await until(waiter.done)
    assert await ended(a.start(BARRIER, 9), b.start(BARRIER, 9)) == [DONE] * 2


async def test_a_latch_outlasts_its_executor(cluster):
    a, _ = cluster(2)
    latch = a.executor.latch()
    waiter = asyncio.create_task(asyncio.to_thread(latch.wait, 999))
    await asyncio.to_thread(a.start(BARRIER, 0).wait, 0.005)
    a.executor.stop()
    assert not waiter.done()
    latch.open()
    await until(waiter.done)


async def test_a_call_whose_ticket_is_dropped_goes_on_and_then_lets_go_of_its_buffers(cluster):
    a, b = cluster(2)
    x, out = values(0, 1000), np.zeros(1000, np.float32)
    a.start(sending(1, 1000), 0, x, [])
    held = weakref.ref(x)
    del x
    assert await ended(b.start(receiving(0, 1000), 0, [], out)) == [DONE]
    assert np.array_equal(out, values(0, 1000))
    for call in (1, 2):
        await ended(a.start(BARRIER, call), b.start(BARRIER, call))
    assert held() is None


async def test_the_listener_hears_only_of_the_successes_that_are_watched(cluster):
    a, b = cluster(2)
    unwatched, watched = a.start(BARRIER, 0), a.start(BARRIER, 1)
    assert watched.watch() == watched.watch() == watched.state() == RUNNING
    await ended(b.start(BARRIER, 0), b.start(BARRIER, 1), unwatched, watched)
    assert unwatched.watch() == watched.watch() == DONE
    await round_trip(a, b)
    assert a.outcomes == {(GROUP, 1): DONE}


async def test_delay_names_the_rank_that_came_last(cluster):
    nodes = cluster(3)
    tickets = [node.start(BARRIER, 0, latest=10 + node.rank) for node in nodes[:2]]
    with pytest.raises(ValueError, match="running"):
        tickets[0].delay()
    await round_trip(*nodes[:2])
    for node in nodes[:2]:
        await round_trip(node, nodes[2])
    await asyncio.sleep(0.02)  # This is the delay that is measured.
    tickets.append(nodes[2].start(BARRIER, 0, latest=12))
    await ended(*tickets)
    assert [ticket.delay()[1] for ticket in tickets] == [12] * 3
    assert min(ticket.delay()[0] for ticket in tickets[:2]) >= 0.015


async def test_messages_arrive_whole_and_in_order_even_if_larger_than_a_ring(cluster):
    a, b = cluster(2)
    rng = np.random.default_rng(0)
    messages = [rng.bytes(size) for size in (1, 39, 40, 5 << 20, 3, 1 << 20, 200_000, *[7] * 300)]
    for message in messages:
        a.executor.post(1, message)
        b.executor.post(0, message)
    await until(lambda: len(a.messages) == len(b.messages) == len(messages))
    assert a.messages == [(1, message) for message in messages]
    assert b.messages == [(0, message) for message in messages]
    for peer, message in ((1, b""), (MAX_SLOTS, b"x"), (-1, b"x")):
        with pytest.raises(ValueError, match="cannot send"):
            a.executor.post(peer, message)


@only("tcp", "python")
async def test_submit_refuses_buffers_that_do_not_fit(cluster):
    (node,) = cluster(1)
    x, frozen = values(0, 8), values(1, 4)
    frozen.flags.writeable = False
    for buffers in ([x[:3], x[4:]], [x[:4], frozen], [x[::2], x[4:]], [x]):
        with pytest.raises(ValueError, match=r"short|read-only|contiguous|too few"):
            node.start(exchange(0, 1, 4), 0, *buffers)


@only("tcp", "python")
async def test_an_invalid_program_is_refused(cluster):
    a, _ = cluster(2)
    program = exchange(0, 2, 8)
    for index, change in [
        (0, {"peer": 2}),
        (0, {"after": (1,)}),
        (0, {"sources": ()}),
        (1, {"tag": 1}),
        (1, {"after": (0,)}),
        (1, {"count": 7}),
        (1, {"targets": (Place(1, 0, F32),)}),
        (2, {"after": (0,)}),
        (2, {"op": Op.XOR}),
        (2, {"accumulator": Format.INT32}),
    ]:
        instructions = list(program.instructions)
        instructions[index] = instructions[index]._replace(**change)
        with pytest.raises(ValueError, match="invalid"):
            a.plan(replace(program, instructions=tuple(instructions)))
