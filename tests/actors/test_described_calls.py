"""Calls that must be described, among enough nodes that some hear of others only at second hand."""

import numpy as np
import pytest

from collective import CollectiveTimeoutError, MismatchError, UsageError
from collective.protocol.messages import Descriptions
from tests.inside import actor, communicator, departed
from tests.jobs import cluster, each, nodes
from tests.processes import blamed, eventually, outcome

X = np.arange(8, dtype=np.float32)
LAYOUT = [1, 2, 1, 1, 1, 1]


def senders_to(client):
    """Return a set that gains each node from which the client's node gets descriptions."""
    world, senders = communicator(client), set()
    hear = world.hear

    def listen(node, message):
        if type(message) is Descriptions:
            senders.add(node)
        hear(node, message)

    world.hear = listen
    return senders


def test_ragged_shapes_and_mismatches_reach_all_by_way_of_three_neighbours():
    with cluster(LAYOUT) as clients:
        senders = senders_to(clients[0])
        for parts in each(clients, lambda c: c.all_gather({"x": X[: c.rank]}, ragged=True)):
            assert [len(part["x"]) for part in parts] == list(range(7))
        works = [client.all_reduce(X[: 4 + (client.rank == 4)]) for client in clients]
        errors = [outcome(work) for work in works]
        assert blamed(errors, MismatchError, "float32[5]") == [(4,)] * 7
        assert senders == {5, 4, 2}


def test_a_mismatch_stays_one_though_a_node_that_passes_descriptions_on_raises_it():
    for raiser in range(3):
        with nodes([1] * 7) as coordinators:
            works = [c.client.all_reduce(X[: 1 + (n == 5)]) for n, c in enumerate(coordinators)]
            with pytest.raises(MismatchError), coordinators[raiser]:
                works[raiser].wait()
            assert blamed([outcome(work) for work in works], MismatchError) == [(5,)] * 7


def test_a_node_that_closes_after_its_call_was_refused_passes_descriptions_on_first():
    with cluster([1] * 4) as clients:
        assert type(outcome(clients[1].all_reduce(X, "no op"))) is UsageError
        closing = clients[1].close()
        eventually(lambda: 1 in departed(clients[0]))
        # Node 3 hears of rank 0's call only from node 1.
        works = [client.all_reduce(X, timeout=5) for client in clients if client.rank != 1]
        assert blamed([outcome(work) for work in works], MismatchError) == [(1,)] * 3
        closing.wait(30)


def test_a_time_out_names_the_absent_rank_and_not_those_whose_descriptions_it_holds_up():
    with cluster(LAYOUT) as clients:
        works = [client.split(0, timeout=0.2) for client in clients if client.rank != 3]
        assert blamed([outcome(work) for work in works], CollectiveTimeoutError) == [(3,)] * 6


def test_a_rank_that_leaves_instead_of_passing_descriptions_on_is_named():
    with cluster(LAYOUT) as clients:
        works = [client.split(0) for client in clients if client.rank != 3]
        clients[3].close()
        assert blamed([outcome(work) for work in works], text="closed") == [(3,)] * 6


def test_segments_that_come_after_the_decision_are_dropped_later(monkeypatch):
    monkeypatch.setattr("collective.actors.communicator._STRAGGLER_SECONDS", 0.01)
    with cluster([1] * 4) as clients:
        executor, forgotten = actor(clients[3], "node")._executor, []
        forget = executor.forget
        executor.forget = lambda *key: (forgotten.append(key), forget(*key))
        # The root sends straight to node 3, which hears its description from node 1.
        each(clients, lambda client: client.broadcast(X if client.rank == 0 else None, root=0))
        eventually(lambda: len(forgotten) == 2)
        assert forgotten[0] == forgotten[1]
