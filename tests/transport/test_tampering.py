"""Somebody on the path alters the bytes of an encrypted job."""

import logging
import socket
import threading

import numpy as np
import pytest

from collective import AuthError, CollectiveError, ConfigError, PeerLostError
from collective.transport.handshake import Purpose
from tests.channels.kit import Party, same, weights
from tests.jobs import cluster, each
from tests.processes import blamed, eventually, outcomes
from tests.relay import ENCRYPTS_AT, HANDSHAKE, SEALED, Relay, flipped
from tests.variant import ENCRYPTED, TOKEN, needs_tls

pytestmark = needs_tls

NAMED = "an encrypted record failed its check"
# Each gives what is passed on in the place of two records that follow one another.
HARMS = {
    "flipped": lambda first, second: flipped(first, len(first) // 2) + second,
    "dropped": lambda first, second: second,
    "replayed": lambda first, second: first + first + second,
    "swapped": lambda first, second: second + first,
    "retyped": lambda first, second: flipped(first, 0) + second,
    "shortened": lambda first, second: first[:-1] + second,
}
MAIN_HARMS = ["flipped", "dropped", "replayed", "swapped"]
X = np.arange(1 << 18, dtype=np.float32)


class Tamperer:
    """Harms the first full record on a connection of this purpose, and the one that follows it."""

    def __init__(self, harm, purpose):
        self._harm, self._purpose, self.has_struck = HARMS[harm], purpose, False
        self._choice, self._flow, self._first = threading.Lock(), None, None

    def __call__(self, link, flow, piece):
        if flow is self._flow and not self.has_struck:
            self.has_struck = True
            return self._harm(self._first, piece)
        is_full = flow.purpose == self._purpose and len(piece) > 1 << 14
        if is_full and self._choice.acquire(blocking=False):
            self._flow, self._first = flow, piece
            return b""
        return piece


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


@pytest.mark.parametrize(
    ("harm", "streams", "executor"),
    [
        *((harm, 1, "core") for harm in HARMS),
        *((harm, 3, "core") for harm in MAIN_HARMS),
        *((harm, 1, "python") for harm in MAIN_HARMS),
    ],
)
def test_a_harmed_record_fails_its_collective_by_name(harm, streams, executor):
    without_core = (0, 1) if executor == "python" else ()
    options = {"transport": "tcp", "streams": streams, "without_core": without_core}
    relay = Relay(Tamperer(harm, Purpose.CONNECTION))
    with relay, cluster([1, 1], **options, **ENCRYPTED) as clients:
        sent, received = outcomes(clients, lambda c: c.broadcast(None if c.rank else X))
        assert blamed([received], text=NAMED) == [(0,)]
        assert isinstance(sent, PeerLostError) or same(sent, X)
        assert all(blamed(outcomes(clients, lambda client: client.barrier())))


@pytest.mark.parametrize("harm", MAIN_HARMS)
def test_a_harmed_all_reduce_gives_each_rank_the_right_sum_or_an_error(harm):
    relay = Relay(Tamperer(harm, Purpose.CONNECTION))
    with relay, cluster([1, 1, 1], transport="tcp", streams=2, **ENCRYPTED) as clients:
        results = outcomes(clients, lambda client: client.all_reduce(X))
    errors = [result for result in results if isinstance(result, CollectiveError)]
    assert all(same(result, 3 * X) for result in results if isinstance(result, np.ndarray))
    assert all(blamed(errors)) and any(NAMED in str(error) for error in errors), errors


@pytest.mark.parametrize("harm", MAIN_HARMS)
@pytest.mark.parametrize("direction", ["to", "from"])
def test_a_harmed_record_of_the_store_is_logged_and_the_value_arrives(harm, direction, caplog):
    value = bytes(range(256)) * 200
    relay = Relay(tamperer := Tamperer(harm, Purpose.ORCHESTRATOR))
    with relay, cluster([1, 1], **ENCRYPTED) as clients:
        # Node 0 hosts the orchestrator, so only node 1 has a connection to it.
        setter, getter = clients if direction == "from" else clients[::-1]
        setter.store.set("key", value).wait()
        assert getter.store.get("key").wait() == value
        assert each(clients, lambda client: client.all_reduce(1)) == [2, 2]
    assert tamperer.has_struck and any(NAMED in text for text in warnings(caplog))


@pytest.mark.parametrize("harm", MAIN_HARMS)
@pytest.mark.parametrize("streams", [1, 3])
def test_a_harmed_record_of_a_topic_is_logged_and_the_version_arrives(harm, streams, caplog):
    relay = Relay(tamperer := Tamperer(harm, Purpose.CONNECTION))
    with relay, Party(served=False, streams=streams, **ENCRYPTED) as party:
        party.here().client.topic("policy").publish(weights(0)).wait()
        assert same(party.guest().topic("policy").get().wait(30).value, weights(0))
    assert tamperer.has_struck and any(NAMED in text for text in warnings(caplog))


@pytest.mark.parametrize("harm", MAIN_HARMS)
def test_a_harmed_record_of_a_queue_loses_and_repeats_no_item(harm, caplog):
    relay = Relay(tamperer := Tamperer(harm, Purpose.CONNECTION))
    with relay, Party(served=False, **ENCRYPTED) as party:
        getter, putter = party.here().client.queue("q"), party.guest().queue("q")
        for number in range(5):
            putter.put(X[:20_000] + number)
        assert all(same(getter.get().wait(30), X[:20_000] + number) for number in range(5))
    assert tamperer.has_struck and any(NAMED in text for text in warnings(caplog))


def only_tls_follows(flow):
    return all(record[0] in (HANDSHAKE, SEALED) and record[1] == 3 for record in flow.records)


@pytest.mark.parametrize("directions", [["up"], ["down"], ["up", "down"]], ids=" and ".join)
def test_an_opening_that_denies_encryption_makes_neither_end_speak_in_the_clear(directions):
    def deny(link, flow, piece):
        is_chosen = any(flow is getattr(link, direction) for direction in directions)
        return flipped(piece, ENCRYPTS_AT) if is_chosen and not flow.records else piece

    with Party(served=False, **ENCRYPTED) as party:
        party.here().__enter__()
        with Relay(deny) as relay:
            guest = party.guest(wait=False)
            if "down" in directions:
                with pytest.raises(ConfigError, match="has encrypt=True, and it has not"), guest:
                    pass
            else:
                # The guest sees only a listener that hangs up, so it dials again.
                eventually(lambda: len(relay.links) > 1)
                guest.close(timeout=0).wait(30)
    assert relay.links
    for link in relay.links:
        assert only_tls_follows(link.up) and link.down.records == []


def test_a_dialler_that_encrypts_tells_a_listener_in_the_clear_nothing_though_both_seem_to_agree():
    def deceive(link, flow, piece):
        return piece if flow.records else flipped(piece, ENCRYPTS_AT)

    with Party(served=False, token=TOKEN, encrypt=False) as party:
        party.here().__enter__()
        with Relay(deceive) as relay, pytest.raises((AuthError, ConfigError)):
            party.guest(encrypt=True)
    assert relay.links and all(len(link.up.records) <= 2 for link in relay.links)
    for link in relay.links:
        assert link.up.records[0][0] == HANDSHAKE and all(r[1] == 3 for r in link.up.records)


@pytest.mark.parametrize("at", [ENCRYPTS_AT + 1, ENCRYPTS_AT + 2], ids=["streams", "round trip"])
def test_an_opening_with_any_other_field_altered_fails_the_proof(at):
    def alter(link, flow, piece):
        return flipped(piece, at) if flow is link.down and not flow.records else piece

    with Party(served=False, **ENCRYPTED) as party:
        party.here().__enter__()
        with Relay(alter), pytest.raises(AuthError):
            party.guest()


def test_a_connection_that_is_replayed_whole_is_refused(caplog):
    with Party(served=False, **ENCRYPTED) as party:
        client = party.here().client
        with Relay() as relay:
            guest = party.guest()
            assert guest.store.add("count", 1).wait() == 1
            guest.close().wait()
        host, port = party.options["address"].split(":")
        with socket.create_connection((host, int(port))) as sock:
            sock.sendall(bytes(relay.with_orchestrator()[0].up))
            eventually(lambda: any("refused a connection" in text for text in warnings(caplog)))
        assert client.store.add("count", 0).wait() == 1
