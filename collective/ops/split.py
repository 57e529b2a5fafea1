"""split: the ranks tell one another their colors and keys. The coordinator makes the groups."""

import numbers
from collections.abc import Sequence
from typing import Any

from collective.ops.request import Contract, Description, Request, Seat


class Split(Request):
    call = "split"

    def __init__(self, seat: Seat, color: Any, key: Any) -> None:
        super().__init__(seat)
        if color is not None and not isinstance(color, str):
            color = _whole(color, "color must be an integer, a string or None")
        if not isinstance(key, float) or key != key:
            key = seat.rank if key is None else _whole(key, "key must be a number or None")
        self.own = color, key

    @classmethod
    def settle(cls, descriptions: Sequence[Description]) -> Contract:
        """(color, its ranks in their new order) for every color."""
        colors: dict[Any, list[int]] = {}
        for rank in sorted(range(len(descriptions)), key=lambda rank: descriptions[rank].own[1]):
            colors.setdefault(descriptions[rank].own[0], []).append(rank)
        return tuple((color, tuple(ranks)) for color, ranks in colors.items() if color is not None)


def _whole(number: Any, complaint: str) -> int:
    if getattr(number, "dtype", None) == "bool":
        number = bool(number)
    if not isinstance(number, numbers.Integral) or not -(1 << 63) <= int(number) < 1 << 63:
        raise ValueError(f"{complaint}, not {number!r:.60}")
    return int(number)
