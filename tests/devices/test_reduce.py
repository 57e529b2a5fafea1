"""The CPU kernels, on each instruction set of this machine, and the NumPy kernels."""

import ctypes
import functools
import platform
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pytest

from collective import numpy_kernels
from collective.formats import BLOCK, Format, Op
from tests.formats import DTYPES, FORMATS
from tests.reduce_cases import (
    INTEGERS,
    PAIRS,
    Case,
    Scattered,
    as_bytes,
    assert_same_bits,
    cases,
    random_operand,
    scale_bytes,
)

try:
    from collective import _core
except ImportError:
    _core = None

pytestmark = pytest.mark.filterwarnings("error")

F32, F64, SCALED = Format.FLOAT32, Format.FLOAT64, Format.SCALED_INT8
HALVES = [Format.FLOAT16, Format.BFLOAT16]
REALS = [*HALVES, F32, F64]
NO_CORE = pytest.param("compiled", marks=pytest.mark.skip(reason="the C core is not built"))


@pytest.fixture(params=["python", *(_core.instruction_sets() if _core else [NO_CORE])])
def reduce(request):
    if request.param == "python":
        yield numpy_kernels.reduce
        return
    _core.select_instruction_set(request.param)
    yield _core.reduce
    _core.select_instruction_set(_core.instruction_sets()[0])


def each(name, values):
    return pytest.mark.parametrize(name, values, ids=lambda value: value.name)


def run(reduce, op, *arrays, to=None, weights=None, divisor=1.0, accumulator=None):
    """Reduce typed arrays, under an error state that the kernels must not trip."""
    format = FORMATS[arrays[0].dtype]
    to = format if to is None else to
    if accumulator is None:
        accumulator = F32 if format in HALVES else format
    weights = weights or [1.0] * len(arrays)
    sources = [(FORMATS[a.dtype], as_bytes(a), w) for a, w in zip(arrays, weights, strict=True)]
    with np.errstate(all="raise"):
        out = Case(op, accumulator, arrays[0].size, sources, to, divisor).run(reduce)
    return out if to is SCALED else out.view(DTYPES[to])


def filled(format, *values):
    """`values` over and over, to reach both the vector loop and its tail."""
    return np.tile(np.array(values, DTYPES[format]), 67)


def assert_identical(actual, expected):
    assert actual.dtype == expected.dtype
    assert_same_bits(FORMATS[actual.dtype], as_bytes(actual), as_bytes(expected))


@cache
def solved(op, accumulator):
    return [(case, case.run(numpy_kernels.reduce)) for case in cases(op, accumulator)]


@each("accumulator", sorted({format for _, format in PAIRS}))
def test_split_misaligned_and_in_place_reductions_give_numpys_bits(reduce, accumulator):
    rng = np.random.default_rng(accumulator)
    for op in (op for op in Op if (op, accumulator) in PAIRS):
        for case, expected in solved(op, accumulator):
            inputs = [Scattered(rng, data, rng.choice([0, 0, 1, 6])) for _, data, _ in case.sources]
            sources = [(f, s.pieces, w) for (f, _, w), s in zip(case.sources, inputs, strict=True)]
            targets = [Scattered(rng, ~expected, cuts) for cuts in rng.choice([0, 0, 3], 2)]
            targets += [s for s in inputs if s.read().size == expected.size]
            targets = [targets[i] for i in rng.permutation(len(targets))[: rng.integers(1, 4)]]
            pieces = [target.pieces for target in targets]
            with np.errstate(all="raise"):
                reduce(op, accumulator, case.count, sources, case.format, pieces, case.divisor)
            for target in targets:
                assert_same_bits(case.format, target.read(), expected, case)
            for source, (_, data, _) in zip(inputs, case.sources, strict=True):
                assert source in targets or np.array_equal(source.read(), data), str(case)


@each("format", [Format.UINT8, Format.BFLOAT16, SCALED])
def test_long_operands_come_out_as_their_parts_do(reduce, format):
    rng = np.random.default_rng(1)
    count, part = 150_001, 100 * BLOCK
    accumulator = format if format is Format.UINT8 else F32
    data = [random_operand(rng, format, count) for _ in range(1 if format is accumulator else 3)]
    targets = [Scattered(rng, ~data[0], 4) for _ in range(2)]
    sources = [(format, Scattered(rng, d, 4).pieces, 1.0) for d in data]
    reduce(Op.SUM, accumulator, count, sources, format, [t.pieces for t in targets], 1.0)
    parts = []
    for start in range(0, count, part):
        cut = [(format, d[format.nbytes(start) :][: format.nbytes(part)], 1.0) for d in data]
        parts.append(Case(Op.SUM, accumulator, min(part, count - start), cut, format).run(reduce))
    for target in targets:
        assert_same_bits(format, target.read(), np.concatenate(parts))


EXACT = {
    Op.SUM: lambda a, b: a + b,
    Op.PROD: lambda a, b: a * b,
    Op.MIN: min,
    Op.MAX: max,
    Op.AND: lambda a, b: a & b,
    Op.OR: lambda a, b: a | b,
    Op.XOR: lambda a, b: a ^ b,
}


def exactly(op, arrays):
    """The reduction in Python's own numbers."""
    return [
        functools.reduce(EXACT[op], column)
        for column in zip(*(a.tolist() for a in arrays), strict=True)
    ]


def test_integers_wrap(reduce):
    rng = np.random.default_rng(2)
    for format, op in product(INTEGERS, Op):
        arrays = [random_operand(rng, format, 131).view(DTYPES[format]) for _ in range(3)]
        low, span = np.iinfo(DTYPES[format]).min, 256 ** DTYPES[format].itemsize
        expected = [(value - low) % span + low for value in exactly(op, arrays)]
        assert run(reduce, op, *arrays).tolist() == expected, (format, op)


@each("op", [Op.MIN, Op.MAX, Op.AND, Op.OR, Op.XOR])
def test_any_non_zero_byte_is_true(reduce, op):
    a, b = filled(Format.UINT8, 0, 0, 2, 2, 255), filled(Format.UINT8, 0, 128, 0, 1, 255)
    result = run(reduce, op, a.view(bool), b.view(bool))
    assert result.view(np.uint8).tolist() == exactly(op, [a != 0, b != 0])


@each("format", INTEGERS)
def test_the_mean_of_integers_does_not_overflow(reduce, format):
    limits = np.iinfo(DTYPES[format])
    a, b = filled(format, 1, limits.max, limits.min), filled(format, 2, limits.max, limits.min)
    mean = run(reduce, Op.SUM, a, b, accumulator=F64, to=F64, divisor=2.0)
    assert_identical(mean, filled(F64, 1.5, limits.max, limits.min))


@each("format", REALS)
def test_floats_reduce_in_order_and_round_once_to_their_format(reduce, format):
    wide = np.float64 if format is F64 else np.float32
    arrays = list(np.random.default_rng(3).uniform(-4, 4, (4, 131)).astype(DTYPES[format]))
    widened = [a.astype(wide) for a in arrays]
    ufuncs = {Op.SUM: np.add, Op.PROD: np.multiply, Op.MIN: np.minimum, Op.MAX: np.maximum}
    for op, ufunc in ufuncs.items():
        assert_identical(
            run(reduce, op, *arrays), functools.reduce(ufunc, widened).astype(DTYPES[format])
        )
    weights = [0.1, 1.0, 7.0, 1 / 3]
    total = functools.reduce(np.add, [a * wide(w) for a, w in zip(widened, weights, strict=True)])
    mean = run(reduce, Op.SUM, *arrays, weights=weights, divisor=sum(weights))
    assert_identical(mean, (total / wide(sum(weights))).astype(DTYPES[format]))


def test_a_float16_mean_neither_overflows_nor_vanishes(reduce):
    x = filled(Format.FLOAT16, 60000, 6e-8)
    assert_identical(run(reduce, Op.SUM, x, x, x, divisor=3.0), x)


@each("format", REALS)
def test_nan_wins_min_and_max_and_minus_zero_is_below_zero(reduce, format):
    nan, inf = np.nan, np.inf
    a = filled(format, nan, 1, -nan, -inf, 0.0, -0.0, 0.0, -0.0, -1)
    b = filled(format, 1, nan, inf, nan, -0.0, 0.0, 0.0, -0.0, -0.0)
    assert_identical(run(reduce, Op.MIN, a, b), filled(format, *[nan] * 4, -0.0, -0.0, 0, -0.0, -1))
    assert_identical(run(reduce, Op.MAX, a, b), filled(format, *[nan] * 4, 0, 0, 0, -0.0, -0.0))


@each("format", [*REALS, Format.COMPLEX64, Format.COMPLEX128])
def test_weight_zero_leaves_a_source_out(reduce, format):
    bad, x = filled(format, np.nan, np.inf, 1), filled(format, 1.5, -0.0, -3)
    assert_identical(run(reduce, Op.SUM, bad, x, bad, weights=[0, 1, 0]), x)
    assert_identical(run(reduce, Op.SUM, x, bad, x, weights=[1, 0, 3], divisor=4.0), x)
    assert_identical(run(reduce, Op.SUM, bad, x, weights=[0, 0], divisor=0.0), np.zeros_like(x))


@each("format", REALS)
def test_a_nan_factor_gives_nan_whatever_its_payload(reduce, format):
    x, nan = filled(format, 1), float(np.int64(2**63 - 1).view(np.float64))
    assert np.isnan(run(reduce, Op.SUM, x, x, weights=[nan, 1])).all()
    assert np.isnan(run(reduce, Op.SUM, x, x, divisor=nan)).all()


@each("format", [Format.COMPLEX64, Format.COMPLEX128])
def test_complex_products_are_not_fused(reduce, format):
    assert (run(reduce, Op.PROD, filled(format, 1j), filled(format, 1j)) == -1).all()
    # Both products in the square's real part round alike; a fused one would leave the residue.
    x = (np.random.default_rng(4).random(301) * (1 + 1j)).astype(DTYPES[format])
    square = run(reduce, Op.PROD, x, x)
    assert not square.real.any()
    assert_identical(square.imag, 2 * (x.real * x.real))


def ladder(format):
    """The value of each non-negative finite bit pattern, and then the next step up."""
    fraction, bias = (10, 15) if format is Format.FLOAT16 else (7, 127)
    exponent, digits = np.divmod(np.arange(((2 * bias + 1) << fraction) + 1), 1 << fraction)
    digits[exponent > 0] += 1 << fraction
    return np.ldexp(digits.astype(float), np.maximum(exponent, 1) - bias - fraction)


@each("format", HALVES)
def test_every_16_bit_float_widens_exactly_and_comes_back(reduce, format):
    finite = ladder(format)[:-1]
    values = np.concatenate([finite, [np.inf], np.full(0x7FFF - finite.size, np.nan)])
    values = np.concatenate([values, -values])
    every = np.arange(1 << 16, dtype=np.uint16).view(DTYPES[format])
    for wide in F32, F64:
        widened = run(reduce, Op.SUM, every, accumulator=wide, to=wide)
        assert_identical(widened, values.astype(DTYPES[wide]))
        assert_identical(run(reduce, Op.SUM, widened, to=format), every)
    assert_identical(run(reduce, Op.SUM, every, np.full_like(every, -0.0)), every)


@each("format", HALVES)
def test_narrowing_rounds_to_nearest_even_and_overflows_to_infinity(reduce, format):
    steps = ladder(format)
    ties = ((steps[:-1] + steps[1:]) / 2).astype(np.float32)
    below = np.arange(ties.size, dtype=np.uint16)
    for offset, bits in (-1, below), (0, below + below % 2), (1, below + 1):
        x = (ties.view(np.int32) + offset).view(np.float32)
        assert (run(reduce, Op.SUM, x, to=format).view(np.uint16) == bits).all()
        assert (run(reduce, Op.SUM, -x, to=format).view(np.uint16) == bits | 0x8000).all()
    lower, upper = below[:-1].view(DTYPES[format]), below[1:].view(DTYPES[format])
    middle = run(reduce, Op.SUM, lower, upper, divisor=2.0).view(np.uint16)
    assert (middle == (below + below % 2)[:-1])[steps[1:-1] < 2.0**127].all()
    nans = filled(Format.UINT32, 0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0xFF800100).view(np.float32)
    assert np.isnan(run(reduce, Op.SUM, nans, to=format)).all()


def decode(reduce, data, count):
    return Case(Op.SUM, F32, count, [(SCALED, data, 1.0)], F32).run(reduce).view(np.float32)


def test_int8_blocks_are_a_scale_and_steps_rounded_to_even(reduce):
    x = np.zeros(BLOCK + 6, np.float32)
    x[BLOCK:] = [-254, 1, 3, 5, -3, 2.9]
    data = run(reduce, Op.SUM, x, to=SCALED)
    assert data[scale_bytes(x.size)].view(np.float32).tolist() == [0, 2]
    steps = data[~scale_bytes(x.size)].view(np.int8)
    assert steps.tolist() == [0] * BLOCK + [-127, 0, 2, 2, -2, 1]


def test_int8_is_within_half_a_step_at_every_magnitude(reduce):
    tops = np.array([*np.exp2(np.arange(-149, 128, 0.25)), np.finfo(np.float32).max])[:, None]
    x = np.random.default_rng(5).uniform(-1, 1, (tops.size, BLOCK))
    x[:, 77] = 1
    x = (x * tops).astype(np.float32)
    decoded = decode(reduce, run(reduce, Op.SUM, x, to=SCALED), x.size).reshape(x.shape)
    # The second term is for scales that are themselves subnormal.
    assert (abs(decoded.astype(float) - x) <= tops / 254 * (1 + 1e-4) + 2.0**-143).all()


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_a_non_finite_element_turns_only_its_int8_block_to_nan(reduce, bad):
    x = np.full(2 * BLOCK + 3, 127, np.float32)
    x[[5, -1]] = bad
    expected = np.where(np.arange(x.size) // BLOCK == 1, x, np.float32("nan"))
    assert_identical(decode(reduce, run(reduce, Op.SUM, x, to=SCALED), x.size), expected)


# Each has the word of fenv_t with the mode, and its bits for flush-to-zero and rounding to zero.
MODE_BITS = {"x86_64": (7, 0x8040, 0x6000), "aarch64": (0, 1 << 24, 3 << 22)}


@contextmanager
def float_mode(word, bits):
    libm, saved, changed = ctypes.CDLL("libm.so.6"), *((ctypes.c_uint32 * 8)() for _ in range(2))
    libm.fegetenv(saved)
    libm.fegetenv(changed)
    changed[word] |= bits
    libm.fesetenv(changed)
    try:
        yield
    finally:
        libm.fesetenv(saved)


@pytest.mark.skipif(
    platform.machine() not in MODE_BITS or platform.libc_ver()[0] != "glibc",
    reason="sets the mode through glibc's fenv_t on x86-64 or aarch64",
)
def test_the_threads_float_mode_changes_no_bit_and_is_left_as_it_was(reduce):
    word, flush, truncate = MODE_BITS[platform.machine()]
    tiny = np.arange(1, 68, dtype=np.uint32)
    checks = [*solved(Op.SUM, F32), *solved(Op.MIN, F32), *solved(Op.PROD, F64)][::5]
    checks.append(
        (Case(Op.SUM, F32, 67, [(F32, as_bytes(tiny), 1.0)] * 2, F32), as_bytes(2 * tiny))
    )
    least = sys.float_info.min
    for bits, holds in (flush, lambda: least / 2 == 0), (truncate, lambda: 1 - least < 1):
        with float_mode(word, bits):
            assert holds()
            results = [case.run(reduce) for case, _ in checks]
            assert holds()
        for result, (case, expected) in zip(results, checks, strict=True):
            assert_same_bits(case.format, result, expected, case)


def test_exactly_the_supported_reductions_are_accepted(reduce):
    for op, accumulator, format in product(Op, Format, Format):
        try:
            Case(op, accumulator, 0, [(format, np.empty(0, np.uint8), 1.0)], accumulator).run(
                reduce
            )
        except ValueError:
            assert not numpy_kernels.supports(op, accumulator, format)
        else:
            assert numpy_kernels.supports(op, accumulator, format)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"count": 3}, "has 16 bytes, not 12"),
        ({"count": -1}, "cannot reduce -1"),
        ({"format": Format.FLOAT16}, "has 16 bytes, not 8"),
        ({"format": Format.INT32}, "cannot store"),
        ({"op": Op.XOR}, "cannot store"),
        ({"op": 99}, "99"),
        ({"accumulator": -1}, "-1"),
        ({"op": Op.MAX, "divisor": 2.0}, "only a floating-point sum"),
        ({"sources": [(Format.INT32, np.ones(16, np.uint8), 1.0)]}, "cannot load"),
    ],
)
def test_a_bad_reduction_is_refused_before_anything_is_written(reduce, change, message):
    case = replace(Case(Op.SUM, F32, 4, [(F32, np.ones(16, np.uint8), 1.0)], F32), **change)
    sources, out = [(f, [data], w) for f, data, w in case.sources], np.full(16, 7, np.uint8)
    with pytest.raises(ValueError, match=message):
        reduce(case.op, case.accumulator, case.count, sources, case.format, [[out]], case.divisor)
    assert (out == 7).all()


def test_a_read_only_target_is_refused(reduce):
    frozen = np.frombuffer(bytes(4), np.uint8)
    with pytest.raises(ValueError, match="read-only"):
        reduce(Op.SUM, F32, 1, [(F32, [frozen], 1.0)], F32, [[frozen]], 1.0)


@pytest.mark.skipif(_core is None, reason="the C core is not built")
def test_only_offered_instruction_sets_can_be_selected():
    assert _core.instruction_sets()[-1] == "baseline"
    with pytest.raises(ValueError, match="no instruction set 'mmx'"):
        _core.select_instruction_set("mmx")
