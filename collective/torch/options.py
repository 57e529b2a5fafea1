"""The two ways in which torch passes a call's options."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from torch.distributed import ReduceOp

_UNSET = timedelta(0)


class CallOptions(NamedTuple):
    """A `timeout` of None stands for the group's."""

    op: Any = ReduceOp.SUM
    root: int = 0
    timeout: float | None = None


def read_options(order: str, given: Sequence[Any], named: Mapping[str, Any]) -> CallOptions:
    """Read an options object, or else the arguments named in `order` and then a timeout."""
    opts: Any = given[0] if given else named.get("opts")
    if (timeout := getattr(opts, "timeout", None)) is not None:
        op = opts.reduceOp if "op" in order else None
        root = opts.rootRank if "root" in order else 0
        return CallOptions(op, root, timeout.total_seconds() if timeout > _UNSET else None)
    loose = dict(zip([*order.split(), "timeout"], given, strict=False), **named)
    loose.pop("opts", None)
    timeout = loose.pop("timeout", None) or _UNSET
    return CallOptions(**loose, timeout=timeout.total_seconds() if timeout > _UNSET else None)
