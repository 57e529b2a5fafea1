"""Each end of a long-lived connection renews its key."""

import numpy as np
import pytest

from collective.transport import tls
from tests.channels.kit import same
from tests.jobs import cluster, each
from tests.relay import RECORD_HEADER, Relay
from tests.variant import ENCRYPTED, needs_tls

pytestmark = needs_tls

# A sealed KeyUpdate has a message of 5 bytes, its type, and a tag of 16.
KEY_UPDATE_BYTES = RECORD_HEADER + 5 + 1 + 16
X = np.arange(1 << 19, dtype=np.float32)


def records_under_each_key(flow):
    marks = "".join("|" if len(record) == KEY_UPDATE_BYTES else "." for record in flow.records)
    return [len(run) for run in marks.split("|")]


def relayed_job(**options):
    with Relay() as relay, cluster([1, 1], transport="tcp", **options, **ENCRYPTED) as clients:
        for step in range(2):
            results = each(clients, lambda client, step=step: client.all_reduce(X + step))
            assert all(same(result, 2 * (X + step)) for result in results)
        assert [clients[1].store.add("count", 1).wait() for _ in range(30)] == [*range(1, 31)]
    return relay


def flows(links, least_bytes):
    return [flow for link in links for flow in (link.up, link.down) if len(flow) > least_bytes]


def test_a_short_job_keeps_its_first_keys():
    found = flows(relayed_job().between_peers(), X.nbytes)
    # The end of a write may happen to be as long as a KeyUpdate.
    assert len(found) == 2 and all(len(records_under_each_key(flow)) <= 2 for flow in found)


@pytest.mark.parametrize(("streams", "without_core"), [(1, ()), (2, ()), (1, (0, 1))])
def test_no_key_seals_many_more_records_than_its_limit(monkeypatch, streams, without_core):
    monkeypatch.setattr(tls, "RENEWAL_RECORDS", 8)
    relay = relayed_job(streams=streams, without_core=without_core)
    between_nodes = flows(relay.between_peers(), X.nbytes // 4)
    to_the_store = flows(relay.with_orchestrator(), 1000)
    assert len(between_nodes) >= 2 and len(to_the_store) == 2
    for flow in between_nodes + to_the_store:
        counts = records_under_each_key(flow)
        # A key is renewed between two writes, and one write makes 9 records at most.
        assert len(counts) > 2 and max(counts[1:]) < 8 + 9 and counts[0] < 8 + 9 + 3


def test_a_key_that_is_too_old_seals_nothing_more(monkeypatch):
    monkeypatch.setattr(tls, "RENEWAL_SECONDS", 0.0)
    relay = relayed_job()
    found = flows(relay.with_orchestrator(), 1000)
    assert len(found) == 2
    for flow in found:
        counts = records_under_each_key(flow)
        assert len(counts) > 30 and max(counts[1:]) == 1
