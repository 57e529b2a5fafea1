"""How a group's ranks find one another, and which settings count."""

import os
import sys
from datetime import timedelta

import psutil
import pytest
import torch.distributed as dist

import collective.torch
from tests.processes import ROOT, process
from tests.torch_backend.ranks import PATIENCE, join, numbers, on_ranks, same


def works(rank):
    dist.all_reduce(x := numbers(rank, 2))
    same(x, numbers(0, 2) + numbers(1, 2))


def config():
    return collective.torch.client()._system.config


@on_ranks(2, joined=False)
def test_a_store_that_outlives_its_group_serves_the_next(rank, size, folder):
    store, own = dist.FileStore(f"{folder}/store", size), psutil.Process()
    counts = []
    for _ in range(4):
        dist.init_process_group("collective", store=store, rank=rank, world_size=size)
        works(rank)
        dist.destroy_process_group()
        counts.append(own.num_fds())
    assert counts[-1] <= counts[1]


@on_ranks(2, joined=False)
def test_a_loopback_store_keeps_the_group_on_loopback_with_a_fresh_token(rank, size, folder):
    side = dist.FileStore(f"{folder}/side", size)
    if rank == 0:
        store = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
        side.set("port", str(store.port))
    else:
        store = dist.TCPStore("localhost", int(side.get("port")))
    dist.init_process_group("cpu:collective", store=store, rank=rank, world_size=size)
    ours = [s for s in psutil.Process().net_connections() if s.laddr.port != store.port]
    assert ours and {s.laddr.ip.removeprefix("::ffff:") for s in ours} <= {"127.0.0.1", "::1"}
    [notice] = [store.get(key) for key in store.list_keys() if key.endswith("/notice")]
    assert len(notice.split(b'"token": "')[1]) > 32
    works(rank)


@on_ranks(
    2,
    COLLECTIVE_TRANSPORT="tcp",
    COLLECTIVE_PEER_TIMEOUT="45",
    COLLECTIVE_ADDRESS="127.0.0.1:1",
    COLLECTIVE_NUM_NODES="7",
    COLLECTIVE_NODE_RANK="5",
    COLLECTIVE_DEVICES="3",
    COLLECTIVE_JOIN="1",
    RANK="9",
)
def test_variables_tune_a_group_but_never_place_it(rank):
    assert (config().transport, config().peer_timeout) == ("tcp", 45)
    works(rank)


@on_ranks(1, joined=False, COLLECTIVE_TRANSPORT="pigeon")
def test_a_bad_variable_is_named(rank, size, folder):
    with pytest.raises(collective.ConfigError, match="COLLECTIVE_TRANSPORT"):
        join(folder, rank, size)


@on_ranks(2, joined=False)
def test_a_rank_that_never_arrives_is_named(rank, size, folder):
    options = {"rank": rank, "world_size": size, "timeout": timedelta(seconds=0.3)}
    with pytest.raises(collective.CollectiveTimeoutError) as caught:
        dist.init_process_group("collective", store=dist.HashStore(), **options)
    assert caught.value.ranks == (1 - rank,)


@pytest.mark.slow
def test_the_example_trains_under_torchrun():
    launch = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    place = "--rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    command = [sys.executable, *launch.split(), *place.split(), "examples/torch_ddp.py"]
    with process(command, env=os.environ | {"PYTHONPATH": str(ROOT)}) as torchrun:
        try:
            output, _ = torchrun.communicate(timeout=1.5 * PATIENCE)
        finally:
            # Its workers have sessions of their own, so it must end them.
            torchrun.terminate()
            torchrun.wait(PATIENCE)
    assert torchrun.returncode == 0
    losses = [float(line.split()[-1]) for line in output.splitlines() if "loss" in line]
    assert losses[-1] < losses[0] / 10 and "2 ranks hold the same weights" in output
