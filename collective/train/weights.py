"""The weights of a synchronising step, and the factors that they give.

Every rank contributes Σ weight · gradient / (the ranks' mean weight), and the ranks take the plain
mean of that. Where all have one step of one weight, the contribution is the gradient itself.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Weights(NamedTuple):
    """The weights that one rank knows once a synchronising step has opened.

    Attributes:
        step: This is the weight of this rank's last step.
        own: This is the weight of its steps since the last sync, that one included.
        mean: This is the mean of the ranks' `own`.
        equal: It says whether all ranks' `own` are the same.
    """

    step: float
    own: float
    mean: float
    equal: bool

    @classmethod
    def among(cls, totals: Sequence[float], step: float, own: float) -> "Weights":
        equal = len(set(totals)) == 1
        mean = own if equal else math.fsum(total / len(totals) for total in totals)
        return cls(step, own, mean, equal)


def unit(weight: float) -> float:
    """Return a power of two near it. Counted in these, weights neither round nor overflow."""
    return math.ldexp(0.5, math.frexp(weight)[1])
