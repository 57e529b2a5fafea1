"""What the calls must return, in plain NumPy."""

import functools

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
FLOATS = [np.dtype("f2"), BFLOAT16, np.dtype("f4"), np.dtype("f8")]
COMPLEX = [np.dtype("c8"), np.dtype("c16")]
DTYPES = [np.dtype(bool), *INTEGERS, *FLOATS, *COMPLEX]
STRATEGIES = ["auto", "centralized", "tree:2", "tree:5", "ring", "halving_doubling"]
UFUNCS = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def ops_of(dtype):
    if dtype.kind == "b":
        return ["min", "max", "and", "or", "xor"]
    return list(UFUNCS)[: 8 if dtype in INTEGERS else 3 if dtype in COMPLEX else 5]


def exact(rng, shape, dtype):
    """Varied values that reduce to the same bits in any order, over up to 8 ranks."""
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype in INTEGERS:
        low = -(2**40) if dtype.kind == "i" else 0
        return np.asarray(rng.integers(low, 2**40, shape)).astype(dtype)
    x = rng.choice([-5, -3, -2, -1, 1, 2, 3, 4], shape)
    return np.asarray(x + 1j * rng.integers(1, 3, shape) if dtype in COMPLEX else x).astype(dtype)


def reduced(xs, op):
    """The reduction in rank order, in the wide format, rounded once."""
    dtype = xs[0].dtype
    result = np.dtype("f8") if op == "mean" and dtype in INTEGERS else dtype
    wide = np.dtype("f4") if dtype in FLOATS[:2] else result
    with np.errstate(all="ignore"):
        total = np.array(functools.reduce(UFUNCS[op], [x.astype(wide) for x in xs]))
        if op == "mean":
            parts = total.reshape(-1).view(total.real.dtype)
            parts /= len(xs)
        return total.astype(result)


def scanned(xs, op, exclusive=False):
    """Return each rank's result of a scan."""
    prefixes = [reduced(xs[: rank + 1], op) for rank in range(len(xs))]
    return [None, *prefixes[:-1]] if exclusive else prefixes


def assert_same(got, expected):
    """Equal in types, structure, order of keys and values."""
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(got.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert np.array_equal(got, expected), (got, expected)
    else:
        assert got == expected
