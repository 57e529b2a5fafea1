"""The membership state machine: single decisions, then a seeded simulation of whole jobs."""

import heapq
import itertools
import random

import pytest

from collective.cluster.orchestrator.conflicts import largest_peaceful_set
from collective.cluster.orchestrator.membership import Membership
from collective.cluster.orchestrator.messages import (
    Ask,
    Cause,
    Commit,
    Dismiss,
    Ping,
    Profile,
    Propose,
    Recall,
)
from collective.cluster.orchestrator.store import Answers
from collective.errors import UsageError
from collective.transport import overlay
from collective.transport.listener import Endpoint

PATIENCE = 3.0


def profile(count, rank=None, join=False):
    return Profile("job", count, rank, join, {"transport": "auto"}, "host", "name", 1, True)


def ask(ticket=0, min_nodes=1, was_cut_off=False):
    return Ask(ticket, ("cpu",), min_nodes, PATIENCE, Endpoint("host", (), None), was_cut_off)


def running(count):
    state = Membership()
    for node in range(count):
        state.arrive(node, profile(count, node))
        state.ask(node, ask(), 0)
    state.advance(0)
    commit(state, 0)
    return state


def commit(state, now):
    """Returns the new members, and the reasons given to the evicted."""
    for node, its_ask in state.proposal.asks.items():
        state.ready(node, its_ask.ticket)
    evicted = {node: m.reason for node, m in state.advance(now) if isinstance(m, Dismiss)}
    return list(state.members), evicted


def test_a_member_that_computes_is_waited_for_without_end():
    state = running(2)
    state.ask(0, ask(), 0)
    assert state.advance(1e6) == []
    absent = state.absent(0, 1e6)
    assert (absent.nodes, str(absent)) == ((1,), "had not called reform()")


def test_a_suspect_has_a_second_to_ask_and_is_told_why_it_is_out():
    state = running(3)
    state.suspect(0, 0, 1, False, 0)
    for node in (0, 2):
        state.ask(node, ask(), 50)
    assert state.advance(50.9) == []
    state.advance(51)
    members, evicted = commit(state, 51)
    assert members == [0, 2]
    assert "node 0 (pid 1 on name) found it at fault" in evicted[1]


def test_a_suspect_that_was_only_late_stays_if_it_asks():
    state = running(2)
    state.suspect(0, 0, 1, False, 0)
    for node in (0, 1):
        state.ask(node, ask(), 0)
    state.advance(0)
    assert commit(state, 0) == ([0, 1], {})


def test_a_node_that_is_cut_off_cannot_evict_the_rest_by_asking_first():
    state = running(4)
    for node in (1, 2, 3):
        state.suspect(0, 0, node, True, 0)
        state.suspect(node, 0, 0, True, 0)
    state.ask(0, ask(), 0)
    assert state.advance(60) == []
    for node in (1, 2, 3):
        state.ask(node, ask(), 60)
    state.advance(60)
    assert commit(state, 60)[0] == [1, 2, 3]


@pytest.mark.parametrize(
    ("accusers", "min_nodes", "kept"), [([3], 1, [3]), ([3], 2, [0, 1, 2]), ([], 1, [0, 1, 2, 3])]
)
def test_a_host_that_was_cut_off_gives_way_to_those_that_lost_it_if_they_are_enough(
    accusers, min_nodes, kept
):
    state = running(4)
    for accuser, accused in itertools.product(accusers, range(3)):
        state.suspect(accuser, 0, accused, True, 0)
    for node in range(4):
        state.ask(node, ask(min_nodes=min_nodes, was_cut_off=node < 3), 1)
    state.advance(1)
    assert commit(state, 1)[0] == kept


def split(count, small):
    """A job in which every node has lost its neighbours on the other side, and that other side."""
    state = running(count)
    for node in range(count):
        for other in overlay.neighbours(node, count):
            if (node in small) != (other in small):
                state.suspect(node, 0, other, True, 0)
    return state, [node for node in range(count) if node not in small]


@pytest.mark.parametrize(
    ("count", "small"),
    [(9, range(4)), (16, range(7)), (64, range(20, 51)), (50, [*range(12), *range(30, 42)])],
)
@pytest.mark.parametrize("late", [0, 1, 64])
def test_the_larger_side_of_a_split_overlay_is_waited_for_and_proposed_whole(count, small, late):
    state, large = split(count, small)
    for now, nodes in (1, [*small, *large[late:]]), (60, large[:late]):
        assert state.proposal is None or not late
        for node in nodes:
            state.ask(node, ask(), now)
        for recall in state.advance(now):
            if isinstance(recall[1], Recall):
                state.ask(recall[0], ask(), now)
        state.advance(now + 2)
    assert commit(state, 62)[0] == large


def test_a_split_overlay_is_seen_though_a_node_left_before_it_was_reported():
    state = running(9)
    for node, other in itertools.product(range(1, 4), range(4, 9)):
        if other in overlay.neighbours(node, 9):
            state.suspect(node, 0, other, True, 0)
            state.suspect(other, 0, node, True, 0)
    state.ask(1, ask(), 1)
    state.advance(1)
    state.leave(0, 1)
    for node in 2, 3:
        state.ask(node, ask(), 2)
    state.advance(2)
    assert all(state._suspicions.accusers(state.members)[node] == 5 for node in (1, 2, 3))


def test_a_cut_link_parts_only_its_ends_while_the_overlay_holds():
    state = running(12)
    for node, other in (3, 4), (0, 6):
        state.suspect(node, 0, other, True, 0)
    for node in range(12):
        state.ask(node, ask(), 0)
    state.advance(1)
    assert set(commit(state, 1)[1]) == {4, 6}


def test_nodes_that_asked_and_then_stopped_do_not_outvote_the_one_that_lives():
    state = running(3)
    for node in (1, 2):
        state.ask(node, ask(), 0)
        state.suspect(0, 0, node, True, 5)
    state.ask(0, ask(), 5)
    assert state.advance(5) == [(1, Recall(0)), (2, Recall(0))]
    state.advance(6)
    assert commit(state, 6)[0] == [0]


def test_a_suspicion_from_an_earlier_epoch_is_ignored():
    state = running(2)
    state.suspect(0, -1, 1, True, 0)
    state.ask(0, ask(), 0)
    assert state.advance(60) == []


@pytest.mark.parametrize(
    ("closed", "accusation", "seconds"),
    [
        (False, None, 30),
        (True, None, 2),
        (False, "silent", 0),
        (True, "refused", 0),
        (False, "refused", 2),
        (False, "refused, and closed to another", 0),
        (None, "refused", 30),
        (None, "refused, and closed to another", 30),
    ],
)
def test_a_member_without_a_connection_is_waited_for_by_the_signs_of_death(
    closed, accusation, seconds
):
    state = running(3)
    if closed is not None:
        state.detach(2, 0, closed)
    if accusation == "silent":
        state.suspect(0, 0, 2, True, 0)
    elif accusation:
        state.doubt(0, 0, 2, 0)
        state.doubt(1, 0, 2, 0, closed=accusation != "refused")
    for node in (0, 1):
        state.ask(node, ask(), 0)
    if seconds:
        state.advance(seconds - 0.1)
        assert state.proposal is None
    state.advance(seconds)
    members, evicted = commit(state, seconds)
    assert (members, list(evicted)) == ([0, 1], [2])


def test_the_time_in_which_all_members_were_away_counts_against_none():
    """The job's clock runs meanwhile if a joiner is heard, which did not share their pause."""
    state = running(3)
    state.ask(2, ask(), 0)
    for node in range(3):
        state.detach(node, 0)
    state.advance(100)
    state.attach(0, 100)
    state.ask(0, ask(), 100)
    for now in 100, 102:
        state.advance(now)
        assert state.proposal is None
    state.attach(1, 102)
    state.ask(1, ask(), 102)
    state.advance(102)
    assert state.proposal is None
    state.advance(130)
    assert commit(state, 130)[0] == [0, 1]


def test_a_member_that_looked_dead_is_asked_and_cleared_by_its_answer():
    state = running(2)
    state.doubt(0, 0, 1, 0)
    state.ask(0, ask(), 0)
    assert state.advance(0) == [(1, Ping())]
    state.heard(1)
    assert state.advance(1e6) == []
    state.ask(1, ask(), 1e6)
    state.advance(1e6)
    assert commit(state, 1e6) == ([0, 1], {})


def test_a_node_that_meets_a_limit_at_start_up_is_named_to_all():
    state = Membership()
    for node in range(3):
        state.arrive(node, profile(3, node))
        state.ask(node, ask(), 0)
    state.advance(0)
    state.failed(1, 0, {1: "it is at its limit"}, True, 0)
    text = "start-up failed: node 1 (pid 1 on name) cannot connect to the other nodes: it is at its"
    told = Dismiss(Cause.CONFIG, f"{text} limit.", (1,))
    assert state.advance(0) == [(node, told) for node in range(3)]


def test_a_node_that_meets_a_limit_in_a_reform_is_dismissed_and_the_others_go_on():
    state = running(3)
    for node in range(3):
        state.ask(node, ask(), 0)
    state.advance(0)
    state.failed(1, 0, {1: "it is at its limit"}, True, 0)
    told = dict(state.advance(0))
    assert told.pop(1).reason.endswith("it is at its limit.")
    assert told == {0: Recall(0), 2: Recall(0)}
    for node in told:
        state.ask(node, ask(1), 0)
    state.advance(0)
    assert commit(state, 0) == ([0, 2], {})


def test_a_joiner_that_has_stopped_is_left_waiting_and_no_longer_counted():
    state = running(1)
    state.arrive(9, profile(1, join=True))
    state.ask(9, ask(), 0)
    state.ask(0, ask(), 0)
    assert (9, Recall(0)) in state.advance(0)
    state.advance(1)
    assert commit(state, 1) == ([0], {})
    assert (list(state.joiners), state.waiting_joiners) == ([9], 0)


@pytest.mark.parametrize("seed", range(30))
def test_the_set_without_conflicts_is_the_largest(seed):
    rng = random.Random(seed)
    nodes = list(range(8))
    conflicts = [pair for pair in itertools.combinations(nodes, 2) if rng.random() < seed / 40]
    peaceful = [
        set(subset)
        for size in range(8, 0, -1)
        for subset in itertools.combinations(nodes, size)
        if not any(a in subset and b in subset for a, b in conflicts)
    ]
    assert largest_peaceful_set(nodes, conflicts) == peaceful[0]


def test_a_large_partition_keeps_its_larger_side():
    cut = itertools.product(range(90), range(90, 200))
    assert largest_peaceful_set(range(200), cut) == set(range(90, 200))


def test_the_first_asker_fixes_the_answer_and_only_changes_are_kept():
    answers = Answers()
    first = [answers.fix(5, count, count // 1000) for count in range(3000)]
    assert [answers.fix(5, count, 77) for count in range(3000)] == first
    assert answers.fix(6, 0, 77) == 77
    assert len(answers._groups[5].changes) == 3
    for count in range(3000, 5000):
        answers.fix(5, count, count)
    with pytest.raises(UsageError, match="behind"):
        answers.fix(5, 0, 0)


class Simulation:
    """Model nodes around the real state machine. Each connection delays, and keeps its order.

    A crashed node's connection closes. A stopped node's stays open, and all it is sent is lost.
    The nodes that are `alive` run and have not been dismissed, and those with `tickets` are asking.
    """

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.count = self.rng.randint(2, 7)
        self.state = running(self.count)
        self.now, self.events, self.order = 0.0, [], itertools.count()
        self.last_delivery = {}
        self.alive = set(range(self.count))
        self.crashed, self.cuts, self.evicted = set(), set(), {}
        self.tickets = {}
        self.epochs = {node: 0 for node in self.alive}
        self.history = [list(range(self.count))]
        self.calling = set()

    def at(self, delay, action, *args):
        heapq.heappush(self.events, (self.now + delay, next(self.order), action, args))

    def carry(self, connection, action):
        when = max(self.last_delivery.get(connection, 0), self.now + self.rng.uniform(0, 0.1))
        self.last_delivery[connection] = when
        heapq.heappush(self.events, (when, next(self.order), action, ()))

    def up(self, node, action):
        if node in self.alive:
            self.carry((node, "up"), action)

    def reaches(self, a, b):
        return b in self.alive and frozenset((a, b)) not in self.cuts

    def ask(self, node):
        self.calling.discard(node)
        self.tickets[node] = ticket = next(self.order)
        self.up(node, lambda: self.state.ask(node, ask(ticket), self.now))

    def call_reform(self, node):
        if node not in self.tickets and node not in self.calling:
            self.calling.add(node)
            self.at(self.rng.choice([0, 0.1, 4]) * self.rng.random(), self.ask, node)

    def heartbeat(self):
        """A broken group makes all its nodes reform, and each suspects whom it cannot reach."""
        for node in sorted(self.alive & set(self.epochs)):
            epoch = self.epochs[node]
            group = self.history[epoch]
            if any(not self.reaches(a, b) for a in group for b in group):
                self.call_reform(node)
            for peer in group:
                if not self.reaches(node, peer):
                    said = node, epoch, peer, True
                    self.up(node, lambda said=said: self.state.suspect(*said, self.now))
        self.at(0.5, self.heartbeat)

    def fault(self):
        kind = self.rng.choice(["crash", "stop", "cut", "partition", "join", "give up"])
        nodes = sorted(self.alive)
        if len(nodes) < 2:
            return
        victim, other = self.rng.sample(nodes, 2)
        if kind == "crash":
            self.up(victim, lambda: self.state.leave(victim, self.now))
            self.crashed.add(victim)
        if kind in ("crash", "stop"):
            self.alive.remove(victim)
        elif kind == "cut":
            self.cuts.add(frozenset((victim, other)))
        elif kind == "partition":
            side = self.rng.sample(nodes, len(nodes) // 2)
            self.cuts |= {frozenset((a, b)) for a in side for b in nodes if b not in side}
        elif kind == "join":
            joiner = 100 + next(self.order)
            self.alive.add(joiner)
            self.up(joiner, lambda: self.state.arrive(joiner, profile(1, join=True)))
            self.ask(joiner)
            for node in sorted(self.alive & set(self.epochs)):
                self.call_reform(node)
        elif victim in self.tickets and victim in self.epochs:
            ticket = self.tickets[victim]
            self.up(victim, lambda: self.give_up(victim, ticket))

    def give_up(self, node, ticket):
        """The orchestrator answers a withdrawal; if no commit came first, the node asks again."""
        self.state.withdraw(node, self.now)
        self.carry((node, "down"), lambda: self.told(node, Recall(ticket)))

    def told(self, node, message, proposal=None, epoch=None):
        if node not in self.alive:
            return
        if isinstance(message, Dismiss):
            self.alive.remove(node)
            return
        if message.ticket != self.tickets.get(node):
            return
        if isinstance(message, Recall):
            self.ask(node)
        elif isinstance(message, Commit):
            self.epochs[node] = epoch
            del self.tickets[node]
        else:
            self.at(self.rng.uniform(0, 0.3), self.connect, node, message.ticket, proposal)

    def connect(self, node, ticket, proposal):
        failed = {peer: "no route" for peer in proposal.asks if not self.reaches(node, peer)}
        if not failed:
            return self.up(node, lambda: self.state.ready(node, ticket))
        delay = self.rng.choice([0, PATIENCE])
        self.at(
            delay, self.up, node, lambda: self.state.failed(node, ticket, failed, False, self.now)
        )

    def record(self, proposal):
        before, after = self.history[-1], list(proposal.asks)
        survivors = [node for node in before if node in after]
        assert self.state.epoch == len(self.history), "an epoch has exactly one successor"
        assert survivors and after[: len(survivors)] == survivors
        assert not set(after) & set(self.evicted)
        assert proposal.ready == set(after)
        self.history.append(after)

    def tick(self):
        self.at(0.1, self.tick)

    def run(self):
        for _ in range(self.rng.randint(1, 6)):
            self.at(self.rng.uniform(0, 6), self.fault)
        self.heartbeat()
        self.tick()
        while self.now < 45:
            self.now, _, action, args = heapq.heappop(self.events)
            action(*args)
            proposal = self.state.proposal
            outbox = self.state.advance(self.now)
            if any(isinstance(message, Commit) for _, message in outbox):
                self.record(proposal)
            for node, message in outbox:
                if isinstance(message, Dismiss) and message.cause is Cause.EVICTED:
                    self.evicted[node] = message.reason
                    cut_off = any(node in cut for cut in self.cuts)
                    assert node not in self.alive or cut_off, "a sound node was evicted"
                if isinstance(message, Propose | Commit | Recall | Dismiss):
                    news = node, message, self.state.proposal, self.state.epoch
                    self.carry((node, "down"), lambda news=news: self.told(*news))


def simulate(seed):
    simulation = Simulation(seed)
    simulation.run()
    group = simulation.history[-1]
    working = simulation.alive & set(simulation.epochs)
    if working:
        assert working == set(group), f"seed {seed}: exactly one group goes on"
        assert all(simulation.reaches(a, b) for a in group for b in group), f"seed {seed}"
        assert {simulation.epochs[node] for node in group} == {len(simulation.history) - 1}
    return len(simulation.history) - 1 if working else 0


@pytest.mark.parametrize("runs", [100, pytest.param(3000, marks=pytest.mark.slow)])
def test_after_simulated_faults_one_connected_group_goes_on(runs):
    assert sum(simulate(seed) for seed in range(runs)) > runs
