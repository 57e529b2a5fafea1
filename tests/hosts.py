"""Jobs whose nodes are on hosts of their own, in network namespaces."""

import contextlib

from tests.network import network
from tests.processes import Job, everywhere, orchestrator

ADDRESS = "10.9.0.1:29400"
RANKS = "answer = client.all_gather(client.rank, ragged=True).wait()"
BARRIER = "client.barrier().wait(); answer = client.rank"
GO_ON = f"client = client.reform().wait(); {RANKS}"


@contextlib.contextmanager
def job_on_hosts(count, *, served, each=1, transport="auto", prelude="", **options):
    """So many hosts, with `each` nodes on each. Yields the hosts and the nodes.

    The orchestrator is on host1, alone if it is `served`, and that host is then left out.
    """
    options = {"address": ADDRESS, "token": "t", "peer_timeout": 1} | options
    with network(count + served) as hosts, Job(transport, **options) as job:
        if served:
            job.enter_context(orchestrator(ADDRESS, hosts.pop(0).prefix, token="t"))
        job.options["num_nodes"] = total = count * each
        nodes = [job.on(hosts[rank // each], prelude, node_rank=rank) for rank in range(total)]
        assert everywhere(nodes, BARRIER) == list(range(total))
        yield hosts, nodes
