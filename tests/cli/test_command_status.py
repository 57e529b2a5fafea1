"""`collective serve` and `collective status`."""

import json
import signal

import pytest

import collective
from tests.commands import invoke, started, wait_until
from tests.jobs import cluster, each
from tests.meeting import free_address


def job(capsys, address):
    code, out, _ = invoke(capsys, "status", address, "--json")
    assert code == 0
    return json.loads(out)["jobs"].get("default")


def waits(capsys, address):
    ranks = job(capsys, address)["ranks"]
    return [[(call["method"], call["waits_for"]) for call in rank["calls"]] for rank in ranks]


def test_it_tells_who_waits_for_whom(capsys):
    address = free_address()
    with cluster([2, 1, 1], address=address) as clients:
        each(clients, lambda client: client.barrier())
        halves = each(clients, lambda client: client.split(client.rank % 2))
        assert waits(capsys, address) == [[]] * 4
        clients[0].all_reduce(1.0)
        clients[2].all_reduce(1.0)
        clients[2].barrier(name="[red]x\x1b[2J")
        halves[1].recv(1)
        halves[1].all_gather(1)
        assert waits(capsys, address) == [
            [("all_reduce", [1, 3])],
            [("recv", [3]), ("all_gather", [3])],
            [("all_reduce", [1, 3]), ("barrier", [0, 1, 3])],
            [],
        ]
        code, out, _ = invoke(capsys, "status", address)
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert (code, lines[0]) == (0, f"job default at {address}: running, epoch 0, 3 of 3 nodes")
    assert lines[6].startswith("0 cpu all_reduce #3 test_command_status.py:")
    assert lines[6].endswith("s ranks 1, 3")
    assert "all_gather #1 among ranks 1, 3" in lines[8]
    assert lines[10].startswith(r"barrier '[red]x\x1b[2J' #1")
    assert lines[11] == "3 cpu in no call"


def test_reform_waits_for_those_who_have_not_called_it(capsys):
    address = free_address()
    with cluster([1, 1], address=address) as clients:
        clients[1].reform()
        assert waits(capsys, address) == [[], [("reform", [0])]]


def test_serve_hosts_a_job_that_status_watches_start(capsys, monkeypatch):
    with started("serve", "--address", "127.0.0.1:0", COLLECTIVE_TOKEN="secret") as server:
        address = server.stdout.readline().removeprefix("serving at ").strip()
        code, _, err = invoke(capsys, "status", address)
        assert code == 1 and "do not share a token" in err
        monkeypatch.setenv("COLLECTIVE_TOKEN", "secret")
        assert invoke(capsys, "status", address) == (0, f"No jobs at {address}.\n", "")
        assert invoke(capsys, "serve", "--address", address)[0] == 2

        first = collective.connect(address=address, num_nodes=2, node_rank=0)
        try:
            assert wait_until(lambda: job(capsys, address))["missing"] == [1]
            assert "node 1: has not arrived" in invoke(capsys, "status", address)[1]
            with collective.connect(address=address, num_nodes=2) as second, first:
                assert each([first.client, second.client], lambda c: c.all_reduce(2)) == [4, 4]
        finally:
            first.close().wait()

        variables = {"COLLECTIVE_ADDRESS": address, "COLLECTIVE_TOKEN": "secret"}
        with started("status", "--watch", "--json", **variables) as watcher:
            assert json.loads(watcher.stdout.readline()) == {"address": address, "jobs": {}}
            server.terminate()
            assert server.wait(30) == 0
            wait_until(lambda: "error" in json.loads(watcher.stdout.readline()))
            watcher.send_signal(signal.SIGINT)
            assert (watcher.wait(30), watcher.stderr.read()) == (130, "")


@pytest.mark.parametrize("flags", [[], ["--watch"]])
def test_with_nobody_at_the_address_it_says_so(capsys, flags):
    code, out, err = invoke(capsys, "status", free_address(), *flags)
    assert (code, out) == (1, "") and err.startswith("collective: no orchestrator answers at")
