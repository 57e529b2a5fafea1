"""Descriptions, layouts and tree specs travel as fields of declared messages."""

import enum

import numpy as np
import pytest

from collective.devices.cpu import CPU
from collective.ops.all_reduce import AllReduce
from collective.ops.all_to_all import AllToAll
from collective.ops.barrier import Barrier
from collective.ops.broadcast import Broadcast
from collective.ops.split import Split
from collective.requests.point_to_point import Send
from collective.requests.request import Description, RankContext
from collective.transport.codec import Message, ProtocolError, decode, encode
from collective.values.tree import ARRAY, Layout, TreeSpec

CONTEXT = RankContext(0, 2, CPU)
SURROGATE = "caf\udce9"
NESTED = {SURROGATE: [np.ones((2, 0)), (1, None, SURROGATE)], (1, 2.5): {}, b"k": np.int8(3)}


class Color(str, enum.Enum):  # noqa: UP042
    RED = "red"


class Described(Message):
    description: Description


class Offered(Message):
    tag: int | str
    layout: Layout
    tree_spec: TreeSpec


def deepest():
    value = np.ones(1)
    for _ in range(32):
        value = {"key": value}
    return value


DESCRIPTIONS = [
    Barrier(CONTEXT).describe(f"{SURROGATE}.py:1"),
    AllReduce(CONTEXT, deepest(), "mean", 0.5, "int8", None).describe(""),
    AllToAll(CONTEXT, [np.ones(1), np.ones(2)], [np.ones(1), np.ones(3)]).describe(""),
    Broadcast(CONTEXT, NESTED, None, None).describe(""),
    Broadcast(CONTEXT, [[1, 2], (np.array(1.0), 2.0)], 0, None).describe(""),
    Split(CONTEXT, SURROGATE, float("inf")).describe(""),
    Split(CONTEXT, np.str_("red"), np.float32(1)).describe(""),
    Split(CONTEXT, Color.RED, -(2**63)).describe(""),
    Description("reduce", error=f"x[{SURROGATE}] is no array"),
]


@pytest.mark.parametrize("description", DESCRIPTIONS, ids=lambda each: each.call)
def test_a_description_arrives_equal_and_hashable(description):
    arrived = decode(encode(Described(description)), Described).description
    assert arrived == description and hash(arrived) == hash(description)
    assert repr(arrived) == repr(description)


@pytest.mark.parametrize("tag", [-(2**63), SURROGATE, np.str_("tag"), np.int8(3), Color.RED])
def test_a_layout_and_a_tree_spec_arrive_equal_and_hashable(tag):
    send = Send(CONTEXT, NESTED, 1, tag)
    sent = Offered(send.tag, send.value.layout, send.value.tree_spec)
    arrived = decode(encode(sent), Offered)
    assert arrived == sent and hash(arrived) == hash(sent) and arrived.tag == tag
    assert (type(arrived.layout), type(arrived.tree_spec)) == (Layout, TreeSpec)


@pytest.mark.parametrize(
    "fields",
    [
        {"call": 3},
        {"terms": (("op",),)},
        {"given": Layout(ARRAY, ((15, (1,)),))},
        {"given": Layout(ARRAY, ((0, (-1,)),))},
        {"expected": (Layout(ARRAY, (), -1),)},
        {"tree_spec": TreeSpec((5,))},
        {"tree_spec": TreeSpec(((0, 5),))},
    ],
    ids=str,
)
def test_a_malformed_description_is_refused_on_arrival(fields):
    with pytest.raises(ProtocolError):
        decode(encode(Described(Description("barrier")._replace(**fields))), Described)
