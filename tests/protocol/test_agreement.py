"""How the ranks of a group come to run a collective, or all to refuse it alike."""

from collections import defaultdict

import numpy as np
import pytest

from collective.ops.all_reduce import AllReduce
from collective.ops.barrier import Barrier
from collective.ops.split import Split
from collective.protocol.agreement import Agreed, Agreement, Disagreed, VoteAgainst
from collective.protocol.messages import Descriptions
from tests.protocol.kit import WORLD, Call, Network, all_reduce, carried, make, world

X = np.ones(3, np.float32)


def kinds(effects):
    return [type(effect) for effect in effects]


def described(*calls):
    return Descriptions(WORLD, calls[0].id, {call.rank: call.describe() for call in calls})


def test_ranks_that_assume_one_signature_run_without_a_message_once_the_last_arrives():
    group = world([3, 1])
    agreement = Agreement(group)
    calls = [all_reduce(group, rank, X, started=at) for rank, at in enumerate([2, 3, 1])]
    assert agreement.arrive(calls[2]) == agreement.arrive(calls[1]) == []
    assert agreement.arrive(calls[0]) == [Agreed(calls, calls[0].request.assume(), latest=1)]
    assert agreement.undecided == []


def test_calls_with_different_ids_are_gathered_apart():
    group = world([2])
    agreement = Agreement(group)
    assert agreement.arrive(make(Barrier, group, 0, id=2)) == []
    assert agreement.arrive(make(Barrier, group, 1, id=4)) == []
    (agreed,) = agreement.arrive(make(Barrier, group, 0, id=4))
    assert [(call.rank, call.id) for call in agreed.calls] == [(0, 4), (1, 4)]


def test_local_ranks_that_differ_vote_against_and_describe_in_the_order_of_making():
    group = world([2, 1])
    agreement = Agreement(group)
    agreement.arrive(all_reduce(group, 0, X, "sum", started=2))
    vote, message = agreement.arrive(all_reduce(group, 1, X, "max", started=1))
    assert vote == VoteAgainst(2)
    assert (message.group, message.call, list(message.by_rank)) == (WORLD, 2, [1, 0])
    assert agreement.undecided == list(agreement.described) == [2]


def test_a_node_that_has_heard_a_description_does_not_assume():
    group = world([1, 1])
    agreement = Agreement(group)
    assert agreement.hear(described(all_reduce(group, 1, X))) == []
    assert (agreement.undecided, agreement.described) == ([2], {})
    effects = agreement.arrive(all_reduce(group, 0, X))
    assert kinds(effects) == [VoteAgainst, Descriptions, Agreed]


def test_the_rank_that_was_heard_last_counts_as_the_latest():
    group = world([1, 1, 1])
    agreement = Agreement(group)
    calls = [all_reduce(group, rank, X, "mean", weight=rank) for rank in range(3)]
    agreement.hear(described(calls[2]))
    agreement.arrive(calls[0])
    (agreed,) = agreement.hear(described(calls[1]))
    assert agreed.latest == 1
    assert [each.own for each in agreed.descriptions] == [0, 1, 2]


def test_a_mismatch_keeps_no_traceback_that_would_hold_the_arrays():
    group = world([1, 1])
    agreement = Agreement(group)
    agreement.describe([all_reduce(group, 0, X)])
    (disagreed,) = agreement.hear(described(all_reduce(group, 1, X, "max")))
    assert disagreed.mismatch.__traceback__ is None


def test_a_node_is_splitting_only_from_its_description_of_a_split_to_the_decision():
    group = world([1, 1])
    agreement = Agreement(group)
    agreement.arrive(all_reduce(group, 0, X, "mean", weight=1, id=4))
    assert not agreement.splitting
    agreement.arrive(make(Split, group, 0, "a", None))
    assert agreement.splitting
    agreement.hear(described(make(Split, group, 1, "a", None)))
    assert not agreement.splitting


class Job:
    """Every node's machine, with a stand-in for the executors' comparison of digests."""

    def __init__(self, layout, seed):
        self.groups = [world(layout, node) for node in range(len(layout))]
        self.machines = [Agreement(group) for group in self.groups]
        self.network = Network(seed)
        self.outcomes = defaultdict(dict)
        self.messages = 0
        self._votes = defaultdict(dict)

    def arrive(self, call):
        node = self.groups[0].node_of[call.rank]
        self._apply(node, self.machines[node].arrive(call))

    def _hear(self, node, message):
        self._apply(node, self.machines[node].hear(message))

    def _describe(self, node, calls):
        self._apply(node, self.machines[node].describe(calls))

    def _apply(self, node, effects):
        for effect in effects:
            match effect:
                case Descriptions():
                    for peer in self.groups[node].peers:
                        self.messages += 1
                        self.network.add((node, peer), self._hear, peer, carried(effect))
                case VoteAgainst(id):
                    self._vote(node, id, None)
                case Agreed(calls, descriptions=()):
                    self._vote(node, calls[0].id, effect)
                case _:
                    self._end(node, effect)

    def _vote(self, node, id, agreed):
        votes = self._votes[id]
        votes[node] = agreed
        if len(votes) < len(self.groups):
            return
        digests = {vote and (vote.calls[0].method, vote.signature) for vote in votes.values()}
        for voter, vote in votes.items():
            if vote and len(digests) == 1:
                self._end(voter, vote)
            elif vote:
                self.network.add(("executor", voter), self._describe, voter, vote.calls)

    def _end(self, node, effect):
        call = effect.calls[0]
        assert tuple(each.rank for each in effect.calls) == self.groups[node].local
        assert node not in self.outcomes[call.id]
        if isinstance(effect, Disagreed):
            error = effect.mismatch.error("the call", effect.descriptions)
            self.outcomes[call.id][node] = error.ranks, str(error)
        else:
            self.outcomes[call.id][node] = (), effect.signature


def program(group, rank):
    """A rank's calls, each with the ranks that are to be at fault and the words for that."""
    shape = all_reduce(group, rank, X[:2] if rank == 1 else X)
    op = all_reduce(group, rank, X, "max" if rank == 3 else "sum")
    other = make(Barrier, group, rank) if rank == 0 else all_reduce(group, rank, X)
    refused = Call(rank, None, AllReduce) if rank == 2 else all_reduce(group, rank, X)
    return [
        (all_reduce(group, rank, X), (), ""),
        (shape, (1,), "disagree on shape"),
        (all_reduce(group, rank, X, "mean", weight=rank), (), ""),
        (op, (3,), "disagree on op"),
        (other, (0,), "disagree on the collective"),
        (refused, (2,), "rank 2 passed invalid arguments"),
        (make(Split, group, rank, rank % 2, -rank), (), "((1, (3, 1)), (0, (2, 0)))"),
    ]


@pytest.mark.parametrize("layout", [[4], [2, 2], [1, 2, 1], [1, 1, 1, 1]], ids=str)
def test_every_node_reaches_the_same_outcome_in_any_order_of_delivery(layout):
    for seed in range(25):
        job = Job(layout, seed)
        for rank in range(4):
            for index, (call, _, _) in enumerate(program(job.groups[0], rank)):
                call.id = 2 * index
                job.network.add(rank, job.arrive, call)
        job.network.run()
        for index, (_, at_fault, words) in enumerate(program(job.groups[0], 0)):
            outcomes = list(job.outcomes[2 * index].values())
            assert outcomes == [outcomes[0]] * len(layout), seed
            assert outcomes[0][0] == at_fault and words in str(outcomes[0][1]), seed
        assert not any(machine.undecided or machine.described for machine in job.machines)
        # The first call costs no message, and each of the others one from each node to each peer.
        assert job.messages == 6 * len(layout) * (len(layout) - 1)
