"""The types of the public methods' arguments, for editors and type checkers."""

from datetime import timedelta
from typing import Any, Literal

from typing_extensions import TypeVar

# A value: an array, a scalar or plain data, or dicts, lists and tuples of them. Where no argument
# shows a result's type, as in `recv()`, it is Any.
V = TypeVar("V", default=Any)

Op = Literal["sum", "mean", "avg", "prod", "product", "min", "max", "and", "or", "xor"]
Compression = Literal["float16", "bfloat16", "int8"]
Tag = int | str
Timeout = float | timedelta | None
