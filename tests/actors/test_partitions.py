"""Cut links between hosts, which are network namespaces made here."""

import contextlib

from collective import PeerLostError
from tests.network import network
from tests.processes import Job, blamed, orchestrator

ADDRESS = "10.9.0.1:29400"
RANKS = "answer = client.all_gather(client.rank, ragged=True).wait()"
GO_ON = f"client = client.reform().wait(); {RANKS}"


@contextlib.contextmanager
def job_on_hosts(count, *, served):
    """The hosts and their nodes. The orchestrator is on the first host, alone if it is `served`."""
    with network(count + served) as hosts, Job(address=ADDRESS, token="t", peer_timeout=1) as job:
        if served:
            job.enter_context(orchestrator(ADDRESS, hosts.pop(0).prefix, token="t"))
        job.options |= {"num_nodes": count, "transport": "auto"}
        nodes = [job.away(host.prefix, node_rank=rank) for rank, host in enumerate(hosts)]
        assert everywhere(nodes, RANKS) == [list(range(count))] * count
        yield hosts, nodes


def everywhere(nodes, code):
    for node in nodes:
        node.tell(code)
    return [node.answer() for node in nodes]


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
