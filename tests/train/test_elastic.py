"""The elastic loop, with a fault at each of its points. `make chaos` kills real processes."""

import asyncio
import logging
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import collective
from collective import CollectiveTimeoutError, MismatchError, PeerLostError, UsageError, train
from collective.train import progress
from tests.processes import PROMPT, Job, eventually, orchestrator, process
from tests.train.elastic_kit import (
    BATCH,
    Counting,
    Death,
    Threads,
    await_joiners,
    await_ranks,
    lose_next_vote,
    results,
)


def right(loops):
    return [loop.is_right for loop in loops] == [True] * len(loops)


def test_an_undisturbed_step_costs_one_call_and_nobody_loads():
    def program(client):
        loop, calls = Counting(client), []
        loop.run(after=lambda _: calls.append(client.stats.calls))
        return loop.is_right, loop.loads, set(np.diff(calls)), loop.elastic.client is client

    assert collective.run(program, devices=3) == [(True, 0, {2}, True)] * 3


def test_founders_that_begin_unlike_rank_0_load_its_state():
    def program(client):
        state, loads = {"w": np.full(3, client.rank // 2), "name": "x"}, []
        elastic = train.Elastic(client, save=lambda: state, load=loads.append)
        assert list(elastic.steps(0)) == []
        return [each["w"].tolist() for each in loads]

    assert collective.run(program, devices=3) == [[], [], [[0, 0, 0]]]


def test_the_founder_with_the_latest_checkpoint_sets_the_start():
    def program(client):
        loop, start = Counting(client), [2, 4][client.rank]
        loop.state["seen"][:start] = 1
        loop.run(start=start)
        return loop.is_right, loop.loads, loop.tries

    tries = [(4, 2), (5, 2)]
    assert collective.run(program, devices=2) == [(True, 1, tries), (True, 0, tries)]


@pytest.mark.parametrize("where", ["in_block", "after"])
@pytest.mark.parametrize("number", [0, 5])
def test_a_death_costs_at_most_a_repeat_and_nobody_loads(where, number):
    def program(client):
        def die(step):
            if loop.once(step, number, 1):
                raise Death

        return (loop := Counting(client)).run(**{where: die})

    with Threads(3) as job:
        a, b, c = job.found(program)
        loops = results([a, c])
        assert isinstance(b.exception(), Death) and right(loops)
        assert [(loop.elastic.client.rank, loop.elastic.client.world_size) for loop in loops] == [
            (0, 2),
            (1, 2),
        ]
        assert max(len(loop.tries) for loop in loops) <= 7
        # Only a rank that the death caught in the commit is behind.
        assert sum(loop.loads for loop in loops) <= (where == "after")


@pytest.mark.parametrize("number", [2, 5])
@pytest.mark.parametrize("rank", [0, 2])
def test_a_rank_that_missed_a_commit_loads_and_the_step_is_not_repeated(number, rank):
    def program(client):
        loop = Counting(client)
        return loop.run(lambda step: loop.once(step, number, rank) and lose_next_vote(loop.elastic))

    with Threads(3) as job:
        loops = results(job.found(program))
        assert right(loops) and [loop.loads for loop in loops] == [r == rank for r in range(3)]
        assert [[n for n, _ in loop.tries].count(number) for loop in loops] == [1] * 3


def test_a_step_that_only_a_dead_rank_committed_is_repeated():
    def program(client):
        def die(step):
            if loop.once(step, 2, 1):
                raise Death

        loop = Counting(client)
        return loop.run(lambda step: loop.once(step, 2, 0) and lose_next_vote(loop.elastic), die)

    with Threads(2) as job:
        loop = job.found(program)[0].result(PROMPT)
        assert loop.is_right and loop.loads == 0 and loop.tries[2:4] == [(2, 2), (2, 1)]


def test_a_rank_that_missed_the_end_does_not_wait_for_those_that_have_gone_on():
    def program(client):
        loop = Counting(client)
        return loop.run(after=lambda step: loop.once(step, 5, 1) and lose_next_vote(loop.elastic))

    def one_more(loop):
        for step in loop.elastic.steps(7):
            with step:
                pass
        return step.number, step.client.epoch, step.client.world_size

    with Threads(2) as job:
        loops = results(job.found(program))
        assert right(loops) and [loop.elastic.client.epoch for loop in loops] == [0, 0]
        # A later loop takes up the reform that was left open.
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(one_more, loops)) == [(6, 1, 2)] * 2


def test_a_time_out_that_breaks_nothing_repeats_the_step_on_all_ranks():
    def program(client):
        loop = Counting(client)
        return loop.run(lambda s: loop.once(s, 1, 1) and s.client.recv(0, timeout=0.01).wait())

    loops = collective.run(program, devices=2)
    assert right(loops) and [loop.tries[1:3] for loop in loops] == [[(1, 2), (1, 2)]] * 2


def test_a_step_that_always_fails_ends_the_loop():
    def program(client):
        loop = Counting(client)
        with pytest.raises(CollectiveTimeoutError, match=r"gives up at step 0.*10 times.*recv"):
            loop.run(lambda step: step.client.recv(timeout=0).wait())
        return len(loop.tries)

    assert collective.run(program) == [10]


def test_another_error_reaches_the_program_and_the_others_do_not_wait_for_its_end():
    def program(client):
        loop = Counting(client)
        try:
            return loop.run(lambda step: loop.once(step, 3, 1) and 1 / 0)
        except ZeroDivisionError as error:
            return error

    with Threads(2) as job:
        loop, error = results(job.found(program))
        assert loop.is_right and loop.tries[-1] == (5, 1) and isinstance(error, ZeroDivisionError)


def test_a_rank_that_catches_an_error_and_loops_again_stays():
    def program(client):
        loop = Counting(client)
        try:
            return loop.run(lambda step: loop.once(step, 3, 1) and 1 / 0)
        except ZeroDivisionError:
            return loop.run()

    loops = collective.run(program, devices=2)
    assert right(loops) and [loop.tries[-1] for loop in loops] == [(5, 2)] * 2


def test_blocks_that_make_different_calls_are_a_mismatch_and_the_group_goes_on():
    def program(client):
        with pytest.raises(MismatchError):
            for step in Counting(client).elastic.steps(1):
                with step:
                    client.rank and client.all_reduce(np.zeros(2, np.uint32)).wait()
        return step.committed, client.all_reduce(1).wait()

    assert collective.run(program, devices=2) == [(False, 2)] * 2


def test_joiners_enter_between_steps_at_no_cost_and_only_they_load():
    def program(client):
        def linger(step):
            if step.client.world_size < 4 and client.is_main:
                begun.set()
                await_joiners(client, 2)
                # Rank 0 asks for joiners only so often.
                time.sleep(progress._JOINERS_SECONDS)

        return Counting(client, 8).run(linger)

    with Threads(2) as job:
        begun, futures = threading.Event(), job.found(program)
        assert begun.wait(PROMPT)
        loops = results(futures + [job.join(lambda c: Counting(c, 8).run()) for _ in "ab"])
        assert right(loops) and [loop.loads for loop in loops] == [0, 0, 1, 1]
        assert [n for n, _ in loops[0].tries] == list(range(8)) and loops[0].tries[-1] == (7, 4)


def in_three_loops(client, last_has_begun, between, gate=lambda step: await_ranks(step, 2)):
    def hold(step):
        if step.number == 4:
            last_has_begun.set()
            gate(step)

    loop = Counting(client)
    for stop in 2, 4, 6:
        between(loop.run(hold, stop=stop))
    return loop


def test_a_joiner_runs_what_lies_between_earlier_loops_before_it_loads():
    def count(loop):
        loop.state["passes"] = loop.state.get("passes", 0) + 1

    with Threads(1) as job:
        (founder,) = job.found(in_three_loops, begun := threading.Event(), count)
        assert begun.wait(PROMPT)
        loops = results([founder, job.join(in_three_loops, begun, count)])
        assert right(loops) and [loop.state["passes"] for loop in loops] == [3, 3]


def test_a_call_between_earlier_loops_fails_the_joiner_alone():
    def call(loop):
        loop.elastic.client.all_reduce(np.zeros(BATCH, np.int64)).wait()

    def gate(step):
        step.client.epoch or await_ranks(step, 2)

    with Threads(1) as job:
        (founder,) = job.found(in_three_loops, begun := threading.Event(), call, gate)
        assert begun.wait(PROMPT)
        joiner = job.join(in_three_loops, begun, call)
        assert isinstance(joiner.exception(PROMPT), MismatchError) and right(results([founder]))


def test_a_state_that_can_no_longer_travel_fails_the_joiner_alone():
    def spoil(step):
        loops[0].state["spoilt"] = object()
        begun.set()
        step.client.epoch or await_ranks(step, 2)

    with Threads(1) as job:
        loops, begun = [], threading.Event()
        founders = job.found(lambda client: loops.append(Counting(client)) or loops[0].run(spoil))
        assert begun.wait(PROMPT)
        error = job.join(lambda client: Counting(client).run()).exception(PROMPT)
        assert isinstance(error, UsageError) and "['spoilt']" in str(error)
        assert right(results(founders))


def test_a_task_groups_losses_are_swallowed_unless_it_has_another_error():
    def program(client):
        errors = [[PeerLostError(), CollectiveTimeoutError()], [PeerLostError(), KeyError()]]
        with pytest.raises(ExceptionGroup):
            for step in Counting(client).elastic.steps(1):
                with step:
                    raise ExceptionGroup("tasks", errors.pop(0))
        return errors

    assert collective.run(program) == [[]]


def test_the_orchestrators_node_can_leave_in_the_last_step():
    def program(client):
        loop = Counting(client)
        loop.run(lambda step: loop.once(step, 5, 0) and loop.elastic.leave())
        return loop

    with Threads(2) as job:
        assert right(results(job.found(program)))


def test_a_rank_that_missed_the_last_commit_needs_no_more_nodes():
    def program(client):
        def die(step):
            if loop.once(step, 5, 2):
                voted.wait(PROMPT)
                raise Death
            if loop.once(step, 5, 0):
                voted.set()

        loop = Counting(client, min_nodes=3)
        return loop.run(lambda step: loop.once(step, 5, 1) and lose_next_vote(loop.elastic), die)

    with Threads(3) as job:
        voted = threading.Event()
        assert right(results(job.found(program)[:2]))


def test_a_joiner_that_makes_a_call_before_its_loop_is_told_and_harms_nobody():
    with Threads(2) as job:
        founders = job.found(lambda c: Counting(c).run(lambda s: s.number or hold(s)))
        asked = []

        def hold(step):
            if not asked:
                await_ranks(step, 3)

        joiner = job.join(lambda client: asked.append(1) or client.barrier().wait())
        assert isinstance(joiner.exception(PROMPT), MismatchError) and right(results(founders))


@pytest.mark.parametrize("error", [OSError("disk"), PeerLostError("its own")], ids=repr)
@pytest.mark.parametrize("culprit", ["save", "load"])
def test_an_error_of_save_or_load_reaches_that_program_and_hangs_nobody(culprit, error):
    entered = threading.Event()

    class Faulty(Counting):
        def save(self):
            if culprit == "save" and self.first_rank == 1 and entered.is_set():
                raise error
            return super().save()

        def load(self, state):
            if culprit == "load":
                raise error
            super().load(state)

    def program(client):
        if client.epoch:
            entered.set()
        try:
            return Faulty(client).run(lambda s: s.number == 2 and not entered.is_set() and hold(s))
        except type(error) as raised:
            return raised

    def hold(step):
        await_ranks(step, 3)

    with Threads(2) as job:
        gate = threading.Barrier(3)
        futures = job.found(lambda client: gate.wait(PROMPT) is None or program(client))
        gate.wait(PROMPT)
        outcomes = results([*futures, job.join(program)])
        failed = [index for index, outcome in enumerate(outcomes) if outcome is error]
        assert failed == [{"save": 1, "load": 2}[culprit]]
        assert right([each for each in outcomes if each is not error])


def test_a_joiner_whose_sources_have_all_gone_says_so():
    def founder(client):
        loop = Counting(client)

        def save():
            if loop.elastic.client.epoch:
                raise Death

        loop.elastic._progress._save = save
        loop.run(lambda step: await_ranks(step, 2))

    with orchestrator() as (_, address), Threads(1, address=address, serve=False) as job:
        job.found(founder)
        error = job.join(lambda client: Counting(client).run()).exception(PROMPT)
        assert type(error) is PeerLostError and "every rank that held the state" in str(error)


@pytest.mark.parametrize(("where", "last"), [("in_block", 2), ("after", 3)])
def test_leaving_costs_the_others_no_step(where, last):
    def program(client):
        loop = Counting(client)
        return loop.run(**{where: lambda step: loop.once(step, 2, 1) and loop.elastic.leave()})

    with Threads(3) as job:
        a, leaver, c = results(job.found(program))
        tries = [(n, 3 if n <= last else 2) for n in range(6)]
        assert right([a, c]) and a.tries == c.tries == tries and a.loads == c.loads == 0
        assert leaver.state["seen"].sum(1).tolist() == leaver.expected(last + 1)


def test_one_rank_of_a_node_can_leave_and_all_can_leave_at_once():
    def program(client):
        loop = Counting(client)
        return loop.run(lambda s: s.number == (1 if client.is_main else 3) and loop.elastic.leave())

    first, *others = collective.run(program, devices=3)
    assert len(first.tries) == 2 and [loop.tries[2:] for loop in others] == [[(2, 2), (3, 2)]] * 2


def test_the_last_rank_hands_the_state_to_a_joiner_before_it_leaves():
    def founder(client):
        def leave(step):
            if step.number == 1:
                await_joiners(client)
                loop.elastic.leave()

        return (loop := Counting(client)).run(leave)

    with orchestrator() as (_, address), Threads(1, address=address, serve=False) as job:
        gate = threading.Event()
        job.found(lambda client: founder(client) if not gate.set() else None)
        assert gate.wait(PROMPT)
        joiner = job.join(lambda client: Counting(client).run()).result(PROMPT)
        # It is now the founder of any later loop.
        assert joiner.is_right and Counting(joiner.elastic.client).run().is_right


def short_of_nodes(client, loops, **options):
    def die(step):
        if loop.once(step, 2, 1):
            raise Death

    loops.append(loop := Counting(client, min_nodes=2))
    return loop.run(die, **options)


def waits_for_nodes(caplog):
    return "too few nodes were left or had joined for min_nodes=2 (missing: rank 1)" in caplog.text


def test_below_min_nodes_the_loop_logs_whom_it_lacks_and_a_joiner_lets_it_go_on(caplog):
    with caplog.at_level(logging.WARNING), Threads(2) as job:
        survivor, _ = job.found(short_of_nodes, [])
        eventually(lambda: waits_for_nodes(caplog))
        loops = results([survivor, job.join(lambda c: Counting(c, min_nodes=2).run())])
        assert right(loops) and {size for _, size in loops[0].tries} == {2}


def test_below_min_nodes_the_loop_ends_at_its_time_out():
    with Threads(2) as job:
        survivor, _ = job.found(lambda client: short_of_nodes(client, [], timeout=1.5))
        error = survivor.exception(PROMPT)
        assert type(error) is CollectiveTimeoutError and error.ranks == (1,)
        assert re.search(r"at step 2\. .*min_nodes=2.*\n.*rank 1 raised Death", str(error))


def test_a_rank_that_waits_for_nodes_can_still_leave(caplog, monkeypatch):
    monkeypatch.setattr(progress, "_LEAVING_SECONDS", 0)
    with caplog.at_level(logging.WARNING), Threads(2) as job:
        survivor, _ = job.found(short_of_nodes, loops := [])
        eventually(lambda: waits_for_nodes(caplog))
        for loop in loops:
            loop.elastic.leave()
        assert survivor.result(PROMPT).tries[-1] == (2, 2)


def test_an_async_loop_awaits_save_and_load():
    async def program(client):
        state = {"applied": [], "rank": client.rank}

        async def save():
            await asyncio.sleep(0)
            return state

        async def load(value):
            await asyncio.sleep(0)
            state.update(value)

        elastic = train.Elastic(client, save=save, load=load)
        async for step in elastic.steps(3):
            async with step:
                if step.client.epoch == 0 and step.number == 1 == client.rank:
                    await client.recv(timeout=0)
                total = await step.client.all_reduce(step.number)
            if step.committed:
                state["applied"].append(total)
        return state, elastic.client.epoch

    assert collective.run(program, devices=2) == [({"applied": [0, 2, 4], "rank": 0}, 1)] * 2


def test_a_loop_that_is_cancelled_while_it_waits_can_be_taken_up_again():
    async def wait_then_go(client, waited):
        elastic = train.Elastic(client, save=dict, load=id, min_nodes=2)
        if not client.epoch:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(elastic.steps(1)), 0.2)
            waited.set()
        async for step in elastic.steps(1):
            async with step:
                pass
        return step.committed, step.client.world_size

    def program(client, waited):
        return asyncio.run(wait_then_go(client, waited))

    with Threads(1) as job:
        (founder,) = job.found(program, waited := threading.Event())
        assert waited.wait(PROMPT)
        assert results([founder, job.join(program, None)]) == [(True, 2)] * 2


async def _nothing():
    pass


def _twice(elastic):
    for step in elastic.steps(2):
        with step:
            pass
        with step:
            pass


def _nested(elastic):
    with next(elastic.steps(1)):
        elastic.steps(1)


def _make(client, **options):
    return train.Elastic(client, **{"save": dict, "load": id, **options})


REFUSED = {
    "save must be a function": lambda c: _make(c, save={}),
    "min_nodes must be 1 or more": lambda c: _make(c, min_nodes=0),
    "min_nodes must be 4,096 or less": lambda c: _make(c, min_nodes=5000),
    "client must be a client": lambda c: _make(None),
    "not a sub-group's": lambda c: _make(c.split(0).wait()),
    "stop must be an integer": lambda c: _make(c).steps(1e3),
    "timeout must be a number": lambda c: _make(c).steps(1, timeout=-1),
    r"save\(\)\['f'\]: .*nothing is ever pickled": lambda c: next(
        _make(c, save=lambda: {"f": object()}).steps(1)
    ),
    "needs `async for`": lambda c: next(_make(c, save=_nothing).steps(1)),
    "block must have run": lambda c: list(_make(c).steps(2)),
    "only once": lambda c: _twice(_make(c)),
    "within a step's block": lambda c: _nested(_make(c)),
}


@pytest.mark.parametrize("complaint", REFUSED)
def test_misuse_is_refused(complaint):
    with collective.connect(environ=False) as node, pytest.raises(UsageError, match=complaint):
        REFUSED[complaint](node.client)


LOOP = """
import signal
from tests.train.elastic_kit import Counting
loop = Counting(client)
signal.signal(signal.SIGTERM, lambda *_: loop.elastic.leave())
loop.run(lambda step: loop.once(step, 2, {rank}) and os.kill(os.getpid(), {signal}))
answer = loop.tries
"""


def test_a_handler_of_sigterm_leaves():
    with Job() as job:
        (client,), puppet = job.start([1, 1], away=1)
        puppet.tell(LOOP.format(rank=1, signal=int(signal.SIGTERM)))
        loop = Counting(client).run()
        assert puppet.answer() == loop.tries[:3] == [(0, 2), (1, 2), (2, 2)]
        assert loop.is_right and loop.tries[3:] == [(3, 1), (4, 1), (5, 1)]


def test_the_death_of_the_orchestrators_node_ends_the_loop_with_the_remedy():
    with Job() as job:
        (client,), puppet = job.start([1, 1], away=0)
        puppet.tell(LOOP.format(rank=0, signal=int(signal.SIGKILL)))
        with pytest.raises(PeerLostError, match=r"lost the orchestrator.*`collective serve`") as e:
            Counting(client).run()
        assert e.value.ranks == (0,)


def test_the_example_loses_node_0_gains_a_node_and_ends_with_one_processs_weights():
    with process([sys.executable, "examples/elastic_training.py"]) as example:
        output = example.stdout.read()
        assert example.wait() == 0
    assert re.findall(r"(\d) ranks from step", output) == ["3", "2", "3"]
    assert "3 ranks ended with the weights of one undisturbed process" in output
