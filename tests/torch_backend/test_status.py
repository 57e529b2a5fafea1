"""`collective status` and `collective metrics` on a stuck job of torch's, with nothing typed."""

import contextlib
import os
import time

import torch
import torch.distributed as dist

from tests.commands import wait_until
from tests.network import network
from tests.torch_backend.ranks import PATIENCE, context, join
from tests.watching import enter, exporter, functions, namespaces, on, status_on, text_on


def load_batch():
    time.sleep(PATIENCE)


def train(host, folder, rank, backend):
    """Rank 0 waits for rank 1, which waits in a sub-group for rank 2 on another host."""
    enter(host)
    os.environ["COLLECTIVE_INTERFACE"] = os.environ["GLOO_SOCKET_IFNAME"] = "wire"
    join(folder, rank, 3, backend=backend)
    everybody = None if backend == "collective" else dist.new_group(backend="collective")
    pair = dist.new_group([1, 2], backend="collective")
    if rank == 2:
        load_batch()
    if rank:
        dist.broadcast(torch.ones(2), 2, pair)
    dist.all_reduce(torch.ones(2), group=everybody)


@contextlib.contextmanager
def stuck(folder, backend, capsys, methods):
    """Yield a host, and its jobs once their calls are of these methods."""

    def once_stuck():
        jobs = status_on(here, capsys, "--stacks")["jobs"]
        calls = [[c["method"] for r in job["ranks"] for c in r["calls"]] for job in jobs.values()]
        return calls == methods and "load_batch" in str(jobs) and jobs

    with network(2) as [here, there], contextlib.ExitStack() as stack:
        for rank, host in enumerate([here, here, there]):
            arguments = namespaces(host), folder, rank, backend
            process = context().Process(target=train, args=arguments)
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield here, wait_until(once_stuck)


def test_status_and_metrics_show_one_job_with_its_sub_group_and_the_stuck_line(tmp_path, capsys):
    with stuck(tmp_path, "collective", capsys, [["all_reduce", "broadcast"]]) as (host, jobs):
        [job] = jobs.values()
        calls = [call for rank in job["ranks"] for call in rank["calls"]]
        assert [(c["group"], c["waits_for"]) for c in calls] == [(None, [1, 2]), ([1, 2], [2])]
        assert calls[0]["at"].startswith("test_status.py:")
        assert functions(job["ranks"][2])[0][-2:] == ["train", "load_batch"]
        with on(host), exporter() as (_, scrape):
            found = wait_until(lambda: (got := scrape()).by("rank", "calls_total") and got)
    assert found.by("rank", "waiting_ranks") == {"0": 0, "1": 1, "2": 2}
    assert list(found.by("role", "rank_info")) == ["torch's default group"]


def test_beside_gloo_status_leads_from_one_groups_job_to_the_next(tmp_path, capsys):
    with stuck(tmp_path, "gloo", capsys, [["all_reduce"], ["broadcast"]]) as (host, jobs):
        (_, world), (key, pair) = jobs.items()
        assert world["ranks"][0]["calls"][0]["waits_for"] == [1, 2]
        assert [rank["calls_in"] for rank in world["ranks"]] == [[], [key], []]
        for late in world["ranks"][2], pair["ranks"][1]:
            assert functions(late)[0][-2:] == ["train", "load_batch"]
        assert [node["role"] for node in pair["members"]] == [
            f"torch's rank {rank}, in a sub-group" for rank in (1, 2)
        ]
        assert f"1 cpu its process waits in job {key}" in text_on(host, capsys)
        with on(host), exporter() as (_, scrape):
            address = pair["address"]
            found = wait_until(
                lambda: (got := scrape()).by("address", "job_up").get(address) and got
            )
    assert found.by("rank", "waiting_ranks", address=address) == {"0": 0, "1": 1}
    assert found.by("rank", "calls_total", address=world["address"]) == dict.fromkeys("012", 1)
