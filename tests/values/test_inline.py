"""A value that is packed must come back as it does when it is flattened and rebuilt."""

import struct

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from collective.devices.cpu import CPU
from collective.values import inline
from collective.values.plain import MAX_DEPTH
from collective.values.tree import allocate, flatten, rebuild

LIMIT = 1 << 16
DTYPES = st.sampled_from(["?", "i1", "u2", "i8", "u8", "f2", "f4", "f8", "c8"]).map(np.dtype)
ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
TEXT = st.lists(st.sampled_from(["a", "é", "\0", "long" * 9]), max_size=3).map("".join)
INTEGERS = st.integers(-(1 << 63), (1 << 63) - 1)
LEAVES = st.one_of(
    *(st.none(), st.booleans(), INTEGERS, st.floats(), TEXT, st.binary()),
    *(ARRAYS, ARRAYS.map(np.transpose), DTYPES.flatmap(arrays.from_dtype)),
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(TEXT | INTEGERS, inner)
    ),
    max_leaves=8,
)


def exactly(value):
    """Return plain data that is equal only for the same types, order of keys and bits."""
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else value
        return type(value), [exactly(item) for item in items]
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes(), value.flags.writeable, value.flags.aligned
    if isinstance(value, np.generic):
        return type(value), value.tobytes()
    return type(value), struct.pack("d", value) if type(value) is float else value


def check(value):
    sent = flatten(value, CPU, "x", carries=True)
    received = allocate(sent.layout, sent.tree_spec, CPU)
    for target, source in zip(
        received.arrays + received.blob, sent.arrays + sent.blob, strict=True
    ):
        target[...] = source
    packed = inline.pack(value, LIMIT)
    assert exactly(inline.unpack(packed)) == exactly(rebuild(received, CPU))
    assert int.from_bytes(packed[4:8], "little") == sent.layout.nbytes


@settings(max_examples=80)
@given(VALUES)
def test_it_gives_what_flattening_does_and_counts_the_same_bytes(value):
    check(value)


def nested(depth):
    return [nested(depth - 1)] if depth else 1


def test_the_deepest_value_and_bfloat16_are_packed():
    check(nested(MAX_DEPTH))
    check([np.ones(3, ml_dtypes.bfloat16)])


def test_a_tensor_comes_back_as_one():
    torch = pytest.importorskip("torch")
    x = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).requires_grad_()
    (got,) = inline.unpack(inline.pack((x,), LIMIT))
    assert got.dtype == x.dtype and torch.equal(got, x) and not got.requires_grad


def test_unusual_and_long_values_are_declined():
    cycle, wide = [], [0]
    cycle.append(cycle)
    for _ in range(30):
        wide = [wide, wide]
    unusual = [1j, 1 << 63, "\ud800", {True: 1}, {1 << 64: 1}, bytearray(1), object(), cycle, wide]
    unusual += [np.zeros(1, ">f8"), np.timedelta64(1, "s"), np.ma.zeros(1), nested(MAX_DEPTH)]
    long = [np.zeros(LIMIT, "u1"), "é" * (LIMIT // 2), {"k" * LIMIT: 1}, [0.0] * (LIMIT // 8)]
    assert [value for value in unusual + long if inline.pack([value], LIMIT) is not None] == []
