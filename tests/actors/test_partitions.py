"""Cut links between hosts, which are network namespaces made here."""

import pytest

from collective import PeerLostError
from tests.hosts import BARRIER, GO_ON, RANKS, job_on_hosts
from tests.processes import blamed, everywhere


def test_only_the_side_with_the_orchestrator_goes_on():
    with job_on_hosts(4, served=False) as (hosts, nodes):
        for host in hosts[2:]:
            host.move("island")
        errors = everywhere(nodes, RANKS)
        assert blamed(errors, text="silent") == [(2, 3), (2, 3), (0, 1), (0, 1)]
        answers = everywhere(nodes, GO_ON)
        assert answers[:2] == [[0, 1]] * 2
        assert blamed(answers[2:], text="lost the orchestrator") == [(0,)] * 2
        for host in hosts[2:]:
            host.move("main")
        assert blamed(everywhere(nodes[2:], GO_ON))
        assert everywhere(nodes[:2], RANKS) == [[0, 1]] * 2


def test_of_two_nodes_that_reach_all_but_each_other_one_is_evicted():
    with job_on_hosts(3, served=True) as (hosts, nodes):
        for host in hosts[1:]:
            host.isolate()
        assert set(blamed(everywhere(nodes, "client.recv().wait()"))) <= {(1,), (2,)}
        answers = everywhere(nodes, GO_ON)
        (evicted,) = [answer for answer in answers if isinstance(answer, PeerLostError)]
        assert "evicted" in str(evicted)
        assert answers[0] == [0, 1] and answers.count([0, 1]) == 2


@pytest.mark.slow
def test_two_nodes_with_no_connection_find_their_link_cut_when_they_need_it():
    with job_on_hosts(6, served=True) as (hosts, nodes):
        for host in hosts[1], hosts[4]:
            host.isolate()
        assert everywhere(nodes, BARRIER) == list(range(6))
        nodes[1].do("client.send(1, 4)")
        errors = everywhere(nodes, "client.recv().wait()")
        assert blamed(errors, text="could not be reached for 1 s: 10.9.0.6:") == [(4,)] * 6
        answers = everywhere(nodes, GO_ON)
        assert "evicted" in str(answers.pop(4)) and answers == [[0, 1, 2, 3, 4]] * 5


@pytest.mark.slow
def test_a_cut_breaks_a_pair_that_had_no_connection_at_both_ends_and_no_other_pair():
    with job_on_hosts(6, served=False) as (hosts, nodes):
        everywhere(nodes, "pair = client.split(client.rank % 3).wait()")
        hosts[3].move("island")
        errors = everywhere([nodes[0], nodes[3]], "pair.recv().wait()")
        assert blamed(errors[:1], text="silent") == blamed(errors[1:], text="cut off") == [(1,)]
        assert everywhere(nodes[1:3] + nodes[4:], "answer = pair.all_reduce(1).wait()") == [2] * 4
        answers = everywhere(nodes, GO_ON)
        assert "lost the orchestrator" in str(answers.pop(3)) and answers == [[0, 1, 2, 3, 4]] * 5


@pytest.mark.slow
def test_of_a_split_overlay_the_larger_side_goes_on_if_both_reach_the_orchestrator():
    with job_on_hosts(9, served=True) as (hosts, nodes):
        for host in hosts[:4]:
            host.run("; ".join(f"ip route add blackhole {far.address}" for far in hosts[4:]))
        assert all(blamed(everywhere(nodes, "client.recv().wait()"), text="silent"))
        # Node 4 is late, and has lost as many neighbours as some of those that accuse it.
        late = "import time; time.sleep(2 * (client.rank == 4))"
        answers = everywhere(nodes, f"{late}; {GO_ON}")
        assert blamed(answers[:4], text="evicted") and answers[4:] == [[0, 1, 2, 3, 4]] * 5
