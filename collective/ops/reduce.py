"""reduce: the root gets the reduction."""

from collections.abc import Sequence
from typing import Any

from collective.ops import schedules
from collective.ops.flow import Flow
from collective.ops.reduction import Reduction, streams
from collective.ops.request import Contract, Description, Seat
from collective.ops.tuning import Setting
from collective.ops.values import Value


class Reduce(Reduction):
    call = "reduce"

    def __init__(self, seat: Seat, x: Any, op: object, root: object, out: Any) -> None:
        super().__init__(seat, x, op, out)
        self.terms["root"] = self.take_rank(root, "root")

    def expect(self, contract: Contract, descriptions: Sequence[Description]) -> list[Value]:
        return (
            super().expect(contract, descriptions) if self.seat.rank == self.terms["root"] else []
        )

    @classmethod
    def flows(cls, contract: Contract, setting: Setting) -> list[Flow]:
        layout, op, root = contract
        topology, flows = setting.topology, []
        for stream in streams(layout, op):
            if setting.reproducible:
                schedule = schedules.collect_in_order(topology.size, root)
            else:
                schedule = schedules.collect(
                    topology, setting.shapes(stream.nbytes, one_root=True), root
                )
            chunk = stream.chunk(0, stream.elements, topology.size, [root])
            flows.append(Flow([chunk], schedule, stream.arithmetic))
        return flows
