"""`collective status` and `collective metrics` on a stuck job of torch's, with nothing typed."""

import contextlib
import os
import time

import pytest
import torch
import torch.distributed as dist

from tests.commands import wait_until
from tests.network import network
from tests.torch_backend.ranks import PATIENCE, context, join
from tests.watching import enter, exporter, functions, namespaces, on, status_on, text_on


def load_batch():
    time.sleep(PATIENCE)


def train(host, folder, rank):
    """Rank 0 waits for rank 1, which waits in a sub-group for rank 2 on another host."""
    enter(host)
    os.environ["COLLECTIVE_INTERFACE"] = "wire"
    join(folder, rank, 3)
    pair = dist.new_group([1, 2])
    if rank == 2:
        load_batch()
    if rank:
        dist.broadcast(torch.ones(2), 2, pair)
    dist.all_reduce(torch.ones(2))


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    with network(2) as [here, there], contextlib.ExitStack() as stack:
        for rank, host in enumerate([here, here, there]):
            process = context().Process(target=train, args=(namespaces(host), folder, rank))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield here


@pytest.fixture
def jobs(host, capsys):
    def once_stuck():
        jobs = status_on(host, capsys, "--stacks")["jobs"]
        calls = [[c["method"] for r in job["ranks"] for c in r["calls"]] for job in jobs.values()]
        return calls == [["all_reduce"], ["broadcast"]] and "load_batch" in str(jobs) and jobs

    return wait_until(once_stuck)


def test_status_leads_through_a_sub_group_to_the_stuck_line(host, jobs, capsys):
    (_, world), (key, pair) = jobs.items()
    assert world["ranks"][0]["calls"][0]["waits_for"] == [1, 2]
    assert world["ranks"][0]["calls"][0]["at"].startswith("test_status.py:")
    assert [rank["calls_in"] for rank in world["ranks"]] == [[], [key], []]
    for late in world["ranks"][2], pair["ranks"][1]:
        assert functions(late)[0][-2:] == ["train", "load_batch"]
    assert [node["role"] for node in pair["members"]] == [
        f"torch's rank {rank}, in a sub-group" for rank in (1, 2)
    ]
    assert f"1 cpu its process waits in job {key}" in text_on(host, capsys)


def test_metrics_need_no_address_and_no_token(host, jobs):
    world, pair = (job["address"] for job in jobs.values())
    with on(host), exporter() as (_, scrape):
        found = wait_until(lambda: (got := scrape()).by("address", "job_up").get(pair) and got)
    assert found.by("rank", "waiting_ranks", address=world) == {"0": 0, "1": 1, "2": 1}
    assert found.by("rank", "waiting_ranks", address=pair) == {"0": 0, "1": 1}
    assert found.by("rank", "calls_total", address=world) == dict.fromkeys("012", 1)
    assert list(found.by("role", "rank_info", address=world)) == ["torch's default group"]
