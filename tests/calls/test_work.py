import asyncio
import contextlib
import gc
import itertools
import queue
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import uvloop

import collective
from collective.actors.node import has_compiled_core
from tests.inside import on_loop
from tests.jobs import cluster, each

X = np.arange(3.0)
LAYOUTS = {"one node": ([2], {}), "shm": ([1, 1], {}), "python": ([1, 1], {"without_core": [0, 1]})}


@pytest.fixture(scope="module", params=LAYOUTS)
def clients(request):
    layout, options = LAYOUTS[request.param]
    with cluster(layout, **options) as clients:
        yield clients


@pytest.mark.parametrize("make_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
def test_a_work_goes_wherever_a_coroutine_does(clients, make_loop):
    a, b = clients

    async def main():
        work = a.all_reduce(X)
        waits = [work, asyncio.create_task(work), asyncio.wait_for(work, 30), asyncio.shield(work)]
        assert "all_reduce" in repr(work) and repr(waits[1])
        asyncio.get_running_loop().call_soon(b.all_reduce, X)
        results = await asyncio.gather(*waits)
        assert all(result is work.wait() for result in [*results, await work])
        return results[0].tolist()

    with asyncio.Runner(loop_factory=make_loop) as runner:
        assert runner.run(main()) == [0, 2, 4]


async def test_a_cancelled_await_leaves_the_call_going(clients):
    a, b = clients
    work = a.all_reduce(X)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(work, 0.01)
    assert (await b.all_reduce(X)).tolist() == (await work).tolist() == [0, 2, 4]


@pytest.mark.parametrize("timeout", [0, 0.01])
def test_a_timed_wait_limits_only_itself(clients, timeout):
    work = clients[0].all_reduce(X)
    with pytest.raises(TimeoutError) as info:
        work.wait(timeout)
    assert type(info.value) is TimeoutError and not work.done()
    clients[1].all_reduce(X)
    assert work.wait().tolist() == [0, 2, 4] and work.done()


def test_a_call_progresses_though_nobody_waits_for_it(clients):
    x = np.ones(1 << 20)
    work = clients[0].all_reduce(x, out=x)
    clients[1].all_reduce(np.ones(1 << 20)).wait(30)
    while not work.done():
        pass
    assert (x == 2).all()


def test_many_threads_and_loops_can_wait_for_one_work(clients):
    with ThreadPoolExecutor(4) as pool:
        for _ in range(30):
            work = clients[0].all_reduce(X)
            waits = [pool.submit(f, work) for f in (asyncio.run, lambda w: w.wait()) * 2]
            clients[1].all_reduce(X)
            assert all(wait.result(30) is work.wait() for wait in waits)


def test_callbacks_run_once_in_order_and_may_block_in_other_calls(clients):
    a, b = clients
    seen, work = queue.Queue(), a.all_reduce(X)
    work.add_done_callback(lambda w: seen.put((w is work, a.all_reduce(1).wait())))
    work.add_done_callback(lambda _: seen.put("second"))
    b.all_reduce(X), b.all_reduce(1)
    assert [seen.get(timeout=30), seen.get(timeout=30)] == [(True, 2), "second"]
    work.add_done_callback(seen.put)
    assert seen.get_nowait() is work and seen.empty()


async def test_a_callback_added_on_a_loop_runs_there_after_a_failure_too(clients):
    called = asyncio.get_running_loop().create_future()
    work = clients[0].all_reduce(X)
    work.add_done_callback(lambda _: called.set_result(threading.current_thread()))
    clients[1].barrier()
    assert await called is threading.current_thread()
    for _ in range(2):
        with pytest.raises(collective.MismatchError):
            await work


def test_a_callback_that_raises_is_logged_and_stops_nothing(clients, caplog):
    seen, work = queue.Queue(), clients[0].barrier()
    work.add_done_callback(lambda _: 1 / 0)
    work.add_done_callback(seen.put)
    clients[1].barrier()
    assert seen.get(timeout=30) is work and "ZeroDivisionError" in caplog.text
    caplog.clear()


async def test_tasks_share_a_client_by_naming_their_calls(clients):
    async def task(client, number):
        rng, name = random.Random(number + 10 * client.rank), f"task {number}" if number else None
        for step in range(10):
            await asyncio.sleep(rng.choice([0, 0.001]))
            got = await client.all_reduce(np.full(10**number, step + number), name=name)
            assert (got == 2 * (step + number)).all()

    await asyncio.gather(*(task(c, 5 - n if c.rank else n) for c in clients for n in range(6)))


def test_threads_share_a_client_by_naming_their_calls(clients):
    def thread(client, name):
        return [client.all_gather(step + client.rank, name=name).wait().sum() for step in range(50)]

    with ThreadPoolExecutor(6) as pool:
        threads = [pool.submit(thread, client, name) for client in clients for name in "abc"]
    assert [each.result() for each in threads] == [list(range(1, 100, 2))] * 6


@pytest.mark.parametrize("name", [np.str_("loss"), "lone \udc80 surrogate", ""], ids=ascii)
def test_any_string_is_a_name(clients, name):
    names = [name, str(name)]
    assert each(clients, lambda c: c.all_reduce(1, name=names[c.rank])) == [2, 2]
    assert each(clients, lambda c: c.broadcast(7 if c.is_main else None, name=name)) == [7, 7]


def test_names_that_never_match_time_out_and_are_listed():
    with cluster([1, 1]) as clients:
        for work in [c.barrier(name=["loss", "lost"][c.rank], timeout=0.05) for c in clients]:
            with pytest.raises(collective.CollectiveTimeoutError, match=r"0: .*'loss'.*\n.*'lost'"):
                work.wait(30)


def test_stats_count_successful_calls_and_their_bytes(clients):
    before = clients[1].stats
    for _ in range(2):
        each(clients, lambda c: c.all_reduce(X))
    each(clients, lambda c: c.broadcast(X if c.is_main else None))
    after = clients[1].stats
    assert (after.calls - before.calls, after.bytes - before.bytes) == (3, 3 * X.nbytes)


@pytest.mark.parametrize("layout", [[3], [1, 1, 1], [2, 1]], ids=str)
def test_stats_name_the_straggler(layout):
    with cluster(layout) as (a, b, c):
        works = [a.barrier(), c.barrier()]
        with pytest.raises(TimeoutError):
            works[0].wait(0.1)
        for work in [b.barrier(), *works]:
            work.wait(30)
        assert a.stats.straggler == c.stats.straggler == 1


@pytest.mark.skipif(
    not has_compiled_core(), reason="the Python executor needs the loop, which this holds"
)
def test_ctrl_c_at_any_line_of_a_wait_loses_no_callback():
    def interrupt_after(lines):
        def trace(frame, event, _):
            if event == "line" and next(lines, None) is None:
                raise KeyboardInterrupt
            return trace

        return trace

    with cluster([1, 1]) as (a, b), contextlib.ExitStack() as stack:
        stack.callback((release := threading.Event()).set)
        # Python would drop an interrupt that fell in a callback of the collector's.
        gc.disable()
        stack.callback(gc.enable)
        # The loop is held, so that the wait ends each call.
        on_loop(a, release.wait)
        for count in itertools.count():
            seen, work = queue.SimpleQueue(), a.all_reduce(X)
            for name in "first", "second":
                work.add_done_callback(lambda _, seen=seen, name=name: seen.put(name))
            b.all_reduce(X).wait(30)
            try:
                sys.settrace(interrupt_after(iter(range(count))))
                work.wait()
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(None)
            assert np.array_equal(work.wait(30), 2 * X)
            assert [seen.get(timeout=30), seen.get(timeout=30)] == ["first", "second"]
            assert seen.empty()
        assert count > 20


def test_a_callback_that_exits_stops_no_other(clients, caplog):
    a, b = clients
    seen, work = queue.Queue(), a.barrier()
    work.add_done_callback(lambda _: sys.exit())
    work.add_done_callback(seen.put)
    b.barrier()
    assert seen.get(timeout=30) is work
    assert "SystemExit" in caplog.text
    caplog.clear()


class Frozen(dict):
    def __setitem__(self, key, value):
        raise TypeError("it is frozen")


def test_a_result_that_cannot_be_built_fails_that_call_alone(clients):
    a, b = clients
    a.send({"loss": 1.0}, 1)
    works = [b.recv(out=Frozen(loss=0.0)), a.all_reduce({"loss": 1.0}, out=Frozen(loss=0.0))]
    assert b.all_reduce({"loss": 2.0}).wait(30) == {"loss": 3.0}
    for rank, work in zip((1, 0), works, strict=True):
        with pytest.raises(collective.CollectiveError, match="it is frozen") as raised:
            work.wait()
        assert raised.value.ranks == (rank,)
    assert each(clients, lambda client: client.all_reduce(1)) == [2, 2]
