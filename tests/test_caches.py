"""The caches share one bound, and it holds for the memory that they really take."""

import contextlib
import ctypes
import gc
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import collective
from collective import caches
from collective.address import as_ip
from collective.caches import Cache, memoized
from collective.calls.sites import is_library
from collective.formats import native_format
from collective.planning.levels import views
from collective.planning.lowering import lower
from collective.planning.topology import Topology
from collective.planning.tuning import Setting
from collective.values import inline
from collective.values.keys import restore_keys, sort_keys
from tests.calls.kit import in_core, needs_core
from tests.jobs import cluster, each
from tests.planning.test_schedules import LARGE, SMALL, signatures
from tests.processes import Job

LIMIT = 1 << 18


class Mallinfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in ["a", "b", "c", "d", "mapped", "e", "f", "used", "g", "h"]
    ]


def heap_bytes():
    """What malloc has given out, which covers the core's plans and Python's large objects."""
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo is None:
        pytest.skip("needs glibc's mallinfo2")
    mallinfo.restype = Mallinfo
    return (info := mallinfo()).used + info.mapped


def forget():
    for cache in caches._budget.living():
        cache.clear()
    gc.collect()


@pytest.fixture(autouse=True)
def small_bound(monkeypatch):
    monkeypatch.setattr(caches._budget, "limit", LIMIT)
    monkeypatch.setattr(caches, "_BYTES_PER_NODE", 0)
    forget()


@contextlib.contextmanager
def keeps_at_most(nbytes):
    """Python's objects that are made in here, and outlive it, take no more than this."""
    tracemalloc.start()
    try:
        yield
        gc.collect()
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept <= nbytes


def test_all_caches_share_the_bound_and_keep_most_of_what_fits():
    first, second = Cache(), Cache()
    for number in range(100):
        (first, second)[number % 2].put(number, "value", 4000)
        assert caches.held_bytes() <= LIMIT
    assert first.entries and second.entries and caches.held_bytes() > LIMIT * 3 / 4


def test_an_entry_that_would_crowd_out_all_others_is_not_kept():
    cache = Cache()
    cache.put("small", 1, 100)
    cache.put("large", 2, LIMIT)
    assert cache.entries == {"small": 1}


def test_a_cache_that_has_gone_leaves_its_room_to_the_others():
    Cache().put("key", 1, LIMIT * 3 // 4)
    cache = Cache()
    for number in range(75):
        cache.put(number, 1, LIMIT // 110)
    assert len(cache.entries) == 75


def test_a_memoized_function_runs_once_for_each_argument():
    seen = []
    double = memoized(lambda number: seen.append(number) or 2 * number)
    assert [double(number) for number in (1, 2, 1, 2)] == [2, 4, 2, 4] and seen == [1, 2]


def keys_of_a_dict(number):
    order = sort_keys(tuple(f"слой {number}.{index}.weight" for index in range(100)))
    restore_keys(order[1], order.places)


def form_of_an_array(number):
    inline.unpack(inline.pack(np.empty((0, number + 300, *[1] * 30)), 1 << 10))
    inline.read_form(inline._form((0, np.dtype("f4"), (number + 300,) * 30)))


@pytest.mark.parametrize(
    ("use", "times"),
    [
        (keys_of_a_dict, 20),
        (form_of_an_array, 300),
        (lambda number: as_ip(f"{number}{'.name' * 200}"), 500),
        (lambda number: is_library(f"{number}{'/folder' * 200}"), 500),
        (lambda number: native_format(np.dtype([(f"{number}" * 20000, "f4")])), 30),
    ],
    ids=["keys", "forms", "addresses", "call sites", "dtypes"],
)
def test_a_cache_keeps_no_more_real_memory_than_the_bound(use, times):
    use(times)
    with keeps_at_most(LIMIT * 1.25):
        for number in range(times):
            use(number)


@pytest.mark.parametrize(("hosts", "nodes", "ranks"), [(24, 1, 1), (3, 3, 3), (1, 1, 24)])
def test_a_views_edges_take_no_more_than_it_is_counted_for(hosts, nodes, ranks, monkeypatch):
    # The view must not be dropped to make room.
    monkeypatch.setattr(caches._budget, "limit", 1 << 30)
    size = hosts * nodes * ranks
    node_of = tuple(rank // ranks for rank in range(size))
    topology = Topology(node_of, tuple(node // nodes for node in node_of))
    setting, places = Setting(topology, "auto", "auto"), dict.fromkeys(range(ranks), 0)
    calls = [*signatures(size, LARGE, 0).items()]
    for root in range(size):
        calls += [*signatures(size, SMALL, root).items()][1:3]
    calls += signatures(size, SMALL, 0).items()

    def plan():
        for kind, signature in calls:
            lower(kind.flows(signature, setting), setting, 0, places, places)

    plan()
    assert views.entries
    counted = caches.held_bytes()
    views.clear()
    with keeps_at_most(counted):
        plan()


@pytest.mark.parametrize("without_core", [(), (0, 1)], ids=["core", "python"])
@pytest.mark.parametrize(("leaves", "calls"), [(50, 60), (1, 120)], ids=["nested", "lone"])
def test_plans_and_recipes_keep_no_more_real_memory_than_the_bound(without_core, leaves, calls):
    value = {f"w{index}": np.ones((2, 2)) for index in range(leaves)}
    with cluster([1, 1], without_core=without_core) as clients:
        each(clients, lambda c: c.all_reduce(value))
        before = heap_bytes()
        with keeps_at_most(LIMIT * 1.25):
            for size in range(calls):
                value["w0"] = np.ones(size)
                totals = each(clients, lambda c: c.all_reduce(value))
                assert [total["w0"].sum() for total in totals] == [2 * size] * 2
        assert caches.held_bytes() > LIMIT / 2 and heap_bytes() - before < LIMIT * 1.25


@needs_core
def test_a_recipe_that_was_dropped_is_learned_again_and_so_is_its_size_class():
    with cluster([1, 1]) as clients:
        for sizes in (300, 301, 302), (303, 304, 305):
            for size in sizes[:2]:
                each(clients, lambda c, size=size: c.all_reduce(np.ones(size)))
            with in_core():
                totals = each(clients, lambda c, size=sizes[2]: c.all_reduce(np.ones(size)))
            assert [total.sum() for total in totals] == [2 * sizes[2]] * 2
            for client in clients:
                client._queue.fast_path._recipes.clear()


MANY_SHAPES = """
import psutil
value = {f"layer {index}": np.ones((2, 2), np.float32) for index in range(2000)}
client.all_reduce(value).wait()
before = psutil.Process().memory_info().rss
for size in range(500):
    value["layer 0"] = np.ones(size, np.float32)
    assert client.all_reduce(value).wait()["layer 0"].sum() == 2 * size
answer = psutil.Process().memory_info().rss - before
"""


@pytest.mark.slow
def test_500_calls_on_2000_leaves_grow_a_process_by_about_the_bound():
    with Job("shm", num_nodes=2) as job:
        puppets = [job.away(node_rank=rank) for rank in range(2)]
        for puppet in puppets:
            puppet.tell(MANY_SHAPES)
        growth = [puppet.answer() for puppet in puppets]
    print(growth)
    assert max(growth) < 40 << 20


def test_no_cache_is_bounded_by_a_count():
    """`functools.cache` is for functions with a handful of arguments, such as the dtypes."""
    sources = Path(collective.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if re.search("lru_cache", path.read_text())] == []


def test_a_reform_forgets_the_views_of_the_last_epochs_groups():
    with cluster([1, 2]) as clients:
        groups = each(clients, lambda client: client.split(client.rank < 2))
        each(groups, lambda group: group.all_reduce(1.0))
        assert any(topology.size == 2 for topology, _ in views.entries)
        each(clients, lambda client: client.reform())
        assert all(topology.size == 3 for topology, _ in views.entries)
