"""The dtypes that are moved but never reduced: float8, structured, string and datetime ones."""

import json

import ml_dtypes
import numpy as np
import pytest

from collective import MismatchError, UsageError
from collective.devices.cpu import CPU
from collective.dtypes import FLOAT8, MAX_TEXT_BYTES
from collective.formats import native, numpy_dtype
from collective.transport.codec import ProtocolError, decode, encode
from collective.values.tree import ARRAY, Layout, flatten, spec_of
from tests.calls.kit import exactly, in_core, needs_core
from tests.jobs import cluster, each, errors
from tests.values.kit import MOVES, every_move
from tests.values.test_values import Exported

FLOAT8S = [np.dtype(getattr(ml_dtypes, name)) for name in dir(ml_dtypes) if "float8" in name]
E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
ROW = np.dtype([("id", "i4"), ("name", "U3"), ("at", "M8[ms]")])
PADDED = np.dtype([("flag", "u1"), ("x", "f8"), ("n", "i2")], align=True)
STRUCTURED = [
    ROW,
    np.dtype([("inner", [("m", "f4", (2, 3)), ("t", "S2")], (2,)), ("é\ud800", E4M3)]),
    np.dtype([(("A title", "a"), ml_dtypes.bfloat16), ("none", "S0"), ("no", "f4", (0,))]),
    np.dtype({"names": ["low", "all"], "formats": ["u2", "u4"], "offsets": [0, 0]}),
    np.dtype({"names": ["b", "a"], "formats": ["u2", "u2"], "offsets": [2, 0]}),
]
OTHERS = [np.dtype(each) for each in ("S5", "U2", "V3", "M8[D]", "M8[25ns]", "m8[us]")]
EMPTY = [np.dtype(each) for each in ("S0", "U0", "V0", [])]
ALL = FLOAT8S + STRUCTURED + OTHERS + EMPTY


def filled(dtype, shape=(2, 3), seed=0):
    """Any bytes will do, except that text must be made of characters."""
    array = np.ndarray(shape, dtype)
    data = np.random.default_rng(seed).integers(1, 256, array.nbytes, np.uint8)
    array = np.ndarray(shape, dtype, data) if data.size else array
    if dtype == ROW:
        array["name"] = "né"
    elif dtype.kind == "U" and dtype.itemsize:
        array[...] = f"é{seed}"
    return array


def test_every_float8_type_of_ml_dtypes_and_torch_has_a_code():
    assert {dtype.name for dtype in FLOAT8S} <= set(FLOAT8)
    torch = pytest.importorskip("torch")
    assert {name for name in dir(torch) if name.startswith("float8")} <= set(FLOAT8)


@every_move
def test_they_go_through_every_move_bare_and_nested(pair, move):
    sent = [filled(dtype) for dtype in ALL]
    out = [filled(dtype, seed=1) for dtype in ALL]
    assert exactly(move(pair, sent, None)) == exactly(sent)
    assert move(pair, sent, out) is out and exactly(out) == exactly(sent)
    for dtype in (E4M3, ROW, np.dtype("U2"), np.dtype("S0")):
        x, out = filled(dtype, (7000,)), filled(dtype, (7000,), seed=1)
        assert exactly(move(pair, x, None)) == exactly(move(pair, x, out)) == exactly(x)


@pytest.mark.parametrize("dtype", [E4M3, STRUCTURED[1], *OTHERS[1::2], EMPTY[3]], ids=str)
def test_they_are_stacked_and_cut_along_the_first_axis(pair, dtype):
    xs = [filled(dtype, seed=rank) for rank in range(2)]
    both = np.array(xs)
    assert exactly(each(pair, lambda c: c.all_gather(xs[c.rank]))) == exactly([both, both])
    assert exactly(each(pair, lambda c: c.gather(xs[c.rank]))) == exactly([both, None])
    assert exactly(each(pair, lambda c: c.scatter(xs[0]))) == exactly(list(xs[0]))
    columns = [both[:, rank].copy() for rank in range(2)]
    assert exactly(each(pair, lambda c: c.all_to_all(xs[c.rank]))) == exactly(columns)


def test_scalars_come_back_as_scalars_and_are_taken_when_the_call_is_made(pair):
    rows = filled(ROW, (2,))
    scalars = [E4M3.type(1.5), np.datetime64("2020-02-29"), np.datetime64("NaT", "s")]
    scalars += [np.timedelta64(3, "ns"), np.void(b"ab"), rows[0]]
    expected = exactly(scalars)
    works = [pair[0].broadcast(scalars)]
    rows["id"] += 1
    works.append(pair[1].broadcast())
    assert exactly(works[1].wait(30)) == exactly(works[0].wait(30)) == expected
    before, out = rows.copy(), {"row": rows[0]}
    MOVES["posted recv"](pair, {"row": rows[1]}, out)
    assert out["row"] == rows[1] and exactly(rows) == exactly(before)


@pytest.mark.parametrize(
    "dtype", [">U2", ">M8[s]", [("a", ">i4"), ("b", "<f4")], [("a", ">i4", (2,))]], ids=str
)
def test_any_byte_order_is_taken_and_results_are_native(pair, dtype):
    x = np.arange(1, 7).astype(dtype)
    own = x.astype(native(x.dtype))
    assert x.tobytes() != own.tobytes()
    assert exactly(MOVES["broadcast"](pair, x, None)) == exactly(own)
    assert exactly(MOVES["broadcast"](pair, own, np.zeros_like(x))) == exactly(x)


@every_move
def test_the_bytes_between_fields_are_neither_sent_nor_written(pair, move):
    table, other = filled(ROW), filled(ROW, seed=1)
    other["name"] = "own"
    got = move(pair, table[["id", "at"]], None)
    assert got.dtype == table[["id", "at"]].dtype and (got == table[["id", "at"]]).all()
    assert (got.view(ROW)["name"] == "").all()
    move(pair, table[["id", "at"]], other[["id", "at"]])
    assert (other["name"] == "own").all() and (other["id"] == table["id"]).all()


def test_dtypes_that_are_equal_match(pair):
    spelt_out = {"names": PADDED.names, "formats": ["u1", "f8", "i2"], "offsets": [0, 8, 16]}
    xs = [np.ones(2, PADDED).view(np.recarray), np.ones(2, spelt_out | {"itemsize": 24})]
    for got in each(pair, lambda c: c.all_gather(xs[c.rank])):
        assert got.dtype == PADDED and got.tolist() == [[(1, 1, 1)] * 2] * 2


def test_renaming_a_results_fields_changes_no_later_result(pair):
    x = filled(STRUCTURED[1])
    first = MOVES["broadcast"](pair, x, None)
    first.dtype["inner"].base.names = "c", "d"
    first.dtype.names = "a", "b"
    assert exactly(MOVES["broadcast"](pair, x, None)) == exactly(x)


@pytest.mark.parametrize(
    "dtypes",
    [
        (E4M3, ml_dtypes.float8_e5m2),
        (E4M3, "u1"),
        ("M8[s]", "M8[ms]"),
        ("U2", "U3"),
        ([("a", "f4")], [("b", "f4")]),
        ([("a", "f4")], [(("title", "a"), "f4")]),
    ],
    ids=str,
)
def test_a_mismatch_names_both_dtypes(pair, dtypes):
    xs = [np.zeros(2, dtype) for dtype in dtypes]
    for call in (
        lambda c: c.broadcast(xs[c.rank]),
        lambda c: c.all_gather(xs[c.rank], ragged=True),
        lambda c: c.all_to_all([xs[c.rank]] * 2),
    ):
        for error in errors(pair, call):
            assert type(error) is MismatchError and "disagree on dtype" in str(error)
            assert all(str(x.dtype) in str(error) for x in xs)


@pytest.mark.parametrize("dtype", [E4M3, ROW, np.dtype("S2"), np.dtype("m8[s]")], ids=str)
def test_a_reduction_refuses_them_by_name(pair, dtype):
    x = filled(dtype)
    for method in ("all_reduce", "reduce", "scan", "reduce_scatter"):
        for error in errors(pair, lambda c, method=method: getattr(c, method)(x, "max")):
            assert type(error) is UsageError
            assert f"dtype {dtype} is not one of those that can be reduced" in str(error)


def doubled(times):
    dtype = np.dtype([])
    for _ in range(times):
        dtype = np.dtype([("a", dtype), ("b", dtype)])
    return dtype


def deep(times):
    return np.dtype([("a", deep(times - 1))]) if times else np.dtype("u1")


@pytest.mark.parametrize(
    ("dtype", "words"),
    [
        (object, "dtype object is not one of those that can travel: it holds Python objects"),
        ([("a", [("b", object, (2,))])], "in field 'a', in field 'b', it holds Python objects"),
        (np.dtypes.StringDType(), "StringDType holds pointers; convert it"),
        ([("a", "g")], "in field 'a', float128 is none of"),
        (ml_dtypes.int4, "int4 is none of"),
        ([((5, "a"), "f4")], "title of field 'a' is not a str"),
        ({"names": ["a", "b"], "formats": [">u2", "u4"], "offsets": [0, 0]}, "fields overlap"),
        ([("a" * MAX_TEXT_BYTES, "f4")], "over the limit of 256 KiB"),
        (doubled(14), "over the limit of 256 KiB"),
        (deep(33), "more than 32 deep"),
    ],
    ids=range(10),
)
def test_a_dtype_that_cannot_travel_is_refused_with_the_reason(dtype, words):
    with pytest.raises(ValueError, match=rf"x\['k'\]: .*{words}"):
        flatten({"k": np.empty(1, dtype)}, CPU, "x", carries=True)


def test_descriptions_count_as_plain_data():
    x = np.empty(1, [("a" * 200_000, "f4")])
    with pytest.raises(ValueError, match="limit of 64 MiB"):
        flatten([x] * 400, CPU, "x", carries=True)


@pytest.mark.parametrize("dtype", [*ALL, PADDED], ids=range(len(ALL) + 1))
def test_a_spec_arrives_equal_and_gives_its_dtype_back(dtype):
    layout = Layout(ARRAY, (spec_of(x := filled(dtype)),))
    arrived = decode(encode(layout), Layout)
    assert arrived == layout and hash(arrived) == hash(layout) and arrived.nbytes == x.nbytes
    assert numpy_dtype(arrived.arrays[0][0]) == dtype


def structure(*fields, itemsize=8):
    return {"itemsize": itemsize, "fields": list(fields)}


@pytest.mark.parametrize(
    "outline",
    [
        *("O", "object", "T", "g", "float32", "i4,O", "M8[0s]", "M8[xx]", "S01", "U9999999999"),
        *(None, 5, {}, ["S1", [2]], "S" * MAX_TEXT_BYTES),
        structure(["a", None, 0, "O"]),
        structure(["a", None, 0, ["O", [1]]]),
        structure(["a", 5, 0, "float32"]),
        structure(["a", None, -1, "float32"]),
        structure(["a", None, 6, "float32"]),
        structure(["a", None, 2**31 - 2, "float32"]),
        structure(["a", None, 0, ["float32", [2**40]]]),
        structure(["a", None, 0, "float32"], ["a", None, 4, "float32"]),
        structure(["a", None, 0]),
        structure(itemsize=-1),
        structure(itemsize=2**70),
    ],
    ids=lambda outline: str(outline)[:60],
)
def test_a_peers_description_is_refused_on_arrival_unless_it_is_of_such_a_dtype(outline):
    text = json.dumps(outline, separators=(",", ":"))
    with pytest.raises(ProtocolError):
        decode(encode(Layout(ARRAY, (((text,), (1,)),))), Layout)


def test_a_description_that_is_too_deep_to_read_is_refused_on_arrival():
    with pytest.raises(ProtocolError):
        decode(encode(Layout(ARRAY, ((("[" * 100_000,), (1,)),))), Layout)


def test_empty_makes_them(pair):
    for dtype in ("float8_e5m2", ROW, PADDED, "U4", "M8[s]", []):
        x = pair[0].empty((2, 600), dtype)
        assert x.shape == (2, 600) and x.dtype == np.dtype(dtype)
        x[...] = np.ones(1, dtype)
        assert MOVES["broadcast"](pair, x, pair[1].empty(x.shape, dtype)).tolist() == x.tolist()
    for dtype in ([("a", object)], np.dtypes.StringDType(), [("a", ">f4", (2,))], "(2,)f4"):
        with pytest.raises(UsageError, match="no array of shape"):
            pair[0].empty(1, dtype)


def test_float8_tensors_come_back_as_tensors(pair):
    torch = pytest.importorskip("torch")
    dtypes = [getattr(torch, name) for name in FLOAT8 if hasattr(torch, name)]
    dense = [torch.arange(1.0, 7).reshape(2, 3).to(dtype) for dtype in dtypes]
    for move in MOVES.values():
        for sent in dense, [x.T for x in dense], dense[0]:
            assert exactly(move(pair, sent, None)) == exactly(sent)
        out = [torch.empty(3, 2, dtype=dtype).T for dtype in dtypes]
        assert exactly(move(pair, dense, out)) == exactly(dense)
    for x in dense:
        got = MOVES["broadcast"](pair, Exported(x), None)
        assert f"torch.{got.dtype}" == str(x.dtype) and got.tolist() == x.tolist()


@needs_core
def test_float8_takes_the_fast_paths():
    x = filled(E4M3)
    with cluster([1, 1]) as clients:
        calls = [lambda c: c.broadcast(x), lambda c: c.all_gather(x, ragged=True)]
        first = [each(clients, call) for call in calls]
        with in_core():
            assert exactly([each(clients, call) for call in calls]) == exactly(first)
            for value in x, {"x": x}:
                assert exactly(MOVES["posted recv"](clients, value, None)) == exactly(value)
