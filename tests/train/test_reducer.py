"""`train.GradientReducer`, without compression."""

import asyncio
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import collective
from collective import MismatchError, UsageError, numpy_kernels
from collective.train import GradientReducer, SparseRows, lockstep, shard_indices
from tests.jobs import cluster, each
from tests.processes import blamed, eventually, outcome
from tests.training import begin, draw, reduce, reducers, same_bits

ONE = {"w": np.zeros(3)}
FOUR = {name: np.zeros(100, np.float32) for name in "abcd"}


@pytest.fixture(scope="module")
def pair():
    with cluster([1, 1]) as clients:
        yield clients


@pytest.fixture(scope="module")
def trio():
    with cluster([2, 1]) as clients:
        yield clients


class Network:
    """An embedding, a hidden layer, and a head that only samples of token 0 use."""

    def __init__(self):
        rng = np.random.default_rng(0)
        shapes = {"table": (20, 4), "w1": (4, 6), "b1": 6, "w2": 6, "rare": (), "never": 5}
        self.params = {name: rng.normal(size=shape) for name, shape in shapes.items()}
        self.tokens, self.targets = rng.integers(20, size=53), rng.normal(size=53)

    def gradients(self, batch):
        p, tokens = self.params, self.tokens[batch]
        x, rare = p["table"][tokens], tokens == 0
        hidden = np.tanh(x @ p["w1"] + p["b1"])
        error = (hidden @ p["w2"] + p["rare"] * rare - self.targets[batch]) / len(batch)
        back = np.outer(error, p["w2"]) * (1 - hidden**2)
        grads = {"rare": error[rare].sum()} if rare.any() else {}
        grads |= {"w2": error @ hidden, "b1": back.sum(0), "w1": (back.T @ x).T}
        return grads | {"table": SparseRows(tokens, back @ p["w1"].T)}

    def descend(self, grads):
        for name, grad in grads.items():
            if isinstance(grad, SparseRows):
                np.subtract.at(self.params[name], grad.indices, 0.2 * grad.values)
            elif grad is not None:
                self.params[name] -= 0.2 * grad


def backward(client, reducer, network, batch, sync):
    """Odd ranks add their gradients in the opposite order."""
    step = reducer.step(0 if batch is None else len(batch), sync)
    grads = list(({} if batch is None else network.gradients(batch)).items())
    for name, grad in grads[:: 1 if client.rank % 2 else -1]:
        step.add(name, grad)
    return step.finish()


def batches_of(client, epoch):
    mine, size = shard_indices(client, 53, seed=1, epoch=epoch), 3 + 2 * client.rank
    return [mine[start : start + size] for start in range(0, len(mine), size)]


def train_blocking(client):
    network = Network()
    reducer = GradientReducer(client, network.params, bucket_bytes=64, sparse=["table"])
    for epoch in range(4):
        for batch in lockstep(client, batches_of(client, epoch)):
            assert backward(client, reducer, network, batch, False).wait() is None
        network.descend(reducer.step(0).finish().wait())
    return network.params


async def train_async(client):
    network = Network()
    reducer = GradientReducer(client, network.params, bucket_bytes=64, sparse=["table"])
    for epoch in range(4):
        *earlier, last = batches_of(client, epoch)
        for batch in earlier:
            assert await backward(client, reducer, network, batch, False) is None
        network.descend(await backward(client, reducer, network, last, True))
    return network.params


@pytest.mark.parametrize("train", [train_blocking, lambda c: asyncio.run(train_async(c))])
@pytest.mark.parametrize("layout", [[1], [3], [1, 1], [2, 1, 1]])
def test_uneven_shards_and_accumulation_give_the_weights_of_one_process(layout, train):
    alone = Network()
    for _ in range(4):
        alone.descend(alone.gradients(np.arange(53)))
    assert not np.allclose(alone.params["rare"], Network().params["rare"])
    with ThreadPoolExecutor(4) as threads, cluster(layout) as clients:
        trained = same_bits(list(threads.map(train, clients)))
    for name, expected in alone.params.items():
        assert_allclose(trained[name], expected, rtol=0, atol=1e-14)


@pytest.mark.parametrize("kernels", ["compiled", "numpy"])
@pytest.mark.parametrize("weights", [[1, 1, 1], [7, 7, 7], [100, 900, 0.5], [1e300, 3e300, 0]])
def test_every_dtype_gets_the_weighted_mean_and_no_input_changes(trio, weights, kernels):
    dtypes = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.complex64, np.complex128]
    shapes = [(), (0, 3), (7, 11), 300]
    params = {(str(d), str(s)): np.zeros(s, d) for s in shapes for d in dtypes}
    group, rng = reducers(trio, params, bucket_bytes=[100, 1000]), np.random.default_rng(0)
    kernel = numpy_kernels.reduce if kernels == "numpy" else collective.devices.arrays.reduce
    with mock.patch("collective.devices.arrays.reduce", kernel):
        for scales in [1], [1, 5, 0, 0.25], [2]:
            steps = [[draw(rng, params) for _ in trio] for _ in scales]
            for array in (x for step in steps for grads in step for x in grads.values()):
                array.flags.writeable = False
            for count, (scale, grads) in enumerate(zip(scales, steps, strict=True), 1):
                results = reduce(group, grads, [w * scale for w in weights], count == len(scales))
            assert list(same_bits(results)) == list(params)
            shares = np.outer(scales, weights).ravel()
            for name, mean in results[0].items():
                given = [grads[name].astype(complex) for step in steps for grads in step]
                exact = sum(x * w for x, w in zip(given, shares / shares.sum(), strict=True))
                assert (mean.dtype, mean.shape) == (params[name].dtype, params[name].shape)
                epsilon = float(ml_dtypes.finfo(mean.dtype).eps)
                assert_allclose(mean.astype(complex), exact, rtol=0, atol=6 * epsilon)


@pytest.mark.parametrize("value", [60000, 6e-8])
def test_float16_neither_overflows_nor_vanishes_under_weights_and_accumulation(trio, value):
    grads = {"w": np.full(3, value, np.float16)}
    group = reducers(trio, grads)
    for _ in range(5):
        reduce(group, [grads] * 3, [1, 10, 1000], sync=False)
    assert_array_equal(reduce(group, [grads] * 3, [1, 10, 1000])[0]["w"], grads["w"])


def test_a_gradient_not_added_is_zero_and_none_if_nobody_added_it(pair):
    group, ones = reducers(pair, FOUR, bucket_bytes=800), np.ones(100, np.float32)
    reduce(group, [dict.fromkeys(FOUR, ones * 9)] * 2)
    reduce(group, [{"a": ones * 4}, {}], sync=False)
    for result in reduce(group, [{"b": ones, "d": None}, {"b": ones * 3, "c": ones}]):
        assert [result[name][0] for name in "abc"] == [1, 1, 0.25] and result["d"] is None
    assert reduce(group, [{}, {}]) == [dict.fromkeys(FOUR)] * 2
    assert reduce(reducers(pair, {}), [{}, {}]) == [{}, {}]


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_weight_0_contributes_nothing_and_no_weight_at_all_gives_zeros(pair, dtype):
    def grads(value):
        return {"w": np.full(2, value, dtype), "t": SparseRows([1], np.full(1, value, dtype))}

    group = reducers(pair, dict.fromkeys("wt", np.zeros(2, dtype)), sparse=["t"])
    reduce(group, [grads(np.nan)] * 2, [0, 0], sync=False)
    for result in reduce(group, [grads(np.nan), grads(3)], [0, 5]):
        assert result["w"].tolist() == [3, 3] and result["t"].values.tolist() == [3]
    for result in reduce(group, [grads(np.nan)] * 2, [0, 0]):
        assert result["w"].tolist() == [0, 0] and result["t"].values.size == 0


def test_buckets_start_in_one_order_as_they_fill_with_nobody_waiting(pair):
    started = []

    def spy(inputs, *args, **options):
        started.append([int(x[0]) for x in inputs])
        return collective.Client.all_reduce(pair[0], inputs, *args, **options)

    grads = {name: np.full(100, n, np.float32) for n, name in enumerate(FOUR)}
    first, second = reducers(pair, FOUR, bucket_bytes=[400, 800])
    with mock.patch.object(pair[0], "all_reduce", spy):
        step = first.step()
        step.add("a", grads["a"])
        step.add("d", grads["d"])
        # The other rank's weight is not known yet.
        assert started == []
        other = begin(second, grads)
        eventually(lambda: started == [[3]])
        step.add("c", grads["c"])
        assert started == [[3]]
        step.add("b", grads["b"])
        assert started == [[3], [1, 2], [0]]
    np.testing.assert_equal([outcome(step.finish()), outcome(other)], [grads] * 2)


def test_none_lets_a_bucket_start_without_that_gradient(pair):
    steps = [reducer.step() for reducer in reducers(pair, FOUR, bucket_bytes=400)]
    with mock.patch.object(pair[0], "all_reduce", wraps=pair[0].all_reduce) as spy:
        steps[0].add("d", None)
        steps[0].add("c", FOUR["c"])
        eventually(lambda: spy.call_count == 2)
    with pytest.raises(collective.UsageError, match="already"):
        steps[0].add("d", FOUR["d"])
    assert [outcome(work)["d"] for work in [step.finish() for step in steps]] == [None] * 2


def test_reducers_keep_apart_from_one_another_and_from_the_users_calls(pair):
    (a0, a1), (b0, b1) = reducers(pair, ONE), reducers(pair, ONE)
    works = [pair[0].all_reduce(1)]
    works += [begin(r, {"w": np.full(3, x)}) for r, x in [(a0, 1.0), (b0, 10.0), (b1, 30.0)]]
    works += [begin(a1, {"w": np.full(3, 3.0)}), pair[1].all_reduce(1)]
    assert [outcome(work)["w"][0] for work in works[1:5]] == [2, 20, 20, 2]
    assert outcome(works[0]) == 2


@pytest.mark.parametrize("sync", [True, False])
def test_gradients_may_be_strided_swapped_or_the_last_results(pair, sync):
    base = np.arange(24.0).reshape(4, 6)
    odd = {"t": base.T, "r": base[::-1], "s": base.astype(">f8"), "b": np.broadcast_to(2.0, 5)}
    group = reducers(pair, odd)
    grads = [odd, {name: np.array(3 * x, order="C") for name, x in odd.items()}]
    for _ in range(2):
        results = reduce(group, grads, [3, 1], sync)
        grads = results if sync else reduce(group, [{}, {}], [0, 0])
        np.testing.assert_equal(grads, [{name: 1.5 * x for name, x in odd.items()}] * 2)


def test_an_accumulated_gradient_is_the_users_again_at_once(pair):
    group, buffer = reducers(pair, ONE), np.zeros(3)
    for value in 1, 2, 6:
        buffer[:] = value
        results = reduce(group, [{"w": buffer}] * 2, sync=value == 6)
    assert results[0]["w"].tolist() == [3] * 3


@pytest.mark.parametrize("compress", [None, "int8"])
def test_no_step_after_the_first_allocates_anything_large(pair, compress):
    params = {n: np.zeros((512, 512), np.float32) for n in range(4)}
    group = reducers(pair, params, compress=compress)
    grads = [params, {n: x.T for n, x in params.items() if n}]

    def steps(weights):
        reduce(group, grads, weights, sync=False)
        reduce(group, grads, weights)

    steps([1, 1])
    tracemalloc.start()
    try:
        with mock.patch.object(collective.Client, "empty", side_effect=AssertionError):
            steps([1, 1])
            steps([2, 5])
        assert tracemalloc.get_traced_memory()[1] < params[0].nbytes / 2
    finally:
        tracemalloc.stop()


def test_sparse_rows_add_up_and_come_out_sorted_and_unique(trio):
    group = reducers(trio, {"t": np.zeros((10, 2), np.float32)}, sparse="t")
    values = np.arange(6, dtype=np.float32).reshape(3, 2) * 4
    grads = [SparseRows(np.array([7, 2, 7], np.uint8), values), SparseRows([2], values[2:])]
    for result in reduce(group, [{"t": grads[0]}, {"t": grads[1]}, {}], [1, 2, 1]):
        indices, means = result["t"]
        assert (indices.dtype, means.dtype) == (np.int64, np.float32)
        assert (indices.tolist(), means.tolist()) == ([2, 7], [[10, 13], [4, 6]])
    empty = reduce(group, [{"t": SparseRows([], values[:0])}, {}, {}])[2]["t"]
    assert (empty.indices.shape, empty.values.shape) == ((0,), (0, 2))
    assert reduce(group, [{}] * 3) == [{"t": None}] * 3


def test_torch_hooks_train_as_one_process_does_and_get_tensors():
    torch = pytest.importorskip("torch", reason="needs the torch extra")

    def build():
        torch.manual_seed(0)
        layers = torch.nn.Embedding(9, 4, sparse=True), torch.nn.Linear(4, 3), torch.nn.Tanh()
        model = torch.nn.Sequential(*layers).double()
        return model, torch.optim.SGD(model.parameters(), 0.5)

    def train(client):
        model, optimizer = models[client.rank]
        params = dict(model.named_parameters())
        reducer = GradientReducer(client, params, bucket_bytes=8, sparse=["0.weight"])
        for name, p in params.items():
            p.register_post_accumulate_grad_hook(lambda p, name=name: add(step, name, p.grad))
        for _ in range(3):
            mine = collective.train.shard_batch(client, tokens)
            step = reducer.step(len(mine))
            model(mine).square().mean().backward()
            for name, grad in step.finish().wait().items():
                if isinstance(grad, SparseRows):
                    rows, shape = grad.indices[None], params[name].shape
                    grad = torch.sparse_coo_tensor(rows, grad.values, shape, check_invariants=True)
                params[name].grad = grad
            optimizer.step()
            # This makes the next gradients lie in the results.
            optimizer.zero_grad(set_to_none=False)

    def add(step, name, grad):
        step.add(name, SparseRows(grad._indices()[0], grad._values()) if grad.is_sparse else grad)

    tokens, models = torch.tensor([1, 5, 1, 8, 5, 0, 2]), [build() for _ in range(3)]
    collective.run(train, devices=2, environ=False)
    model, optimizer = models[2]
    for _ in range(3):
        model(tokens).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    for got, expected in zip(models[1][0].parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(got, expected, rtol=0, atol=1e-14)


@pytest.mark.parametrize(
    ("params", "options", "words"),
    [
        (FOUR | {"c": np.zeros(99, np.float32)}, {}, ["parameter 'c'", "[100]", "float32[99]"]),
        (FOUR | {"c": np.zeros(100)}, {}, ["parameter 'c'", "float64[100]"]),
        (FOUR | {"e": np.zeros(1)}, {}, ["parameter 'e'", "missing"]),
        (FOUR, {"sparse": ["b"]}, ["parameter 'b'", "sparse"]),
        (dict(reversed(FOUR.items())), {}, ["order", "'a' at index 0", "'d' at index 0"]),
        (FOUR, {"bucket_bytes": 1}, ["bucket_bytes", "[1]"]),
        (FOUR, {"compress": "int8"}, ["compress", "int8"]),
    ],
)
def test_ranks_that_differ_are_told_where_and_the_group_goes_on(trio, params, options, words):
    group = [GradientReducer(trio[0], params, **options), *reducers(trio[1:], FOUR)]
    for _ in range(2):
        errors = [outcome(work) for work in [begin(r, {"d": FOUR["d"]}) for r in group]]
        for word in [*words, "test_reducer.py:"]:
            assert blamed(errors, MismatchError, word) == [(0,)] * 3
    assert each(trio, lambda client: client.all_reduce(1)) == [3] * 3


@pytest.mark.parametrize(
    ("name", "grad", "words"),
    [
        ("w", np.ones(3), "added to this step already"),
        ("x", np.ones(3), "no parameter of that name"),
        ("v", np.ones((3, 1)), r"float64\[3,1\], but the parameter is float64\[3\]"),
        ("v", np.ones(3, np.float32), r"float32\[3\], but"),
        ("v", [1.0, 2, 3], "list is not an array"),
        ("v", SparseRows([0], np.ones(1)), "`sparse` does not name it"),
        ("t", np.ones(3), "takes SparseRows"),
        ("t", SparseRows([3], np.ones(1)), "index 3, in a table of 3"),
        ("t", SparseRows([-1], np.ones(1)), "negative index"),
        ("t", SparseRows([0.5], np.ones(1)), "must be integers"),
        ("t", SparseRows([0, 1], np.ones(1)), "2 indices"),
        ("t", SparseRows([0], np.ones((1, 2))), r"values are float64\[1,2\]"),
    ],
)
def test_a_bad_gradient_is_named_and_the_step_goes_on_without_it(pair, name, grad, words):
    first, second = reducers(pair, dict.fromkeys("wvt", np.zeros(3)), sparse=["t"])
    step = second.step()
    step.add("w", np.full(3, 4.0))
    with pytest.raises(UsageError, match=f"gradient of '{name}' on rank 1: .*{words}") as raised:
        step.add(name, grad)
    assert raised.value.ranks == (1,)
    for work in begin(first, {}), step.finish():
        np.testing.assert_equal(outcome(work), {"w": np.full(3, 2.0), "v": None, "t": None})


@pytest.mark.parametrize("weight", [-1, np.nan, np.inf, "2", None])
def test_a_bad_weight_voids_that_step_everywhere_and_keeps_what_was_accumulated(pair, weight):
    group = reducers(pair, ONE)
    reduce(group, [{"w": np.full(3, 6.0)}] * 2, sync=False)
    with pytest.raises(UsageError, match="weight must be"):
        group[1].step(weight)
    assert blamed([outcome(begin(group[0], {"w": np.ones(3)}))], MismatchError) == [(1,)]
    assert reduce(group, [{"w": np.full(3, 2.0)}] * 2)[0]["w"].tolist() == [4] * 3


def test_steps_cannot_overlap(pair):
    first, second = reducers(pair, ONE)
    step = first.step()
    with pytest.raises(UsageError, match="still open"):
        first.step()
    assert step.finish() is step.finish()
    with pytest.raises(UsageError, match="not done"):
        first.step()
    with pytest.raises(UsageError, match="has been finished"):
        step.add("w", np.ones(3))
    assert outcome(begin(second, {})) == outcome(step.finish()) == {"w": None}


@pytest.mark.parametrize(
    ("params", "options", "words"),
    [
        ([np.zeros(1)], {}, "must be a dict"),
        ({"n": np.zeros(1, int)}, {}, r"params\['n'\]: it is int64"),
        ({"n": "text"}, {}, r"params\['n'\]"),
        ({"n": np.zeros(())}, {"sparse": ["n"]}, "no rows"),
        (ONE, {"sparse": ["x"]}, "'x', which is not in params"),
        (ONE, {"bucket_bytes": ()}, "at least one"),
        (ONE, {"bucket_bytes": 0}, "1 or more"),
        (ONE, {"compress": "int4"}, "compress must be"),
    ],
)
def test_bad_options_are_refused_and_use_up_nothing(pair, params, options, words):
    with pytest.raises(UsageError, match=words):
        GradientReducer(pair[0], params, **options)
    assert reduce(reducers(pair, ONE), [{}, {}]) == [{"w": None}] * 2


def test_a_rank_that_leaves_in_mid_step_is_named_by_this_step_and_the_next():
    with cluster([1, 1]) as clients:
        first, second = reducers(clients, FOUR, bucket_bytes=1)
        work = begin(first, FOUR)
        second.step().add("d", FOUR["d"])
        outcome(clients[1].close(timeout=0.1))
        assert blamed([outcome(work), outcome(begin(first, FOUR))]) == [(1,)] * 2
