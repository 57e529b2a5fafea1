"""gather: the root gets every rank's value."""

from typing import Any

from collective.planning import schedules
from collective.planning.flow import Flow
from collective.planning.tuning import Setting
from collective.requests.gathering import Gathering, gathered
from collective.requests.request import RankContext, Signature


class Gather(Gathering):
    call = "gather"

    def __init__(
        self, context: RankContext, x: Any, root: object, ragged: object, out: Any
    ) -> None:
        super().__init__(context)
        self.terms["root"] = self.take_rank(root, "root")
        self.take(x, ragged, out, receives=self.terms["root"] == context.rank)

    @classmethod
    def flows(cls, signature: Signature, setting: Setting) -> list[Flow]:
        layouts, root, _ = signature
        size = setting.topology.size
        routes = ((rank, root) for rank in range(size))
        return [Flow(gathered(layouts, size, [root]), schedules.direct(routes))]
