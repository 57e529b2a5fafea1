"""When a peer counts as silent."""

import pytest

from collective.protocol.deadlines import TICK_SECONDS
from collective.protocol.silence import Silence


def test_a_peer_is_silent_only_past_the_timeout_and_after_a_second_look():
    silence, last_heard = Silence(10, 3), {1: 0, 2: 9}
    found = [silence.review(now, last_heard) for now in (9, 10, 10.5, 10.6, 11)]
    assert found == [[], [], [], [], [1]]


def test_a_process_that_was_itself_stopped_blames_nobody_whom_it_then_hears():
    silence = Silence(10, 2)
    assert silence.review(100, {1: 0}) == silence.review(101, {1: 100}) == []
    assert silence.review(200, {1: 100}) == []


def test_peers_that_were_cut_off_together_are_named_together():
    silence = Silence(20, 320)
    last_heard = {3: 0, 1: silence.heartbeat, 2: 20}
    silence.review(21, last_heard)
    assert silence.review(22, last_heard) == [1, 3]


def test_the_next_look_is_when_a_peer_may_time_out_and_soon_while_one_is_in_doubt():
    silence, last_heard = Silence(10, 3), {1: 2, 2: 5}
    pauses = [silence.pause(now, last_heard) for now in (5, 11, 12, 13)]
    assert pauses == [7, 1, TICK_SECONDS, TICK_SECONDS]
    assert silence.pause(5, {}) == 10


def test_a_node_without_peers_finds_no_silence():
    silence = Silence(10, 1)
    assert silence.review(100, {}) == silence.review(200, {}) == []


@pytest.mark.parametrize(
    ("timeout", "nodes", "heartbeat"), [(10, 2, 0.5), (10, 64, 2), (10, 1024, 2.5), (1, 2, 0.25)]
)
def test_heartbeats_thin_out_in_a_large_job_but_four_fit_the_timeout(timeout, nodes, heartbeat):
    assert Silence(timeout, nodes).heartbeat == heartbeat
