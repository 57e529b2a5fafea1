"""A collective, `reform` or `connect` that has waited for `warn_after` says whom it waits for."""

import logging
import subprocess
import time

import numpy as np
import pytest

from tests.jobs import cluster, each
from tests.processes import Job, eventually, script

SOON = 0.1


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def first_warning(caplog):
    eventually(lambda: warnings(caplog))
    return warnings(caplog)[0]


@pytest.mark.parametrize("repeats", [0, 3])
@pytest.mark.parametrize(
    ("layout", "without_core"), [([1, 1], ()), ([1, 1], (0, 1)), ([2], ()), ([2], (0,))]
)
def test_a_waiting_call_warns_once_of_the_absent_rank_and_goes_on(
    caplog, layout, without_core, repeats
):
    x = np.ones(4)
    with cluster(layout, without_core=without_core, warn_after=SOON) as clients:
        for _ in range(repeats):
            each(clients, lambda client: client.all_reduce(x))
        caplog.clear()
        work = clients[0].all_reduce(x)
        text = first_warning(caplog)
        assert text.startswith(f"all_reduce #{repeats + 1} at test_warn_after.py:")
        assert "on rank 0, has waited" in text and "s for rank 1.\n  rank 1: is in no call" in text
        time.sleep(3 * SOON)
        clients[1].all_reduce(x).wait(30)
        assert work.wait(30).tolist() == [2] * 4
        assert warnings(caplog) == [text]


def test_a_named_call_of_a_sub_group_says_what_the_absent_rank_waits_in(caplog):
    with cluster([1, 1, 1], warn_after=SOON) as clients:
        _, low, high = each(clients, lambda client: client.split(client.rank > 0))
        caplog.clear()
        clients[2].recv(0)
        low.barrier(name="epoch")
        text = first_warning(caplog)
        assert "barrier 'epoch' #1" in text and "of the sub-group of world ranks 1-2" in text
        assert "rank 1: waits in recv of another group at test_warn_after.py:" in text
        high.barrier(name="epoch").wait(30)


@pytest.mark.parametrize("named", [False, True])
def test_thousands_of_calls_behind_one_give_one_warning(caplog, named):
    with cluster([1, 1], warn_after=1) as (early, late):
        names = [str(n) if named else None for n in range(2000)]
        works = [early.barrier(name=name) for name in names]
        assert first_warning(caplog).count("barrier") == 4
        time.sleep(1.2)
        # On a loaded host, calls are still being made after the first warning.
        assert len(warnings(caplog)) <= 1 + int(works[-1].started - works[0].started)
        for name in names:
            late.barrier(name=name)
        works[-1].wait(30)


def test_each_waiting_node_warns_of_a_stopped_one(caplog):
    with Job(warn_after=SOON) as job:
        clients, puppet = job.start([1, 1, 1], away=2)
        puppet.stop()
        caplog.clear()
        works = [client.barrier() for client in clients]
        eventually(lambda: len(warnings(caplog)) == 2)
        assert all("rank 2: does not answer" in text for text in warnings(caplog))
        puppet.wake()
        assert puppet.do("client.barrier().wait()") is None
        assert [work.wait(30) for work in works] == [None, None]


def test_the_warning_shows_without_any_logging_set_up_and_follows_the_variable():
    code = (
        "import os, collective\n"
        "os.environ['COLLECTIVE_WARN_AFTER'] = '0.1'\n"
        "collective.connect(devices=2).clients[0].barrier().wait()"
    )
    with script(code, stderr=subprocess.PIPE) as child:
        assert "barrier #1 at <string>:3, on rank 0, has waited" in child.stderr.readline()


@pytest.mark.parametrize(
    ("layout", "why"),
    [([1, 1], "rank 1 had not called reform()"), ([2], "rank 1 had not called it")],
)
def test_a_waiting_reform_warns_once_of_the_absent_rank_and_goes_on(caplog, layout, why):
    with cluster(layout, warn_after=SOON) as (early, late):
        caplog.clear()
        work = early.reform()
        text = first_warning(caplog)
        assert text.startswith("reform at test_warn_after.py:") and "on rank 0, has waited" in text
        assert text.endswith(f" s: {why}. It goes on until its timeout of 30 s.")
        time.sleep(2 * SOON)
        assert warnings(caplog) == [text]
        assert late.reform().wait(30).epoch == work.wait(30).epoch == 1


@pytest.mark.parametrize(
    ("first", "why"), [(0, "node 1 of 2 had not arrived"), (1, "node 0 had not arrived to host it")]
)
def test_a_node_that_waits_to_start_warns_of_the_absent_one_and_goes_on(caplog, first, why):
    with Job(num_nodes=2) as job:
        early = job.here(node_rank=first, warn_after=5 * SOON)
        text = first_warning(caplog)
        assert text.startswith("connect to job 'default' has waited")
        assert job.options["address"] in text and why in text
        assert job.here(node_rank=1 - first).client.world_size == early.client.world_size == 2


def test_a_joiner_warns_that_the_job_has_not_reformed(caplog):
    with Job() as job:
        client = job.here().client
        joiner = job.here(join=True, warn_after=5 * SOON)
        assert "the job did not call reform()" in first_warning(caplog)
        assert client.reform().wait(30).world_size == joiner.client.world_size == 2
