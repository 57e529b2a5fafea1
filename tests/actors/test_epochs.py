"""reform() and joining, through the public interface."""

import gc
import weakref

import pytest

import collective
from collective import ClosedError, CollectiveTimeoutError, UsageError
from collective.actors.messages import Raised
from tests.inside import actor, communicator, departed, mailboxes
from tests.jobs import cluster, each, nodes
from tests.processes import (
    TRANSPORTS,
    Job,
    blamed,
    eventually,
    everywhere,
    orchestrator,
    outcome,
    outcomes,
)


def reformed(clients, **options):
    """The next clients, once they have shown that they work together."""
    clients = each(clients, lambda client: client.reform(**options))
    ranks = list(range(len(clients)))
    assert [client.rank for client in clients] == ranks
    assert each(clients, lambda c: c.all_gather(c.rank, ragged=True)) == [ranks] * len(ranks)
    return clients


@pytest.fixture(scope="module")
def served():
    with orchestrator() as (_, address):
        yield address


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_node_0_is_lost_and_a_joiner_takes_the_last_place(transport, served):
    with Job(transport, address=served, job=transport) as job:
        old, victim = job.start([1, 2, 1], away=0)
        victim.tell("client.split(None).wait()")
        subs = each(old, lambda client: client.split(0))
        victim.kill()
        assert blamed(outcomes(old, lambda client: client.barrier())) == [(0,)] * 3
        clients = reformed(old)
        assert blamed(outcomes(old + subs, lambda client: client.barrier()), ClosedError)
        assert blamed(outcomes(old, lambda client: client.reform()), ClosedError)
        joiner = job.here(join=True)
        eventually(lambda: each(clients, lambda client: client.joiners()) == [1] * 3)
        clients = [*each(clients, lambda client: client.reform()), joiner.client]
        assert [(c.rank, c.node_rank, c.epoch) for c in clients] == [
            (0, 0, 2), (1, 0, 2), (2, 1, 2), (3, 2, 2),
        ]  # fmt: skip
        assert each(clients, lambda client: client.all_reduce(client.rank)) == [6] * 4


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_a_node_that_wakes_after_its_eviction_is_told_so(transport):
    with Job(transport, peer_timeout=0.6) as job:
        clients, sleeper = job.start([1, 1, 1], away=1)
        sleeper.stop()
        assert blamed(outcomes(clients, lambda c: c.barrier()), text="silent") == [(1,)] * 2
        clients = reformed(clients)
        sleeper.wake()
        assert blamed([sleeper.do("client.barrier().wait()")], text="silent") == [(1,)]
        assert blamed([sleeper.do("client.reform().wait()")], text="evicted") == [(1,)]
        assert each(clients, lambda client: client.all_reduce(1)) == [2, 2]


@pytest.mark.parametrize("fault", ["kill", "stop"])
def test_a_node_that_fails_while_the_others_wait_in_reform_is_left_out(fault):
    with Job(peer_timeout=0.6) as job:
        clients, victim = job.start([1, 1, 1], away=2)
        works = [client.reform() for client in clients]
        getattr(victim, fault)()
        assert [outcome(work).world_size for work in works] == [2, 2]


def test_losing_the_orchestrator_stops_only_what_needs_it():
    with (
        orchestrator() as (server, address),
        cluster([1, 1], address=address, peer_timeout=0.6) as clients,
    ):
        server.kill()
        assert blamed(outcomes(clients, lambda c: c.store.get("k")), text="orchestrator")
        assert each(clients, lambda client: client.all_reduce(1)) == [2, 2]
        assert blamed(outcomes(clients, lambda c: c.reform()), text="orchestrator") == [()] * 2


def test_without_the_node_that_hosts_the_orchestrator_reform_says_what_to_use():
    with Job() as job:
        clients, host = job.start([1, 1], away=0)
        host.kill()
        assert blamed(outcomes(clients, lambda c: c.reform()), text="collective serve") == [(0,)]


@pytest.mark.parametrize("layout", [[3], [1, 2]])
def test_a_client_that_never_called_is_left_out_and_its_node_goes_on(layout):
    with nodes(layout) as coordinators:
        *clients, absent = [client for node in coordinators for client in node.clients]
        errors = outcomes(clients, lambda client: client.barrier(timeout=0.05))
        assert blamed(errors, CollectiveTimeoutError) == [(2,)] * 2
        clients = reformed(clients)
        assert [client for node in coordinators for client in node.clients] == clients
        assert blamed([outcome(absent.reform())], ClosedError, "left out") == [(2,)]


def test_a_node_is_not_suspected_for_a_client_that_is_already_in_reform():
    with cluster([1, 2]) as (a, b, _):
        work = b.reform()
        eventually(lambda: departed(a))
        faults = actor(a, "coordinator")._faults
        mailboxes(a).coordinator.put(Raised(a._queue.group, [2], OSError("late news")))
        assert outcome(a.reform()).world_size == outcome(work).world_size == 2
        assert faults.history and not faults.suspects


def test_reform_in_a_healthy_group_finishes_calls_in_flight_and_tells_those_who_go_on():
    with cluster([1, 1]) as (a, b):
        early, reforming = a.all_reduce(1), a.reform()
        assert blamed([outcome(a.reform())], UsageError) == [(0,)]
        assert outcome(b.all_reduce(2)) == outcome(early) == 3
        assert blamed([outcome(b.barrier())], text="called reform()") == [(0,)]
        assert outcome(b.reform()).epoch == outcome(reforming).epoch == 1


@pytest.mark.parametrize("layout", [[2], [1, 1]])
def test_reform_names_who_has_not_called_it_and_can_be_called_again(layout):
    with cluster(layout) as clients:
        assert blamed([outcome(clients[0].reform(timeout=0.1))], CollectiveTimeoutError) == [(1,)]
        errors = outcomes(clients, lambda client: client.reform(min_nodes=3, timeout=0.2))
        assert {type(error) for error in errors} == {CollectiveTimeoutError}
        reformed(clients)


def test_the_ranks_of_run_go_on_without_one_that_raised_in_a_later_epoch():
    sizes = []

    def main(client):
        client = client.reform().wait()
        if client.rank == 0:
            raise OSError("disk full")
        assert blamed([outcome(client.barrier())], text="disk full") == [(0,)]
        sizes.append(client.reform().wait().all_reduce(1).wait())

    with pytest.raises(OSError, match="disk full"):
        collective.run(main, devices=3, environ=False)
    assert sizes == [2, 2]


def test_closing_at_any_moment_of_a_reform_ends_it_and_the_others_go_on():
    for spins in range(0, 60, 4):
        with nodes([1, 1, 1]) as coordinators:
            works = [node.client.reform() for node in coordinators]
            for _ in range(spins):
                outcome(coordinators[2].client.store.check("k"))
            assert outcome(coordinators[2].close()) is None
            assert works[2].done()
            assert blamed([outcome(coordinators[2].client.barrier())], ClosedError)
            assert len(reformed([outcome(work) for work in works[:2]])) == 2


def test_an_old_client_does_not_keep_the_epochs_after_it():
    with cluster([1, 1]) as first:
        clients = reformed(first)
        second = weakref.ref(communicator(clients[0]))
        clients = reformed(clients)
        eventually(lambda: gc.collect() is None or second() is None)


NO_PROBE_ANSWERS = """
from collective.actors.peers import PeerTable
PeerTable.probe = lambda self, probe, reply: reply.set_result(False)
"""
COMMIT_COMES_AFTER_A_GOODBYE = """
import asyncio
from collective.actors.network import Network
from collective.cluster.orchestrator.client import OrchestratorClient, messages

receive, ended, held, goodbyes = OrchestratorClient.receive, Network._ended, [], []

def release():
    while held and goodbyes:
        asyncio.get_running_loop().call_later(0.05, receive, *held.pop())

def hold(self, message, attachment):
    if not isinstance(message, messages.Commit):
        return receive(self, message, attachment)
    held.append((self, message, attachment))
    release()

def note(self, peer, node):
    ended(self, peer, node)
    goodbyes.append(peer.said_bye)
    release()

OrchestratorClient.receive, Network._ended = hold, note
"""


def test_a_node_that_replaces_a_connection_is_not_taken_to_have_closed():
    """It says goodbye on the old one, and its peer may read that before the commit."""
    with Job(num_nodes=2) as job:
        both = [job.away(node_rank=rank) for rank in range(2)]
        both[0].do(NO_PROBE_ANSWERS)
        both[1].do(COMMIT_COMES_AFTER_A_GOODBYE)
        reform = "client = client.reform(timeout=15).wait(); answer = client.world_size"
        assert everywhere(both, reform) == [2, 2]
        assert both[1].do("answer = goodbyes") == [True]
        assert both[0].do("answer = client.store.add('n', 1, timeout=15).wait()") == 1
