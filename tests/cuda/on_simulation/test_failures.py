"""A GPU's failure fails the call on every rank, and names the GPU and its rank."""

import gc
import threading

import cupy
import numpy as np
import pytest

import collective
from tests.cuda.gpus import PATIENCE, get, put
from tests.cuda.simulation.machine import LAUNCH_FAILURE, OUT_OF_MEMORY
from tests.jobs import cluster, each

# In each, rank 2 is on cuda:2.
LAYOUTS = {
    "one node": [["cuda:0", "cuda:1", "cuda:2", "cpu"]],
    "two nodes": [["cuda:0", "cpu"], ["cuda:2", "cuda:3"]],
}
SIZE = 4_000_000


@pytest.fixture(params=LAYOUTS.values(), ids=LAYOUTS)
def group(request):
    with cluster(request.param) as group:
        yield group


def inputs(group, size=SIZE):
    return [put(np.ones(size, np.float32), client.device) for client in group]


def assert_all_fail(group, arrays, cause):
    for work in [c.all_reduce(x) for c, x in zip(group, arrays, strict=True)]:
        with pytest.raises(collective.PeerLostError, match=f"(?s)cuda:2 failed.*{cause}") as caught:
            work.wait(PATIENCE)
        assert caught.value.ranks == (2,)


@pytest.mark.parametrize("step", [1, 2], ids=["dense", "strided"])
def test_a_gpu_that_dies_in_a_call(machine, group, step):
    arrays = [array[::step] for array in inputs(group)]
    machine.crash(2)
    assert_all_fail(group, arrays, "cudaErrorLaunchFailure")
    machine.repair()
    assert all((get(array) == 1).all() for array in arrays)


def test_a_gpu_that_died_in_the_users_work(machine, group):
    arrays = inputs(group, 10)
    machine.gpus[2].error = LAUNCH_FAILURE
    assert_all_fail(group, arrays, "cudaErrorLaunchFailure")


def test_no_memory_for_the_result_and_then_reform(machine, group):
    # These are too large for what the other tests have dropped.
    arrays = inputs(group, SIZE + 100_000)
    gc.collect()
    with cupy.cuda.Device(2):
        collective.devices.cuda.open_device(2)._results.reclaim(wait=True)
        cupy.get_default_memory_pool().free_all_blocks()
    machine.refuse("cudaMalloc", 2, OUT_OF_MEMORY)
    assert_all_fail(group, arrays, "OutOfMemoryError")
    machine.repair()
    clients = each(group, lambda client: client.reform(min_nodes=client.num_nodes))
    for work in [c.all_reduce(x[:5]) for c, x in zip(clients, arrays, strict=True)]:
        assert get(work.wait(PATIENCE)).tolist() == [4] * 5


def test_an_array_on_the_wrong_gpu_is_a_usage_error(group):
    arrays = inputs(group, 10)
    arrays[2] = arrays[0]
    for c, work in [(c, c.all_reduce(x)) for c, x in zip(group, arrays, strict=True)]:
        kind = collective.UsageError if c.rank == 2 else collective.MismatchError
        with pytest.raises(kind, match="on cuda:0, but this rank's device is cuda:2"):
            work.wait(PATIENCE)
    assert each(group, lambda client: client.all_reduce(1)) == [4] * 4


def test_neither_the_loop_nor_the_caller_waits_for_a_gpu(machine, group):
    arrays = inputs(group)
    machine.callers.clear()
    each(group, lambda c: c.all_reduce({"a": arrays[c.rank][::2], "b": arrays[c.rank], "c": 1.0}))
    each(group, lambda c: c.broadcast(None if c.rank else arrays[0]))
    loops = {thread.ident for thread in threading.enumerate() if thread.name == "collective"}
    assert len(loops) == group[0].num_nodes
    calls = {name for name, thread in machine.callers if thread in {*loops, threading.get_ident()}}
    assert not [name for name in calls if any(map(name.count, ["Synchronize", "Host", "Module"]))]
