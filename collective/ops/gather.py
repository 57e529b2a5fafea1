"""gather: the root gets every rank's value."""

from typing import Any

from collective.planning import schedules
from collective.planning.flow import Flow, only
from collective.planning.tuning import Setting
from collective.requests.gathering import Gathering, gathered
from collective.requests.request import RankContext, Signature


class Gather(Gathering):
    call = "gather"

    def __init__(self, context: RankContext, x: Any, root: object, ragged: object, out: Any):
        super().__init__(context)
        self.terms["root"] = self.take_rank(root, "root")
        self.receives = self.terms["root"] == context.rank
        self.take(x, ragged, out)

    @classmethod
    def flows(cls, signature: Signature, setting: Setting) -> list[Flow]:
        layouts, root, _ = signature
        return [Flow(gathered(layouts, setting.topology.size, only(root)), schedules.Direct())]
