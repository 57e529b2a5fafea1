"""The CPU tensors that calls return have torch's own storage, and so can be resized."""

from typing import Any

import numpy as np
import pytest

from collective import train
from collective.devices import cpu
from collective.devices.tensors import MAX_COPIED_BYTES, tensor_of
from collective.values.flat import separated, spread
from collective.values.tree import flatten
from tests.jobs import cluster, each
from tests.values.kit import MOVES

torch = pytest.importorskip("torch")

# These are counts of float32: one that fits an envelope, one that is copied, and one that is not.
SHORT, MIDDLE, LONG = 4, 50_000, MAX_COPIED_BYTES // 4 + 1


def numbers(count: int) -> Any:
    return torch.arange(count, dtype=torch.float32)


def assert_resizable(found: Any, expected: Any) -> None:
    assert found.dtype == expected.dtype and torch.equal(found, expected)
    count = found.numel()
    assert torch.equal(found.resize_(count + 100)[:count], expected.flatten())
    found.untyped_storage().resize_(0)


@pytest.fixture(scope="module")
def client() -> Any:
    with cluster([1]) as (only,):
        yield only


def test_every_move_returns_resizable_tensors(pair: Any) -> None:
    odd = torch.tensor(1.0), torch.ones(0, 2), torch.ones(40, 64, dtype=torch.bfloat16)
    for move in MOVES.values():
        for x in numbers(SHORT), numbers(MIDDLE):
            for _ in range(2):
                assert_resizable(move(pair, x, None), x)
        for x in [*odd, numbers(SHORT)], [*odd, *[numbers(MIDDLE)] * 2]:
            for found, expected in zip(move(pair, x, None), x, strict=True):
                assert_resizable(found, expected)


@pytest.mark.parametrize("count", [0, SHORT, MIDDLE])
def test_first_calls_and_repeats_return_resizable_tensors(pair: Any, count: int) -> None:
    x = numbers(count)
    for _ in range(3):
        assert_resizable(each(pair, lambda c: c.all_reduce(x))[0], 2 * x)
        assert_resizable(each(pair, lambda c: c.all_reduce({"x": x, "n": 1}))[0]["x"], 2 * x)
        assert_resizable(each(pair, lambda c: c.all_gather(x))[0], torch.stack([x, x]))
        for found in each(pair, lambda c: c.broadcast(x, root=0)):
            assert_resizable(found, x)


def test_a_long_tensor_is_not_copied(pair: Any, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(cpu, "copy_to_tensor", None)
    x = numbers(LONG)
    for move in MOVES.values():
        assert_resizable(move(pair, x, None), x)
    assert_resizable(each(pair, lambda c: c.all_reduce(x))[0], 2 * x)


def test_a_users_own_tensors_stay_resizable(pair: Any) -> None:
    for move in MOVES.values():
        move(pair, x := numbers(SHORT), out := torch.zeros(SHORT))
        assert_resizable(out, x)
        assert_resizable(x, numbers(SHORT))


def test_results_stay_on_the_cpu_whatever_torchs_default_device(client: Any) -> None:
    x = numbers(SHORT)
    with torch.device("meta"):
        results = [client.all_reduce(x).wait() for _ in range(3)]
    for found in results:
        assert_resizable(found, x)


def test_a_long_tensor_that_arrived_as_flat_bytes_moves_into_torchs_memory() -> None:
    value = flatten(x := numbers(LONG), cpu.CPU, "x")
    data = value.arrays[0].view(np.uint8).copy()
    value, pairs = separated(spread(data, value.layout, value.tree_spec))
    cpu.CPU.copy(pairs, None)
    assert_resizable(tensor_of(value.arrays[0]), x)


def test_queues_and_topics_return_resizable_tensors(client: Any) -> None:
    queue, topic = client.queue("resizing"), client.topic("resizing")
    for x in numbers(SHORT), numbers(MIDDLE):
        queue.put(x).wait(30)
        assert_resizable(queue.get().wait(30), x)
    for x in numbers(SHORT), numbers(LONG):
        topic.publish(x).wait(30)
        assert_resizable(topic.get().wait(30).value, x)


def test_updates_do_not_write_into_storage_that_was_resized(client: Any) -> None:
    topic = client.topic("resized updates")
    updates = iter(topic.updates())
    for step in range(4):
        topic.publish(x := numbers(MIDDLE) + step).wait(30)
        assert_resizable(next(updates).value, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_accumulators_means_are_resizable(dtype: Any) -> None:
    x, rows = torch.ones(2, LONG // 2 + 1, dtype=dtype), torch.tensor([1, 5])
    accumulator = train.GradientAccumulator(1)
    accumulator.add({"dense": x, "sparse": train.SparseRows(rows, x)})
    means = accumulator.finish()
    assert_resizable(means["dense"], x)
    assert_resizable(means["sparse"].indices, rows)
    assert_resizable(means["sparse"].values, x)
