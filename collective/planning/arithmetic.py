"""What an op means for a dtype: the formats of inputs, partial results and results."""

from typing import NamedTuple, cast

from collective.annotations import Compression
from collective.errors import brief
from collective.formats import Format, Op, numpy_dtype

_OPS = {op.name.lower(): op for op in Op} | {"mean": Op.SUM}
_ALIASES = {"avg": "mean", "product": "prod"}
_COMPRESSIONS = {"float16": Format.FLOAT16, "bfloat16": Format.BFLOAT16, "int8": Format.SCALED_INT8}
_HALVES = (Format.FLOAT16, Format.BFLOAT16)
_FLOATS = (*_HALVES, Format.FLOAT32, Format.FLOAT64)
_COMPLEX = (Format.COMPLEX64, Format.COMPLEX128)


class Arithmetic(NamedTuple):
    """How a flow's elements are combined. The defaults describe moving bytes.

    Partial results keep the `accumulator`'s format, on the wire too, unless there is a `compressed`
    format, which everything then takes between nodes.
    """

    given: Format = Format.UINT8
    accumulator: Format = Format.UINT8
    result: Format = Format.UINT8
    op: Op | None = None
    mean: bool = False
    weighted: bool = False
    compressed: Format | None = None


def op_name(op: object) -> str:
    """Return the op's one spelling, or raise ValueError."""
    name = _ALIASES.get(op.lower(), op.lower()) if isinstance(op, str) else ""
    if name not in _OPS:
        raise ValueError(f"op must be one of {', '.join(sorted(_OPS))}, not {brief(op)}")
    return name


def compression_name(compress: object) -> Compression | None:
    """Return the compression's one spelling, or raise ValueError."""
    if compress is None:
        return None
    if not isinstance(compress, str) or compress.lower() not in _COMPRESSIONS:
        raise ValueError(f'compress must be "float16", "bfloat16" or "int8", not {brief(compress)}')
    return cast(Compression, compress.lower())


def arithmetic(
    op: str, given: Format, weighted: bool = False, compress: str | None = None
) -> Arithmetic:
    """Return the op's arithmetic, or raise ValueError if the dtype does not have that op."""
    inexact = given in _FLOATS or given in _COMPLEX
    if given is Format.BOOL and op in ("sum", "mean", "prod"):
        raise ValueError(f'{op} is not defined on bool; use "or" or "and", or convert to integers')
    if given in _COMPLEX and op in ("min", "max"):
        raise ValueError(f"{op} is not defined on {numpy_dtype(given)}, which has no order")
    if inexact and op in ("and", "or", "xor"):
        raise ValueError(f"{op!r} is bitwise, and not defined on {numpy_dtype(given)}")
    result = Format.FLOAT64 if op == "mean" and not inexact else given
    accumulator = Format.FLOAT32 if given in _HALVES else result
    compressed = _COMPRESSIONS[compress] if compress and given in _FLOATS else None
    return Arithmetic(given, accumulator, result, _OPS[op], op == "mean", weighted, compressed)
