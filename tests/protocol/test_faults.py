"""Which groups a fault breaks, whom it is told to, and who is suspected for it."""

import pytest

from collective.protocol.fault import Cause, Fault
from collective.protocol.faults import Blame, Break, CutOff, Faults, Suspect, Tell
from tests.protocol.kit import EPOCH, WORLD, subgroup, world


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


def test_a_node_hears_that_its_host_is_cut_off_before_it_suspects_the_others():
    fault = Fault(Cause.CUT_OFF, (0, 1))
    effects = machine([1, 1, 1], node=1)[0].hear(fault)
    assert effects[0] == CutOff(EPOCH) and only(Suspect, effects) == [Suspect(EPOCH, 2, False)]
    assert not only(CutOff, machine([1, 1, 1], node=2)[0].hear(fault))


def test_a_fault_breaks_just_the_groups_that_hold_one_of_its_ranks():
    faults, with_it, _ = machine([1, 1, 1], [0, 2], [0, 1])
    assert [each.group for each in only(Break, faults.declare(raised(2)))] == [WORLD, with_it.id]


def test_a_fault_of_one_group_stays_among_its_nodes_and_puts_nobody_at_fault():
    faults, group = machine([1, 1, 1], [0, 2])
    fault = Fault(Cause.LEFT_WITH_CALLS, (2,), group=group.id)
    assert faults.declare(fault) == [Tell((2,), fault), Break(group.id, fault)]
    assert not faults.history and not faults.suspects


def test_a_fault_that_was_heard_is_not_told_again_and_acts_only_once():
    (faults,) = machine([1, 1, 1, 1])
    assert [type(effect) for effect in faults.hear(raised(3))] == [Blame, Suspect, Break]
    assert faults.hear(raised(3)) == []


def test_a_second_fault_is_blamed_but_breaks_no_group_again():
    (faults,) = machine([1, 1, 2])
    faults.hear(raised(1))
    assert faults.hear(raised(2)) == [Blame(EPOCH, (2,))]
    assert faults.history == [raised(1), raised(2)]


def test_a_group_formed_later_is_broken_by_the_first_fault_of_one_of_its_ranks():
    (faults,) = machine([1, 1, 1, 1])
    for rank in (3, 2, 1):
        faults.hear(raised(rank))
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
    events = [lambda: faults.hear(raised(1)), lambda: faults.close(2)]
    first, second = reversed(events) if closes_first else events
    assert only(Suspect, first()) == []
    assert only(Suspect, second()) == [Suspect(EPOCH, 1, unreachable=False)]
    assert faults.close(1) == [] and faults.suspects == {1}


def test_a_node_suspects_neither_itself_nor_a_node_that_merely_closed():
    (faults,) = machine([1, 1])
    assert only(Suspect, faults.declare(raised(0)) + faults.close(1)) == []
