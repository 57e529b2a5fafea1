"""reduce: the root gets the reduction."""

from collections.abc import Sequence
from typing import Any

from collective.planning import schedules
from collective.planning.flow import Flow
from collective.planning.tuning import Setting
from collective.requests.reduction import Reduction, streams
from collective.requests.request import Description, RankContext, Signature
from collective.values.tree import Value


class Reduce(Reduction):
    call = "reduce"

    def __init__(self, context: RankContext, x: Any, op: object, root: object, out: Any) -> None:
        super().__init__(context, x, op, out)
        self.terms["root"] = self.take_rank(root, "root")

    def expect(self, signature: Signature, descriptions: Sequence[Description]) -> list[Value]:
        return (
            super().expect(signature, descriptions)
            if self.context.rank == self.terms["root"]
            else []
        )

    @classmethod
    def flows(cls, signature: Signature, setting: Setting) -> list[Flow]:
        layout, op, root = signature
        topology, flows = setting.topology, []
        for stream in streams(layout, op):
            if setting.reproducible:
                schedule = schedules.reduce_in_order(topology.size, root)
            else:
                schedule = schedules.reduce(
                    topology, setting.shapes(stream.nbytes, one_root=True), root
                )
            chunk = stream.chunk(0, stream.elements, topology.size, [root])
            flows.append(Flow([chunk], schedule, stream.arithmetic))
        return flows
