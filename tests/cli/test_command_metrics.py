"""`collective metrics`, with an address. tests/torch_backend/test_status.py runs it without."""

import asyncio
import gc
import socket
import sys
from unittest import mock

import numpy as np
import pytest

from collective import Config
from collective.cli.jobs import fetch
from collective.extension import Question
from tests.commands import invoke, wait_until
from tests.jobs import cluster, each, nodes
from tests.meeting import free_address
from tests.watching import Samples, exporter


@pytest.fixture
def measures():
    module = pytest.importorskip("collective.cli.measures", reason="needs the metrics extra")
    return module.Measures()


def samples(measures, address, now=0):
    status = address and asyncio.run(fetch(Config(address=address), Question(counters=True)))
    measures.update(status, now)
    return Samples(sample for family in measures.families() for sample in family.samples)


def test_it_serves_a_jobs_counters_and_outlives_the_job():
    address = free_address()
    with exporter(address, COLLECTIVE_TOKEN="secret") as (process, scrape):
        assert scrape().by(None, "up") == {None: 0}
        with cluster([2, 1], address=address, token="secret") as clients:
            each(clients, lambda client: client.all_reduce(np.ones(100)))
            clients[0].barrier()
            clients[1].barrier()
            found = wait_until(
                lambda: (got := scrape()).by("rank", "waiting_ranks").get("2") and got
            )
            stats = [client.stats for client in clients]
        assert found.by("rank", "calls_total", job_name="default") == dict.fromkeys("012", 1)
        assert found.by("rank", "bytes_total", address=address) == dict.fromkeys("012", 800)
        assert found.by("state", "nodes")["present"] == 2
        assert found.by("rank", "pending_calls")["2"] == 0
        ages = found.by("rank", "oldest_call_age_seconds")
        assert ages["0"] > 0 == ages["2"]
        for rank, own in enumerate(stats):
            caused = sum(other.waited_for.get(rank, 0) for other in stats)
            assert found.by("rank", "wait_seconds_total")[str(rank)] == own.wait_seconds
            assert found.by("rank", "caused_wait_seconds_total")[str(rank)] == pytest.approx(caused)
        wait_until(lambda: scrape().by("job_name", "job_up") == {"default": 0})
        process.terminate()
        assert process.wait(30) == 0 and "Traceback" not in process.stderr.read()


def test_counters_include_sub_groups_and_never_fall_when_ranks_are_renumbered(measures):
    address = free_address()
    with nodes([1, 1, 1], address=address) as coordinators:
        clients = [coordinator.client for coordinator in coordinators]
        pair = each(clients, lambda client: client.split(client.rank == 2))[:2]
        for _ in range(3):
            each(pair, lambda client: client.barrier())
        each(pair, lambda client: client.close())
        del pair
        gc.collect()
        each(clients, lambda client: client.barrier())
        assert samples(measures, address).by("rank", "calls_total") == {"0": 4, "1": 4, "2": 1}
        coordinators[1].close().wait(30)
        clients = each(clients[::2], lambda client: client.reform())
        each(clients, lambda client: client.barrier())
        found = samples(measures, address)
    assert found.by("rank", "calls_total") == {"0": 5, "1": 5, "2": 1}
    assert found.by("job_name", "epoch") == {"default": 1}
    assert samples(measures, None, now=599).by("job_name", "job_up") == {"default": 0}
    assert [sample.name for sample in samples(measures, None, now=601)] == ["collective_up"]


def test_a_wrong_token_or_a_port_in_use_ends_it_with_one_line(capsys, monkeypatch):
    pytest.importorskip("prometheus_client", reason="needs the metrics extra")
    monkeypatch.setattr(socket, "setdefaulttimeout", lambda _: None)
    address = free_address()
    with cluster([1, 1], address=address, token="secret"):
        code, out, err = invoke(capsys, "metrics", address, "--listen", "127.0.0.1:0")
        assert (code, out, err.count("\n")) == (1, "", 1) and "do not share a token" in err
        monkeypatch.setenv("COLLECTIVE_TOKEN", "secret")
        code, out, err = invoke(capsys, "metrics", address, "--listen", address)
    assert (code, out, err.count("\n")) == (2, "", 1) and f"cannot listen at {address}" in err


def test_without_the_extra_it_says_what_to_install(capsys):
    with mock.patch.dict(sys.modules, prometheus_client=None):
        sys.modules.pop("collective.cli.metrics", None)
        code, out, err = invoke(capsys, "metrics", free_address(), "--listen", "127.0.0.1:0")
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert "pip install 'collective-runtime[metrics]'" in err
