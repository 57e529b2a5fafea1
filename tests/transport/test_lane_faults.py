"""One of a connection's streams is slow, cannot be made, or is reset."""

import socket
import threading
import time

import numpy as np
import pytest

from collective import PeerLostError
from collective.transport.handshake import Purpose
from tests.channels.kit import Party, same, weights
from tests.jobs import cluster, each
from tests.processes import blamed, eventually, outcomes
from tests.relay import Relay
from tests.variant import EITHER_WAY, needs_core

pytestmark = [
    needs_core,
    pytest.mark.usefixtures("patient_streams"),
    pytest.mark.parametrize("options", EITHER_WAY),
]

slow = pytest.mark.slow
X = np.arange(1 << 20, dtype=np.float32)


def is_lane(link, number):
    """A further stream has its number for a rank. Among two nodes, none has the rank 2."""
    return link.up.purpose == Purpose.CONNECTION and link.up.rank == number


def test_a_slow_lane_carries_less_and_breaks_nothing(options):
    """The lane moves only once the others have stood still for a while."""
    moved = time.monotonic()

    def hold_back(link, flow, piece):
        nonlocal moved
        while is_lane(link, 2) and len(piece) > 1000 and time.monotonic() < moved + 0.002:
            time.sleep(0.002)
        moved = time.monotonic()
        return piece

    x = np.arange(1 << 22, dtype=np.float32)
    relay = Relay(hold_back, buffer=1 << 15)
    with relay, cluster([1, 1], transport="tcp", streams=3, **options) as clients:
        assert all(same(y, x) for y in each(clients, lambda c: c.broadcast(None if c.rank else x)))
        lanes = sorted(relay.lanes(), key=lambda lane: is_lane(lane, 2))
    first, second, slow = (len(lane.up) + len(lane.down) for lane in lanes)
    assert 1 << 15 < slow < (first + second) / 2


@pytest.mark.parametrize(
    "fault", ["reset", *(pytest.param(f, marks=slow) for f in ("silent", "unanswered"))]
)
def test_a_lane_that_cannot_be_made_costs_only_that_lane(options, fault, monkeypatch, caplog):
    """If it is `unanswered`, the listener holds the lane, and the dialler never learns of that."""

    def obstruct(link, flow, piece):
        if not is_lane(link, 2):
            return piece
        if fault == "reset":
            link.reset()
        # Under TLS, the listener's part of that handshake takes three records.
        is_verdict = flow is link.down and len(flow.records) > 3 * flow.encrypts
        return b"" if fault != "unanswered" or is_verdict else piece

    if fault != "reset":
        monkeypatch.setattr("collective.transport.streams._SPARE_SECONDS", 4)
    with Relay(obstruct) as relay, cluster([1, 1], transport="tcp", streams=4, **options) as ranks:
        assert all(same(y, 2 * X) for y in each(ranks, lambda client: client.all_reduce(X)))
        eventually(lambda: not any(is_lane(lane, 2) for lane in relay.lanes()))
        assert [len(lane.up) > 1 << 15 for lane in relay.lanes()] == [True] * 3
    assert "only 3 of a connection's 4 streams could be made" in caplog.messages


class Breaker:
    """Resets the first lane that `is_chosen` and has carried a stripe or two."""

    def __init__(self, is_chosen):
        self._is_chosen, self._once = is_chosen, threading.Lock()
        self.has_struck = self._once.locked

    def __call__(self, link, flow, piece):
        if len(flow) > 100_000 and self._is_chosen(link) and self._once.acquire(blocking=False):
            link.reset()
        return piece


@pytest.mark.parametrize("first", [True, False], ids=["first", "further"])
def test_a_lane_that_is_reset_in_a_transfer_fails_it_by_name_and_reform_goes_on(options, first):
    relay = Relay(Breaker(lambda link: link is relay.between_peers()[0 if first else -1]))
    with relay, cluster([1, 1], transport="tcp", streams=3, peer_timeout=600, **options) as ranks:
        errors = outcomes(ranks, lambda client: client.all_reduce(X))
        assert set(blamed(errors, PeerLostError, "reset")) <= {(0,), (1,)}
        ranks = each(ranks, lambda client: client.reform())
        assert all(same(y, 2 * X) for y in each(ranks, lambda client: client.all_reduce(X)))
        eventually(lambda: len(relay.lanes()) == 3)


@pytest.mark.parametrize("fault", ["ends", "swallows"])
def test_a_lane_that_loses_its_bytes_without_a_reset_fails_the_transfer(options, fault):
    """The other lanes go on carrying heartbeats, which must not pass for signs of life."""

    def lose(link, flow, piece):
        if not is_lane(link, 2) or len(link.up) + len(link.down) < 100_000:
            return piece
        if fault == "ends":
            for sock in link.sockets:
                sock.shutdown(socket.SHUT_WR)
        return b""

    options = {"peer_timeout": 600 if fault == "ends" else 1.5, **options}
    with Relay(lose), cluster([1, 1], transport="tcp", streams=3, **options) as clients:
        errors = outcomes(clients, lambda client: client.all_reduce(X))
    assert set(blamed(errors)) <= {(0,), (1,)}


def test_a_topic_whose_lane_is_reset_still_delivers(options):
    breaker = Breaker(lambda link: is_lane(link, 2))
    with Relay(breaker), Party(served=False, streams=3, peer_timeout=600, **options) as party:
        party.here().client.topic("t").publish(weights(0)).wait()
        assert same(party.guest().topic("t").get().wait(30).value, weights(0))
    assert breaker.has_struck()


def test_a_queue_whose_lane_is_reset_loses_and_repeats_no_item(options):
    breaker = Breaker(lambda link: is_lane(link, 2))
    with Relay(breaker), Party(served=False, streams=3, peer_timeout=600, **options) as party:
        getter, putter = party.here().client.queue("q"), party.guest().queue("q")
        for number in range(20):
            putter.put(X[:30_000] + number)
        assert all(same(getter.get().wait(30), X[:30_000] + number) for number in range(20))
    assert breaker.has_struck()
