"""A topic at the orchestrator: its numbers, its sharded versions, and who fetches from whom."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collective.cluster.orchestrator.channel_messages import Find, Holding, Stamp
from collective.cluster.orchestrator.tracker import Tracker
from collective.errors import UsageError

PUBLISHER = 0


def new_tracker():
    """A participant's host is the tens of its id."""
    return Tracker(lambda who: f"host{who // 10}")


def part(serial, number=None, *, rank=0, of=1, turn=0, digest=0, since=None, mesh=0):
    """Each rank has a lineage of its own. Without a `number`, the tracker chooses one."""
    since, turn = serial if since is None else since, turn if number is None else None
    return Holding(number or 0, rank, of, digest, Stamp(rank, serial), since, turn, mesh)


def published():
    tracker = new_tracker()
    tracker.publish(PUBLISHER, part(5, 5))
    return tracker


def source(tracker, who, base=None, avoid=()):
    found = tracker.find(who, Find("policy", Stamp(0, 5), base, 5, tuple(avoid)))
    return found and found[0]


def shard(tracker, rank, turn, number=None, **more):
    return tracker.publish(rank, part(turn, number, rank=rank, of=2, turn=turn, **more))


# Versions are numbered.


def test_a_version_is_one_more_than_any_before_even_if_that_is_gone():
    tracker = new_tracker()
    assert [tracker.publish(0, each) for each in (part(1), part(2, 7), part(3))] == [1, 7, 8]
    tracker.leave(0)
    assert tracker.newest() is None and tracker.publish(1, part(4)) == 9


@pytest.mark.parametrize("number", [0, 4, 5])
def test_a_version_that_does_not_rise_is_refused(number):
    with pytest.raises(UsageError, match=f"version {number} does not rise above version 5"):
        published().publish(1, part(6, number))


def test_the_numbers_end():
    tracker = new_tracker()
    tracker.publish(0, part(1, (1 << 63) - 1))
    with pytest.raises(UsageError):
        tracker.publish(0, part(2))


def test_a_publication_that_is_repeated_keeps_its_number():
    tracker = new_tracker()
    assert [tracker.publish(0, part(1)) for _ in range(2)] == [1, 1]


def test_the_newest_version_is_the_newest_that_somebody_holds():
    tracker = published()
    tracker.hold(10, [part(4, 4)])
    tracker.hold(20, [part(5, 5)])
    newest = []
    for who in PUBLISHER, 20, 10:
        tracker.leave(who)
        newest.append(tracker.newest() and tracker.newest().number)
    assert newest == [5, 4, None]


def test_a_version_is_wanted_from_its_offer_until_it_is_held():
    tracker = published()
    assert tracker.wanted() == ()
    tracker.offer(10, tracker.newest())
    assert tracker.wanted() == (5,)
    source(tracker, 10)
    tracker.hold(10, [part(5, 5)])
    assert tracker.wanted() == ()


def test_subscribers_are_listed_with_their_newest_version_until_they_leave():
    tracker = new_tracker()
    for who, seat, name, number in (1, 0, "a", 4), (1, 0, "a", 3), (1, 1, "b", 2), (2, 0, "c", 1):
        tracker.got(who, seat, name, number)
    assert tracker.subscribers == {"a": 4, "b": 2, "c": 1}
    tracker.leave(1)
    assert tracker.subscribers == {"c": 1}


# Sources are chosen.


def test_subscribers_that_ask_together_form_a_chain():
    tracker = published()
    assert [source(tracker, who) for who in (10, 20, 30, 40)] == [PUBLISHER, 10, 20, 30]


@settings(max_examples=30)
@given(st.permutations([1, 10, 11, 12, 20, 21, 30]))
def test_a_version_crosses_to_a_host_once(askers):
    tracker = published()
    crossings = [who // 10 for who in askers if source(tracker, who) // 10 != who // 10]
    assert sorted(crossings) == [1, 2, 3]


def test_a_source_that_knows_the_changes_is_preferred():
    tracker = published()
    tracker.hold(10, [part(5, 5, since=3)])
    assert [source(tracker, 20, Stamp(0, base)) for base in (2, 3)] == [PUBLISHER, 10]


def test_a_source_that_has_failed_is_a_last_resort():
    tracker = published()
    tracker.hold(10, [part(5, 5)])
    assert source(tracker, 11, avoid=[10]) == PUBLISHER
    assert source(tracker, 11, avoid=[10, PUBLISHER]) == 10


def test_those_behind_a_relay_that_has_left_are_no_sources():
    tracker = published()
    assert [source(tracker, who) for who in (10, 20, 30)] == [PUBLISHER, 10, 20]
    tracker.leave(10)
    assert source(tracker, 31) == PUBLISHER
    tracker.leave(PUBLISHER)
    assert source(tracker, 20) is None


_IDS = st.sampled_from([PUBLISHER, 10, 11, 20, 21, 30])
_EVENTS = st.sampled_from(["find"] * 6 + ["hold", "stop", "leave"])


@settings(max_examples=60)
@given(st.lists(st.tuples(_EVENTS, _IDS, st.lists(_IDS, max_size=3)), min_size=10, max_size=30))
def test_a_source_always_leads_to_a_holder_and_never_round_a_ring(script):
    tracker, holders, sources = published(), {PUBLISHER}, {}
    for event, who, avoid in script:
        sources.pop(who, None)
        if event == "hold":
            tracker.hold(who, [part(5, 5)])
            holders.add(who)
        elif event == "leave":
            tracker.leave(who)
            holders.discard(who)
        elif event == "stop":
            tracker.stop(who, Stamp(0, 5))
        elif who not in holders:
            chain = [who, source(tracker, who, avoid=avoid)]
            assert (chain[-1] is None) == (not holders)
            while holders and chain[-1] not in holders:
                assert chain[-1] not in chain[:-1]
                chain.append(sources[chain[-1]])
            sources[who] = chain[1]


# Versions are sharded.


def test_a_sharded_version_appears_with_its_last_part_and_goes_with_any():
    tracker = new_tracker()
    assert shard(tracker, 1, 0) == 1 and tracker.newest() is None
    assert shard(tracker, 0, 0) == 1 and tracker.newest().stamps == (Stamp(0, 0), Stamp(1, 0))
    tracker.leave(1)
    assert tracker.newest() is None


@settings(max_examples=30)
@given(st.permutations([0, 1] * 4))
def test_the_ranks_kth_publications_make_one_version_whichever_is_ahead(ranks):
    tracker, numbers = new_tracker(), {0: [], 1: []}
    for rank in ranks:
        numbers[rank].append(shard(tracker, rank, len(numbers[rank])))
        newest = tracker.newest()
        assert newest is None or {stamp.serial for stamp in newest.stamps} == {newest.number - 1}
    assert numbers[0] == numbers[1] == [1, 2, 3, 4]


def test_a_shard_of_another_value_is_refused():
    tracker = new_tracker()
    shard(tracker, 0, 0, 3)
    with pytest.raises(UsageError, match="other keys, shapes or dtypes"):
        shard(tracker, 1, 0, 3, digest=1)
    assert tracker.newest() is None


def test_a_rank_that_publishes_a_number_again_takes_back_its_parts_from_there_on():
    tracker = new_tracker()
    for turn, number in enumerate([3, 4, 3]):
        shard(tracker, 0, turn, number)
    shard(tracker, 1, 0, 3)
    shard(tracker, 1, 1, 4)
    assert (tracker.newest().number, tracker.newest().stamps[0]) == (3, Stamp(0, 2))


# The orchestrator restarts.


def test_a_new_tracker_goes_on_from_what_the_participants_hold():
    tracker = new_tracker()
    tracker.hold(10, [part(5, 5)])
    assert tracker.newest().number == 5 and source(tracker, 20) == 10
    assert tracker.publish(PUBLISHER, part(9)) == 6


def test_two_claims_to_one_number_never_make_one_version():
    tracker = new_tracker()
    tracker.hold(0, [part(1, 5, rank=0, of=2)])
    tracker.hold(10, [part(2, 5, rank=1, of=2), part(2, 5, rank=0, of=2)])
    assert tracker.newest() is None


def test_parts_of_two_turns_never_make_one_version():
    tracker = new_tracker()
    tracker.hold(10, [part(1, 3)])
    assert shard(tracker, 1, 4) == 4
    tracker.hold(0, [Holding(4, 0, 2, 0, Stamp(0, 3), since=3, turn=3)])
    assert tracker.newest().number == 3
    assert shard(tracker, 0, 4) == 4 and tracker.newest().stamps == (Stamp(0, 4), Stamp(1, 4))


def test_a_publication_whose_answer_was_lost_keeps_the_number_that_a_subscriber_has():
    tracker = new_tracker()
    tracker.hold(10, [part(5, 5)])
    assert tracker.publish(PUBLISHER, part(5, 5)) == tracker.publish(PUBLISHER, part(5)) == 5


def test_a_shard_whose_answer_was_lost_completes_its_version():
    tracker = new_tracker()
    tracker.hold(0, [part(1, 5, rank=0, of=2)])
    assert shard(tracker, 1, 1, 5) == tracker.newest().number == 5


@pytest.mark.parametrize("number", [2, None])
def test_a_survivor_s_shards_from_before_a_failure_meet_none_of_the_new_mesh(number):
    tracker = new_tracker()
    for rank in range(2):
        shard(tracker, rank, 0, mesh=10 + rank)
    tracker.leave(1)
    stale = part(1, 2, rank=0, of=2, mesh=10)
    tracker.publish(0, stale)
    newcomer = Holding(number or 0, 1, 2, 0, Stamp(9, 0), 0, None if number else 0, 21)
    assert tracker.publish(2, newcomer) == 2 and tracker.newest() is None
    # The survivor says again what it holds.
    tracker.hold(0, [stale])
    assert tracker.newest() is None
    assert tracker.publish(0, part(2, number, rank=0, of=2, turn=0, mesh=20)) == 2
    assert tracker.newest().stamps == (Stamp(0, 2), Stamp(9, 0))


def test_a_mesh_goes_on_after_a_subscriber_has_restored_half_of_its_version():
    tracker = new_tracker()
    tracker.hold(0, [part(0, 1, rank=0, of=2, mesh=10)])
    tracker.hold(5, [part(0, 1, rank=rank, of=2) for rank in range(2)])
    assert [shard(tracker, rank, 1, mesh=10 + rank) for rank in range(2)] == [2, 2]
    assert tracker.newest().number == 2
