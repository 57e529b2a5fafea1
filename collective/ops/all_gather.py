"""all_gather: every rank gets every rank's value."""

from typing import Any

from collective.ops import schedules
from collective.ops.flow import Flow
from collective.ops.gathering import Gathering, gathered
from collective.ops.request import Contract, Seat
from collective.ops.tuning import Setting


class AllGather(Gathering):
    call = "all_gather"

    def __init__(self, seat: Seat, x: Any, ragged: object, out: Any) -> None:
        super().__init__(seat)
        self.take(x, ragged, out, receives=True)

    @classmethod
    def flows(cls, contract: Contract, setting: Setting) -> list[Flow]:
        topology, ranks = setting.topology, range(setting.topology.size)
        chunks = gathered(contract[0], topology.size, ranks)
        shapes = setting.shapes(sum(chunk.elements for chunk in chunks), one_root=False)
        spreads = (schedules.spread(topology, shapes, rank, rank) for rank in ranks)
        return [Flow(chunks, schedules.together(spreads))]
