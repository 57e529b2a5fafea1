"""What an op means for a dtype: the formats of inputs, partial results and results."""

from typing import NamedTuple

from collective.formats import DTYPES, Format, Op

_OPS = {op.name.lower(): op for op in Op} | {"mean": Op.SUM}
_ALIASES = {"avg": "mean", "product": "prod"}
_COMPRESSIONS = {"float16": Format.FLOAT16, "bfloat16": Format.BFLOAT16, "int8": Format.SCALED_INT8}
_HALVES = (Format.FLOAT16, Format.BFLOAT16)
_FLOATS = (*_HALVES, Format.FLOAT32, Format.FLOAT64)
_COMPLEX = (Format.COMPLEX64, Format.COMPLEX128)


class Arithmetic(NamedTuple):
    """The defaults describe moving bytes."""

    given: Format = Format.UINT8
    accumulator: Format = Format.UINT8  # partial results keep this format, on the wire too
    result: Format = Format.UINT8
    op: Op | None = None
    mean: bool = False
    weighted: bool = False
    compressed: Format | None = None  # what everything becomes between nodes


def op_name(op: object) -> str:
    """The op's one spelling. Raises ValueError."""
    name = _ALIASES.get(op.lower(), op.lower()) if isinstance(op, str) else None
    if name not in _OPS:
        raise ValueError(f"op must be one of {', '.join(sorted(_OPS))}, not {op!r:.100}")
    return str(name)


def compression_name(compress: object) -> str | None:
    """The compression's one spelling. Raises ValueError."""
    if compress is None:
        return None
    if not isinstance(compress, str) or compress.lower() not in _COMPRESSIONS:
        raise ValueError(f'compress must be "float16", "bfloat16" or "int8", not {compress!r:.100}')
    return compress.lower()


def arithmetic(
    op: str, given: Format, weighted: bool = False, compress: str | None = None
) -> Arithmetic:
    """Raises ValueError for an op that the dtype does not have."""
    inexact = given in _FLOATS or given in _COMPLEX
    if given is Format.BOOL and op in ("sum", "mean", "prod"):
        raise ValueError(f'{op} is not defined on bool; use "or" or "and", or convert to integers')
    if given in _COMPLEX and op in ("min", "max"):
        raise ValueError(f"{op} is not defined on {DTYPES[given]}, which has no order")
    if inexact and op in ("and", "or", "xor"):
        raise ValueError(f"{op!r} is bitwise, and not defined on {DTYPES[given]}")
    result = Format.FLOAT64 if op == "mean" and not inexact else given
    accumulator = Format.FLOAT32 if given in _HALVES else result
    compressed = _COMPRESSIONS[compress] if compress and given in _FLOATS else None
    return Arithmetic(given, accumulator, result, _OPS[op], op == "mean", weighted, compressed)
