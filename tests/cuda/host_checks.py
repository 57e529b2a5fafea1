"""The kernels against NumPy, on the host. As a program, it runs all checks on a given build.

Pieces end where their allocations do, so that a sanitizer sees a step past any of them.
"""

import sys
from itertools import pairwise

import numpy as np

from collective.devices.cuda.kernels import FEW_OPERANDS, MOVE
from collective.formats import Format, Op
from collective.numpy_kernels import reduce
from tests.cuda.host import HostKernels
from tests.formats import DTYPES
from tests.reduce_cases import PAIRS, Case, Scattered, assert_same_bits, cases, random_operand


def exact_pieces(rng, data, cuts, grain):
    """Copies of `data` cut at multiples of `grain`, each in an allocation of its own."""
    edges = [0, *sorted(rng.integers(0, data.size // grain + 1, cuts) * grain), data.size]
    return [data[start:end].copy() for start, end in pairwise(edges)]


def check_case(kernels, rng, case):
    expected = case.run(reduce)
    assert_same_bits(case.format, case.run(kernels.reduce), expected, case)

    def run(sources, targets):
        kernels.reduce(case.op, case.accumulator, case.count, sources, case.format, targets, by)

    by = case.divisor
    targets = [Scattered(rng, np.zeros_like(expected), cuts) for cuts in (0, 3)]
    sources = [(f, Scattered(rng, x, rng.integers(3)).pieces, w) for f, x, w in case.sources]
    run(sources, [target.pieces for target in targets])
    for target in targets:
        assert_same_bits(case.format, target.read(), expected, f"scattered: {case}")

    if case.sources[-1][0] is case.format:
        sources = [(f, exact_pieces(rng, x, 1, 64), w) for f, x, w in case.sources]
        run(sources, [sources[-1][1]])
        assert_same_bits(case.format, np.concatenate(sources[-1][1]), expected, f"in place: {case}")


def check_reductions(kernels, op, accumulator):
    rng = np.random.default_rng([1, op, accumulator])
    for case in cases(op, accumulator):
        check_case(kernels, rng, case)


def check_many_operands(kernels):
    rng = np.random.default_rng(2)
    for n in FEW_OPERANDS - 2, FEW_OPERANDS - 1, FEW_OPERANDS, 70:
        sources = [(Format.INT32, random_operand(rng, Format.INT32, 5000), 1.0) for _ in range(n)]
        check_case(kernels, rng, Case(Op.SUM, Format.INT32, 5000, sources, Format.INT32))


def check_every_half(kernels):
    """Each 16-bit value widens, and each tie and its two neighbours round, as on the CPU."""
    every = np.arange(1 << 16, dtype=np.uint16).view(np.uint8)
    for half in Format.FLOAT16, Format.BFLOAT16:
        widen = Case(Op.SUM, Format.FLOAT32, 1 << 16, [(half, every, 1.0)], Format.FLOAT32)
        wide = widen.run(reduce)
        assert_same_bits(Format.FLOAT32, widen.run(kernels.reduce), wide, widen)
        with np.errstate(all="ignore"):
            values = wide.view(np.float32).astype(np.float64)
            ties = ((values[:-1] + values[1:]) / 2).astype(np.float32)
            near = np.concatenate([np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)])
        case = Case(Op.SUM, Format.FLOAT32, near.size, [(Format.FLOAT32, near.view("u1"), 1)], half)
        assert_same_bits(half, case.run(kernels.reduce), case.run(reduce), case)


def check_moves(kernels):
    rng = np.random.default_rng(3)
    for size in 1, 15, 16, 17, 4097, MOVE.tile, 3 * MOVE.tile + 21:
        for cuts, grain in (0, 1), (2, 16), (5, 4), (size // 3, 1):
            data = rng.integers(0, 256, size, np.uint8)
            targets = [exact_pieces(rng, ~data, n, grain) for n in (0, cuts)]
            kernels.move(exact_pieces(rng, data, cuts, grain), targets)
            for pieces in targets:
                assert np.array_equal(np.concatenate(pieces), data), (size, cuts, grain)


def random_view(rng, shape):
    """The shape of a larger array, and a function that gives a view of `shape` into such a one."""
    order = rng.permutation(len(shape))
    steps = [int(step) for step in rng.choice([1, 1, 1, 2, -1, -3], len(shape))]
    spare = rng.integers(0, 2, len(shape))
    whole = tuple(int(shape[a] * abs(steps[a]) + spare[a]) for a in order)

    def view(array):
        array = array.transpose(*map(int, np.argsort(order))) if shape else array
        return array[(*(slice(None, None, s) for s in steps), ...)][(*map(slice, shape), ...)]

    return whole, view


def random_array(rng, shape, dtype, misaligned=0):
    size = int(np.prod(shape)) * dtype.itemsize
    return rng.integers(0, 256, size + misaligned, np.uint8)[misaligned:].view(dtype).reshape(shape)


def check_strided_copies(kernels):
    rng = np.random.default_rng(4)
    pairs, checks = [], []
    for dtype in DTYPES.values():
        for shape in (), (1,), (2500,), (3, 4), (16, 1, 32), (2, 3, 5, 7):
            for swap in False, dtype.kind in "iufc":
                (whole, view), (other, other_view) = (random_view(rng, shape) for _ in range(2))
                kind = dtype.newbyteorder() if swap else dtype
                source = other_view(random_array(rng, other, kind, rng.choice([0, 0, 1])))
                actual = random_array(rng, whole, dtype)
                expected = actual.copy()
                view(expected)[...] = (source.byteswap() if swap else source).view(dtype)
                pairs.append((view(actual), source))
                checks.append((actual, expected))
    rows = np.zeros((40, 24), np.int32)
    pairs.append((rows, np.broadcast_to(np.arange(24, dtype=np.int32), rows.shape)))
    checks.append((rows, pairs[-1][1]))
    kernels.copy(pairs)
    for actual, expected in checks:
        assert actual.tobytes() == expected.tobytes(), (actual.shape, actual.dtype)


OTHER_CHECKS = [check_many_operands, check_every_half, check_moves, check_strided_copies]


def overrun(kernels):
    """A deliberate fault, to show that a sanitizer is watching."""
    data = np.zeros(4096, np.uint8)
    longer = np.lib.stride_tricks.as_strided(data, (data.size + 1,))
    kernels.move([longer], [[np.zeros(longer.size, np.uint8)]])


if __name__ == "__main__":
    built = HostKernels(sys.argv[1])
    if sys.argv[2:] == ["overrun"]:
        overrun(built)
    else:
        for pair in PAIRS:
            check_reductions(built, *pair)
        for check in OTHER_CHECKS:
            check(built)
    print("all checks ran")
