"""Dataclasses, named tuples and enums that travel as themselves."""

import contextlib
import dataclasses
import enum
import subprocess
import sys
import textwrap
import typing
from unittest import mock

import numpy as np
import pytest

import collective
from collective import MismatchError, UsageError, train
from collective.devices.cpu import CPU
from collective.transport.codec import decode, encode
from collective.values import inline, registry
from collective.values.tree import Layout, TreeSpec, check_registered, flatten
from tests.calls.kit import exactly as exactly_plain
from tests.jobs import each, errors
from tests.meeting import free_address
from tests.values.kit import MOVES, every_move


@collective.register_type
@dataclasses.dataclass
class Rollout:
    observations: typing.Any
    reward: typing.Any = 0.0
    info: typing.Any = None


@collective.register_type
@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    rate: float
    scale: dataclasses.InitVar[float] = 2.0
    steps: int = dataclasses.field(init=False)
    shared: typing.ClassVar[int] = 5

    def __post_init__(self, scale):
        object.__setattr__(self, "rate", self.rate * scale)
        object.__setattr__(self, "steps", int(scale))


@collective.register_type
@dataclasses.dataclass
class Nothing:
    pass


@collective.register_type
class Point(typing.NamedTuple):
    x: typing.Any
    y: typing.Any


@collective.register_type
class Phase(enum.Enum):
    TRAIN = object()
    EVALUATE = (1, 2)


@collective.register_type
class Level(enum.IntEnum):
    LOW = 1


@collective.register_type
class Split(enum.StrEnum):
    TEST = "test"


@collective.register_type
class Access(enum.Flag):
    READ = 1
    WRITE = 1 << 70


@collective.register_type
class Bits(enum.IntFlag):
    ONE = 1


def exactly(value):
    if dataclasses.is_dataclass(value):
        return type(value), [exactly(getattr(value, f.name)) for f in dataclasses.fields(value)]
    if isinstance(value, dict):
        return type(value), exactly(list(value.items()))
    if isinstance(value, list | tuple):
        return type(value), [exactly(item) for item in value]
    return exactly_plain(value)


MEMBERS = [*Phase, Level.LOW, Split.TEST, Access(0), Access.READ | Access.WRITE, Bits(9)]
PACKABLE = [
    Rollout(np.arange(3), 0.5, {"at": Point(1, 2), "phase": Phase.TRAIN}),
    Settings(rate=0.25, scale=3),
    Nothing(),
    Point(np.ones(2), Point("a", None)),
    *MEMBERS,
]
KEYED = {Phase.TRAIN: 1, Split.TEST: 2, Point(1, Level.LOW): 3, (Settings(rate=1),): 10**30}


@contextlib.contextmanager
def lacking(*types):
    """This process can still send the types, but as a receiver it does not know their names."""
    with mock.patch.dict(registry._by_name):
        for each_type in types:
            del registry._by_name[registry.BY_TYPE[each_type].name]
        yield


@every_move
def test_they_arrive_as_themselves(pair, move):
    for value in [PACKABLE, KEYED, *PACKABLE[:5]]:
        assert exactly(move(pair, value, None)) == exactly(value)


def test_a_key_that_equals_a_text_is_not_taken_for_it(pair):
    for value in [{"test": 1}, {Split.TEST: 1}, {"test": 1}]:
        assert exactly(MOVES["broadcast"](pair, value, None)) == exactly(value)


def test_packing_gives_them_back_and_counts_the_same_bytes():
    packed = inline.pack(PACKABLE, 1 << 16)
    assert exactly(inline.unpack(packed)) == exactly(PACKABLE)
    layout = flatten(PACKABLE, CPU, "x", carries=True).layout
    assert int.from_bytes(packed[4:8], "little") == layout.nbytes
    with lacking(Point), pytest.raises(ValueError, match=r"Point, which .* has not registered"):
        inline.unpack(packed)


def test_a_layout_and_a_tree_spec_say_what_must_be_registered():
    value = flatten([PACKABLE, KEYED], CPU, "x", carries=True)
    arrived = decode(encode((value.layout, value.tree_spec)), tuple[Layout, TreeSpec])
    assert arrived == (value.layout, value.tree_spec)
    check_registered(*arrived)
    for missing in (Rollout, Settings, Point, Level, Access):
        with lacking(missing), pytest.raises(ValueError, match=missing.__name__):
            check_registered(*arrived)


@every_move
def test_an_out_is_filled_in_place(pair, move):
    sent = Rollout(Point(np.arange(3), np.ones(2)), [1, 2], Phase.EVALUATE)
    out = Rollout(Point(first := np.zeros(3, int), np.zeros(2)), [0, 0], None)
    assert move(pair, sent, out) is out and out.observations.x is first
    assert exactly(out) == exactly(sent)


def test_a_frozen_out_cannot_take_a_scalar(pair):
    with pytest.raises(UsageError, match=r"out\['s'\]\.rate: it cannot be written to"):
        pair[1].recv(out={"s": Settings(rate=1.0)}).wait(30)


@pytest.mark.parametrize(
    ("missing", "value"),
    [
        (Rollout, Rollout(np.ones(2))),
        (Rollout, Rollout(np.ones(100_000))),
        (Point, Point(1, 2)),
        (Phase, [Phase.TRAIN]),
        (Phase, {Phase.TRAIN: 1}),
    ],
    ids=["short", "long", "tuple", "member", "key"],
)
def test_a_recv_that_lacks_the_type_says_so_and_loses_nothing(pair, missing, value):
    a, b = pair
    words = rf"{__name__}\.{missing.__name__}, which this process has not registered.*can still be"
    with lacking(missing):
        early = b.recv(0)
        sends = [a.send(value, 1), a.send("next", 1)]
        with pytest.raises(UsageError, match=words):
            early.wait(30)
        assert [send.wait(30) for send in sends] == [None, None]
        with pytest.raises(UsageError, match=words) as caught:
            b.recv().wait(30)
    assert caught.value.ranks == (1,)
    assert exactly([b.recv().wait(30), b.recv().wait(30)]) == exactly([value, "next"])


@pytest.mark.parametrize("name", ["broadcast", "gather", "all_gather", "scatter", "all_to_all"])
def test_a_collective_that_lacks_the_type_says_so_and_leaves_out_alone(pair, name):
    for out in None, [np.zeros(2), None]:
        with (
            lacking(Phase),
            pytest.raises(UsageError, match=rf"{name} #\d+ on rank .: .*Phase, wh"),
        ):
            MOVES[name](pair, [np.ones(2), Phase.TRAIN], out)
        assert each(pair, lambda c: c.all_reduce(1)) == [2, 2]
    assert not out[0].any() and out[1] is None


def test_a_rank_that_gets_no_such_value_is_not_concerned(pair):
    with lacking(Rollout):
        raised = errors(pair, lambda c: c.scatter([1, Rollout(1)]))
    assert raised[0] is None and type(raised[1]) is UsageError


def defined(fields):
    return collective.register_type(dataclasses.make_dataclass("Cell", fields))


def test_a_class_that_is_defined_again_takes_the_place_of_the_first(pair):
    first = defined(["a"])
    second = defined(["a"])
    assert type(MOVES["late recv"](pair, first(1), None)) is second
    assert [type(x) for x in each(pair, lambda c: c.all_reduce(first(1)))] == [first] * 2
    third = defined(["a", "b"])
    pair[0].send(first(1), 1)
    with pytest.raises(UsageError, match=r"has the fields \(a, b\), and the sender's \(a\)"):
        pair[1].recv().wait(30)
    assert third is not defined(["a"])
    assert pair[1].recv().wait(30).a == 1


@pytest.mark.parametrize("base", [enum.Enum, enum.Flag])
def test_a_member_that_the_receivers_enum_lacks_is_named(pair, base):
    first = collective.register_type(base("Mode", "A B"))
    assert list(MOVES["broadcast"](pair, {first.A: 1}, None)) == [first.A]
    second = collective.register_type(base("Mode", "A"))
    assert list(MOVES["broadcast"](pair, {first.A: 1}, None)) == [second.A]
    with pytest.raises(UsageError, match=r"Mode that .* has no member (B|0x2)"):
        MOVES["broadcast"](pair, first.B, None)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ([Nothing()], r"structure at \[0\].*Rollout\(observations, reward, info\).*Nothing\(\)"),
        ([{"observations": 1, "reward": 0.0, "info": None}], r"at \[0\].*Rollout.*a dict of 3"),
        ([Rollout(1.5)], r"dtype at \[0\]\.observations"),
    ],
    ids=["class", "dict", "field"],
)
def test_a_mismatch_names_the_class_or_the_field(pair, other, words):
    values = [[Rollout(1)], other]
    for error in errors(pair, lambda c: c.broadcast(values[c.rank])):
        with pytest.raises(MismatchError, match=f"(?s){words}"):
            raise error


def test_a_mismatch_can_name_a_key_whose_type_is_unknown(pair):
    values = [{Phase.TRAIN: 1}, {Phase.TRAIN: 1.0}]
    with lacking(Phase):
        raised = errors(pair, lambda c: c.broadcast(values[c.rank]))
    assert all("dtype at [Phase.TRAIN]" in str(error) for error in raised)


def test_a_reduction_keeps_the_containers_and_takes_members_only_as_numbers(pair):
    x = Rollout(np.ones(2), Point(1, 2.5), {Phase.TRAIN: Level.LOW})
    total = Rollout(np.full(2, 2.0), Point(2, 5.0), {Phase.TRAIN: 2})
    assert exactly(each(pair, lambda c: c.all_reduce(x))) == exactly([total] * 2)
    xs = [Rollout(np.ones(2), 1, [0.5]) for _ in pair]
    each(pair, lambda c: c.all_reduce(xs[c.rank], out=xs[c.rank]))
    assert exactly(xs) == exactly([Rollout(np.full(2, 2.0), 2, [1.0])] * 2)
    for error in errors(pair, lambda c: c.all_reduce(Rollout(1, 1, Phase.EVALUATE))):
        assert type(error) is UsageError and "x.info: <Phase.EVALUATE" in str(error)


def test_types_that_are_not_registered_travel_as_their_bases(pair):
    size, code = typing.NamedTuple("Size", [("n", int)]), enum.IntEnum("Code", "OK")
    assert exactly(MOVES["late recv"](pair, [size(1), code.OK], None)) == exactly([(1,), 1])

    class Longer(Rollout):
        pass

    for value in Longer(1), enum.Enum("Other", "A").A:
        for work in pair[0].send([value], 1), pair[0].store.set("key", [value]):
            with pytest.raises(UsageError, match="ever pickled; register its class with"):
                work.wait(30)


@pytest.mark.parametrize(
    ("thing", "words"),
    [
        (Rollout(1), "is not a class"),
        (tuple, "is no dataclass, named tuple or enum"),
        (dataclasses.make_dataclass("Output", ["a"], bases=(dict,)), "is also a dict"),
    ],
    ids=["instance", "class", "builtin base"],
)
def test_nothing_else_can_be_registered(thing, words):
    with pytest.raises(UsageError, match=words):
        collective.register_type(thing)


def test_a_field_that_is_not_set_is_named(pair):
    with pytest.raises(UsageError, match=r"x\[0\]: a field of .*Settings is not set.*'rate'"):
        pair[0].send([object.__new__(Settings)], 1).wait(30)


def test_the_limits_look_into_dataclasses(pair):
    wide, cycle = None, Rollout(None)
    cycle.info = cycle
    for _ in range(30):
        wide = Rollout(wide, wide)
    for value, words in (wide, "counts each time"), (cycle, "32 deep"):
        assert inline.pack(value, 1 << 12) is None
        for work in pair[0].send(value, 1), pair[0].store.set("key", value):
            with pytest.raises(UsageError, match=words):
                work.wait(30)


def test_the_store_keeps_those_that_hold_plain_data(pair):
    value = [Rollout([1, 2], Point(1j, b"")), *PACKABLE[1:3], *MEMBERS, KEYED]
    pair[0].store.set("key", value).wait(30)
    with lacking(Point), pytest.raises(UsageError, match="Point, which this process has not"):
        pair[1].store.get("key").wait(30)
    assert exactly(pair[1].store.get("key").wait(30)) == exactly(value)


def test_the_training_helpers_look_into_them(pair):
    batch = Rollout(np.arange(4), ["a", "b", "c", "d"], Phase.TRAIN)
    mine = train.shard_batch(pair[1], batch)
    assert exactly(mine) == exactly(Rollout(np.arange(2, 4), ["c", "d"], Phase.TRAIN))
    synced = each(pair, lambda c: train.sync_state(c, batch if c.rank else None, c.rank))
    assert exactly(synced) == exactly([(batch, 1)] * 2)
    accumulator = train.GradientAccumulator(2)
    accumulator.add(Rollout(np.ones(2), None))
    accumulator.add(Rollout(np.zeros(2), np.ones(1)))
    with pytest.raises(UsageError, match=r"is a .*Nothing, but was a .*Rollout before"):
        accumulator.add(Nothing())
    assert exactly(accumulator.finish()) == exactly(Rollout(np.full(2, 0.5), np.full(1, 0.5)))


SPAWNING = """
    import dataclasses, multiprocessing, sys
    import collective

    @collective.register_type
    @dataclasses.dataclass
    class Report:
        module: str

    def node(rank, address):
        options = {"node_rank": rank, "num_nodes": 2, "address": address, "environ": False}
        with collective.connect(devices=1, **options) as coordinator:
            reports = coordinator.clients[0].all_gather(Report(__name__), ragged=True).wait(30)
            assert reports == [Report("__main__"), Report("__mp_main__")]

    if __name__ == "__main__":
        child = multiprocessing.get_context("spawn").Process(target=node, args=(1, sys.argv[1]))
        child.start()
        node(0, sys.argv[1])
        child.join()
        sys.exit(child.exitcode)
"""


def test_a_class_of_the_main_module_matches_in_a_spawned_process(tmp_path):
    (script := tmp_path / "script.py").write_text(textwrap.dedent(SPAWNING))
    subprocess.run([sys.executable, script, free_address()], check=True, timeout=100)
