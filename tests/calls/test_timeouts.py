"""Every time-out holds, whatever state its call is in. `peer_timeout` is far beyond them all."""

import time

import numpy as np
import pytest

from collective import ClosedError, CollectiveTimeoutError, PeerLostError, train
from tests.jobs import cluster
from tests.meeting import free_address
from tests.processes import PROMPT, TRANSPORTS, Job, outcome

SOON = 0.2
LONG = {"peer_timeout": 600, "timeout": 600}
X, LARGE = np.ones(4), np.ones(4 << 20)

COLLECTIVES = {
    "repeat": lambda c, **limit: c.all_reduce(X, **limit),
    "large": lambda c, **limit: c.all_reduce(LARGE, **limit),
    "staged": lambda c, **limit: c.all_reduce(LARGE[::2], **limit),
    "described": lambda c, **limit: c.broadcast(None, root=1, **limit),
    "split": lambda c, **limit: c.split(0, **limit),
    "chain": lambda c, **limit: train.sync_state(c, X, 0, **limit),
}
# The peer makes these and is stopped, so that our calls begin and never end.
THEIRS = """
x, large = np.ones(4), np.ones(4 << 20)
groups[0].all_reduce(x), groups[1].all_reduce(large), groups[2].all_reduce(large[::2])
groups[3].broadcast(large, root=1), groups[4].split(0)
collective.train.sync_state(groups[5], x, 1)
client.barrier().wait()
"""


def slow_but(first, others):
    return [first, *(pytest.param(each, marks=pytest.mark.slow) for each in others)]


@pytest.mark.parametrize("transport", slow_but(TRANSPORTS[0], TRANSPORTS[1:]))
@pytest.mark.parametrize("has_called", [False, True])
def test_collectives_time_out_on_a_stopped_peer(transport, has_called):
    with Job(transport, **LONG) as job:
        (client,), peer = job.start([1, 1], away=1)
        peer.tell(f"groups = [client.split(0).wait() for _ in range({len(COLLECTIVES)})]")
        groups = [client.split(0).wait(PROMPT) for _ in COLLECTIVES]
        peer.answer()
        if has_called:
            peer.tell(THEIRS)
            client.barrier().wait(PROMPT)
        peer.stop()
        calls = zip(COLLECTIVES.items(), groups, strict=True)
        works = {name: make(group, timeout=SOON) for (name, make), group in calls}
        for name, work in works.items():
            result = outcome(work)
            # A short call needs nothing more of a peer that has made it.
            if not (has_called and name in ("repeat", "split") and work._error is None):
                assert isinstance(result, CollectiveTimeoutError) and result.ranks == (1,), name


@pytest.mark.parametrize("layout", [[2], [1, 1]], ids=str)
def test_a_short_time_out_holds_behind_calls_without_one(layout):
    with cluster(layout, **LONG) as (client, _):
        client.barrier(timeout=np.inf), client.barrier(name="other", timeout=np.inf)
        assert outcome(client.barrier(timeout=SOON)).ranks == (1,)


@pytest.mark.parametrize("transport", slow_but(TRANSPORTS[0], TRANSPORTS[1:]))
def test_requests_reform_and_close_time_out_on_a_stopped_orchestrator(transport):
    with Job(transport, **LONG) as job:
        (client,), host = job.start([1, 1], away=0)
        host.stop()
        store, stuck = client.store, client.all_reduce(LARGE)
        # These are more than the connection holds, so the later requests cannot even be sent.
        works = [store.set("large", bytes(1 << 20), timeout=SOON) for _ in range(24)]
        works += [store.get("key", timeout=SOON), store.add("n", 1, timeout=SOON)]
        works += [store.wait("key", timeout=SOON), client.joiners(timeout=SOON)]
        for work in works:
            assert isinstance(outcome(work), CollectiveTimeoutError)
        with pytest.raises(TimeoutError, match="the call goes on"):
            stuck.wait(SOON)
        assert "still had calls in flight" in str(outcome(client.reform(timeout=SOON)))
        patient = store.set("key", 1)
        assert outcome(client.close(timeout=SOON)) is None
        assert isinstance(outcome(stuck), ClosedError) and isinstance(outcome(patient), ClosedError)


@pytest.mark.parametrize(
    "stopped", slow_but(1, [0]), ids=["another node", "the orchestrator's node"]
)
def test_reform_times_out_on_a_node_that_was_stopped_after_it_had_asked(stopped):
    with Job(**LONG) as job:
        (client,), peer = job.start([1, 1], away=stopped)
        peer.do("client.reform(); time.sleep(0.1); client.store.set('asked', 1).wait()")
        peer.stop()
        assert outcome(client.reform(timeout=SOON)).ranks == (stopped,)
        waiting = client.reform()
        assert outcome(client.close(timeout=0)) is None
        assert isinstance(outcome(waiting), ClosedError)


@pytest.mark.slow
def test_reform_times_out_for_a_rank_that_comes_after_its_node_has_asked():
    with cluster([2, 1], **LONG) as (first, late, other):
        assert outcome(first.barrier(timeout=SOON)).ranks == (1, 2)
        other.close().wait(PROMPT)
        waiting = first.reform(min_nodes=2)
        # A rank that was at fault is waited for during one second.
        with pytest.raises(TimeoutError):
            waiting.wait(1.3)
        assert isinstance(outcome(late.reform(timeout=SOON)), CollectiveTimeoutError)


def test_a_close_cuts_short_a_chain_and_a_call_that_were_waiting():
    with cluster([1, 1], **LONG) as (client, other):
        works = [train.sync_state(client, X, 0), client.all_reduce(LARGE)]
        assert outcome(client.close(timeout=SOON)) is None
        assert all(isinstance(outcome(work), ClosedError) for work in works)
        assert isinstance(outcome(other.barrier(name="later")), PeerLostError)


@pytest.mark.parametrize("whole", slow_but(False, [True]), ids=["the client", "the coordinator"])
def test_a_time_out_for_closing_also_limits_the_goodbyes(monkeypatch, whole):
    monkeypatch.setattr("collective.actors.network._LINGER_SECONDS", 600)
    with Job(**LONG, num_nodes=2) as job:
        coordinator, peer = job.here(node_rank=0), job.away(node_rank=1)
        peer.do("pass")
        peer.stop()
        assert outcome((coordinator if whole else coordinator.client).close(timeout=0)) is None


@pytest.mark.slow
def test_no_deadline_counts_a_pause_of_the_process():
    with Job(**LONG) as job:
        (client,), peer = job.start([1, 1], away=1)
        second = job.options | {"address": free_address(), "num_nodes": 2, "connect_timeout": 3}
        peer.do(
            f"starting = collective.connect(**{second}, node_rank=0)\n"
            "works = [client.store.get('key', timeout=3), client.barrier(timeout=3)]"
        )
        pause(peer, 4)
        client.store.set("key", 7), client.barrier(), job.here(**second, node_rank=1)
        answer = peer.do("answer = [starting.client.rank, *(work.wait() for work in works)]")
        assert answer == [0, 7, None]
        peer.do("work = client.reform(timeout=3); time.sleep(0.2)")
        pause(peer, 4)
        assert client.reform().wait(PROMPT).world_size == 2
        assert peer.do("answer = work.wait().epoch; starting.close(timeout=0)") == 1


def pause(peer, seconds):
    """Afterwards the peer has had the time to act on its deadlines."""
    peer.stop()
    time.sleep(seconds)
    peer.wake()
    peer.do("time.sleep(0.5)")
