"""What a reducer knows of its parameters, and how the ranks find where theirs differ."""

import json
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from collective.errors import MismatchError
from collective.requests.mismatch import Mismatch, agree_on
from collective.requests.request import Description
from collective.train.arrays import describe


@dataclass(frozen=True, eq=False, slots=True)
class Parameter:
    name: Hashable
    index: int  # in forward order
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    sparse: bool
    tensor: bool  # it is a torch tensor, and so is its result

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


def manifest(parameters: Sequence[Parameter], limits: list[int], compress: str | None) -> str:
    """All that must be equal on the ranks."""
    rows = [
        (repr(str(p.name)), describe(p.dtype, p.shape) + " sparse" * p.sparse) for p in parameters
    ]
    return json.dumps([rows, {"bucket_bytes": str(limits), "compress": str(compress)}])


def mismatch(manifests: Sequence[str], sites: Sequence[str]) -> MismatchError:
    """The first difference between the ranks' manifests, which are not all equal."""
    lists, options = zip(*map(json.loads, manifests), strict=True)
    tables = [dict(rows) for rows in lists]
    ranks = [Description("GradientReducer", site=site) for site in sites]
    try:
        for name in dict.fromkeys(name for table in tables for name in table):
            agree_on(ranks, f"parameter {name}", [table.get(name, "missing") for table in tables])
        for index, rows in enumerate(zip_longest(*lists, fillvalue=["nothing"])):
            agree_on(ranks, "order of parameters", [f"{row[0]} at index {index}" for row in rows])
        for option in options[0]:
            agree_on(ranks, option, [each[option] for each in options])
        agree_on(ranks, "parameters", manifests)
    except Mismatch as disagreement:
        return disagreement.error("GradientReducer", ranks)
    raise AssertionError("the manifests are equal")
