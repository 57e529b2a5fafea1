"""Connections between healthy nodes that the network resets."""

import time

import pytest

from tests.hosts import BARRIER, GO_ON, RANKS, job_on_hosts
from tests.processes import blamed, everywhere
from tests.variant import lanes

slow = pytest.mark.slow
WAIT = "client.recv().wait()"


def is_all_of(resets, connections, transport="tcp"):
    """Once one lane is reset, its node may close the others before they are."""
    return connections <= resets <= connections * lanes(transport)


@pytest.mark.parametrize("transport", ["tcp", pytest.param("python", marks=slow)])
def test_a_reset_fails_calls_and_reform_keeps_both_nodes(transport):
    with job_on_hosts(3, served=False, transport=transport, peer_timeout=30) as (hosts, nodes):
        for one, other in (1, 2), (2, 0), (0, 1):
            between = f"dst {hosts[other].address} and not sport 29400 and not dport 29400"
            assert is_all_of(hosts[one].reset(between), 1, transport)
            assert set(blamed(everywhere(nodes, WAIT), text="reset")) <= {(one,), (other,)}
            assert everywhere(nodes, GO_ON) == [[0, 1, 2]] * 3


def test_a_node_that_is_busy_when_its_connection_is_reset_is_waited_for():
    with job_on_hosts(3, served=False) as (hosts, nodes):
        assert is_all_of(hosts[1].reset(f"dst {hosts[2].address}"), 1)
        assert blamed(everywhere(nodes, WAIT))
        assert everywhere(nodes, f"time.sleep(client.rank); {GO_ON}") == [[0, 1, 2]] * 3


def test_a_host_all_of_whose_connections_are_reset_stays():
    with job_on_hosts(3, each=2, served=False, peer_timeout=30) as (hosts, nodes):
        assert hosts[2].reset("dst 10.9.0.0/24") >= 8
        assert blamed(everywhere(nodes, WAIT))
        assert everywhere(nodes, GO_ON) == [list(range(6))] * 6


def test_a_filter_that_answers_with_resets_for_a_moment_evicts_nobody():
    """It turns the knocks away too, as the kernel of a dead process would."""
    with job_on_hosts(3, served=False, peer_timeout=4) as (hosts, nodes):
        hosts[1].filter(f"""table inet test {{ chain input {{
            type filter hook input priority 0
            ip saddr {hosts[2].address} tcp flags & rst == 0 reject with tcp reset
        }}; }}""")
        assert blamed(everywhere(nodes, WAIT))
        time.sleep(0.2)
        hosts[1].filter("flush ruleset")
        assert everywhere(nodes, f"time.sleep(client.rank * 0.7); {GO_ON}") == [[0, 1, 2]] * 3


def test_a_connection_whose_packets_alone_are_dropped_is_replaced():
    """A NAT or a stateful firewall does that to a connection which it has forgotten."""
    with job_on_hosts(3, served=False) as (hosts, nodes):
        hosts[1].filter(f"""table inet test {{
            set fresh {{ type inet_service . inet_service; flags dynamic; }}
            chain input {{
                type filter hook input priority 0
                tcp flags & syn == syn add @fresh {{ tcp sport . tcp dport }}
                ip saddr {hosts[2].address} tcp sport . tcp dport != @fresh drop
            }}
        }}""")
        assert set(blamed(everywhere(nodes, WAIT), text="it answers")) <= {(1,), (2,)}
        assert everywhere(nodes, GO_ON) == [[0, 1, 2]] * 3


@slow
def test_the_reset_of_a_connection_that_was_dialled_on_demand_evicts_nobody():
    with job_on_hosts(6, served=True, peer_timeout=30) as (hosts, nodes):
        nodes[1].do("client.send(1, 4)")
        assert nodes[4].do("answer = client.recv().wait()") == 1
        assert everywhere(nodes, BARRIER)
        assert is_all_of(hosts[1].reset(f"dst {hosts[4].address}"), 1)
        assert set(blamed(everywhere(nodes, WAIT))) <= {(1,), (4,)}
        assert everywhere(nodes, GO_ON) == [list(range(6))] * 6


def test_a_node_that_dies_after_a_reset_is_not_waited_for():
    with job_on_hosts(3, served=False) as (hosts, nodes):
        assert is_all_of(hosts[2].reset("dst 10.9.0.0/24 and not dport 29400"), 2)
        assert blamed(everywhere(nodes, RANKS))
        nodes.pop().stop()
        assert everywhere(nodes, GO_ON) == [[0, 1]] * 2


def test_a_killed_node_is_not_waited_for_though_its_kernel_resets_the_orchestrator():
    """The kernel does that if a reply is unread. Only a peer can then tell of the death."""
    patient = "import collective.cluster.orchestrator.suspicions as s; s.CLOSED_GRACE = 100\n"
    with job_on_hosts(2, each=2, served=False, prelude=patient, peer_timeout=100) as (hosts, nodes):
        hosts[1].filter("""table inet test { chain output {
            type filter hook output priority 0
            tcp dport 29400 tcp flags syn drop
        }; }""")
        assert hosts[1].reset("dport 29400") == 2
        nodes.pop().kill()
        assert blamed(everywhere(nodes, WAIT)) == [(3,)] * 3
        hosts[1].filter("flush ruleset")
        assert everywhere(nodes, "answer = client.reform(timeout=15).wait().world_size") == [3] * 3
