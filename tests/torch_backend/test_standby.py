"""With no core to spare, DDP's all-reduces wait for the end of backward, but never for ever."""

import os
import threading
import time
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import collective.torch
from collective.extension import stand_by
from collective.torch import backend, futures
from tests.torch_backend.ranks import PATIENCE, numbers, on_ranks, same
from tests.torch_backend.test_training import network, train

# A call of this size cannot end without the executor's thread, or a wait.
LARGE = 1 << 22


def compute(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        pass


def standbys(cores, job):
    """Return the seconds of each standby that `job` asks for, on a host with so many cores."""
    with (
        mock.patch.object(os, "sched_getaffinity", return_value=range(cores)),
        mock.patch.object(backend, "stand_by", wraps=stand_by) as asked,
    ):
        job()
    return [call.args[1] for call in asked.call_args_list]


@on_ranks(2)
def test_ddp_overlaps_only_if_a_core_is_spare(rank):
    def job():
        assert_close(train(DistributedDataParallel(network()), [rank]), train(network(), [0, 1]))

    assert standbys(3, job) == []
    assert standbys(2, job) == [0.25, 0] * 3


@on_ranks(2)
def test_a_callback_ends_the_standby_at_once(rank):
    def hook(_):
        future = dist.all_reduce(x := numbers(rank, 2), async_op=True).get_future()
        future.then(lambda _: None).wait()
        same(x, numbers(0, 2) + numbers(1, 2))

    (weight := torch.ones(1, requires_grad=True)).register_hook(hook)
    assert standbys(2, (2 * weight).backward) == [0.25, 0, 0]


@on_ranks(2, COLLECTIVE_PEER_TIMEOUT="1")
def test_a_rank_that_stands_by_is_not_taken_for_lost(rank):
    for _ in range(2):
        dist.all_reduce(x := torch.zeros(LARGE))
    if rank:
        stand_by(collective.torch.client(), PATIENCE)
    work = dist.all_reduce(x.fill_(1), async_op=True)
    compute(1.5 * rank)
    work.wait()
    assert x.eq(2).all()


@on_ranks(2)
def test_a_standby_ends_though_nobody_waits_and_it_is_asked_for_again(rank):
    client, done = collective.torch.client(), threading.Event()
    for _ in range(2):
        client.all_reduce(x := torch.ones(LARGE)).wait()
    stand_by(client, 0.1)
    (work := client.all_reduce(x)).add_done_callback(lambda _: done.set())
    while not done.is_set():
        stand_by(client, PATIENCE)
        compute(0.001)
    assert work.wait().eq(2).all()


@on_ranks(2)
def test_a_standby_ends_when_its_thread_blocks_or_polls(rank):
    def hook(_):
        work = dist.all_reduce(x.fill_(1), async_op=True)
        future = work.get_future()
        while polls and not work.is_completed():
            pass
        torch.futures.wait_all([future])
        assert x.eq(2).all()

    dist.group.WORLD.set_timeout(timedelta(seconds=100 * PATIENCE))
    dist.all_reduce(x := torch.zeros(LARGE))
    (weight := torch.ones(1, requires_grad=True)).register_hook(hook)
    with mock.patch.object(futures, "_PUT_OFF_SECONDS", 10 * PATIENCE):
        for polls in False, True:  # noqa: B007
            assert standbys(2, (2 * weight).backward)[0] == 10 * PATIENCE
