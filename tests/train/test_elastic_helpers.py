"""The other helpers follow an elastic loop's membership, and forget a block that is repeated."""

import threading

import numpy as np
import pytest

import collective
from collective import train
from tests.processes import PROMPT
from tests.train.elastic_kit import Death, Threads, await_ranks, lose_next_vote, results

SAMPLES = np.random.default_rng(0).normal(size=(6, 10, 3))


def elastic_of(client, state):
    return train.Elastic(client, save=lambda: state, load=state.update)


def stumble(step, number, tried):
    """The first try at this step times out on rank 1."""
    if step.number == number and number not in tried:
        tried.add(number)
        if step.client.rank == 1:
            step.client.recv(timeout=0).wait()


def reducing(client, fault, every=1):
    """Each sync adds the mean of its steps' samples, as a dense and as a sparse gradient."""
    state, tried = {"dense": np.zeros(3), "table": np.zeros((2, 3))}, set()
    elastic = elastic_of(client, state)
    reducer = train.GradientReducer(elastic, state, sparse=["table"])
    for step in elastic.steps(len(SAMPLES)):
        with step:
            own = train.shard_batch(elastic, SAMPLES[step.number])
            part = reducer.step(weight=len(own), sync=(step.number + 1) % every == 0)
            part.add("dense", own.mean(0))
            fault(elastic, step, tried, "open")
            part.add("table", train.SparseRows([1], own.mean(0, keepdims=True)))
            means = part.finish().wait()
            fault(elastic, step, tried, "finished")
        if step.committed and means:
            state["dense"] += means["dense"]
            state["table"][means["table"].indices] += means["table"].values
    return state


def assert_sums(states, every=1):
    for state in states:
        np.testing.assert_allclose(state["dense"], SAMPLES.mean(1).sum(0) / every, rtol=1e-12)
        np.testing.assert_allclose(state["table"][1], state["dense"], rtol=1e-12)


def test_a_reducer_goes_on_after_a_death_in_its_step_and_with_a_joiner():
    died = threading.Event()

    def fault(elastic, step, tried, when):
        if (step.number, step.client.epoch, step.client.rank) == (2, 0, 1):
            died.set()
            raise Death
        if step.number == 4:
            await_ranks(step, 3)

    with Threads(3) as job:
        a, _, c = job.found(reducing, fault)
        assert died.wait(PROMPT)
        assert_sums(results([a, c, job.join(reducing, fault)]))


@pytest.mark.parametrize("when", ["open", "finished", "commit"])
def test_a_reducer_keeps_committed_accumulations_and_adds_none_twice(when):
    def fault(elastic, step, tried, now):
        if now == when:
            stumble(step, step.number, tried)
        elif when == "commit" and now == "open" and step.client.rank == step.number % 3:
            if step.number not in tried:
                lose_next_vote(elastic)
            tried.add(step.number)

    assert_sums(collective.run(reducing, fault, 3, devices=3), every=3)


def accumulating(client, fault, order=lambda *given: given):
    state, tried = {"updates": []}, set()
    elastic = elastic_of(client, state)
    accumulator = train.GradientAccumulator(*order(elastic, 3))
    for step in elastic.steps(6):
        with step:
            rows = train.SparseRows([step.number], np.full((1, 2), 3, np.float16))
            accumulator.add({"w": np.float16([step.number]), "rows": rows, "n": 1, "none": None})
            mean = accumulator.finish() if accumulator.ready else None
            fault(step, tried)
        if step.committed and mean:
            assert mean["w"].dtype == mean["rows"].values.dtype == np.float16
            assert mean["rows"].values.tolist() == [[1, 1]] * 3 and mean["none"] is None
            state["updates"].append([mean["w"].item(), mean["rows"].indices.tolist(), mean["n"]])
    return state["updates"]


UPDATES = [[1, [0, 1, 2], 1], [4, [3, 4, 5], 1]]


@pytest.mark.parametrize("order", [lambda e, n: (e, n), lambda e, n: (n, e)], ids=["first", "last"])
def test_an_accumulator_adds_a_repeated_step_once(order):
    def fault(step, tried):
        stumble(step, step.number, tried)

    assert collective.run(accumulating, fault, order, devices=2) == [UPDATES] * 2


def test_a_joiners_accumulator_is_ready_together_with_the_others():
    begun = threading.Event()

    def fault(step, _):
        begun.set()
        if step.number == 2:
            await_ranks(step, 2)

    with Threads(1) as job:
        (founder,) = job.found(accumulating, fault)
        assert begun.wait(PROMPT)
        assert results([founder, job.join(accumulating, fault)]) == [UPDATES] * 2


def test_a_joiners_accumulator_counts_no_sample_of_another_rank():
    begun = threading.Event()

    def program(client):
        accumulator = train.GradientAccumulator(elastic := elastic_of(client, {}), 3)
        for step in elastic.steps(3):
            with step:
                begun.set()
                step.number == 2 and await_ranks(step, 3)
                own = 6 * step.number + train.shard_indices(elastic, 6)
                rows = train.SparseRows(own, np.full(len(own), 3.0))
                accumulator.add([3.0 * np.bincount(own, minlength=18), rows])
        dense, rows = accumulator.finish()
        seen = dense, np.bincount(*rows, minlength=18)
        return [each.tolist() for each in elastic.client.all_reduce(seen).wait()]

    with Threads(2) as job:
        founders = job.found(program)
        assert begun.wait(PROMPT)
        assert results([*founders, job.join(program)]) == [[[1] * 18] * 2] * 3


def test_lockstep_gives_a_repeated_block_its_batches_again():
    def program(client):
        elastic, seen, tried = elastic_of(client, {}), [], set()
        batches = train.lockstep(elastic, range(4 + client.rank))
        for step in elastic.steps(3):
            with step:
                first = next(batches)
                stumble(step, step.number, tried)
                second = next(batches, "end")
            if step.committed:
                seen += [first, second]
        return seen

    assert collective.run(program, devices=2) == [[0, 1, 2, 3, None, "end"], [0, 1, 2, 3, 4, "end"]]


def test_the_rest_take_the_current_client(capsys):
    def program(client):
        elastic = elastic_of(client, {})
        if client.is_main:
            elastic.leave()
        if list(elastic.steps(0)) or client.is_main:
            return None
        train.print_main(elastic, "printed once")
        now = elastic.client
        assert train.rank_seed(elastic, 5) == train.rank_seed(now, 5) != train.rank_seed(client, 5)
        return train.shard_indices(elastic, 4).tolist(), train.on_main(elastic, lambda: 7).wait()

    assert collective.run(program, devices=3) == [None, ([0, 1], 7), ([2, 3], None)]
    assert capsys.readouterr().out == "printed once\n"
