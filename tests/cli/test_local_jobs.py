"""`collective status` without an address, and who gets to see stacks."""

import contextlib
import os
import signal
import socket

import psutil
import pytest

from collective.cluster.local.messages import PREFIX
from collective.transport.handshake import PROTOCOL_VERSION
from tests.commands import invoke, wait_until
from tests.network import network
from tests.processes import PROMPT, Forked
from tests.watching import functions, namespaces, on, status_on, text_on

NO_JOBS = "This user has no jobs on this host."
OTHER_USER = 54321

_ENTER = """
import json, sys
from tests.watching import enter
folder, *arguments = map(json.loads, sys.argv[1:])
enter(folder)
"""

# The last rank never makes the second call.
_STUCK = """
import time, collective

def load_batch():
    secret = "a local's value"
    print(flush=True)
    time.sleep(600)

def train(client):
    client.barrier().wait()
    if client.rank == client.world_size - 1:
        load_batch()
    work = client.all_reduce(1.0)
    print(flush=True)
    work.wait()

collective.run(train, environ=False, transport="tcp", **arguments[0])
"""


@pytest.fixture(scope="module")
def hosts():
    with network(2) as hosts:
        for name, host in zip("ab", hosts, strict=True):
            host.run(f"hostname {name}")
        yield hosts


@pytest.fixture
def start(monkeypatch):
    """Starts a script on a host, for the length of the test, and allows for a loaded machine."""
    monkeypatch.setattr("collective.cluster.local.jobs.ANSWER_SECONDS", PROMPT)
    with contextlib.ExitStack() as stack:
        yield lambda host, code, *arguments: stack.enter_context(
            Forked(_ENTER + code, namespaces(host), *arguments, quiet=True)
        )


def stuck_job(start, places, **options):
    options = {"address": "127.0.0.1:29400", "num_nodes": len(places), **options}
    nodes = [start(host, _STUCK, options | {"node_rank": n}) for n, host in enumerate(places)]
    assert [node.stdout.readline() for node in nodes] == ["\n"] * len(nodes)
    return nodes


def stop(node):
    node.send_signal(signal.SIGSTOP)
    wait_until(lambda: psutil.Process(node.pid).status() == psutil.STATUS_STOPPED)


def only_job(*arguments):
    [job] = status_on(*arguments)["jobs"].values()
    return job


def sockets_on(host):
    with on(host), open("/proc/thread-self/net/unix") as table:
        return sorted({row.split()[-1][1:] for row in table if f"@{PREFIX}" in row})


def test_it_lists_this_hosts_jobs_with_no_token_typed(hosts, start, capsys):
    here, there = hosts
    assert text_on(here, capsys)[0] == NO_JOBS
    nodes = stuck_job(start, [here] * 2, token="secret")
    nodes += stuck_job(start, [here] * 3, address="127.0.0.1:29401")
    jobs = status_on(here, capsys)["jobs"]
    assert list(jobs) == ["default@127.0.0.1:29401", "default@127.0.0.1:29400"]
    assert [
        [[call["waits_for"] for call in rank["calls"]] for rank in job["ranks"]]
        for job in jobs.values()
    ] == [[[[2]], [[2]], []], [[[1]], []]]
    lines = text_on(here, capsys)
    assert "job default at 127.0.0.1:29400: running, epoch 0, 2 of 2 nodes" in lines
    assert f"node 1: pid {nodes[1].pid} on a, rank 1" in lines
    assert not any("secret" in line or "load_batch" in line for line in lines)
    assert text_on(there, capsys)[0] == NO_JOBS
    for node in nodes:
        node.kill()
        node.wait()
    assert text_on(here, capsys)[0] == NO_JOBS and sockets_on(here) == []


def test_the_variables_address_wins(hosts, start, capsys, monkeypatch):
    stuck_job(start, [hosts[0]] * 2)
    monkeypatch.setenv("COLLECTIVE_ADDRESS", "127.0.0.1:29401")
    with on(hosts[0]):
        code, _, err = invoke(capsys, "status")
    assert code == 1 and "no orchestrator answers at 127.0.0.1:29401" in err


def test_a_lone_node_opens_no_socket_and_is_not_listed(hosts, start, capsys):
    node = start(hosts[0], _STUCK, {"devices": 2})
    assert node.stdout.readline() == node.stdout.readline() == "\n"
    assert sockets_on(hosts[0]) == [] and psutil.Process(node.pid).net_connections("inet") == []
    assert text_on(hosts[0], capsys)[0] == NO_JOBS


def test_the_socket_goes_with_the_last_node_and_stays_out_of_a_forked_child(hosts, start, capsys):
    code = """
import os, time, collective
nodes = [collective.connect(address=f"127.0.0.1:{p}", job=str(p)).__enter__() for p in (2001, 2002)]
if os.fork() == 0:
    time.sleep(30)
    os._exit(0)
for node in nodes:
    print(flush=True)
    sys.stdin.readline()
    node.close().wait()
print(flush=True)
time.sleep(600)
"""
    parent = start(hosts[0], code)
    assert parent.stdout.readline() == "\n"
    [child] = psutil.Process(parent.pid).children()
    try:
        for left in ["2001", "2002"], ["2002"]:
            assert list(status_on(hosts[0], capsys)["jobs"]) == left
            assert len(sockets_on(hosts[0])) == 1
            print(file=parent.stdin, flush=True)
            assert parent.stdout.readline() == "\n"
        wait_until(lambda: sockets_on(hosts[0]) == [])
    finally:
        child.kill()


def test_a_job_that_cannot_start_says_what_it_lacks(hosts, start, capsys):
    options = {"address": "127.0.0.1:29400", "num_nodes": 3}
    start(hosts[0], _STUCK, options | {"node_rank": 1})
    wait_until(lambda: "no orchestrator answers at" in "".join(text_on(hosts[0], capsys)))
    start(hosts[0], _STUCK, options | {"node_rank": 0})
    wait_until(lambda: "node 2: has not arrived" in text_on(hosts[0], capsys))


@pytest.mark.slow
def test_with_a_stopped_orchestrator_the_other_nodes_still_tell(hosts, start, capsys, monkeypatch):
    nodes = stuck_job(start, [hosts[0]] * 3)
    stop(nodes[0])
    monkeypatch.setattr("collective.cluster.local.jobs.ANSWER_SECONDS", 3)
    status = status_on(hosts[0], capsys, "--stacks")
    assert status["silent"] == [{"pid": nodes[0].pid, "reason": "it is stopped"}]
    job = status["jobs"]["default"]
    assert job["error"] == "the orchestrator does not answer."
    stopped, waiting, late = job["ranks"]
    assert stopped["state"] == "does not answer" and "may be stopped" in stopped["no_stacks"]
    assert waiting["calls"][0]["waits_for"] == [0, 2]
    assert functions(late) == [["train", "load_batch"]]


def test_stacks_cross_hosts_for_the_user_and_for_who_holds_the_token(
    hosts, start, capsys, monkeypatch
):
    address = f"{hosts[0].address}:29400"
    stuck_job(start, hosts, address=address, token="secret")
    lines = text_on(hosts[0], capsys, "--stacks")
    assert lines[-4:] == [
        "rank 1, most recent call last:",
        "thread collective-rank-1",
        'File "<string>", line 17, in train',
        'File "<string>", line 12, in load_batch',
    ]
    assert "a local's value" not in str(status_on(hosts[0], capsys, "--stacks"))
    monkeypatch.setenv("COLLECTIVE_TOKEN", "wrong")
    with on(hosts[0]):
        code, out, err = invoke(capsys, "status", address, "--stacks")
    assert (code, out) == (1, "") and "do not share a token" in err
    monkeypatch.setenv("COLLECTIVE_TOKEN", "secret")
    waiting, late = only_job(hosts[0], capsys, address, "--stacks")["ranks"]
    assert "stacks" not in waiting and functions(late) == [["train", "load_batch"]]


def test_without_a_token_no_stack_goes_over_tcp(hosts, start, capsys, monkeypatch):
    address = f"{hosts[0].address}:29400"
    stuck_job(start, hosts, address=address, insecure=True)
    monkeypatch.setenv("COLLECTIVE_INSECURE", "1")
    for host, arguments in (hosts[0], []), (hosts[0], [address]), (hosts[1], [address]):
        job = only_job(host, capsys, "--stacks", *arguments)
        assert "the job has no token" in job["ranks"][1]["no_stacks"]
        assert "load_batch" not in str(job)
    late = only_job(hosts[1], capsys, "--stacks")["ranks"][1]
    assert functions(late) == [["train", "load_batch"]]


def test_a_node_answers_no_other_user(hosts, start):
    code = """
import os, socket, struct
from collective.cluster.local.messages import Describe
from collective.transport.codec import encode
name, user = arguments
request = encode(Describe(b""))
os.setuid(user)
with socket.socket(socket.AF_UNIX) as sock:
    sock.connect("\\0" + name)
    try:
        sock.sendall(struct.pack("!I", len(request)) + request)
        print(len(sock.recv(1)), flush=True)
    except ConnectionError:
        print(0, flush=True)
"""
    stuck_job(start, [hosts[0]] * 2)
    name = sockets_on(hosts[0])[0]
    askers = [start(hosts[0], code, name, user) for user in (os.geteuid(), OTHER_USER)]
    assert [asker.stdout.readline() for asker in askers] == ["1\n", "0\n"]


@pytest.mark.parametrize(
    ("user", "version", "asked", "reason"),
    [
        (OTHER_USER, PROTOCOL_VERSION, False, None),
        (os.geteuid(), PROTOCOL_VERSION, True, "it sent a malformed message"),
        (os.geteuid(), PROTOCOL_VERSION + 1, False, "it is of another release"),
    ],
)
def test_the_command_trusts_no_sockets_name(hosts, start, capsys, user, version, asked, reason):
    code = """
import os, socket
name, user = arguments
os.setuid(user)
listener = socket.create_server("\\0" + name, family=socket.AF_UNIX)
print(flush=True)
while True:
    sock, _ = listener.accept()
    if request := sock.recv(4):
        sock.sendall(b"\\0\\0\\0\\3bad")
    print(bool(request), flush=True)
"""
    mock = start(hosts[0], code, f"{PREFIX}-{os.geteuid()}-{version}-1-{'0' * 16}", user)
    assert mock.stdout.readline() == "\n"
    status = status_on(hosts[0], capsys)
    assert mock.stdout.readline() == f"{asked}\n" and status["jobs"] == {}
    assert [each["reason"].startswith(reason) for each in status["silent"]] == [True] * bool(reason)


def test_bad_requests_cost_only_their_connections(hosts, start, capsys):
    stuck_job(start, [hosts[0]] * 2)
    with contextlib.ExitStack() as stack, on(hosts[0]):
        for name in sockets_on(hosts[0]):
            for request in b"", b"\xff" * 4, b"\0\0\0\3bad":
                sock = stack.enter_context(socket.socket(socket.AF_UNIX))
                sock.settimeout(30)
                sock.connect(f"\0{name}")
                sock.sendall(request)
                assert not request or sock.recv(1) == b""
        job = only_job(hosts[0], capsys)
    assert [rank["state"] for rank in job["ranks"]] == ["running"] * 2
