"""The lowered programs of every collective, proved on all their nodes at once."""

import dataclasses
import itertools
import random
from collections import Counter

import pytest

from collective.formats import Format, Op
from collective.planning.topology import Topology
from collective.planning.tuning import Setting
from collective.program import TEMPORARY, Instruction, Kind, Place
from tests.formats import DTYPES
from tests.model import STRATEGIES, ops_of
from tests.planning.definitions import COMPRESSIONS, MOVING, REDUCING, Case, lowered
from tests.planning.program_checker import ProgramError, prove
from tests.planning.test_schedules import uneven

CALLS = REDUCING + MOVING
# These are nothing, less than a rank's share, a small call, several steps, and beyond 32 bits.
SIZES = [0, 1, 1000, 3_000_017, (1 << 33) + 5]
SLOW = pytest.mark.slow


def check(case, setting, delegated=()):
    programs, apart, in_place = lowered(case, setting, delegated)
    try:
        prove(programs, apart)
        if in_place != apart:
            prove(programs, in_place)
    except ProgramError as error:
        error.add_note(f"{case}, {setting}, delegated on {delegated}")
        raise


@pytest.mark.parametrize(
    "n", [n if n in (1, 2, 3, 4, 9) else pytest.param(n, marks=SLOW) for n in range(1, 34)]
)
def test_every_call_with_every_strategy_on_nodes_of_one_rank(n):
    topology = Topology.of([[1]] * n if n % 2 else [[1] * n])
    for strategy in STRATEGIES:
        setting = Setting(topology, "auto", strategy, shared_memory=True)
        for name in CALLS:
            for elements in SIZES if strategy == "auto" else SIZES[2:4]:
                check(Case(name, elements, root=n // 3), setting)


@pytest.mark.parametrize("n", [12, *(pytest.param(n, marks=SLOW) for n in (33, 64))])
def test_every_call_on_many_hosts(n):
    for name in CALLS:
        for elements in (1, 1 << 28):
            check(Case(name, elements, root=n // 3), Setting(Topology.of([[1]] * n)))


@pytest.mark.parametrize("local", STRATEGIES)
def test_every_pair_of_strategies_on_nodes_of_several_ranks(local):
    topology = Topology.of([[3, 1], [2]])
    for strategy in STRATEGIES:
        for name in ("all_reduce", "reduce", "reduce_scatter", "broadcast", "all_gather"):
            for elements in SIZES[2:4]:
                check(Case(name, elements, op="mean", root=4), Setting(topology, local, strategy))


@pytest.mark.parametrize("format", list(DTYPES), ids=lambda format: format.name)
def test_every_op_and_dtype_with_and_without_gpus(format):
    # Node 0 has the ranks 0, 1 and 3, so a chain leaves it and comes back.
    setting = Setting(Topology((0, 0, 1, 0, 2), (0, 0, 0, 0, 1)))
    for op in ops_of(DTYPES[format]):
        for name in REDUCING:
            check(Case(name, 1000, (format,), op, root=2), setting)
            check(Case(name, SIZES[3], (format,), op), setting._replace(gpus=True), (0, 2))


@pytest.mark.parametrize("compress", [None, *COMPRESSIONS])
@pytest.mark.parametrize("hosts", [[[1]], [[3]], [[1, 1]], [[2, 1], [1]]], ids=str)
def test_weights_and_compression(hosts, compress):
    formats = Format.INT16, Format.FLOAT16, Format.BFLOAT16, Format.FLOAT64, Format.COMPLEX64
    setting = Setting(Topology.of(hosts))
    for weighted in (False, True):
        for elements in SIZES[1:4]:
            case = Case("all_reduce", elements, formats, "mean", 0, weighted, compress)
            check(case, setting)
            check(case, setting._replace(gpus=True), (0,))


@pytest.mark.parametrize(
    "seed", [seed if seed < 20 else pytest.param(seed, marks=SLOW) for seed in range(400)]
)
def test_random_calls_on_uneven_and_reordered_groups(seed):
    rng, topology = random.Random(seed), uneven(seed)
    for name in CALLS:
        delegated = [node for node in set(topology.node_of) if rng.random() < 0.2]
        strategies = [rng.choice(["auto", *STRATEGIES]) for _ in range(2)]
        reproducible, shared = rng.random() < 0.3, rng.random() < 0.5
        setting = Setting(topology, *strategies, reproducible, shared, bool(delegated))
        formats = tuple(rng.sample([format for format in DTYPES if format], rng.randint(1, 3)))
        op, root = rng.choice(["sum", "mean", "prod"]), rng.randrange(topology.size)
        case = Case(name, rng.choice(SIZES), formats, op, root)
        if name == "all_reduce" and op == "mean":
            compress = None if reproducible else rng.choice([None, *COMPRESSIONS])
            case = case._replace(weighted=rng.random() < 0.5, compress=compress)
        check(case, setting, delegated)


@pytest.mark.parametrize("name", ["scan", "exclusive scan"])
@pytest.mark.parametrize("devices", [1, 4])
def test_a_scan_is_pipelined_and_sends_each_byte_once_from_each_node(name, devices):
    setting, elements = Setting(Topology.of([[devices]] * 8)), 1 << 24
    for node, program in lowered(Case(name, elements), setting).programs.items():
        kinds = Counter(instruction.kind for instruction in program.instructions)
        assert (kinds[Kind.SEND], kinds[Kind.RECV]) == (node < 7, node > 0)
        assert sum(len(i.sources) for i in program.instructions) <= 3 * devices + 1
        assert program.steps > program.window > 8


# A fault takes an instruction, and gives the faulty instructions to try instead.


def first(places, **changes):
    return places[0]._replace(**changes), *places[1:]


def dropped_after(i):
    writers = {place.offset for place in i.sources if place.buffer == TEMPORARY}
    return [i._replace(after=tuple(k for k in i.after if k != writer)) for writer in writers]


def wrong_source_offset(i):
    if i.sources and i.sources[0].buffer != TEMPORARY:
        yield i._replace(sources=first(i.sources, offset=i.sources[0].offset + 4))


def wrong_target_offset(i):
    if i.targets and i.targets[0].buffer != TEMPORARY:
        yield i._replace(targets=first(i.targets, offset=i.targets[0].offset + 4))


def doubled_source(i):
    if i.kind is Kind.REDUCE:
        yield i._replace(sources=(*i.sources, i.sources[-1]))


def dropped_source(i):
    if len(i.sources) > 1:
        yield i._replace(sources=i.sources[:-1])


def dropped_target(i):
    if len(i.targets) > 1:
        yield i._replace(targets=i.targets[1:])


def ungated_write(i):
    if i.targets and i.targets[0].buffer != TEMPORARY:
        yield i._replace(gated=False)


def write_to_an_input(i):
    if i.targets and i.targets[0].buffer != TEMPORARY:
        yield i._replace(targets=first(i.targets, buffer=i.targets[0].buffer - 1))


def wrong_peer(i):
    if i.kind is not Kind.REDUCE:
        yield i._replace(peer=(i.peer + 1) % 3)


def wrong_count(i):
    yield i._replace(count=i.count - 1)


def wrong_segment(i):
    if i.kind is not Kind.REDUCE:
        yield i._replace(segment=i.segment * 2)


def wrong_wire_format(i):
    if i.kind is Kind.SEND:
        yield i._replace(sources=first(i.sources, format=Format.INT32))


def wrong_op(i):
    if len(i.sources) > 1:
        yield i._replace(op=Op.MAX)


def wrong_divisor(i):
    if i.kind is Kind.REDUCE:
        yield i._replace(divisor=i.divisor + 1)


def wrong_weight(i):
    if i.kind is Kind.REDUCE:
        yield i._replace(sources=first(i.sources, weight=i.sources[0].weight + 1))


FAULTS = {
    dropped_after: "not yet written",
    wrong_source_offset: "outside|wrong|not that of the others|conflicts|part of a write",
    wrong_target_offset: "outside|not written once|conflicts|not yet written",
    doubled_source: "counts the ranks|wrong bytes|not that of the others|is read as|stray|divided",
    dropped_source: "counts the ranks|not that of the others",
    dropped_target: "not written once|not yet written",
    ungated_write: "before the agreement",
    write_to_an_input: "writes to an input|outside",
    wrong_peer: "tag|only one end",
    wrong_count: "expects|other steps|not written once|part of a write|empty",
    wrong_segment: "expects",
    wrong_wire_format: "expects",
    wrong_op: "is a MAX|not that of the others",
    wrong_divisor: "divided|stray|wrong bytes|not that of the others|is read as",
    wrong_weight: "weight|stray|wrong bytes|not that of the others|is read as|divided",
}
THREE_NODES = Setting(Topology.of([[2], [1, 1]]))
PAIR = Setting(Topology.of([[1, 1]]))


@pytest.fixture(scope="module")
def victims():
    cases = [Case(name, elements, op="mean", root=1) for name in CALLS for elements in SIZES[2:4]]
    cases.append(Case("all_reduce", SIZES[3], op="mean", weighted=True, compress="int8"))
    return [lowered(case, THREE_NODES) for case in cases]


def changed(programs, node, changes):
    """Return the programs with some of one node's instructions, by index, replaced or added."""
    instructions = dict(enumerate(programs[node].instructions)) | changes
    program = dataclasses.replace(programs[node], instructions=tuple(instructions.values()))
    return programs | {node: program}


def indices(program, kind):
    return [index for index, i in enumerate(program.instructions) if i.kind is kind]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_a_fault_is_caught_in_whichever_instruction_it_is_planted(victims, fault):
    planted = 0
    for programs, ranks, _ in victims:
        for node, program in programs.items():
            for index, instruction in enumerate(program.instructions):
                for faulty in fault(instruction):
                    planted += 1
                    with pytest.raises(ProgramError, match=FAULTS[fault]):
                        prove(changed(programs, node, {index: faulty}), ranks)
    assert planted >= 10


def test_swapped_tags_are_caught(victims):
    planted = 0
    for programs, ranks, _ in victims:
        for node, program in programs.items():
            sends = {index: program.instructions[index] for index in indices(program, Kind.SEND)}
            for a, b in itertools.combinations(sends, 2):
                if sends[a].peer == sends[b].peer and sends[a].sources != sends[b].sources:
                    planted += 1
                    tags = {a: sends[b].tag, b: sends[a].tag}
                    swapped = {k: sends[k]._replace(tag=tag) for k, tag in tags.items()}
                    with pytest.raises(ProgramError):
                        prove(changed(programs, node, swapped), ranks)
    assert planted >= 10


@pytest.mark.parametrize(
    ("name", "setting", "node"), [("all_reduce", PAIR, 0), ("exclusive scan", THREE_NODES, 1)]
)
def test_a_dropped_after_that_matters_only_in_place_is_caught_there(name, setting, node):
    programs, apart, in_place = lowered(Case(name, 1000), setting)
    index = indices(programs[node], Kind.REDUCE)[-1]
    last = programs[node].instructions[index]
    writers = tuple(place.offset for place in last.sources if place.buffer == TEMPORARY)
    faulty = changed(programs, node, {index: last._replace(after=writers)})
    prove(faulty, apart)
    with pytest.raises(ProgramError, match="in no order"):
        prove(faulty, in_place)


def test_a_reader_that_takes_other_steps_than_the_writer_is_caught():
    programs, ranks, _ = lowered(Case("broadcast", SIZES[3], root=3), THREE_NODES)
    (index,) = indices(programs[0], Kind.REDUCE)
    copy = programs[0].instructions[index]
    with pytest.raises(ProgramError, match="in other steps"):
        prove(changed(programs, 0, {index: copy._replace(segment=2 * copy.segment)}), ranks)


def test_a_read_of_an_output_that_nobody_has_written_is_caught():
    programs, ranks, _ = lowered(Case("reduce", 1000), PAIR)
    (send,) = programs[1].instructions
    ranks[1] = ranks[1]._replace(output=ranks[0].output)
    with pytest.raises(ProgramError, match="output that is not yet written"):
        prove(
            changed(programs, 1, {0: send._replace(sources=first(send.sources, buffer=1))}), ranks
        )


def test_nodes_that_both_receive_before_they_send_are_caught():
    programs, ranks, _ = lowered(Case("all_reduce", 1000), PAIR)
    for node in programs:
        x, temporary = Place(0, 0, Format.FLOAT32), Place(TEMPORARY, 0, Format.FLOAT32)
        receive = Instruction(Kind.RECV, 1000, 1000, (), (temporary,), peer=1 - node, tag=0)
        send = Instruction(Kind.SEND, 1000, 1000, (x,), (), (0,), peer=1 - node, tag=0)
        programs[node] = dataclasses.replace(programs[node], instructions=(receive, send))
    with pytest.raises(ProgramError, match="deadlock"):
        prove(programs, ranks)


def test_a_window_that_is_shut_or_differs_from_the_peers_is_caught():
    programs, ranks, _ = lowered(Case("all_reduce", SIZES[3]), PAIR)
    with pytest.raises(ProgramError, match="windows differ"):
        prove(programs | {0: dataclasses.replace(programs[0], window=99)}, ranks)
    with pytest.raises(ProgramError, match="deadlock"):
        prove({node: dataclasses.replace(p, window=0) for node, p in programs.items()}, ranks)


def test_a_delegated_program_that_sends_from_a_users_array_is_caught():
    programs, ranks, _ = lowered(Case("broadcast", 1000), PAIR)
    with pytest.raises(ProgramError, match="on the wire"):
        prove(programs | {0: dataclasses.replace(programs[0], delegated=True)}, ranks)


def test_ranks_that_reduce_in_different_orders_are_caught():
    programs, ranks, _ = lowered(Case("all_reduce", 1000), Setting(Topology.of([[1, 1, 1]])))
    (index,) = indices(programs[2], Kind.REDUCE)
    total = programs[2].instructions[index]
    with pytest.raises(ProgramError, match="not that of the others"):
        prove(changed(programs, 2, {index: total._replace(sources=total.sources[::-1])}), ranks)


def test_a_tree_is_caught_where_rank_order_is_asked_for():
    case, tree = Case("all_reduce", 1000), THREE_NODES
    ranks = lowered(case, tree._replace(reproducible=True)).apart
    with pytest.raises(ProgramError, match="rank order"):
        prove(lowered(case, tree).programs, ranks)


def test_a_partial_result_that_is_rounded_is_caught():
    case = Case("all_reduce", 1000, (Format.FLOAT16,))
    programs = lowered(case._replace(compress="float16"), THREE_NODES).programs
    with pytest.raises(ProgramError, match="partial result is rounded"):
        prove(programs, lowered(case, THREE_NODES).apart)
