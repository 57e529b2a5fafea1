"""barrier: the agreement round, and nothing else."""

from collections.abc import Sequence

from collective.requests.request import Description, Request, Signature


class Barrier(Request):
    call = "barrier"

    def assume(self) -> Signature | None:
        return ()

    @classmethod
    def resolve(cls, descriptions: Sequence[Description]) -> Signature:
        return ()
