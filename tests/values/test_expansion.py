"""`x = [x, x]`, thirty times over, is refused at once, as whichever argument it is given."""

import functools
import inspect

import numpy as np
import pytest

import collective
from collective import CollectiveError, ConfigError, UsageError, train
from collective.values.expansion import check_expansion
from tests.jobs import cluster, each, errors

X = np.ones(2)


def doubled(double, leaf, depth=30):
    return functools.reduce(lambda x, _: double(x), range(depth), leaf)


# The values are made late, since pytest would print a failing test's arguments.
HUGE = {
    "lists of arrays": lambda: doubled(lambda x: [x, x], X),
    "empty lists": lambda: doubled(lambda x: [x, x], []),
    "tuples of numbers": lambda: doubled(lambda x: (x, x), 1),
    "dicts of None": lambda: doubled(lambda x: {"a": x, "b": x}, None),
    "wide lists of text": lambda: doubled(lambda x: [x] * 1000, "text", 4),
}
# These are good values for the arguments that have no default.
GOOD = {
    "x": X,
    "parts": [X, X],
    "dst": 0,
    "color": 0,
    "key": "k",
    "keys": ["k"],
    "value": 1,
    "n": 1,
}
GOOD |= {"shape": 1, "arrays": [X], "limits": 1, "params": {"w": X}, "batch": X, "base": 0}
GOOD |= {"state": X, "version": 0, "fn": int, "steps": 1, "total": 2}


@pytest.fixture(scope="module")
def clients():
    with cluster([1, 1], without_core=[1]) as clients:
        yield clients


@pytest.fixture(params=HUGE)
def huge(request):
    return HUGE[request.param]


def with_each_argument(function, huge, skip=()):
    """Yield calls' arguments in which one after another is huge."""
    parameters = inspect.signature(function).parameters
    good = {name: GOOD[name] for name, p in parameters.items() if p.default is p.empty}
    return ((name, good | {name: huge()}) for name in parameters if name not in skip)


def refuses(function, arguments):
    try:
        result = function(**arguments)
        if isinstance(result, collective.Work):
            result.wait(30)
    except UsageError:
        return True
    return False


COLLECTIVES = [
    "all_reduce",
    "reduce",
    "scan",
    "broadcast",
    "all_gather",
    "gather",
    "scatter",
    "reduce_scatter",
]


@pytest.mark.parametrize("method", [*COLLECTIVES, "all_to_all", "barrier", "split", "joiners"])
def test_a_collective_refuses_it_and_the_group_goes_on(clients, huge, method):
    flags = "ragged", "exclusive"
    for name, arguments in with_each_argument(getattr(clients[0], method), huge, flags):
        if method == "split" and name == "color":
            arguments["key"] = 0
        raised = errors(clients, lambda c, given=arguments: getattr(c, method)(**given))
        assert type(raised[0]) is UsageError and isinstance(raised[1], CollectiveError), name
    assert each(clients, lambda c: c.all_reduce(1)) == [2, 2]


def test_a_ragged_gather_refuses_it_after_a_repeat(clients, huge):
    for _ in range(2):
        assert each(clients, lambda c: c.all_gather([1], ragged=True)) == [[[1], [1]]] * 2
    raised = errors(clients, lambda c: c.all_gather(huge(), ragged=True))
    assert [type(error) for error in raised] == [UsageError] * 2


def test_messages_and_the_store_refuse_it(clients, huge):
    for client in clients:
        store = [
            getattr(client.store, name) for name in ["set", "get", "add", "check", "wait", "delete"]
        ]
        for function in client.send, client.recv, client.empty, *store:
            for name, arguments in with_each_argument(function, huge):
                # A dict stands for its keys.
                if name != "keys" or not isinstance(arguments[name], dict):
                    assert refuses(function, arguments), (function.__name__, name)
        assert refuses(client.send, {"x": huge(), "dst": 1 - client.rank})
        assert refuses(client.reform, {"min_nodes": huge()})
        assert refuses(client.close, {"timeout": huge()})


def test_the_training_helpers_refuse_it(huge):
    with cluster([1]) as (client,):
        helpers = train.GradientReducer, train.shard_batch, train.shard_indices, train.rank_seed
        helpers += train.sync_state, train.on_main
        partials = [functools.partial(helper, client) for helper in helpers]
        for function in *partials, train.assign_buckets, train.GradientAccumulator:
            for name, arguments in with_each_argument(function, huge):
                assert refuses(function, arguments), (function, name)
        assert refuses(train.GradientAccumulator(1).add, {"grads": huge()})
        rows = train.SparseRows(huge(), X)
        assert refuses(train.GradientAccumulator(1).add, {"grads": rows})
        step = train.GradientReducer(client, {"w": X}).step()
        assert refuses(step.add, {"name": huge(), "grad": X})
        assert refuses(step.add, {"name": "w", "grad": huge()})


def test_every_option_refuses_it(huge):
    for name in inspect.signature(collective.Config).parameters:
        with pytest.raises(ConfigError):
            collective.Config(**{name: huge()})
    with pytest.raises(ConfigError):
        collective.connect(devices=huge(), environ=False)


def test_a_container_counts_each_time_that_it_is_held():
    inner = {"ab": X, "c": ["text", None], "d": [1.0, 2.0]}
    assert check_expansion([inner, inner, 1]) == (3, 13, 5, 16, 36)


def test_a_value_that_repeats_itself_within_the_limits_travels(clients):
    value = doubled(lambda x: [x, x], {"a": "text", "b": 1}, 11)
    assert each(clients, lambda c: c.broadcast(None if c.rank else value)) == [value] * 2


def test_a_value_that_holds_itself_is_refused(clients):
    value = []
    value += [value, value]
    for error in errors(clients, lambda c: c.all_reduce(value)):
        assert type(error) is UsageError and "nested more than 32 deep" in str(error)
    assert refuses(clients[0].store.set, {"key": "k", "value": value})
    assert refuses(train.shard_batch, {"client": clients[0], "batch": value})
