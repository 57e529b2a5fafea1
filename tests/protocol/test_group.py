"""What each node derives about a group, without asking the others."""

import pytest

from collective import Config
from collective.cluster.formation import Formation
from collective.cluster.orchestrator.messages import Member
from collective.protocol.group import Group, fingerprint
from collective.transport.executor import epochs_ahead


def formed(node=0, *, epoch=3, key="run", compiled=True, **options):
    members = (
        Member(10, "a", "a", 1, ("cpu", "cpu"), True),
        Member(11, "b", "b", 2, ("cuda:0",), compiled),
        Member(12, "a", "a", 3, ("cpu",), True),
    )
    return Group.world(Formation(epoch, members, node, {}, key, None), Config(**options))


def test_the_world_numbers_its_ranks_by_node_and_then_by_device():
    group = formed(1)
    assert (group.ranks, group.devices) == ((0, 1, 2, 3), ("cpu", "cpu", "cuda:0", "cpu"))
    assert (group.node_of, group.setting.topology.host_of) == ((0, 0, 1, 2), (0, 0, 1, 0))
    assert (group.nodes, group.peers, group.local) == ((0, 1, 2), (0, 2), (2,))
    assert group.ranks_on(0, 2) == (0, 1, 3)
    assert group.is_world and group.setting.gpus


def test_all_nodes_derive_the_same_ids_and_settings():
    worlds = [formed(node) for node in range(3)]
    for groups in worlds, [group.subgroup(2, "row", [3, 2, 0]) for group in worlds]:
        assert len({(group.id, group.setting) for group in groups}) == 1


def test_ids_differ_with_the_run_the_epoch_the_parent_the_call_and_the_color():
    group = formed()
    subgroups = [group.subgroup(*split, [0]) for split in [(2, 1), (4, 1), (2, 2), (2, "1")]]
    groups = [group, formed(key="other"), formed(epoch=4), *subgroups]
    groups.append(subgroups[0].subgroup(2, 1, [0]))
    assert len({each.id for each in groups}) == len(groups)


@pytest.mark.parametrize("epoch", [0, 255, 256, 1000])
def test_a_groups_id_tells_the_executor_its_epoch(epoch):
    group = formed(epoch=epoch)
    for each in group, group.subgroup(2, 0, [0]):
        assert 0 <= each.id < 1 << 63 and epochs_ahead(each.id, epoch) == 0


def test_a_sub_group_of_a_sub_group_keeps_world_ranks_and_node_ranks():
    group = formed().subgroup(2, 0, [3, 2, 1]).subgroup(2, 0, [0, 2])
    assert (group.ranks, group.node_of, group.local, group.peers) == ((3, 1), (2, 0), (1,), (2,))
    assert not group.is_world and not group.setting.gpus


def test_plans_count_on_shared_memory_only_if_every_node_may_use_it():
    groups = formed(), formed(transport="tcp"), formed(compiled=False)
    assert [group.setting.shared_memory for group in groups] == [True, False, False]


@pytest.mark.parametrize(
    ("round_trips", "longest"),
    [
        ([("a", 0.0), ("b", 0.125)], 0.125),
        ([("a", 0.0), ("b", 0.125), ("c", 0.5), ("d", 0.25)], 0.75),
        # A host counts once, with the least that any of its nodes has measured.
        ([("a", 0.0), ("b", 0.125), ("b", 0.5), ("b", 0.25)], 0.125),
        ([("a", 0.25), ("a", 0.5)], 0.25),
    ],
)
def test_the_round_trip_is_that_of_the_two_farthest_hosts_by_way_of_the_orchestrator(
    round_trips, longest
):
    members = tuple(
        Member(id, host, host, id, ("cpu",), True, seconds)
        for id, (host, seconds) in enumerate(round_trips)
    )
    for node in range(len(members)):
        world = Group.world(Formation(0, members, node, {}, "run", None), Config())
        groups = world, world.subgroup(2, 0, [0, 1])
        assert [group.setting.round_trip for group in groups] == [longest, longest]


def test_fingerprints_leave_the_odd_ids_free_and_keep_their_parts_apart():
    prints = {fingerprint("call", n) for n in range(100)}
    prints |= {fingerprint("ab", "c"), fingerprint("a", "bc"), fingerprint("\ud800")}
    assert len(prints) == 103 and all(0 <= each < 1 << 63 and each % 2 == 0 for each in prints)
