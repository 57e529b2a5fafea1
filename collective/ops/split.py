"""split: the ranks tell one another their colors and keys. The coordinator makes the groups."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from collective.requests.request import Description, RankContext, Request, Signature, int64
from collective.values.plain import plain_text


class Split(Request):
    call = "split"

    def __init__(self, context: RankContext, color: Any, key: Any) -> None:
        super().__init__(context)
        color, key = (int(each) if isinstance(each, np.bool_) else each for each in (color, key))
        if isinstance(color, str) and len(color) <= 1024:
            color = plain_text(color)
        elif color is not None:
            color = int64(color, "color must be an integer, a short string or None")
        if isinstance(key, float | np.floating) and key == key:
            key = float(key)
        else:
            key = context.rank if key is None else int64(key, "key must be a number or None")
        self.own = color, key

    @classmethod
    def resolve(cls, descriptions: Sequence[Description]) -> Signature:
        """Return every color, with its ranks in their new order."""
        colors: dict[Any, list[int]] = {}
        for rank in sorted(range(len(descriptions)), key=lambda rank: descriptions[rank].own[1]):
            colors.setdefault(descriptions[rank].own[0], []).append(rank)
        return tuple((color, tuple(ranks)) for color, ranks in colors.items() if color is not None)
