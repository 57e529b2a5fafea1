"""Every collective's flows, run on symbols."""

import random
from collections import Counter

import pytest

from collective.formats import Format
from collective.ops.all_gather import AllGather
from collective.ops.all_reduce import AllReduce
from collective.ops.all_to_all import AllToAll
from collective.ops.broadcast import Broadcast
from collective.ops.gather import Gather
from collective.ops.reduce import Reduce
from collective.ops.reduce_scatter import ReduceScatter
from collective.ops.scatter import Scatter
from collective.planning.topology import Topology
from collective.planning.tuning import Setting
from collective.values.tree import alone
from tests.model import STRATEGIES
from tests.planning.schedule_checker import ScheduleError, prove, whole

# Each rank has this many elements.
SMALL, LARGE = 1, 1 << 22
SLOW = pytest.mark.slow


def signatures(size, each, root):
    part, total = (Format.FLOAT32.value, (each,)), (Format.FLOAT32.value, (each * size,))
    return {
        AllReduce: (alone(total), "sum", False, None),
        Reduce: (alone(total), "sum", root),
        Broadcast: (root, alone(total), ()),
        AllGather: ((alone(part),), False),
        Gather: ((alone(part),), root, False),
        Scatter: (root, (part,) * size),
        ReduceScatter: (alone(total), "sum"),
        AllToAll: (False, ((part,) * size,)),
    }


def flows(setting, each, root):
    calls = signatures(setting.topology.size, each, root).items()
    return {kind.call: kind.flows(signature, setting)[0] for kind, signature in calls}


def proved(flow, topology):
    routes = whole(flow, topology)
    for chunk, transfers in routes:
        prove(chunk, transfers)
    return routes


def uneven(seed):
    """Several hosts of uneven nodes; for odd seeds, a reordered sub-group of them."""
    rng = random.Random(seed)
    hosts = [[rng.randint(1, 3) for _ in range(rng.randint(1, 3))] for _ in range(1 + seed % 5)]
    topology = Topology.of(hosts)
    chosen = rng.sample(range(topology.size), rng.randint(1, topology.size))
    return topology.subset(chosen) if seed % 2 else topology


@pytest.mark.parametrize(
    "n",
    [n if n < 20 or n in (31, 32, 33, 64) else pytest.param(n, marks=SLOW) for n in range(1, 65)],
)
def test_every_strategy_counts_every_rank_once(n):
    topology, seen = Topology.of([[1]] * n if n % 2 else [[1] * n]), set()
    cases = [("auto", SMALL), *((strategy, LARGE) for strategy in STRATEGIES)]
    for strategy, each in cases:
        for name, flow in flows(Setting(topology, "auto", strategy), each, n // 3).items():
            key = name, type(flow.schedule), *getattr(flow.schedule, "shapes", ()), len(flow.chunks)
            if key not in seen:
                proved(flow, topology)
                seen.add(key)


@pytest.mark.parametrize("seed", range(20))
def test_on_uneven_layouts_a_chunk_enters_each_node_and_host_once_in_each_phase(seed):
    topology = uneven(seed)
    for index, strategy in enumerate(STRATEGIES):
        setting = Setting(topology, STRATEGIES[(index + seed) % len(STRATEGIES)], strategy)
        for each in (SMALL, LARGE):
            for name, flow in flows(setting, each, seed % topology.size).items():
                for _, transfers in proved(flow, topology):
                    for place in (topology.node_of, topology.host_of):
                        moves = [t for t in transfers if place[t.source] != place[t.target]]
                        pairs = [(place[t[1]], place[t[2]], not t.contributors) for t in moves]
                        copies = [place[t.target] for t in moves if not t.contributors]
                        assert len(set(pairs)) == len(pairs), name
                        assert len(set(copies)) == len(copies), name
    for flow in flows(Setting(topology, reproducible=True), LARGE, 0).values():
        proved(flow, topology)


@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize("n", [2, 3, 4, 8, 9, 16])
@pytest.mark.parametrize("one_host", [False, True])
def test_large_calls_move_the_fewest_bytes_possible(n, devices, one_host):
    topology = Topology.of([[devices] * n] if one_host else [[devices]] * n)
    total = 4 * LARGE * n * devices
    others = total * (n - 1) // n
    least = {"all_reduce": 2 * others, "reduce": total, "broadcast": total}
    least["all_to_all"] = others * devices
    for name, flow in flows(Setting(topology), LARGE, 1).items():
        load = Counter()
        for chunk, transfers in whole(flow, topology):
            nbytes = flow.arithmetic.given.nbytes(chunk.elements)
            for transfer in transfers:
                source, target = (topology.node_of[rank] for rank in transfer[1:3])
                if source != target:
                    load.update({("out", source): nbytes, ("in", target): nbytes})
        assert max(load.values()) == least.get(name, others), name


@pytest.mark.parametrize("n", [2, 5, 8, 9, 33, 64])
def test_small_calls_take_logarithmic_rounds(n):
    topology = Topology.of([[1]] * n)
    for name, flow in flows(Setting(topology), SMALL, 1).items():
        limit = (n - 1).bit_length() * (2 if name == "all_reduce" else 1)
        assert len({t.round for _, route in whole(flow, topology) for t in route}) <= limit, name


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_checker_catches_every_dropped_doubled_or_mislabelled_transfer(strategy):
    topology = Topology.of([[2], [1, 1]])
    for flow in flows(Setting(topology, strategy, strategy), LARGE, 1).values():
        for chunk, transfers in whole(flow, topology):
            for index, t in enumerate(transfers):
                rest = transfers[:index] + transfers[index + 1 :]
                wrong = [t._replace(contributors=t.contributors + 1)]
                if t.contributors:
                    wrong += [t._replace(contributors=0), t._replace(lowest=t.lowest + 1)]
                for faulty in (rest, [*transfers, t], *([*rest, each] for each in wrong)):
                    with pytest.raises(ScheduleError):
                        prove(chunk, faulty)


def test_the_checker_catches_a_transfer_that_only_one_end_knows_of():
    topology = Topology.of([[1, 1]])
    flow = flows(Setting(topology), SMALL, 0)["broadcast"]

    class Deaf:
        def part(self, view, chunk):
            return () if view.node else flow.schedule.part(view, chunk)

    with pytest.raises(ScheduleError, match="only one end"):
        whole(flow._replace(schedule=Deaf()), topology)
