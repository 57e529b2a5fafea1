"""`core/reduce.c` in NumPy, and the definition of the bits that every kernel must give."""

import ctypes
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collective.buffers import Buffer, Bytes
from collective.formats import BLOCK, NAMES, Format, Op, numpy_dtype

Array = NDArray[Any]
Pieces = Sequence[Bytes]

# This is the largest float32 that is still finite when multiplied by 127.
LARGEST_SCALE = np.float32(float.fromhex("0x1.020406p+121"))

# This many elements are reduced at a time, which bounds the temporaries.
_STRIDE = 256 * BLOCK
_SCALED = np.dtype([("scale", np.float32), ("steps", np.int8, BLOCK)])

_INTEGERS = frozenset(format for name, format in NAMES.items() if "int" in name)
_COMPRESSED = frozenset({Format.FLOAT16, Format.BFLOAT16, Format.SCALED_INT8})
_OPS = {
    Format.BOOL: {Op.MIN, Op.MAX, Op.AND, Op.OR, Op.XOR},
    **{format: set(Op) for format in _INTEGERS},
    Format.FLOAT32: {Op.SUM, Op.PROD, Op.MIN, Op.MAX},
    Format.FLOAT64: {Op.SUM, Op.PROD, Op.MIN, Op.MAX},
    Format.COMPLEX64: {Op.SUM, Op.PROD},
    Format.COMPLEX128: {Op.SUM, Op.PROD},
}
_LOADS = {Format.FLOAT32: _COMPRESSED, Format.FLOAT64: _COMPRESSED | _INTEGERS}
_UFUNCS: dict[Op, np.ufunc] = {
    Op.SUM: np.add,
    Op.PROD: np.multiply,
    Op.MIN: np.minimum,
    Op.MAX: np.maximum,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
}


def supports(op: Op, accumulator: Format, format: Format) -> bool:
    """Return whether `accumulator` does `op`, and can be loaded from `format`."""
    loads = format == accumulator or format in _LOADS.get(accumulator, ())
    return loads and op in _OPS.get(accumulator, ())


def reduce(
    op: int,
    accumulator: int,
    count: int,
    sources: Sequence[tuple[int, Pieces, float]],
    format: int,
    targets: Sequence[Pieces],
    divisor: float,
) -> None:
    """Set each target to `((w0 s0 op w1 s1) op ...) / divisor`, rounded once to `format`.

    A source is `(format, pieces, weight)`; pieces are flat uint8 arrays that may split an operand
    anywhere. Weights and the divisor are first rounded to the accumulator's precision. A weight
    of 0 leaves its source out, and with none left the result is +0, whatever the divisor.

    A target may be a source exactly, and otherwise overlaps nothing. No buffer is kept after the
    call, and a `ValueError` leaves all of them unchanged.
    """
    op, accumulator, format = Op(op), Format(accumulator), Format(format)
    operands = [(Format(kind), pieces, weight) for kind, pieces, weight in sources]
    _check(op, accumulator, count, operands, format, targets, divisor)
    writers = [Buffer(pieces) for pieces in targets]
    with np.errstate(all="ignore"), _default_float_mode():
        single = accumulator in (Format.FLOAT32, Format.COMPLEX64)
        real: type[np.floating[Any]] = np.float32 if single else np.float64
        by = real(divisor)
        live = [(kind, Buffer(pieces), real(w)) for kind, pieces, w in operands if real(w) != 0]
        copies = len(live) == 1 and live[0][0] == accumulator == format and live[0][2] == by == 1
        for start in range(0, count, _STRIDE):
            n = min(_STRIDE, count - start)
            blocks = ((kind, _read(at, kind, start, n), weight) for kind, at, weight in live)
            if not live:
                result = np.zeros(format.nbytes(n), np.uint8)
            elif copies:
                result = next(blocks)[1]
            else:
                values = (_weigh(_load(data, kind, accumulator, n), w) for kind, data, w in blocks)
                total = next(values)
                for value in values:
                    total = _combine(op, total, value)
                if by != 1:
                    total = (total.view(real) / by).view(total.dtype)
                result = _store(total, format)
            for writer in writers:
                _write(writer, format.nbytes(start), result)


def _check(
    op: Op,
    accumulator: Format,
    count: int,
    sources: Sequence[tuple[Format, Pieces, float]],
    format: Format,
    targets: Sequence[Pieces],
    divisor: float,
) -> None:
    if count < 0:
        raise ValueError(f"cannot reduce {count} elements")
    if not supports(op, accumulator, format) or (format in _INTEGERS and format != accumulator):
        raise ValueError(f"{op.name} in {accumulator.name} cannot store {format.name}")
    for kind, _, _ in sources:
        if not supports(op, accumulator, kind):
            raise ValueError(f"{op.name} in {accumulator.name} cannot load {kind.name}")
    scaled = divisor != 1 or any(weight != 1 for _, _, weight in sources)
    if scaled and not (op is Op.SUM and numpy_dtype(accumulator).kind in "fc"):
        raise ValueError("only a floating-point sum takes weights or a divisor")
    for kind, pieces in [*(source[:2] for source in sources), *((format, t) for t in targets)]:
        if (size := sum(piece.nbytes for piece in pieces)) != kind.nbytes(count):
            raise ValueError(f"an operand has {size} bytes, not {kind.nbytes(count)}")
    if not all(piece.flags.writeable for pieces in targets for piece in pieces):
        raise ValueError("a target is read-only")


def _read(buffer: Buffer, format: Format, start: int, count: int) -> Bytes:
    parts = buffer.cut(format.nbytes(start), format.nbytes(count))
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _write(buffer: Buffer, offset: int, data: Bytes) -> None:
    for part in buffer.cut(offset, data.size):
        part[:], data = data[: part.size], data[part.size :]


@contextmanager
def _default_float_mode() -> Iterator[None]:
    """Keep subnormals and round to nearest, whatever a library has done to this thread."""
    tiny = sys.float_info.min
    if (tiny / 2) * 2 == tiny and 1 + tiny == 1 - tiny:
        yield
        return
    libm = ctypes.PyDLL(math.__spec__.origin if math.__spec__.has_location else None)
    # This is larger than any platform's fenv_t.
    saved = (ctypes.c_uint64 * 16)()
    libm.fegetenv(saved)
    # On Linux, FE_DFL_ENV is -1.
    libm.fesetenv(ctypes.c_void_p(-1))
    try:
        yield
    finally:
        libm.fesetenv(saved)


def _load(data: Array, format: Format, accumulator: Format, count: int) -> Array:
    values: Array
    if format is Format.BOOL:
        values = data != 0
    elif format is Format.SCALED_INT8:
        blocks = np.zeros(-(-count // BLOCK), _SCALED)
        blocks.view(np.uint8)[: data.size] = data
        values = (blocks["steps"] * blocks["scale"][:, None]).reshape(-1)[:count]
    else:
        values = data.view(numpy_dtype(format))
        if format in _COMPRESSED:
            values = values.astype(np.float32)
    return values.astype(numpy_dtype(accumulator), copy=False)


def _weigh(values: Array, weight: np.floating[Any]) -> Array:
    return values if weight == 1 else (values.view(weight.dtype) * weight).view(values.dtype)


def _combine(op: Op, a: Array, b: Array) -> Array:
    result: Array
    if a.dtype.kind == "c" and op is Op.PROD:
        # NumPy's own complex product uses fused multiply-adds where the CPU has them.
        result = np.empty_like(a)
        result.real = a.real * b.real - a.imag * b.imag
        result.imag = a.real * b.imag + a.imag * b.real
        return result
    result = np.asarray(_UFUNCS[op](a, b))
    if a.dtype.kind == "f" and op in (Op.MIN, Op.MAX):
        # NumPy leaves the choice between -0 and +0 open; equal values differ in no other bit.
        word = f"u{a.itemsize}"
        merge = np.bitwise_or if op is Op.MIN else np.bitwise_and
        merge(a.view(word), b.view(word), out=result.view(word), where=a == b)
    return result


def _store(values: Array, format: Format) -> Array:
    if format in _COMPRESSED:
        values = values.astype(np.float32, copy=False)
    if format is Format.SCALED_INT8:
        return _quantize(values)
    return values.astype(numpy_dtype(format), copy=False).view(np.uint8)


def _quantize(values: Array) -> Array:
    blocks = np.empty(-(-values.size // BLOCK), _SCALED)
    rows = np.zeros((blocks.size, BLOCK), np.float32)
    rows.reshape(-1)[: values.size] = values
    top = np.abs(rows).max(axis=1, keepdims=True)
    scale = np.where(np.isfinite(top), np.minimum(top / 127, LARGEST_SCALE), np.float32("nan"))
    blocks["scale"] = scale[:, 0]
    blocks["steps"] = np.where(scale > 0, np.rint(rows / scale).clip(-127, 127), 0)
    data: Array = blocks.view(np.uint8)
    return data[: Format.SCALED_INT8.nbytes(values.size)]
