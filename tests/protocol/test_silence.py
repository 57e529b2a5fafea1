"""When a peer counts as lost, and whose fault that is."""

import pytest

from collective.protocol.deadlines import TICK_SECONDS
from collective.protocol.fault import Cause
from collective.protocol.silence import (
    AskWitness,
    Dead,
    DismissWitness,
    Knock,
    Reply,
    Sign,
    Silence,
    Verdict,
)


def watcher(timeout, hosts="aaa"):
    return Silence(timeout, 0, hosts)


def run(silence, start, end, signs, paused=0):
    """Review ten times a second, and return each effect with its time."""
    times = (tenth / 10 for tenth in range(round(start * 10), round(end * 10) + 1))
    at = signs if callable(signs) else lambda _: signs
    return [(now, effect) for now in times for effect in silence.review(now, paused, at(now))]


def verdicts(effects):
    return [(round(now), effect) for now, effect in effects if isinstance(effect, Verdict)]


def test_a_peer_is_knocked_at_and_is_silent_only_past_the_timeout_and_after_a_second_look():
    effects = run(watcher(9), 0, 9.4, lambda now: {1: Sign(0), 2: Sign(now)})
    assert effects == [(3, Knock(1)), (9.4, Verdict([1], Cause.SILENT))]


def test_a_process_that_was_itself_stopped_blames_nobody_whom_it_then_hears():
    silence = watcher(10, "aa")
    effects = run(silence, 100, 100, {1: Sign(0)}) + run(silence, 101, 101, {1: Sign(100)})
    assert not verdicts(effects + run(silence, 200, 200, {1: Sign(100)}))


def test_a_pause_during_a_doubt_of_one_peer_does_not_doom_the_others():
    silence, signs = watcher(10), {1: Sign(0), 2: Sign(10)}
    effects = run(silence, 10.1, 10.2, signs) + run(silence, 40, 40, signs)
    assert verdicts(effects) == [(40, Verdict([1], Cause.SILENT))]


def test_a_second_pause_does_not_confirm_the_doubt_that_the_first_has_raised():
    silence, signs = watcher(10), {1: Sign(0), 2: Sign(0)}
    effects = run(silence, 0, 0, signs) + run(silence, 20, 20, signs)
    assert not verdicts(effects + run(silence, 40, 40, signs, paused=20))


def test_a_peer_has_the_whole_timeout_apart_from_a_pause_of_this_process():
    silence = watcher(10, "aa")
    effects = run(silence, 0, 2, {1: Sign(0)}) + run(silence, 22, 30.5, {1: Sign(0)}, paused=20)
    assert verdicts(effects) == [(30, Verdict([1], Cause.SILENT))]


def test_peers_that_were_cut_off_together_are_named_together():
    silence = watcher(20, "a" * 320)
    effects = run(silence, 21, 21.4, {3: Sign(0), 1: Sign(silence.heartbeat), 2: Sign(20)})
    assert verdicts(effects) == [(21, Verdict([1, 3], Cause.SILENT))]


@pytest.mark.parametrize("heard_at", [8, 12, 15.9])
def test_once_a_knock_gets_through_a_connection_has_time_for_its_back_off(heard_at):
    silence, dark = watcher(10, "ab"), {1: Sign(0, unanswered=True)}
    effects = run(silence, 0, 7.9, dark)
    assert silence.replied(7.9, 1, Reply.HOST) == []
    effects += run(silence, 8, 40, lambda now: dark if now < heard_at else {1: Sign(now)})
    assert not verdicts(effects)


def test_a_peer_that_answers_while_its_connection_stays_silent_is_only_disconnected():
    silence, dark = watcher(10, "ab"), {1: Sign(0, unanswered=True)}
    run(silence, 0, 4, dark)
    silence.replied(4, 1, Reply.NODE)
    assert verdicts(run(silence, 4, 10.4, dark)) == [(10, Verdict([1], Cause.DISCONNECTED))]


def test_a_stopped_peer_gains_no_time_from_the_replies_of_its_kernel():
    silence = watcher(10, "ab")
    run(silence, 0, 9, {1: Sign(0)})
    silence.replied(9, 1, Reply.HOST)
    assert verdicts(run(silence, 9, 10.4, {1: Sign(0)})) == [(10, Verdict([1], Cause.SILENT))]


def test_a_peer_whose_connection_has_ended_is_dead_if_nothing_listens_for_it():
    silence = watcher(10)
    assert silence.ended(0, 1) == [Knock(1)]
    assert silence.replied(0, 1, Reply.NOBODY) == [Dead(1)]
    assert run(silence, 0, 30, {}) == []


def test_a_peer_whose_connection_has_ended_is_watched_by_knocks_until_it_stops_answering():
    silence = watcher(9)
    silence.ended(0, 1)
    for now in 0, 3, 6, 9, 12:
        assert silence.replied(now, 1, Reply.NODE) == []
        assert run(silence, now, now + 3, {}) == [(now + 3, Knock(1))]
    assert verdicts(run(silence, 15, 30, {})) == [(24, Verdict([1], Cause.SILENT))]


@pytest.mark.parametrize(
    ("hosts", "witness", "is_cut_off"),
    [
        ("abc", None, True),
        ("abc", False, True),
        ("abc", True, False),
        ("abb", None, False),
        ("abb", False, True),
        ("aab", None, False),
    ],
)
def test_a_node_that_loses_two_other_hosts_and_reaches_none_takes_its_own_for_cut_off(
    hosts, witness, is_cut_off
):
    silence, dark = watcher(10, hosts), dict.fromkeys([1, 2], Sign(0, unanswered=True))
    assert run(silence, 1, 1, dark) == [(1, AskWitness())]
    silence.witnessed(witness)
    assert verdicts(run(silence, 1, 10.4, dark))
    assert silence.is_cut_off(10.4) == is_cut_off


@pytest.mark.parametrize(("hosts", "witness"), [("abbabcd", 5), ("abcd", None), ("abbab", None)])
def test_a_node_whose_peers_are_all_on_one_host_has_a_witness_on_a_third(hosts, witness):
    dark = dict.fromkeys([1, 2], Sign(0, unanswered=True))
    assert run(watcher(10, hosts), 1, 1, dark) == [(1, AskWitness(witness))]


@pytest.mark.parametrize(("gone", "witness"), [([], 2), ([3], 4), ([2, 4], None)])
def test_a_host_from_which_a_node_has_gone_is_no_witness(gone, witness):
    dark = {1: Sign(0, unanswered=True)}
    assert Silence(10, 0, "abccd", gone=gone).review(1, 0, dark) == [AskWitness(witness)]


@pytest.mark.parametrize(("back_at", "is_heard_again"), [(7.9, False), (10.1, True)])
def test_an_outage_that_broke_nothing_is_not_blamed_for_a_death_after_it(back_at, is_heard_again):
    silence = watcher(10, "abc")
    run(silence, 1, back_at, lambda now: dict.fromkeys([1, 2], Sign(0, True)))
    if is_heard_again:
        silence.review(back_at + 0.1, 0, dict.fromkeys([1, 2], Sign(back_at)))
    assert not silence.is_cut_off(back_at + 0.2)


def test_the_witness_is_dismissed_when_the_outage_ends():
    silence = watcher(10, "abc")
    effects = run(silence, 1, 3, lambda now: {1: Sign(0, True) if now < 2 else Sign(now)})
    assert effects == [(1, AskWitness(2)), (2, DismissWitness())]


def test_a_host_that_was_cut_off_knows_so_though_the_link_returns_and_a_pause_comes_first():
    silence, dark = watcher(10, "ab"), {1: Sign(0, unanswered=True)}
    run(silence, 1, 1, dark)
    silence.witnessed(False)
    run(silence, 1, 10.2, dark)
    silence.witnessed(True)
    assert verdicts(run(silence, 30, 30, dark)) and silence.is_cut_off(30)


@pytest.mark.parametrize(("back_at", "is_cut_off"), [(8, False), (10.1, True)])
def test_in_the_back_off_a_host_counts_as_cut_off_only_after_a_long_outage(back_at, is_cut_off):
    silence, dark = watcher(10, "abc"), dict.fromkeys([1, 2], Sign(0, unanswered=True))
    run(silence, 1, back_at, dark)
    for node in dark:
        silence.replied(back_at, node, Reply.NODE)
    assert not verdicts(run(silence, back_at, 12, dark))
    assert silence.is_cut_off(12) == is_cut_off


@pytest.mark.parametrize("other", [Sign(0), Sign(9, unanswered=True)], ids=["stopped", "later"])
def test_hosts_that_fail_in_different_ways_or_at_different_times_are_at_fault_themselves(other):
    silence = watcher(10, "abc")
    assert verdicts(run(silence, 9, 10.4, {1: Sign(0, unanswered=True), 2: other}))
    assert not silence.is_cut_off(10.4)


def test_the_next_look_is_when_a_knock_may_be_due_and_soon_while_a_peer_is_in_doubt():
    silence = watcher(9)
    assert silence.next_review(5) == 3
    silence.review(5, 0, {1: Sign(4), 2: Sign(5)})
    assert [silence.next_review(now) for now in (5, 6, 7, 13)] == [2, 1, TICK_SECONDS, TICK_SECONDS]


def test_a_node_without_peers_finds_no_silence():
    assert run(watcher(10, "a"), 100, 120, {}) == []


@pytest.mark.parametrize(
    ("timeout", "nodes", "heartbeat"), [(10, 2, 0.5), (10, 64, 2), (10, 1024, 2.5), (1, 2, 0.25)]
)
def test_heartbeats_thin_out_in_a_large_job_but_four_fit_the_timeout(timeout, nodes, heartbeat):
    assert watcher(timeout, "a" * nodes).heartbeat == heartbeat
