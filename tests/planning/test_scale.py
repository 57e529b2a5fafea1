"""One node's planning among a thousand, bounded in memory and in counted calls."""

import itertools
import sys
import tracemalloc

import pytest

from collective.formats import Format
from collective.ops.all_gather import AllGather
from collective.ops.all_reduce import AllReduce
from collective.ops.all_to_all import AllToAll
from collective.ops.scan import Scan
from collective.planning.levels import views
from collective.planning.lowering import lower
from collective.planning.topology import Topology
from collective.planning.tuning import Setting
from collective.values.tree import alone
from tests.model import STRATEGIES
from tests.planning.test_schedules import LARGE, SLOW, SMALL, signatures

NODES = 1024
LAYOUTS = {
    "hosts": [[1]] * NODES,
    "hosts of 8": [[1] * 8] * (NODES // 8),
    "one host": [[1] * NODES],
    "lopsided": [[1] * (NODES // 2)] + [[1]] * (NODES // 2),
}
# Planning may make this many calls for each node and for each instruction that it writes. Following
# the whole cluster's ring takes thousands.
CALLS = 30
MAX_BYTES = 10 << 20


def plan(kind, signature, setting, node):
    views.clear()
    return lower(kind.flows(signature, setting), setting, node, {node: 0}, {node: 1})


def counted(function, *arguments):
    """Return the result, and the number of calls that it took, those of built-in functions too."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event in ("call", "c_call")

    sys.setprofile(count)
    try:
        return function(*arguments), calls
    finally:
        sys.setprofile(None)


def peak_of(function, *arguments):
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def check(kind, signature, setting, node):
    program, calls = counted(plan, kind, signature, setting, node)
    assert calls < CALLS * (NODES + len(program.instructions)), kind
    assert peak_of(plan, kind, signature, setting, node) < MAX_BYTES, kind


def every_call(share):
    scan = alone((Format.FLOAT32.value, (share,))), "sum", False
    return signatures(NODES, share, root=0) | {Scan: scan}


def test_every_large_call_is_planned_in_linear_work_and_little_memory():
    for kind, signature in every_call(LARGE).items():
        check(kind, signature, Setting(Topology.of(LAYOUTS["hosts"])), 0)


@pytest.mark.parametrize("layout", ["one host", "lopsided"])
def test_so_is_a_call_with_a_root_at_each_place_on_a_wide_host(layout):
    signature = every_call(SMALL)[AllGather]
    check(AllGather, signature, Setting(Topology.of(LAYOUTS[layout])), 3)


def test_a_ragged_all_to_all_reads_only_a_row_and_a_column_of_its_signature():
    row = tuple((Format.UINT8.value, (1 + target % 7,)) for target in range(NODES))
    check(AllToAll, (True, (row,) * NODES), Setting(Topology.of(LAYOUTS["hosts"])), 700)


@SLOW
@pytest.mark.parametrize(
    ("layout", "strategy"),
    [
        pair
        for pair in itertools.product(LAYOUTS, [*STRATEGIES, "reproducible"])
        # There the program itself is quadratic: one node sends 512 hosts' chunks to 511 nodes each.
        if pair != ("lopsided", "centralized")
    ],
)
def test_so_is_every_call_of_any_size_with_any_strategy_on_any_layout(layout, strategy):
    topology = Topology.of(LAYOUTS[layout])
    in_order = strategy == "reproducible"
    setting = Setting(topology, "auto", "auto" if in_order else strategy, in_order, True)
    for share, node in ((SMALL, 0), (LARGE, 333)):
        for kind, signature in every_call(share).items():
            check(kind, signature, setting, node)


@pytest.mark.parametrize("hosts", [[[1, 1]], [[2, 1], [1]], [[1]] * 8], ids=str)
def test_small_all_reduces_differ_only_in_their_counts(hosts):
    setting = Setting(Topology.of(hosts))

    def per_element(count):
        signature = alone((Format.FLOAT32.value, (count,))), "mean", False, None
        ranks = setting.topology.nodes[0]
        inputs, outputs = ({rank: 2 * rank + side for rank in ranks} for side in (0, 1))
        program = lower(AllReduce.flows(signature, setting), setting, 0, inputs, outputs)
        return [i._replace(count=i.count / count) for i in program.instructions]

    assert per_element(1) == per_element(7) == per_element(4096)
