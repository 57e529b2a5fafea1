import asyncio
import dataclasses
import threading
import weakref

import numpy as np
import pytest

import collective
from collective import ClosedError, CollectiveTimeoutError, UsageError
from collective.channels.calls import Stir
from collective.channels.items import pack_short
from tests.channels.kit import same, weights
from tests.jobs import cluster
from tests.meeting import descriptors
from tests.processes import eventually, outcome


@pytest.fixture(params=["two guests", "one node"])
def ends(request):
    """A putter's guest or client, and a getter's."""
    if request.param == "one node":
        with cluster([2]) as clients:
            yield clients
    else:
        party = request.getfixturevalue("party")
        yield party.guest("putter"), party.guest("getter")


@pytest.fixture
def pair(ends):
    return [each.queue("rollouts") for each in ends]


def test_short_and_long_items_arrive_in_order_as_they_were_put(pair):
    putter, getter = pair
    large, grid = weights(0), np.arange(12.0).reshape(3, 4)
    values = [
        None,
        1,
        "text",
        {"a": grid.T, "b": (1.5, [1, 2])},
        1 << 70,
        2j,
        np.arange(3, dtype=">i2"),
    ]
    works = (
        [putter.put(large)] + [putter.put(value) for value in values] + [putter.put([large, large])]
    )
    for work in works:
        work.wait()
    large[:] = 0
    assert same(getter.get().wait(), weights(0))
    values[-1] = np.arange(3, dtype="i2")
    assert repr([getter.get().wait() for _ in values]) == repr(values)
    first, second = getter.get().wait()
    assert same(first, weights(0)) and same(second, first) and not np.shares_memory(first, second)
    assert first.flags.writeable and second.flags.writeable
    putter.flush().wait()


def test_gets_that_wait_together_are_served_in_order(pair):
    putter, getter = pair
    works = [getter.get() for _ in range(50)]
    for number in range(100):
        putter.put(number)
    works += [getter.get() for _ in range(50)]
    assert [work.wait() for work in reversed(works)] == list(range(100))[::-1]


def test_unread_gets_may_hold_more_than_the_window(pair):
    putter, getter = pair
    works = [getter.get() for _ in range(5)]
    for number in range(5):
        putter.put(np.full(1 << 18, number))
    assert [work.wait(15)[0] for work in reversed(works)] == [4, 3, 2, 1, 0]


def test_put_waits_for_room_and_a_larger_item_goes_alone(ends):
    putter, getter = ends[0].queue("q", max_bytes=4000), ends[1].queue("q")
    item = np.zeros(1000, np.uint8)
    assert all(putter.put(item + number).done() for number in range(4))
    with pytest.raises(CollectiveTimeoutError, match="4 items of 4,000 bytes had not been taken"):
        putter.put(item + 99, timeout=0.02).wait()
    fifth, large, last = putter.put(item + 4), putter.put(np.full(100_000, 5)), putter.put(item + 6)
    assert getter.get().wait()[0] == 0
    fifth.wait()
    assert [getter.get().wait()[0] for _ in range(3)] == [1, 2, 3] and not large.done()
    assert getter.get().wait()[0] == 4
    large.wait()
    assert not last.done()
    assert [getter.get().wait()[0] for _ in range(2)] == [5, 6]


def test_flush_waits_for_what_was_put_before_it(pair):
    putter, getter = pair
    putter.flush(timeout=0).wait()
    putter.put(1)
    with pytest.raises(CollectiveTimeoutError, match=r"1 item .* the queue has no getter"):
        putter.flush(timeout=0.02).wait()
    putter.put(2)
    getter.get().wait()
    with pytest.raises(CollectiveTimeoutError):
        putter.flush(timeout=0.05).wait()
    flushing = putter.flush()
    with pytest.raises(CollectiveTimeoutError):
        putter.flush(timeout=0).wait()
    putter.put(3)
    assert getter.get().wait() == 2 and flushing.wait(15) is None


async def test_time_outs_and_cancelled_awaits_lose_nothing_and_keep_the_order(pair):
    putter, getter = pair
    with pytest.raises(CollectiveTimeoutError, match="no item had come"):
        await getter.get(timeout=0.01)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(withdrawn := getter.get(), 0.01)
    for number in range(4):
        await putter.put(number)
    works = [getter.get() for _ in range(3)]
    eventually(lambda: all(work.done() for work in works))
    tasks = [asyncio.ensure_future(work) for work in works]
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert [await getter.get() for _ in range(4)] == [0, 1, 2, 3]
    for work in withdrawn, works[0]:
        with pytest.raises(UsageError, match="withdrawn when its await was cancelled"):
            await work


def test_a_get_that_nobody_reads_gives_its_item_back(pair):
    putter, getter = pair
    putter.put("only")
    work = getter.get()
    eventually(work.done)
    del work
    assert getter.get().wait(15) == "only"


async def test_a_storm_of_cancellations_loses_and_repeats_nothing(pair):
    putter, getter = pair
    thread = threading.Thread(target=lambda: [putter.put(n).wait() and 0 for n in range(600)])
    thread.start()
    got, turns = [], 0
    while len(got) < 600:
        task = asyncio.ensure_future(getter.get())
        for _ in range((turns := turns + 1) % 4):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        got += [] if task.cancelled() else [task.result()]
    thread.join()
    assert got == list(range(600))


def test_each_item_goes_to_one_of_many_getters(party):
    putters = [party.guest().queue("q") for _ in range(3)]
    getters = [party.guest().queue("q") for _ in range(2)] * 2
    got = [[] for _ in getters]

    def drain(getter, own):
        own += (getter.get(timeout=30).wait() for _ in range(300))

    threads = [threading.Thread(target=drain, args=each) for each in zip(getters, got, strict=True)]
    for thread in threads:
        thread.start()
    for number in range(1200):
        putters[number % 3].put(number).wait()
    for thread in threads:
        thread.join()
    assert sorted(number for own in got for number in own) == list(range(1200))


def test_items_do_not_wait_at_a_busy_getter_while_another_has_nothing(party):
    putter, busy, idle = (party.guest().queue("q") for _ in range(3))
    for number in range(10):
        putter.put(number)
    assert busy.get().wait() == 0
    assert [idle.get().wait(15) for _ in range(9)] == list(range(1, 10))


def test_a_getter_that_closes_repeats_nothing_and_leaves_the_rest(party):
    putter, first, second = party.guest().queue("q"), party.guest(), party.guest()
    for number in range(6):
        putter.put(number)
    assert [first.queue("q").get().wait() for _ in range(3)] == [0, 1, 2]
    unread = first.queue("q").get()
    eventually(unread.done)
    first.close().wait()
    with pytest.raises(ClosedError):
        unread.wait()
    assert [second.queue("q").get().wait() for _ in range(3)] == [3, 4, 5]


def test_close_waits_until_the_items_are_taken(party, caplog):
    putter, getter = party.guest(), party.guest().queue("q")
    putter.queue("q").put("last words")
    closing = putter.close()
    with pytest.raises(TimeoutError):
        closing.wait(0.05)
    with pytest.raises(ClosedError):
        putter.queue("q").put("too late").wait()
    assert getter.get().wait() == "last words"
    closing.wait(15)
    assert "dropped" not in caplog.text


def test_close_logs_what_it_drops_at_its_time_out(party, caplog):
    putter = party.guest()
    queue = putter.queue("q", max_bytes=2000)
    works = [queue.put(bytes(900)) for _ in range(3)]
    putter.close(timeout=0.05).wait(15)
    with pytest.raises(ClosedError):
        works[-1].wait()
    eventually(lambda: "queue 'q': closing dropped its items: 2 items" in caplog.text)


def test_a_lone_node_opens_no_socket_and_waits_for_nobody(caplog):
    with collective.connect(environ=False) as coordinator:
        coordinator.client.barrier().wait()
        before, queue = descriptors(), coordinator.client.queue("q")
        for number in range(2):
            queue.put(number)
        coordinator.client.topic("t").publish(weights(0)).wait()
        assert queue.get().wait() == 0 and descriptors() == before
        coordinator.close().wait(15)
    eventually(lambda: "dropped its items: 1 item of" in caplog.text)


def test_an_item_of_a_type_that_the_getter_lacks_stays_in_the_queue(party):
    code = "import dataclasses\nRollout = dataclasses.make_dataclass('Rollout', ['x'])\n"
    code += "Rollout.__module__ = 'envs'\ncollective.register_type(Rollout)\n"
    party.worker().do(code + "queue.put(Rollout(1)); queue.put(Rollout(weights(0))).wait()")
    getter = party.guest("trainer").queue("rollouts")
    with pytest.raises(UsageError, match=r"envs\.Rollout.*The item is there for the next get"):
        getter.get().wait()
    rollout = dataclasses.make_dataclass("Rollout", ["x"])
    rollout.__module__ = "envs"
    collective.register_type(rollout)
    assert getter.get().wait() == rollout(1) and same(getter.get().wait().x, weights(0))


def test_invalid_arguments_are_refused_by_name(ends):
    with pytest.raises(UsageError, match="max_bytes must be an integer above 0, not 0"):
        ends[0].queue("q", max_bytes=0)
    with pytest.raises(UsageError, match=r"put into queue 'q' on .*: value\['a'\]: a set is not"):
        ends[0].queue("q").put({"a": set()}).wait()
    with pytest.raises(UsageError, match="timeout must be a number of seconds"):
        ends[0].queue("q").get(timeout="soon").wait()


def test_gets_whose_waits_were_given_up_claim_nothing_out_of_turn(pair):
    putter, getter = pair
    for _ in range(3):
        with pytest.raises(TimeoutError):
            getter.get().wait(0.005)
    kept, called = getter.get(), threading.Event()
    getter.get().add_done_callback(lambda work: work.wait() == 1 and called.set())
    for number in range(6):
        putter.put(number)
    assert [getter.get().wait() for _ in range(4)] == [2, 3, 4, 5]
    assert kept.wait() == 0 and called.wait(15)


def test_an_item_that_cannot_be_read_goes_with_its_putter(party):
    odd, getter = party.worker(), party.guest().queue("rollouts")
    odd.do("import enum; queue.put(collective.register_type(enum.Enum('Odd', 'A')).A)")
    with pytest.raises(UsageError, match="Odd"):
        getter.get().wait()
    odd.kill()
    party.guest().queue("rollouts").put("sound")
    eventually(lambda: outcome(getter.get()) == "sound")


def test_a_put_that_a_close_has_interrupted_says_so(party, monkeypatch):
    guest = party.guest()

    def close_meanwhile(*arguments):
        guest.close().wait()
        return pack_short(*arguments)

    monkeypatch.setattr("collective.channels.queue.pack_short", close_meanwhile)
    with pytest.raises(ClosedError):
        guest.queue("q").put(1).wait()


@pytest.mark.parametrize("call", ["put", "get"])
def test_ctrl_c_before_the_runtime_is_woken_strands_nothing(pair, monkeypatch, call):
    putter, getter = pair
    work, strikes, stir = getter.get(), [KeyboardInterrupt()], Stir.__call__
    if call == "get":
        putter.put(7)
        eventually(work.done)

    def strike(self):
        if strikes and threading.current_thread() is thread:
            raise strikes.pop()
        stir(self)

    thread = threading.current_thread()
    monkeypatch.setattr(Stir, "__call__", strike)
    with pytest.raises(KeyboardInterrupt):
        putter.put(7) if call == "put" else work.wait()
    assert work.wait(15) == 7
    eventually(lambda: not putter._hub.putter("rollouts").depth)


def test_a_finished_call_keeps_no_array_alive(ends):
    arrays = [weights(0).copy() for _ in range(2)]
    alive = [weakref.ref(array) for array in arrays]
    works = [ends[0].queue("q").put(arrays.pop()), ends[0].topic("t").publish(arrays.pop())]
    eventually(
        lambda: all(work.done() for work in works) and not any(ref() is not None for ref in alive)
    )
