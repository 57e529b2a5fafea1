"""How the ranks of a group come to run a collective, or all to refuse it alike."""

import re
from collections import Counter, defaultdict

import numpy as np
import pytest

from collective.ops.all_gather import AllGather
from collective.ops.all_reduce import AllReduce
from collective.ops.barrier import Barrier
from collective.ops.split import Split
from collective.protocol.agreement import Agreed, Agreement, Disagreed, VoteAgainst
from collective.protocol.dissemination import Forward
from collective.protocol.messages import Descriptions
from collective.transport.codec import encode
from collective.transport.executor import SELF, Ballot
from tests.protocol.kit import WORLD, Call, Network, all_reduce, carried, make, subgroup, world

X = np.ones(3, np.float32)


def kinds(effects):
    return [type(effect) for effect in effects]


def described(call, round=0):
    """The message of a node whose only rank has made the call."""
    whole = call.describe()
    side = whole._replace(own=None), {call.rank: whole.own}
    return Descriptions(WORLD, call.id, round, call.rank, (side,))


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


def test_local_ranks_that_differ_vote_against_and_describe_naming_the_latest():
    group = world([2, 1])
    agreement = Agreement(group)
    agreement.arrive(all_reduce(group, 0, X, "sum", started=2))
    vote, (node, message) = agreement.arrive(all_reduce(group, 1, X, "max", started=1))
    assert vote == VoteAgainst(2)
    assert (node, message.group, message.call, message.latest) == (1, WORLD, 2, 0)
    assert sorted(rank for _, owns in message.sides for rank in owns) == [0, 1]
    assert agreement.undecided == list(agreement.described) == [2]


def test_a_node_that_has_heard_a_description_does_not_assume():
    group = world([1, 1])
    agreement = Agreement(group)
    assert agreement.hear(described(all_reduce(group, 1, X))) == []
    assert (agreement.undecided, agreement.described) == ([2], {})
    effects = agreement.arrive(all_reduce(group, 0, X))
    assert kinds(effects) == [VoteAgainst, Forward, Agreed]


def test_the_rank_that_was_heard_last_counts_as_the_latest():
    group = world([1, 1, 1])
    agreement = Agreement(group)
    calls = [all_reduce(group, rank, X, "mean", weight=rank) for rank in range(3)]
    agreement.hear(described(calls[2]))
    agreement.arrive(calls[0])
    (agreed,) = agreement.hear(described(calls[1], round=1))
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
        self.sent, self.bytes, self.agreed = defaultdict(list), Counter(), {}
        self.sent_when_decided, self.received = {}, Counter()
        self._votes = defaultdict(dict)

    def arrive(self, call):
        node = self.groups[0].node_of[call.rank]
        self._apply(node, self.machines[node].arrive(call))

    def run(self, calls):
        for call in calls:
            self.network.add(call.rank, self.arrive, call)
        self.network.run()

    def _hear(self, node, message):
        self.received[node] += sum(len(owns) for _, owns in message.sides)
        self._apply(node, self.machines[node].hear(message))

    def _describe(self, node, calls):
        self._apply(node, self.machines[node].describe(calls))

    def _apply(self, node, effects):
        for effect in effects:
            match effect:
                case Forward(peer, message):
                    self.sent[node].append(peer)
                    self.bytes[node] += len(encode(message))
                    self.network.add((node, peer), self._hear, peer, carried(message))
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
        self.sent_when_decided[node] = len(self.sent[node])
        assert tuple(each.rank for each in effect.calls) == self.groups[node].local
        assert node not in self.outcomes[call.id]
        if isinstance(effect, Disagreed):
            error = effect.mismatch.error("the call", effect.descriptions)
            self.outcomes[call.id][node] = error.ranks, str(error)
        else:
            self.outcomes[call.id][node] = (), effect.signature
            self.agreed[node] = effect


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
        # The first call costs no message, and each of the others one from each node in each round.
        for node in range(len(layout)):
            assert len(job.sent[node]) == 6 * (len(layout) - 1).bit_length()


def weighted(job, x=X):
    group = job.groups[0]
    return [all_reduce(group, rank, x, "mean", weight=rank) for rank in group.ranks]


@pytest.mark.parametrize("nodes", [*range(1, 10), 31, 64, 65, 100])
def test_a_node_describes_only_to_those_it_votes_to_and_gets_each_description_once(nodes):
    job = Job([1 + (node % 3 == 1) for node in range(nodes)], seed=nodes)
    job.run(calls := weighted(job))
    expected = [call.describe() for call in calls]
    for node, group in enumerate(job.groups):
        slots = [SELF if other == node else other for other in range(nodes)]
        voted_to = Ballot(WORLD, group.nodes, None).recipients(slots)
        assert sorted(job.sent[node]) == sorted(voted_to)
        assert len(voted_to) == (nodes - 1).bit_length()
        assert job.agreed[node].descriptions == expected
        assert job.received[node] == len(calls) - len(group.local)
    assert not any(machine.undecided or machine.described for machine in job.machines)


def test_a_sub_group_counts_its_neighbours_among_its_own_nodes():
    group = subgroup(world([1] * 8, node=4), [7, 4, 1, 2])
    _, forward = Agreement(group).arrive(make(Split, group, 1, 0, None))
    assert forward.node == 7


def test_what_the_ranks_have_in_common_travels_once_in_each_round():
    job = Job([1] * 64, seed=0)
    job.run(calls := weighted(job, {f"layer {k}": X for k in range(50)}))
    common = len(encode(calls[0].describe()))
    assert common > 500
    assert max(job.bytes.values()) < 6 * (common + 32) + 63 * 10


def test_descriptions_that_are_equal_only_to_python_are_kept_apart():
    job, keys = Job([1] * 4, seed=0), [1, 1.0, True, 1]
    calls = [make(Split, job.groups[0], rank, 0, None) for rank in range(4)]
    for call, key in zip(calls, keys, strict=True):
        call.request.terms["key"] = key
    job.run(calls)
    for agreed in job.agreed.values():
        assert [type(each.terms[0][1]) for each in agreed.descriptions] == list(map(type, keys))


def test_among_many_every_node_names_the_same_ranks_and_how_they_differ():
    job, odd = Job([1] * 70, seed=1), {5: X[:2], 69: X[:1]}
    job.run(all_reduce(job.groups[0], rank, odd.get(rank, X)) for rank in range(70))
    assert len(job.outcomes[2]) == 70
    ((ranks, text),) = set(job.outcomes[2].values())
    assert ranks == (5, 69)
    assert re.search(r"rank 5 +float32\[2\]", text) and re.search(r"rank 69 +float32\[1\]", text)
    assert {len(peers) for peers in job.sent.values()} == {7}


@pytest.mark.parametrize("late", [0, 37, 66])
def test_nobody_decides_without_a_late_rank_and_all_then_name_it_as_the_latest(late):
    job = Job([1] * 67, seed=late)
    group = job.groups[0]
    calls = [make(AllGather, group, rank, X[: rank % 4], True, None) for rank in group.ranks]
    job.run(call for call in calls if call.rank != late)
    assert not job.outcomes
    job.run([calls[late]])
    assert [job.agreed[node].latest for node in range(67)] == [late] * 67


def test_a_node_that_has_decided_is_needed_no_more():
    for seed in range(20):
        job = Job([1] * 7, seed)
        job.run(weighted(job))
        assert job.sent_when_decided == dict.fromkeys(range(7), 3)
