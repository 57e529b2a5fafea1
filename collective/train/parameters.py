"""What a helper knows of its parameters, and how the ranks find where theirs differ."""

import json
import math
import os
import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from collective.errors import brief, is_quotable
from collective.extension import Array, Device, is_tensor, native, require_equal
from collective.train.arrays import describe, is_inexact, view


@dataclass(frozen=True, eq=False, slots=True)
class Parameter:
    """`index` counts in forward order. If `tensor`, it is torch's, and so is its result."""

    name: Hashable
    index: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    sparse: bool
    tensor: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


def read_parameters(
    device: Device, params: Mapping[Any, Any], sparse: Iterable[Hashable]
) -> tuple[list[Parameter], list[Array]]:
    """Return the parameters and views of them, or raise TypeError or ValueError."""
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be a dict of name to array, not a {type(params).__name__}")
    names = [sparse] if isinstance(sparse, str) else list(sparse)
    if not all(map(is_quotable, names)):
        raise ValueError("sparse holds a name that is too large")
    tables = set(names)
    if unknown := tables.difference(params):
        raise ValueError(f"sparse holds {brief(unknown.pop(), 200)}, which is not in params")
    parameters, views = [], []
    for index, (name, value) in enumerate(params.items()):
        try:
            array = view(device, value)
            if not is_inexact(dtype := native(array.dtype)):
                raise ValueError(f"it is {dtype}, but a gradient is floating-point or complex")
            if name in tables and not array.ndim:
                raise ValueError("it has no rows, so it cannot be sparse")
        except (TypeError, ValueError) as error:
            raise ValueError(f"params[{brief(name, 200)}]: {error}") from None
        tensor = is_tensor(value)
        parameters.append(Parameter(name, index, array.shape, dtype, name in tables, tensor))
        views.append(array)
    return parameters, views


def caller_site() -> str:
    """Return the `file:line` that has called the function which calls this."""
    caller = sys._getframe(2)
    return f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"


def manifest(parameters: Sequence[Parameter], options: Mapping[str, object]) -> str:
    """Describe all that must be equal on the ranks."""
    rows = [
        (repr(str(p.name)), describe(p.dtype, p.shape) + " sparse" * p.sparse) for p in parameters
    ]
    return json.dumps([rows, {name: str(value) for name, value in options.items()}])


def compare(helper: str, manifests: Sequence[str], sites: Sequence[str]) -> None:
    """Raise a `MismatchError` for the first difference between the ranks' manifests."""
    lists, options = zip(*map(json.loads, manifests), strict=True)
    tables = [dict(rows) for rows in lists]
    equal = partial(require_equal, helper, sites=sites)
    for name in dict.fromkeys(name for table in tables for name in table):
        equal(f"parameter {name}", [table.get(name, "missing") for table in tables])
    for index, rows in enumerate(zip_longest(*lists, fillvalue=["nothing"])):
        equal("order of parameters", [f"{row[0]} at index {index}" for row in rows])
    for option in options[0]:
        equal(option, [each[option] for each in options])
    equal("parameters", manifests)
