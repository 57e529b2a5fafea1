"""A huge number in any argument or option is refused at once, or else simply works."""

import dataclasses

import numpy as np
import pytest

import collective
from collective import ConfigError, UsageError, train
from tests.jobs import cluster, each
from tests.processes import PROMPT

X = np.arange(4.0)
# The last has more digits than Python will print.
BEYOND_FLOATS = [10**400, -(10**400), 10**5000]
BEYOND_64_BITS = [2**64, 2**70, -(2**70), *BEYOND_FLOATS]

INTEGERS = {
    "root": lambda c, n: c.broadcast(X, root=n),
    "reduce's root": lambda c, n: c.reduce(X, root=n),
    "gather's root": lambda c, n: c.gather(X, root=n),
    "scatter's root": lambda c, n: c.scatter(X, root=n),
    "dst": lambda c, n: c.send(X, n),
    "src": lambda c, n: c.recv(n),
    "send's tag": lambda c, n: c.send(X, 0, tag=n),
    "recv's tag": lambda c, n: c.recv(tag=n),
    "color": lambda c, n: c.split(n),
    "key": lambda c, n: c.split(0, key=n),
    "op": lambda c, n: c.all_reduce(X, n),
    "value": lambda c, n: c.all_reduce(n),
    "values": lambda c, n: c.all_reduce([n, 1]),
    "out": lambda c, n: c.all_reduce(X, out=n),
    "name": lambda c, n: c.barrier(name=n),
    "compress": lambda c, n: c.all_reduce(X, compress=n),
    "min_nodes": lambda c, n: c.reform(min_nodes=n),
    "amount": lambda c, n: c.store.add("key", n),
    "store's key": lambda c, n: c.store.get(n),
    "length": lambda c, n: c.empty(n),
    "shape": lambda c, n: c.empty((0, n)),
    "dtype": lambda c, n: c.empty(1, n),
    "version": lambda c, n: train.sync_state(c, X, n),
    "steps": lambda c, n: train.GradientAccumulator(n),
    "bucket_bytes": lambda c, n: train.GradientReducer(c, {"w": X}, bucket_bytes=n),
    "limits": lambda c, n: train.assign_buckets([X], [n]),
    "sparse": lambda c, n: train.assign_buckets([X], [8], sparse=[n]),
    "total": lambda c, n: train.shard_indices(c, n),
    "axis": lambda c, n: train.shard_batch(c, X, n),
    "parameter": lambda c, n: train.GradientReducer(c, {"w": X}).step().add(n, X),
    "gradient": lambda c, n: train.GradientAccumulator(1).add(n),
    "rows": lambda c, n: train.GradientAccumulator(1).add(train.SparseRows([n], np.ones((1, 2)))),
}
TIMEOUTS = {
    "all_reduce": lambda c, n: c.all_reduce(X, timeout=n),
    "message": lambda c, n: (c.send(X, c.rank, timeout=n), c.recv(timeout=n))[1],
    "store": lambda c, n: c.store.set("key", 1, timeout=n),
    "joiners": lambda c, n: c.joiners(timeout=n),
    "split": lambda c, n: c.split(0, timeout=n),
    "sync_state": lambda c, n: train.sync_state(c, X, 0, timeout=n),
    "on_main": lambda c, n: train.on_main(c, int, timeout=n),
    "reform": lambda c, n: c.reform(timeout=n),
}
REALS = {
    **TIMEOUTS,
    "wait": lambda c, n: c.barrier().wait(n),
    "close": lambda c, n: c.close(timeout=n),
    "weight": lambda c, n: c.all_reduce(X, "mean", weight=n),
    "step's weight": lambda c, n: train.GradientReducer(c, {"w": X}).step(n),
}


@pytest.mark.parametrize(
    ("call", "numbers"),
    [pytest.param(call, BEYOND_64_BITS, id=name) for name, call in INTEGERS.items()]
    + [pytest.param(call, BEYOND_FLOATS, id=name) for name, call in REALS.items()],
)
def test_a_huge_argument_is_a_usage_error_and_the_group_goes_on(call, numbers):
    with cluster([1]) as (client,):
        # The C core makes the repeats of these.
        for _ in range(2):
            client.all_reduce(X).wait(), client.all_reduce(X, "mean", weight=1).wait()
        for number in numbers:
            with pytest.raises(UsageError) as caught:
                call(client, number).wait(PROMPT)
            assert len(str(caught.value)) < 300 and "set_int_max_str" not in str(caught.value)
            assert client.all_reduce(1).wait(PROMPT) == 1


@pytest.mark.parametrize("min_nodes", [4097, 2**63 - 1])
def test_more_nodes_than_a_job_can_have_are_not_waited_for(min_nodes):
    with cluster([1]) as (client,), pytest.raises(UsageError, match="min_nodes"):
        client.reform(min_nodes=min_nodes).wait(PROMPT)


@pytest.mark.parametrize("seconds", [2**70, 1e308])
def test_a_time_out_that_a_float_holds_is_as_good_as_none(seconds):
    options = dict.fromkeys(["timeout", "connect_timeout", "peer_timeout", "warn_after"], seconds)
    with cluster([1, 1], **options) as clients:
        for name, call in TIMEOUTS.items():
            works = [call(client, seconds) for client in clients]
            results = [work.wait(seconds) for work in works]
            clients = results if name == "reform" else clients
        assert each(clients, lambda client: client.close(timeout=seconds)) == [None, None]


@pytest.mark.parametrize("option", [field.name for field in dataclasses.fields(collective.Config)])
def test_a_huge_option_is_a_config_error(option):
    for number in BEYOND_FLOATS:
        with pytest.raises(ConfigError, match=option) as caught:
            collective.Config(**{option: number})
        assert len(str(caught.value)) < 400 and "set_int_max_str" not in str(caught.value)
