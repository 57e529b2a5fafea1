"""Outages of a host's network, and pauses that all of a job's processes share."""

import time

import pytest

from tests.hosts import BARRIER, GO_ON, RANKS, job_on_hosts
from tests.processes import Job, blamed, everywhere

slow = pytest.mark.slow
# Linux before 6.15 cannot be told to cap TCP's back-off.
OLD_KERNEL = "import collective.transport.sockets as s; s._TCP_RTO_MAX_MS = 9999\n"
SUM = "answer = set(client.all_reduce(np.full(300_000, client.rank + 1)).wait().tolist())"
STORE = "answer = client.store.add(str(client.rank), 1).wait()"


def connect(host, is_on, where):
    """A fault beyond the switch is silent. The host can see one of its cable or its interface."""
    if where == "switch":
        host.move("main" if is_on else "island")
    elif where == "cable":
        host.plug("up" if is_on else "down")
    else:
        host.run(f"ip link set wire {'up' if is_on else 'down'}")


def during_an_outage(host, seconds, nodes, code, where="switch"):
    end = time.monotonic() + seconds
    connect(host, False, where)
    for node in nodes:
        node.tell(code)
    time.sleep(max(0, end - time.monotonic()))
    connect(host, True, where)
    return [node.answer() for node in nodes]


@pytest.mark.parametrize(
    ("timeout", "served", "cut", "transport", "prelude"),
    [
        (4.2, False, 2, "tcp", OLD_KERNEL),
        pytest.param(4.2, False, 0, "python", OLD_KERNEL, marks=slow),
        pytest.param(4.2, True, 1, "tcp", "", marks=slow),
        pytest.param(30, False, 2, "tcp", "", marks=slow),
        pytest.param(33, True, 2, "tcp", OLD_KERNEL, marks=slow),
    ],
    ids=["old kernel", "of node 0", "served", "long", "long, old kernel"],
)
def test_an_outage_under_four_fifths_of_the_timeout_breaks_nothing(
    timeout, served, cut, transport, prelude
):
    """On an old kernel it ends just after a retransmission, so the next is as long away again."""
    options = {"served": served, "transport": transport, "peer_timeout": timeout, "timeout": 100}
    with job_on_hosts(3, prelude=prelude, **options) as (hosts, nodes):
        assert during_an_outage(hosts[cut], 0.79 * timeout, nodes, SUM) == [{6}] * 3
        assert everywhere(nodes, STORE) == [1] * 3
        assert everywhere(nodes, GO_ON) == [[0, 1, 2]] * 3


@pytest.mark.parametrize("prelude", [OLD_KERNEL, pytest.param("", marks=slow)], ids=["old", "new"])
def test_a_reform_rides_out_an_outage(prelude):
    with job_on_hosts(3, served=False, prelude=prelude, peer_timeout=2.2) as (hosts, nodes):
        assert during_an_outage(hosts[1], 1.7, nodes, GO_ON) == [[0, 1, 2]] * 3
        assert everywhere(nodes, SUM) == [{6}] * 3


@slow
@pytest.mark.parametrize("where", ["cable", "interface"])
@pytest.mark.parametrize("prelude", [OLD_KERNEL, ""], ids=["old", "new"])
def test_a_link_that_is_down_for_a_while_breaks_nothing(where, prelude):
    with job_on_hosts(3, served=False, prelude=prelude, peer_timeout=10) as (hosts, nodes):
        assert during_an_outage(hosts[1], 7.9, nodes, f"{STORE}; {SUM}", where) == [{6}] * 3
        assert everywhere(nodes, GO_ON) == [[0, 1, 2]] * 3


@pytest.mark.parametrize("where", ["cable", pytest.param("interface", marks=slow)])
def test_of_only_two_hosts_the_one_whose_link_is_down_is_named_on_both(where):
    with job_on_hosts(2, served=False) as (hosts, nodes):
        connect(hosts[1], False, where)
        assert blamed(everywhere(nodes, RANKS), text="on host2") == [(1,)] * 2


@slow
def test_a_dial_on_demand_rides_out_an_outage():
    exchange = "client.send(client.rank, (client.rank + 3) % 6); answer = client.recv().wait()"
    with job_on_hosts(6, served=False, prelude=OLD_KERNEL, peer_timeout=4.2) as (hosts, nodes):
        assert during_an_outage(hosts[4], 3.3, nodes, exchange) == [3, 4, 5, 0, 1, 2]
        assert everywhere(nodes, BARRIER) == list(range(6))


@pytest.mark.parametrize(
    ("count", "each", "served", "cut"),
    [
        (3, 1, False, 2),
        (3, 2, False, 1),
        pytest.param(3, 1, False, 0, marks=slow),
        pytest.param(2, 1, True, 0, marks=slow),
        pytest.param(7, 1, True, 3, marks=slow),
    ],
)
def test_after_a_longer_outage_every_rank_names_the_host_that_was_cut_off(count, each, served, cut):
    with job_on_hosts(count, each=each, served=served) as (hosts, nodes):
        hosts[cut].move("island")
        errors = everywhere(nodes, RANKS)
        ranks = tuple(range(cut * each, (cut + 1) * each))
        # A node names those of the host's nodes that it has a connection to.
        for named in blamed(errors, text=f"on host{cut + 1 + served}"):
            assert named and set(named) <= set(ranks)
        assert "was cut off" in str(errors[ranks[0]])


@pytest.mark.parametrize(
    "share", [1.3, *(pytest.param(share, marks=slow) for share in (0.9, 1, 1.1, 1.2, 1.5, 2))]
)
@pytest.mark.parametrize("served", [False, pytest.param(True, marks=slow)])
def test_a_host_that_comes_back_about_the_timeout_gets_no_healthy_one_blamed(share, served):
    with job_on_hosts(3, served=served, peer_timeout=1.5) as (hosts, nodes):
        answers = during_an_outage(hosts[1], 1.5 * share, nodes, f"{SUM}; {SUM}")
        assert set(blamed([answer for answer in answers if answer != {6}])) <= {(1,)}
        first, middle, last = everywhere(nodes, GO_ON)
        assert first == last == [0, 1] or first == middle == last == [0, 1, 2]


@pytest.mark.parametrize(
    "transport", ["shm", *(pytest.param(t, marks=slow) for t in ("tcp", "python"))]
)
def test_a_job_that_is_suspended_as_a_whole_goes_on(transport):
    with Job(transport, num_nodes=3, peer_timeout=1.5, timeout=2.5) as job:
        nodes = [job.away(node_rank=rank) for rank in range(3)]
        assert everywhere(nodes, BARRIER) == [0, 1, 2]
        for node in nodes[:2]:
            node.do("pending = client.all_reduce(client.rank)")
        for node in nodes:
            node.stop()
        time.sleep(2.5)
        for node in nodes:
            time.sleep(0.5)
            node.wake()
        nodes[2].do("pending = client.all_reduce(client.rank)")
        assert everywhere(nodes, "answer = pending.wait()") == [3] * 3
        assert everywhere(nodes, GO_ON) == [[0, 1, 2]] * 3
