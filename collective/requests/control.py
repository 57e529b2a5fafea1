"""The requests that the orchestrator answers, rather than the group."""

import operator
from collections.abc import Callable
from typing import Any

from collective.requests.request import RankContext, Request


class StoreAccess(Request):
    """One of the store's operations. `check` returns its arguments, or raises ValueError."""

    def __init__(self, context: RankContext, op: str, check: Callable[[], tuple[Any, ...]]) -> None:
        super().__init__(context)
        self.op, self.args = op, check()
        self.waits_for_keys = op in ("get", "wait")


class Joiners(Request):
    """A group's `number`-th question of how many nodes wait to join."""

    call = "joiners"

    def __init__(self, context: RankContext, number: int) -> None:
        super().__init__(context)
        self.number = number


class Reform(Request):
    call = "reform"

    def __init__(self, context: RankContext, is_world: bool, min_nodes: int) -> None:
        super().__init__(context)
        if not is_world:
            raise ValueError("only a client of the whole job can reform, not a sub-group's")
        self.min_nodes = operator.index(min_nodes)
        if self.min_nodes < 1:
            raise ValueError(f"min_nodes must be 1 or more, not {min_nodes}")
