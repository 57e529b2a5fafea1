"""broadcast: every rank gets the root's value."""

from collections.abc import Sequence
from typing import Any

from collective.errors import name_all
from collective.planning import schedules
from collective.planning.flow import Chunk, Flow, only
from collective.planning.tuning import Setting
from collective.requests.mismatch import Mismatch, agree
from collective.requests.request import Description, RankContext, Request, Signature
from collective.values.ties import tied
from collective.values.tree import TreeSpec, Value, flatten


class Broadcast(Request):
    """Its signature is (root, layout, the root's containers, the root's mentions)."""

    call = "broadcast"
    elementwise = True

    def __init__(self, context: RankContext, x: Any, root: object, out: Any) -> None:
        super().__init__(context)
        self.terms["root"] = None if root is None else self.take_rank(root, "root")
        self.own = x is not None if root is None else self.terms["root"] == context.rank
        in_place = out is x and out is not None
        if self.own or x is not None:
            name = "out" if in_place else "x"
            self.value = flatten(x, context.device, name, carries=True, writable=in_place)
        if self.value and in_place:
            self.outs = [self.value]
        else:
            self.take_out(out, self.value.layout if self.value else None, carries=True)
        # A receiver guesses that the root ties its arrays as it does itself.
        model = self.value or self.out()
        self.model = model and tied(model, context.device)

    def assume(self) -> Signature | None:
        if self.terms["root"] is None or self.model is None:
            return None
        return self.terms["root"], self.model.layout, *self.model.tree_spec[1:]

    @classmethod
    def resolve(cls, descriptions: Sequence[Description]) -> Signature:
        roots = [rank for rank, each in enumerate(descriptions) if each.own]
        if len(roots) != 1:
            agree(descriptions)
            lines = ["a value" if each.own else "nothing" for each in descriptions]
            problem = f"root=None, and {name_all(roots) if roots else 'no rank'} passed a value"
            ranks = roots[1:] or range(len(descriptions))
            raise Mismatch(problem, lines, ranks, "Pass a value on exactly one rank.")
        root = descriptions[roots[0]]
        assert root.given is not None and root.tree_spec is not None
        agree(descriptions, [d.given or (d.expected or [root.given])[0] for d in descriptions])
        return roots[0], root.given, *root.tree_spec[1:]

    def expect(self, signature: Signature, descriptions: Sequence[Description]) -> list[Value]:
        root, layout, containers, mentions = signature
        tree_spec = self.model.tree_spec if self.model else descriptions[root].tree_spec
        assert tree_spec is not None
        result = self.allocate(layout, TreeSpec(tree_spec.kinds, containers, mentions))
        result.types = self.model.types if self.model else ()
        return [result]

    def buffer(self, values: Sequence[Value]) -> list[Any]:
        """Only the root's `x` is read. Another rank's is merely checked against it."""
        unused = not self.own and bool(values) and values[0] is self.value
        return [] if unused else super().buffer(values)

    def shift(self) -> int | None:
        return 0

    @classmethod
    def flows(cls, signature: Signature, setting: Setting) -> list[Flow]:
        root, layout = signature[:2]
        chunk = Chunk(layout.wire_bytes, only(root), range(setting.topology.size), root=root)
        return [Flow([chunk], schedules.Broadcast(setting.shapes(chunk.elements, one_root=True)))]
