"""The two ways in which torch passes a call's options."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from torch.distributed import ReduceOp

UNSET = timedelta(0)


class CallOptions:
    """Reads an options object, or else the arguments named in `order` and then a timeout.

    Attributes:
        timeout: None stands for the group's.
        blocks: The caller will wait for the call at once, so the backend may do that for it.
    """

    __slots__ = ("blocks", "op", "root", "timeout")

    def __init__(self, order: str, given: Sequence[Any], named: Mapping[str, Any]) -> None:
        opts: Any = given[0] if given else named.get("opts")
        if (timeout := getattr(opts, "timeout", None)) is not None:
            self.op: Any = opts.reduceOp if "op" in order else None
            self.root: int = opts.rootRank if "root" in order else 0
            self.blocks: bool = not opts.asyncOp
        else:
            loose = dict(zip([*order.split(), "timeout"], given, strict=False), **named)
            loose.pop("opts", None)
            self.op, self.root = loose.pop("op", ReduceOp.SUM), loose.pop("root", 0)
            self.blocks, timeout = False, loose.pop("timeout", None) or UNSET
            if loose:
                raise TypeError(f"the call has no argument {next(iter(loose))!r}")
        self.timeout: float | None = timeout.total_seconds() if timeout > UNSET else None
