"""barrier: the agreement round, and nothing else."""

from collections.abc import Sequence

from collective.ops.request import Contract, Description, Request


class Barrier(Request):
    call = "barrier"

    def assume(self) -> Contract | None:
        return ()

    @classmethod
    def settle(cls, descriptions: Sequence[Description]) -> Contract:
        return ()
