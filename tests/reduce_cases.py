"""Seeded reductions that the C, NumPy and CUDA kernels must agree on, and ways to compare them."""

from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

from collective.formats import BLOCK, Format, Op
from collective.numpy_kernels import supports
from tests.formats import DTYPES

INTEGERS = [format for format, dtype in DTYPES.items() if dtype.kind in "iu"]
PAIRS = [(op, format) for format in Format for op in Op if supports(op, format, format)]

# These counts lie around a vector, a scale's block and the C core's block.
COUNTS = [0, 1, 2, 7, 16, 33, 255, 256, 257, 513, 1025, 2048, 2051, 4400]
WEIGHTS = [1.0, 1.0, 0.0, 0.1, 3.0, -2.5, 1e-60]
DIVISORS = [1.0, 3.0, 0.7]

GUARD, GUARD_BYTE = 16, 0xA5


@dataclass
class Case:
    """One reduction. Each source is `(format, its bytes, weight)`."""

    op: Op
    accumulator: Format
    count: int
    sources: list
    format: Format
    divisor: float = 1.0

    def __str__(self):
        sources = ", ".join(f"{weight} x {format.name}" for format, _, weight in self.sources)
        return (
            f"{self.op.name} in {self.accumulator.name} of {self.count} x ({sources})"
            f" / {self.divisor} to {self.format.name}"
        )

    def run(self, reduce):
        """The bytes that `reduce` gives, from whole, aligned operands."""
        out = np.full(self.format.nbytes(self.count), GUARD_BYTE, np.uint8)
        sources = [(format, [data], weight) for format, data, weight in self.sources]
        reduce(self.op, self.accumulator, self.count, sources, self.format, [[out]], self.divisor)
        return out


class Scattered:
    """A copy of `data` in misaligned pieces cut at random bytes, with guards around each."""

    def __init__(self, rng, data, cuts):
        edges = [0, *sorted(rng.integers(0, data.size + 1, cuts)), data.size]
        self.pieces, self._guards = [], []
        for start, end in pairwise(edges):
            lead = GUARD + int(rng.integers(16))
            memory = np.full(lead + end - start + GUARD, GUARD_BYTE, np.uint8)
            memory[lead:-GUARD] = data[start:end]
            self.pieces.append(memory[lead:-GUARD])
            self._guards += [memory[:lead], memory[-GUARD:]]

    def read(self):
        assert (np.concatenate(self._guards) == GUARD_BYTE).all(), "wrote outside a piece"
        return np.concatenate(self.pieces)


def as_bytes(values):
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


def scale_bytes(count):
    """Which bytes of `count` SCALED_INT8 elements belong to scales."""
    return np.arange(Format.SCALED_INT8.nbytes(count)) % (BLOCK + 4) < 4


def random_operand(rng, format, count):
    """The bytes of `count` elements: ordinary values and, in half the operands, every extreme."""
    noise = rng.integers(0, 256, format.nbytes(count), np.uint8)
    if format is Format.BOOL:
        return noise * rng.integers(0, 2, count, np.uint8)
    if format in INTEGERS:
        return noise
    if format is Format.SCALED_INT8:
        noise[scale_bytes(count)] = as_bytes(rng.random(-(-count // BLOCK), np.float32) / 50)
        return noise
    real = real_dtype(format)
    wild = noise.view(real)
    values = rng.standard_normal(wild.size).astype(real)
    if rng.random() < 0.5:
        sign = 1 << (8 * real.itemsize - 1)
        word = np.dtype(f"u{real.itemsize}")
        inf = int(np.array(np.inf, real).view(word))
        edges = [0, 0, 0, 1, 3, inf - 1, inf, inf + 1, sign - 1]
        extremes = np.array(edges + [sign | edge for edge in edges], word).view(real)
        kind = rng.integers(0, 4, wild.size)
        values[kind == 0] = wild[kind == 0]
        values[kind == 1] = rng.choice(extremes, wild.size)[kind == 1]
    return as_bytes(values)


def cases(op, accumulator):
    """Yield reductions of one to five sources, for every pair of a source and a target format."""
    rng = np.random.default_rng([op, accumulator])
    loads = [format for format in Format if supports(op, accumulator, format)]
    stores = [format for format in loads if format is accumulator or format not in INTEGERS]

    def case(formats, format, count, scaled):
        scaled = scaled and op is Op.SUM and DTYPES[accumulator].kind in "fc"
        sources = [
            (kind, random_operand(rng, kind, count), float(rng.choice(WEIGHTS)) if scaled else 1.0)
            for kind in formats
        ]
        divisor = float(rng.choice(DIVISORS)) if scaled else 1.0
        return Case(op, accumulator, count, sources, format, divisor)

    def some_formats(n):
        return [loads[i] for i in rng.integers(len(loads), size=n)]

    for i, count in enumerate(COUNTS):
        yield case([accumulator] * (2 + i % 4), accumulator, count, i % 3 == 0)
    yield case([accumulator], accumulator, 9001, False)
    yield case([accumulator] * 2, accumulator, 9001, False)
    for kind, format in product(loads, stores):
        for formats in [kind], [kind, kind], [*some_formats(rng.integers(1, 5)), kind]:
            yield case(formats, format, int(rng.choice(COUNTS[1:])), rng.random() < 0.5)
    if accumulator is Format.FLOAT32:
        for a, b, format, scaled in product(loads, loads, stores, sorted({False, op is Op.SUM})):
            yield case([a, b], format, 2048 + 61, scaled)


def real_dtype(format):
    dtype = DTYPES[format]
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def canonical(format, data):
    """`data` as unsigned words, with all NaNs made one: their payloads are unspecified."""
    if format is Format.BOOL or format is Format.SCALED_INT8 or format in INTEGERS:
        return data
    real = real_dtype(format)
    words = data.view(f"u{real.itemsize}").copy()
    with np.errstate(invalid="ignore"):
        words[np.isnan(data.view(real))] = np.iinfo(words.dtype).max
    return words


def assert_same_bits(format, actual, expected, what=""):
    actual, expected = canonical(format, actual), canonical(format, expected)
    assert actual.shape == expected.shape, str(what)
    wrong = np.flatnonzero(actual != expected)
    assert not wrong.size, (
        f"{what}: {wrong.size} words differ; word {wrong[0]} is"
        f" {actual[wrong[0]]:#x}, not {expected[wrong[0]]:#x}"
    )
