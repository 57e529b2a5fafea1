"""The places that a holder remembers, and whom they can bring up to date."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from collective.channels.history import Changes, History
from collective.channels.numpy_changes import (
    apply_changes,
    find_changes,
    gather_changes,
    merge_changes,
)

CHUNK = 256


def places(nbytes=1, width=2):
    return Changes(width, bytes(nbytes))


def history_of(*steps):
    """The serials begin at 10, and each step goes on by one."""
    history = History(10)
    for chunks in steps:
        history = history.then(history.serial + 1, chunks)
    return history


def test_it_knows_the_serials_from_its_first_base_to_before_its_own():
    history = history_of([places()], [places()])
    assert [serial for serial in range(20) if history.knows(serial)] == [10, 11]
    assert [history.changes(serial, 0) for serial in (9, 12)] == [None, None]
    assert History(10).since == 10 and History(10).changes(10, 0) is None


def test_a_subscriber_gets_only_the_steps_that_it_lacks():
    steps = [[places(size)] for size in (1, 2, 3)]
    assert history_of(*steps).changes(11, 0) == [places(2), places(3)]


def test_a_step_over_several_serials_serves_those_in_between():
    assert History(10).then(14, [places()]).changes(12, 0) == [places()]


def test_a_chunk_goes_whole_if_any_step_since_has_it_whole_or_in_another_width():
    history = history_of([None, places(width=4), places()], [places()] * 3)
    assert [history.changes(10, chunk) for chunk in range(3)] == [None, None, [places()] * 2]
    assert [history.changes(11, chunk) for chunk in range(3)] == [[places()]] * 3


def test_a_chunk_that_has_not_changed_is_not_taken_for_a_whole_one():
    assert history_of([places(0)]).trimmed(100).changes(10, 0) == [places(0)]


def test_the_last_step_grows_while_its_part_arrives():
    history = history_of(arrived := [])
    assert history.changes(10, 0) is None
    arrived.append(places())
    assert history.changes(10, 0) == [places()]


def test_the_places_take_a_quarter_of_the_size_but_the_last_step_always_stays():
    history = history_of(*[[places(10)]] * 6)
    assert [len(history.trimmed(nbytes).steps) for nbytes in (4, 119, 120, 999)] == [1, 2, 3, 6]
    assert history.trimmed(120).since == 13


def test_at_most_64_steps_stay():
    assert history_of(*[[places()]] * 70).trimmed(1 << 20).since == 16


def test_nothing_stays_from_before_a_version_that_went_whole():
    history = history_of([places()], [None], [places()])
    assert history.trimmed(1 << 20).since == 12
    assert history.then(14, [None]).trimmed(1 << 20) == History(14)


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from([0, 0.03, 0.2, 1]), st.booleans()), min_size=1, max_size=12),
    st.integers(0, 1000),
)
def test_the_changes_bring_any_earlier_version_to_the_last(steps, seed):
    """The holder skips some versions, so a step may span several."""
    random = np.random.default_rng(seed)
    versions, history = [random.integers(0, 256, CHUNK, np.uint8)], History(0)
    for share, is_skipped in steps:
        versions.append(versions[-1] + (random.random(CHUNK) < share))
        if not is_skipped:
            spanned = range(history.serial, len(versions) - 1)
            found = [find_changes(versions[each], versions[each + 1], 2) for each in spanned]
            step = None if None in found else Changes(2, merge_changes(tuple(found), CHUNK // 2))
            history = history.then(len(versions) - 1, [step]).trimmed(CHUNK)
    last = versions[history.serial]
    for base, old in enumerate(versions):
        known = history.changes(base, 0)
        assert (known is not None) == history.knows(base)
        if known is not None:
            gaps = merge_changes(tuple(each.gaps for each in known), CHUNK // 2)
            values = np.frombuffer(gather_changes(last, gaps, 2), np.uint8)
            apply_changes(new := np.empty_like(old), old, gaps, values, 2)
            assert np.array_equal(new, last)
