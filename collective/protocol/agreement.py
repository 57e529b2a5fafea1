"""How a group's ranks come to run a collective, or all to refuse it alike.

If a node's ranks all assume one signature, the node runs it, and the executors compare digests on
the way. Otherwise, or if the digests differ, every rank describes its call to all the others. Each
node then resolves the same descriptions into the same signature, or into the same mismatch.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Generic, NamedTuple

from collective.ops.split import Split
from collective.protocol.call import C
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


Effect = Descriptions | VoteAgainst | Agreed[C] | Disagreed[C]


class Agreement(Generic[C]):
    """Decides one group's collectives. A `Descriptions` effect goes to all of its peers."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._arrived: defaultdict[int, list[C]] = defaultdict(list)
        self._heard: defaultdict[int, dict[int, Description]] = defaultdict(dict)
        # These calls have been described, and wait for other nodes' descriptions.
        self.described: dict[int, Sequence[C]] = {}

    @property
    def undecided(self) -> list[int]:
        """The ids of the calls that any rank has described."""
        return list(self._heard)

    @property
    def splitting(self) -> bool:
        """Whether another node may already have finished a `split` that is undecided here."""
        return any(calls[0].method == Split.call for calls in self.described.values())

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
        own = {call.rank: call.describe() for call in sorted(calls, key=lambda c: c.started)}
        message = Descriptions(self._group.id, calls[0].id, own)
        self.described[message.call] = _by_rank(calls)
        return [message, *self.hear(message)]

    def hear(self, message: Descriptions) -> list[Effect[C]]:
        heard = self._heard[message.call]
        heard.update(message.by_rank)
        if len(heard) < len(self._group.ranks):
            return []
        calls = self.described.pop(message.call)
        del self._heard[message.call]
        descriptions = [heard[rank] for rank in range(len(heard))]
        try:
            signature = resolve(calls[0].kind, descriptions)
        except Mismatch as mismatch:
            return [Disagreed(calls, mismatch.with_traceback(None), descriptions)]
        return [Agreed(calls, signature, next(reversed(heard)), descriptions)]


def _by_rank(calls: Sequence[C]) -> list[C]:
    return sorted(calls, key=lambda call: call.rank)


def _last(calls: Sequence[C]) -> C:
    return max(calls, key=lambda call: call.started)
