"""broadcast: every rank gets the root's value."""

from collections.abc import Sequence
from typing import Any

from collective.errors import name_all
from collective.ops import schedules
from collective.ops.flow import Chunk, Flow
from collective.ops.mismatch import Disagreement, agree
from collective.ops.request import Contract, Description, Request, Seat
from collective.ops.tuning import Setting
from collective.ops.values import Dress, Value, allocate, flatten


class Broadcast(Request):
    """Its contract is (root, layout, the root's containers)."""

    call = "broadcast"

    def __init__(self, seat: Seat, x: Any, root: object, out: Any) -> None:
        super().__init__(seat)
        self.terms["root"] = None if root is None else self.take_rank(root, "root")
        self.own = x is not None if root is None else self.terms["root"] == seat.rank
        in_place = out is x and out is not None
        if self.own or x is not None:
            name = "out" if in_place else "x"
            self.value = flatten(x, seat.device, name, carries=True, writable=in_place)
        if self.value and in_place:
            self.outs = [self.value]
        else:
            self.take_out(out, self.value.layout if self.value else None, carries=True)
        self.model = self.value or self.out()

    def assume(self) -> Contract | None:
        if self.terms["root"] is None or self.model is None:
            return None
        return self.terms["root"], self.model.layout, self.model.dress.containers

    @classmethod
    def settle(cls, descriptions: Sequence[Description]) -> Contract:
        roots = [rank for rank, each in enumerate(descriptions) if each.own]
        if len(roots) != 1:
            agree(descriptions)
            lines = ["a value" if each.own else "nothing" for each in descriptions]
            problem = f"root=None, and {name_all(roots) if roots else 'no rank'} passed a value"
            ranks = roots[1:] or range(len(descriptions))
            raise Disagreement(problem, lines, ranks, "Pass a value on exactly one rank.")
        root = descriptions[roots[0]]
        assert root.given is not None and root.dress is not None
        agree(descriptions, [d.given or (d.expected or [root.given])[0] for d in descriptions])
        return roots[0], root.given, root.dress.containers

    def expect(self, contract: Contract, descriptions: Sequence[Description]) -> list[Value]:
        root, layout, containers = contract
        looks = self.model.dress if self.model else descriptions[root].dress
        assert looks is not None
        result = allocate(layout, Dress(looks.kinds, containers), self.seat.device, self.out())
        result.types = self.model.types if self.model else ()
        return [result]

    def buffer(self, values: Sequence[Value]) -> list[Any]:
        unused = not self.own and bool(values) and values[0] is self.value
        return [] if unused else super().buffer(values)

    def shift(self) -> int | None:
        return 0

    @classmethod
    def flows(cls, contract: Contract, setting: Setting) -> list[Flow]:
        root, layout, _ = contract
        nbytes, topology = layout.nbytes, setting.topology
        chunk = Chunk(nbytes, {root: 0}, dict.fromkeys(range(topology.size), 0))
        return [
            Flow([chunk], schedules.spread(topology, setting.shapes(nbytes, one_root=True), root))
        ]
