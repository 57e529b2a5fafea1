"""How a group's ranks come to run a collective, or all to refuse it alike.

If a node's ranks all assume one signature, the node runs it, and the executors compare digests on
the way. Otherwise, or if the digests differ, every rank describes its call, and the nodes pass the
descriptions on until each has all. Each node then resolves the same descriptions into the same
signature, or into the same mismatch.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Generic, NamedTuple

from collective.ops.split import Split
from collective.protocol.call import C
from collective.protocol.dissemination import Dissemination, Forward
from collective.protocol.group import Group
from collective.protocol.messages import Descriptions
from collective.requests.mismatch import Mismatch, resolve
from collective.requests.request import Description, Signature


class VoteAgainst(NamedTuple):
    """Fail the comparison of digests, so that the nodes which assumed a signature describe too."""

    call: int


class Agreed(NamedTuple, Generic[C]):
    """Run these calls, which go by rank. There are no descriptions if they assumed the signature.

    `latest` is the rank that is known to have made the call last.
    """

    calls: Sequence[C]
    signature: Signature
    latest: int
    descriptions: Sequence[Description] = ()


class Disagreed(NamedTuple, Generic[C]):
    calls: Sequence[C]
    mismatch: Mismatch
    descriptions: Sequence[Description]


Effect = Forward | VoteAgainst | Agreed[C] | Disagreed[C]


class Agreement(Generic[C]):
    """Decides one group's collectives."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._arrived: defaultdict[int, list[C]] = defaultdict(list)
        self._heard: dict[int, Dissemination] = {}
        # These calls have been described, and wait for other nodes' descriptions.
        self.described: dict[int, Sequence[C]] = {}

    @property
    def undecided(self) -> list[int]:
        """The ids of the calls that this node has described, or has heard described."""
        return list(self._heard)

    @property
    def splitting(self) -> bool:
        """Whether another node may already have finished a `split` that is undecided here."""
        return any(calls[0].method == Split.call for calls in self.described.values())

    @property
    def owes(self) -> bool:
        """Whether this node has yet to pass on descriptions of a call that it has made.

        A refused call is over at once for its rank, whose node the others need until then.
        """
        return not all(self._heard[call].has_sent_all for call in self.described)

    def arrive(self, call: C) -> list[Effect[C]]:
        """A local rank has made a collective."""
        self._arrived[call.id].append(call)
        if len(self._arrived[call.id]) < len(self._group.local):
            return []
        calls = self._arrived.pop(call.id)
        assumed = {(c.method, c.request.assume() if c.request else None) for c in calls}
        _, signature = assumed.pop()
        if signature is not None and not assumed and call.id not in self._heard:
            return [Agreed(_by_rank(calls), signature, _last(calls).rank)]
        return [VoteAgainst(call.id), *self.describe(calls)]

    def describe(self, calls: Sequence[C]) -> list[Effect[C]]:
        """The nodes' digests of a collective have differed. `calls` are all of the local ranks'."""
        id, own = calls[0].id, {call.rank: call.describe() for call in calls}
        self.described[id] = _by_rank(calls)
        return [*self._dissemination(id).start(own, _last(calls).rank), *self._decide(id)]

    def hear(self, message: Descriptions) -> list[Effect[C]]:
        return [*self._dissemination(message.call).hear(message), *self._decide(message.call)]

    def _dissemination(self, call: int) -> Dissemination:
        if call not in self._heard:
            self._heard[call] = Dissemination(self._group, call)
        return self._heard[call]

    def _decide(self, call: int) -> list[Effect[C]]:
        if not self._heard[call].is_complete:
            return []
        calls, heard = self.described.pop(call), self._heard.pop(call)
        descriptions = heard.descriptions()
        try:
            signature = resolve(calls[0].kind, descriptions)
        except Mismatch as mismatch:
            return [Disagreed(calls, mismatch.with_traceback(None), descriptions)]
        return [Agreed(calls, signature, heard.latest, descriptions)]


def _by_rank(calls: Sequence[C]) -> list[C]:
    return sorted(calls, key=lambda call: call.rank)


def _last(calls: Sequence[C]) -> C:
    return max(calls, key=lambda call: call.started)
