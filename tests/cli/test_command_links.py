"""`collective bench links`."""

import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from collective import Client, CollectiveError
from collective.cli import links
from tests.commands import finished, invoke
from tests.hosts import job_on_hosts
from tests.meeting import free_address
from tests.processes import everywhere


def two_nodes(max_bytes):
    """Run both in this process. Returns their futures, which are done."""
    options = {"address": free_address(), "num_nodes": 2}
    with ThreadPoolExecutor(2) as pool:
        return [
            pool.submit(links.measure_links, True, max_bytes, options | {"node_rank": rank})
            for rank in range(2)
        ]


def test_on_one_host_it_says_so_and_measures_between_two_nodes():
    code, out, _ = finished("bench", "links", "--max-bytes", "1K", COLLECTIVE_DEVICES="2")
    assert code == 0 and "hosts: 1  nodes: 2" in out and "The job has one host" in out
    row = r"^  \S+ \(node (\d)\) +\S+ \(node (\d)\)(?: +[\d.]+){3} +1024$"
    assert re.findall(row, out, re.MULTILINE) == [("0", "1"), ("1", "0")]


def test_a_lone_node_has_no_link(capsys, monkeypatch):
    monkeypatch.setenv("COLLECTIVE_ADDRESS", free_address())
    monkeypatch.setenv("COLLECTIVE_NUM_NODES", "1")
    code, out, _ = invoke(capsys, "bench", "links")
    assert code == 0 and out.endswith("no link to measure.\n")


def test_one_node_of_each_host_measures_each_direction():
    code = "from collective.cli import links; answer = links._rank(client, True, 1024)"
    with job_on_hosts(3, served=False, each=2, peer_timeout=30) as (_, nodes):
        report, *others = everywhere(nodes, code)
    assert (report["hosts"], report["nodes"]) == (3, 6) and not any(others)
    found = [tuple(tuple(link[end].values()) for end in ("from", "to")) for link in report["links"]]
    ends = ("host1", 0), ("host2", 2), ("host3", 4)
    assert sorted(found) == sorted(itertools.permutations(ends, 2))
    assert all(link["round_trip_ms"] > 0 < link["bytes_per_second"] for link in report["links"])


@pytest.mark.parametrize(("rate", "least", "most"), [(1e6, 1.7e6, 2.7e6), (1e9, 1 << 23, 1 << 23)])
def test_the_size_grows_until_it_takes_long_or_meets_its_bound(
    capsys, monkeypatch, rate, least, most
):
    monkeypatch.setattr(links, "_round_trip", lambda *_: 0.125)
    monkeypatch.setattr(links, "_transfer", lambda _, __, size: 0.125 + size / rate)
    assert [node.result() for node in two_nodes(1 << 23)] == [0, 0]
    link, _ = json.loads(capsys.readouterr().out)["links"]
    assert least <= link["bytes"] <= most and link["round_trip_ms"] == 125
    # A transfer that is mostly delay says only that the link is at least so fast.
    assert link["bytes_per_second"] == pytest.approx(rate) or link["bytes"] / rate < 0.125
    assert link["bytes_per_second"] < rate * 1.001


def test_wrong_bytes_fail_both_nodes(monkeypatch):
    real = Client.send

    def send(self, x, *args, **options):
        return real(self, x[::-1].copy() if isinstance(x, np.ndarray) else x, *args, **options)

    monkeypatch.setattr(Client, "send", send)
    for node in two_nodes(1024):
        with pytest.raises(CollectiveError, match="node 1 got wrong bytes from node 0"):
            node.result()


@pytest.mark.parametrize(
    "given",
    ["--dtype float32", "--devices 2", "--min-bytes 8", "--sizes 8", "--iters 1", "--shared"],
)
def test_a_flag_of_the_sweeps_is_refused(capsys, given):
    code, _, err = invoke(capsys, "bench", "links", *given.split())
    assert code == 2 and f"links takes no {given.split()[0]}." in err
