"""What a reducer knows of its parameters, and how the ranks find where theirs differ."""

import json
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from collective.extension import require_equal
from collective.train.arrays import describe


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


def manifest(parameters: Sequence[Parameter], limits: list[int], compress: str | None) -> str:
    """Describe all that must be equal on the ranks."""
    rows = [
        (repr(str(p.name)), describe(p.dtype, p.shape) + " sparse" * p.sparse) for p in parameters
    ]
    return json.dumps([rows, {"bucket_bytes": str(limits), "compress": str(compress)}])


def compare(manifests: Sequence[str], sites: Sequence[str]) -> None:
    """Raise a `MismatchError` for the first difference between the ranks' manifests."""
    lists, options = zip(*map(json.loads, manifests), strict=True)
    tables = [dict(rows) for rows in lists]
    equal = partial(require_equal, "GradientReducer", sites=sites)
    for name in dict.fromkeys(name for table in tables for name in table):
        equal(f"parameter {name}", [table.get(name, "missing") for table in tables])
    for index, rows in enumerate(zip_longest(*lists, fillvalue=["nothing"])):
        equal("order of parameters", [f"{row[0]} at index {index}" for row in rows])
    for option in options[0]:
        equal(option, [each[option] for each in options])
    equal("parameters", manifests)
