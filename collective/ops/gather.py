"""gather: the root gets every rank's value."""

from typing import Any

from collective.ops import schedules
from collective.ops.flow import Flow
from collective.ops.gathering import Gathering, gathered
from collective.ops.request import Contract, Seat
from collective.ops.tuning import Setting


class Gather(Gathering):
    call = "gather"

    def __init__(self, seat: Seat, x: Any, root: object, ragged: object, out: Any) -> None:
        super().__init__(seat)
        self.terms["root"] = self.take_rank(root, "root")
        self.take(x, ragged, out, receives=self.terms["root"] == seat.rank)

    @classmethod
    def flows(cls, contract: Contract, setting: Setting) -> list[Flow]:
        layouts, root, _ = contract
        size = setting.topology.size
        routes = ((rank, root) for rank in range(size))
        return [Flow(gathered(layouts, size, [root]), schedules.direct(routes))]
