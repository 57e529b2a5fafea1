"""The requests that the orchestrator answers, rather than the group."""

from collections.abc import Callable
from typing import Any

from collective.config import MAX_NODES
from collective.requests.request import RankContext, Request, int64

# With a time-out shorter than the trip there and back, a key that is set would count as unset.
LEAST_SECONDS = 0.1
WAITS_FOR_KEYS = "get", "wait"


class Query(Request):
    """A store's operation, or `joiners`. `check` returns its arguments, or raises ValueError."""

    def __init__(self, context: RankContext, op: str, check: Callable[[], tuple[Any, ...]]) -> None:
        super().__init__(context)
        self.op, self.args = op, check()
        self.waits_for_keys = op in WAITS_FOR_KEYS


class Reform(Request):
    call = "reform"

    def __init__(self, context: RankContext, is_world: bool, min_nodes: int) -> None:
        super().__init__(context)
        if not is_world:
            raise ValueError("only a client of the whole job can reform, not a sub-group's")
        complaint = f"min_nodes must be an integer from 1 to {MAX_NODES:,}"
        self.min_nodes = int64(min_nodes, complaint, 1, MAX_NODES + 1)
