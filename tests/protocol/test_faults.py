"""Which groups a fault breaks, whom it is told to, and who is suspected for it."""

from collections import Counter

import pytest

from collective.protocol.fault import Cause, Fault
from collective.protocol.faults import Blame, Break, Faults, Suspect, Tell
from tests.protocol.kit import EPOCH, WORLD, Network, carried, subgroup, world


def raised(*ranks):
    return Fault(Cause.RAISED, ranks, "OSError")


def machine(layout, *subgroups, node=0):
    """A node's machine with its world, and the sub-groups of these ranks."""
    group = world(layout, node)
    faults, groups = Faults(group), [subgroup(group, ranks) for ranks in subgroups]
    assert not any(faults.add(each) for each in [group, *groups])
    return faults, *groups


def only(kind, effects):
    return [effect for effect in effects if type(effect) is kind]


def test_a_fault_is_told_to_every_peer_before_anything_is_done_about_it():
    (faults,) = machine([1, 1, 1])
    fault = raised(2)
    assert faults.declare(fault) == [
        Tell((1, 2), fault),
        Blame(EPOCH, (2,)),
        Suspect(EPOCH, 2, unreachable=False),
        Break(WORLD, fault),
    ]


def test_a_fault_breaks_just_the_groups_that_hold_one_of_its_ranks():
    faults, with_it, _ = machine([1, 1, 1], [0, 2], [0, 1])
    assert [each.group for each in only(Break, faults.declare(raised(2)))] == [WORLD, with_it.id]


def test_a_fault_of_one_group_stays_among_its_nodes_and_puts_nobody_at_fault():
    faults, group = machine([1, 1, 1], [0, 2])
    fault = Fault(Cause.LEFT_WITH_CALLS, (2,), group=group.id)
    assert faults.declare(fault) == [Tell((2,), fault), Break(group.id, fault)]
    assert not faults.history and not faults.suspects


def test_news_is_passed_on_first_to_all_but_its_teller_and_only_once():
    (faults,) = machine([1, 1, 1, 1])
    assert faults.hear(1, raised(3))[0] == Tell({2, 3}, raised(3))
    assert faults.hear(2, raised(3)) == []


def test_a_second_fault_is_blamed_but_neither_breaks_a_group_again_nor_is_passed_on():
    (faults,) = machine([1, 1, 2])
    faults.hear(1, raised(1))
    assert faults.hear(2, raised(2)) == [Blame(EPOCH, (2,))]
    assert faults.history == [raised(1), raised(2)]


def test_a_group_formed_later_is_broken_by_the_first_fault_of_one_of_its_ranks():
    (faults,) = machine([1, 1, 1, 1])
    for rank in (3, 2, 1):
        faults.hear(rank, raised(rank))
    late = subgroup(world([1, 1, 1, 1]), [0, 1, 2])
    assert faults.add(late) == [Break(late.id, raised(2))]
    assert only(Break, faults.declare(raised(0))) == []


def test_a_group_that_was_removed_is_not_broken():
    faults, group = machine([1, 1], [1, 0])
    faults.remove(group)
    assert only(Break, faults.declare(raised(1))) == [Break(WORLD, raised(1))]


@pytest.mark.parametrize("closes_first", [False, True])
def test_a_node_is_suspected_once_when_each_of_its_ranks_is_at_fault_or_closed(closes_first):
    (faults,) = machine([1, 2])
    events = [lambda: faults.hear(1, raised(1)), lambda: faults.close(2)]
    first, second = reversed(events) if closes_first else events
    assert only(Suspect, first()) == []
    assert only(Suspect, second()) == [Suspect(EPOCH, 1, unreachable=False)]
    assert faults.close(1) == [] and faults.suspects == {1}


def test_a_node_suspects_neither_itself_nor_a_node_that_merely_closed():
    (faults,) = machine([1, 1])
    assert only(Suspect, faults.declare(raised(0)) + faults.close(1)) == []


class Job:
    """Every node's machine. A node whose world breaks raises in turn, as its user's code would."""

    def __init__(self, layout, seed):
        self.layout, self.network = layout, Network(seed)
        self.machines = [machine(layout, node=node)[0] for node in range(len(layout))]
        self.causes = {}
        self.forwarded = Counter()

    def declare(self, node, fault, reach=None):
        """`reach` has the only nodes that get the message, as when its sender is dying."""
        self._apply(node, self.machines[node].declare(fault), reach)

    def _hear(self, node, teller, fault):
        effects = self.machines[node].hear(teller, fault)
        self.forwarded[node] += len(only(Tell, effects))
        self._apply(node, effects)

    def _apply(self, node, effects, reach=None):
        for effect in effects:
            match effect:
                case Tell(nodes, fault):
                    for peer in sorted(nodes if reach is None else reach):
                        self.network.add((node, peer), self._hear, peer, node, carried(fault))
                case Break(_, fault):
                    assert node not in self.causes
                    self.causes[node] = fault
                    if reach is None:
                        self.declare(node, raised(*world(self.layout, node).local))


@pytest.mark.parametrize("reach", [None, [2]], ids=["told to all", "told to one"])
@pytest.mark.parametrize("layout", [[1, 1, 1], [2, 1, 3, 1, 1]], ids=str)
def test_every_node_names_the_first_cause_and_forwards_it_once(layout, reach):
    first = Fault.raised((0,), OSError("disk full"))
    for seed in range(50):
        job = Job(layout, seed)
        job.declare(0, first, reach)
        job.network.run()
        assert job.causes == dict.fromkeys(range(len(layout)), first), seed
        assert job.forwarded == Counter(range(1, len(layout))), seed


def test_faults_that_arise_at_once_break_every_node_for_one_of_them():
    for seed in range(50):
        job = Job([1, 1, 1, 1], seed)
        lost = {node: Fault(Cause.LOST, (3 - node,)) for node in (0, 1)}
        for node, fault in lost.items():
            job.declare(node, fault)
        job.network.run()
        assert len(job.causes) == 4 and set(job.causes.values()) == set(lost.values()), seed
