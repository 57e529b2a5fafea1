"""all_gather: every rank gets every rank's value."""

from typing import Any

from collective.planning import schedules
from collective.planning.flow import Flow
from collective.planning.tuning import Setting
from collective.requests.gathering import Gathering, gathered
from collective.requests.request import RankContext, Signature


class AllGather(Gathering):
    call = "all_gather"

    def __init__(self, context: RankContext, x: Any, ragged: object, out: Any) -> None:
        super().__init__(context)
        self.take(x, ragged, out)

    @classmethod
    def flows(cls, signature: Signature, setting: Setting) -> list[Flow]:
        size = setting.topology.size
        chunks = gathered(signature[0], size, range(size))
        shapes = setting.shapes(sum(chunk.elements for chunk in chunks), one_root=False)
        return [Flow(chunks, schedules.Broadcast(shapes))]
