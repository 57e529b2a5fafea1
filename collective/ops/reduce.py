"""reduce: the root gets the reduction."""

from typing import Any

from collective.planning import schedules
from collective.planning.flow import Flow, only
from collective.planning.tuning import Setting
from collective.requests.reduction import Reduction, buckets
from collective.requests.request import RankContext, Signature


class Reduce(Reduction):
    call = "reduce"
    elementwise = True

    def __init__(self, context: RankContext, x: Any, op: object, root: object, out: Any) -> None:
        super().__init__(context, x, op, out)
        self.terms["root"] = self.take_rank(root, "root")
        self.receives = self.terms["root"] == context.rank

    @classmethod
    def flows(cls, signature: Signature, setting: Setting) -> list[Flow]:
        layout, op, root = signature
        everybody, flows = range(setting.topology.size), []
        for bucket in buckets(layout, op):
            chunk = bucket.chunk(0, bucket.elements, everybody, only(root), root)
            shapes = setting.shapes(bucket.nbytes, one_root=True)
            flows.append(Flow([chunk], schedules.Reduce(shapes), bucket.arithmetic))
        return flows
