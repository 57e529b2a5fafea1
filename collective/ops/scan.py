"""scan: each rank gets the reduction over the ranks up to itself, in rank order."""

from typing import Any

from collective.planning import schedules
from collective.planning.flow import Flow
from collective.planning.tuning import Setting
from collective.requests.reduction import Reduction, buckets
from collective.requests.request import RankContext, Signature


class Scan(Reduction):
    call = "scan"
    elementwise = True

    def __init__(self, context: RankContext, x: Any, op: object, exclusive: object, out: Any):
        super().__init__(context, x, op, out)
        self.terms["exclusive"] = bool(exclusive)
        self.receives = not exclusive or context.rank > 0

    @classmethod
    def flows(cls, signature: Signature, setting: Setting) -> list[Flow]:
        """One running total passes along the ranks, and each keeps its prefix of it.

        Only a chain reduces from left to right without sending a value twice. Its segments follow
        one another, so a large scan takes about as long as one hop. In an exclusive scan the last
        rank contributes nothing, and is just handed the total.
        """
        layout, op, exclusive = signature
        size = setting.topology.size
        sources, sinks, flows = range(size - exclusive), range(exclusive, size), []
        for bucket in buckets(layout, op):
            chunk = bucket.chunk(0, bucket.elements, sources, sinks, size - 1)
            flows.append(Flow([chunk], schedules.InOrder(), bucket.arithmetic, prefixes=True))
        return flows
