"""Every survivor names the rank at fault, promptly. That rank is a process of its own."""

import pickle
import threading

import numpy as np
import pytest

import collective
from collective import ClosedError, CollectiveTimeoutError, MismatchError, PeerLostError
from collective.protocol.messages import Descriptions
from tests.inside import actor, departed, intercept
from tests.jobs import cluster, each, nodes
from tests.processes import TRANSPORTS, Job, blamed, eventually, outcome, outcomes

X = np.arange(6, dtype=np.float32)
every_transport = pytest.mark.parametrize("transport", TRANSPORTS)


def one_of_each_call(client, absent):
    """Calls that need rank `absent`, one for each way that a call can be waiting."""
    client.all_reduce(X, name="planned")
    return [
        client.all_reduce(X),
        client.all_reduce(X),
        client.all_reduce(np.ones((1 << 17, 2))[:, 0]),
        client.broadcast(root=absent),
        client.split(0),
        client.barrier(name="aside"),
        client.recv(absent),
        client.recv(),
    ]


@every_transport
def test_a_killed_node_is_named_in_every_pending_and_later_call(transport):
    with Job(transport) as job:
        clients, victim = job.start([1, 2, 2], away=1)
        works = [work for client in clients for work in one_of_each_call(client, 1)]
        victim.kill()
        errors = [outcome(work) for work in works]
        assert set(blamed(errors, text=f"pid {victim.child.pid}")) == {(1, 2)}
        later = [w for c in clients for w in [*one_of_each_call(c, 1), c.send(X, 0)]]
        # A recv first looks for a message that came before the break.
        assert all(work.done() for work in later if work.method != "recv")
        assert set(blamed([outcome(work) for work in later])) == {(1, 2)}
        assert each(clients, lambda client: client.store.add("n", 0)) == [0, 0, 0]
        assert each(clients, lambda client: client.joiners()) == [0, 0, 0]
        np.testing.assert_array_equal(X, np.arange(6))


@pytest.mark.parametrize("fault", ["kill", "stop"])
@pytest.mark.parametrize(
    ("transport", "make"), [*((n, "np") for n in TRANSPORTS), ("shm", "client")]
)
def test_a_fault_in_mid_transfer_gives_the_right_result_or_its_name(transport, make, fault):
    """`client.empty` arrays are read where they lie, by a peer that may outlive the call."""
    size = 1 << 20
    with Job(transport, peer_timeout=1) as job:
        clients, victim = job.start([1, 1, 1], away=2)
        victim.tell(
            f"x = {make}.empty({size}, np.float32)\n"
            "for step in range(10_000):\n"
            "    x[:] = step\n"
            "    try: client.all_reduce(x, out=x).wait()\n"
            "    finally: x[:] = -1e9"
        )
        arrays = [(c if make == "client" else np).empty(size, np.float32) for c in clients]
        ramp, errors = np.arange(size, dtype=np.float32), []
        for step in range(10_000):
            for x in arrays:
                x[:] = ramp
            works = [c.all_reduce(x, out=x) for c, x in zip(clients, arrays, strict=True)]
            if step == 3:
                getattr(victim, fault)()
            for result in map(outcome, works):
                if isinstance(result, Exception):
                    errors.append(result)
                else:
                    assert (result == 2 * ramp + step).all()
            if len(errors) >= 2:
                break
        assert set(blamed(errors, text="silent" if fault == "stop" else "was lost")) == {(2,)}
        for x in arrays:
            x[:] = 7
        if fault == "stop":
            victim.wake()
            assert isinstance(victim.answer(), PeerLostError)
        clients = each(clients, lambda client: client.reform())
        assert all((x == 7).all() for x in arrays), "an array was written after done()"
        assert each(clients, lambda client: client.all_reduce(1)) == [2, 2]


@every_transport
def test_a_rank_that_never_calls_is_named_at_the_deadline(transport):
    with Job(transport) as job:
        clients, late = job.start([2, 1, 1], away=1)
        late.do("other = client.barrier(name='other')")
        errors = outcomes(clients, lambda client: client.all_reduce(X, timeout=0.2))
        assert blamed(errors, CollectiveTimeoutError, "waits in barrier 'other'") == [(2,)] * 3
        assert blamed([late.do("other.wait()")], CollectiveTimeoutError) == [(2,)]
        assert blamed(outcomes(clients, lambda c: c.barrier()), CollectiveTimeoutError)


def test_a_stopped_rank_is_named_by_a_deadline_that_comes_before_peer_timeout():
    with Job() as job:
        clients, victim = job.start([1, 1, 1], away=1)
        victim.stop()
        errors = outcomes(clients, lambda client: client.barrier(timeout=0.1))
        assert blamed(errors, CollectiveTimeoutError, "does not answer") == [(1,)] * 2


@every_transport
def test_a_rank_that_raises_sends_its_text_as_text(transport):
    with Job(transport) as job:
        clients, victim = job.start([1, 1, 1], away=2)
        works = [clients[0].send(np.zeros(65 << 20, np.uint8), 2), clients[1].barrier()]
        victim.tell("raise OSError('disk full \\x1b[2J %s {0}')")
        errors = [outcome(work) for work in works]
        assert blamed(errors, text=r"rank 2 raised OSError: disk full \x1b[2J %s {0}") == [(2,)] * 2


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_a_rank_that_holds_the_gil_is_not_declared_dead(transport):
    """It hosts the orchestrator, too. A C call made through PyDLL keeps the GIL."""
    with Job(transport, peer_timeout=0.5) as job:
        (client,), busy = job.start([1, 1], away=0)
        busy.do("import ctypes")
        busy.tell("ctypes.PyDLL(None).usleep(1_400_000); client.all_reduce(1).wait()")
        works = [client.all_reduce(2), client.store.add("n", 5)]
        assert [outcome(work) for work in works] == [3, 5]


def test_a_stop_shorter_than_peer_timeout_changes_nothing():
    with Job("shm") as job:
        (client,), sleeper = job.start([1, 1], away=1)
        sleeper.stop()
        work = client.all_reduce(2)
        with pytest.raises(TimeoutError):
            work.wait(0.1)
        sleeper.wake()
        assert sleeper.do("answer = client.all_reduce(1).wait()") == outcome(work) == 3


@pytest.mark.parametrize("exit", ["sys.exit(0)", "sys.exit(3)"])
def test_a_rank_that_exits_while_it_is_needed_is_named(exit):
    with Job() as job:
        clients, leaver = job.start([1, 1, 1], away=1)
        works = [client.barrier() for client in clients]
        leaver.tell(exit)
        text = "closed while barrier #1" if "0" in exit else "raised SystemExit: 3"
        assert blamed([outcome(work) for work in works], text=text) == [(1,)] * 2


def test_the_first_cause_is_named_and_not_the_neighbour_that_raised_next():
    with Job() as job:
        job.options["num_nodes"] = 4
        victim, neighbour = job.away(node_rank=3), job.away(node_rank=1)
        clients = [c.client for c in [job.here(node_rank=0), job.here(node_rank=2)]]
        neighbour.tell("try: client.barrier().wait()\nexcept Exception: raise OSError('so I quit')")
        victim.do("pass")
        victim.kill()
        assert neighbour.child.wait() == 1
        assert blamed(outcomes(clients, lambda client: client.barrier())) == [(3,)] * 2


@every_transport
def test_only_the_groups_that_hold_the_lost_rank_break_each_in_its_numbering(transport):
    with Job(transport) as job:
        clients, victim = job.start([2, 1, 1], away=2)
        victim.tell("client.split(1, -1).wait()")
        a, b, c = each(clients, lambda client: client.split(int(client.rank == 1)))
        victim.kill()
        assert blamed([outcome(b.barrier())]) == [(0,)]
        assert blamed(outcomes(clients, lambda client: client.barrier())) == [(3,)] * 3
        assert each([a, c], lambda client: client.all_reduce(client.rank + 1)) == [3, 3]


def test_a_send_that_is_never_received_breaks_the_group_but_a_recv_or_a_get_does_not():
    with cluster([1, 1]) as (a, b):
        errors = [outcome(a.recv(1, timeout=0.05)), outcome(a.store.get("k", timeout=0.05))]
        assert blamed(errors, CollectiveTimeoutError) == [(1,), ()]
        assert each([a, b], lambda client: client.all_reduce(1)) == [2, 2]
        errors = [outcome(a.send(np.zeros(65 << 20, np.uint8), 1, timeout=0.05))]
        errors.append(outcome(b.barrier()))
        assert blamed(errors, CollectiveTimeoutError) == [(1,)] * 2


def test_names_that_never_match_time_out_and_are_listed():
    with cluster([1, 1]) as clients:
        for error in outcomes(clients, lambda c: c.barrier(name=f"n{c.rank}", timeout=0.1)):
            assert isinstance(error, CollectiveTimeoutError)
            assert "'n0'" in str(error) and "'n1'" in str(error)


def test_a_mismatch_stays_one_though_the_first_to_see_it_raises_it():
    for _ in range(10):
        with nodes([1, 1, 1]) as coordinators:
            works = [c.client.all_reduce(X[: n + 1]) for n, c in enumerate(coordinators)]
            with pytest.raises(MismatchError), coordinators[0]:
                works[0].wait()
            assert len(set(blamed([outcome(work) for work in works], MismatchError))) == 1


@pytest.mark.parametrize("layout", [[3], [2, 1], [1, 1, 1]])
def test_a_rank_that_closes_sees_its_calls_through_and_breaks_only_later_ones(layout):
    with cluster(layout) as (leaver, *others):
        works = [leaver.all_reduce(X)]
        closing = leaver.close()
        assert blamed([outcome(leaver.barrier())], ClosedError) == [(0,)]
        works += [client.all_reduce(X) for client in others]
        assert all((outcome(work) == 3 * X).all() for work in works)
        assert outcome(closing) is None
        others[0].send(X, 2)
        assert (outcome(others[1].recv(1)) == X).all()
        assert blamed(outcomes(others, lambda c: c.barrier()), text="closed") == [(0,)] * 2


def test_a_second_close_can_shorten_the_grace_of_calls_in_flight():
    with nodes([1, 1]) as (leaver, other):
        work = leaver.client.barrier()
        with pytest.raises(collective.UsageError, match="timeout must be"):
            leaver.close(timeout="soon")
        leaver.close(timeout=60)
        assert outcome(leaver.close(timeout=0)) is None
        assert blamed([outcome(work)], ClosedError) == [(0,)]
        assert blamed([outcome(other.client.barrier())], text="calls in flight") == [(0,)]


def test_a_sub_group_that_breaks_or_closes_leaves_nothing_and_spares_the_job():
    with cluster([1, 1, 1]) as clients:
        for _ in range(30):
            a, b, c = each(clients, lambda client: client.split(client.rank // 2))
            a.send(np.zeros(1 << 20), 1)  # it may be on its way when its group goes
            b.close()
            assert blamed([outcome(a.barrier())], text="closed") == [(1,)]
            each([a, b, c], lambda client: client.close())
        assert each(clients, lambda client: client.all_reduce(1)) == [3, 3, 3]
        for client in clients:
            coordinator = actor(client, "coordinator")
            assert list(coordinator._groups.values()) == [coordinator._world]
            assert list(client._queue.relatives.values()) == [client._queue]
            assert not (coordinator._faults.history or coordinator._is_splitting())
            assert not coordinator._held


def test_a_split_that_failed_on_one_node_alone_keeps_no_other_waiting():
    with cluster([1, 1, 1]) as clients:
        # The fault overtakes the descriptions.
        intercept(clients[1], Descriptions, lambda: None)
        works = [client.split(client.rank // 2) for client in clients]
        waiting = outcome(works[0]).barrier()
        outcome(works[2])
        clients[2]._system.close(error=OSError("gone"))
        assert blamed([outcome(works[1])]) == [(2,)]
        reforming = clients[1].reform()
        assert blamed([outcome(waiting)], text="reform") == [(1,)]
        assert outcome(clients[0].reform()).world_size == outcome(reforming).world_size == 2
        coordinator = actor(clients[1], "coordinator")
        assert not (coordinator._is_splitting() or coordinator._held)


def test_a_split_that_ends_while_a_rank_leaves_gives_it_a_closed_client():
    with cluster([1, 1]) as (leaver, other):
        early = leaver.split(0)
        closing = leaver.close()
        eventually(lambda: departed(other))
        sub = outcome(other.split(0))
        assert blamed([outcome(outcome(early).barrier())], ClosedError) == [(0,)]
        assert blamed([outcome(sub.barrier())], text="closed") == [(0,)]
        assert outcome(closing) is None


def test_a_fault_of_the_runtime_itself_ends_every_call(caplog):
    with cluster([1, 1]) as clients:
        intercept(clients[1], Descriptions, lambda: 1 / 0)
        works = [clients[0].split(0), clients[1].barrier(name="other")]
        assert blamed([outcome(work) for work in works], text="ZeroDivision") == [(1,)] * 2
    assert {r.getMessage() for r in caplog.records if r.levelname == "ERROR"} == {"internal error"}
    caplog.clear()


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize("error", [OSError("disk full"), SystemExit(2), Unprintable()], ids=type)
def test_run_fails_the_other_ranks_with_the_text_and_raises_the_original(error):
    seen = []

    def main(client):
        if client.rank == 1:
            raise error
        seen.append(outcome(client.barrier()))
        raise seen[-1]

    with pytest.raises(type(error)) as raised:
        collective.run(main, devices=3, environ=False)
    assert raised.value is error
    assert blamed(seen, text=f"rank 1 raised {type(error).__name__}") == [(1,)] * 2


def test_a_rank_of_run_that_exits_with_0_has_only_returned():
    def main(client):
        if client.rank == 0:
            raise SystemExit
        return outcome(client.barrier())

    first, second = collective.run(main, devices=2, environ=False)
    assert first is None and blamed([second], text="closed") == [(0,)]


@pytest.mark.parametrize("seed", range(6))
def test_calls_from_many_threads_all_end_when_a_break_races_with_them(seed):
    with nodes([[1, 1], [2, 1]][seed % 2], transport=["tcp", "shm"][seed % 3 % 2]) as coordinators:
        clients = [client for coordinator in coordinators for client in coordinator.clients]
        ends, under_way = [], threading.Semaphore(0)

        def work(client, name):
            while isinstance(result := outcome(client.all_reduce(X, name=name)), np.ndarray):
                assert (result == len(clients) * X).all()
                under_way.release()
            ends.append(result)

        names = [None, "a", "b"]
        threads = [threading.Thread(target=work, args=(c, n)) for c in clients for n in names]
        for thread in threads:
            thread.start()
        for _ in range(20 + 7 * seed):
            under_way.acquire()
        coordinators[1]._system.close(error=OSError("gone"))
        for thread in threads:
            thread.join()
        assert [error.ranks for error in ends] == [(len(clients) - 1,)] * len(threads)


@pytest.mark.parametrize("name", [name for name in collective.__all__ if name.endswith("Error")])
def test_errors_survive_pickling(name):
    copy = pickle.loads(pickle.dumps(getattr(collective, name)("why", [3, 1])))
    assert isinstance(copy, collective.CollectiveError)
    assert (type(copy).__name__, str(copy), copy.ranks) == (name, "why", (1, 3))
