"""A rank's matcher in the C core, as its callers and the coordinator see it.

`core/matching.h` says how the two hand the matching back and forth.
"""

import itertools
from typing import TYPE_CHECKING

from collective.calls.plans import PlanCache
from collective.protocol.group import fingerprint

if TYPE_CHECKING:
    from collective._core import Engine

# A message of up to this size leaves at once, if its sender has the credit.
_EAGER_BYTES = 128 << 10
# This is one sender's credit with a receiver, and that of all of them together.
_CREDIT_BYTES = 4 << 20
_ALL_CREDIT_BYTES = 16 << 20


class MatcherChannel:
    """All that bears on the rank's matching reaches the coordinator through the core.

    So nothing overtakes a receive or an envelope that the core has still to return.
    """

    def __init__(self, engine: "Engine", plans: PlanCache) -> None:
        group = plans.group
        credit = min(_CREDIT_BYTES, _ALL_CREDIT_BYTES // len(group.ranks))
        self.matcher = engine.matcher(
            group.epoch,
            group.id,
            group.local[0],
            [plans.slot_of(rank) for rank in range(len(group.ranks))],
            fingerprint("core's send", group.node),
            credit,
            min(_EAGER_BYTES, credit // 4),
            *plans.transfer_shape(),
        )
        self._messages: dict[int, object] = {}
        self._keys = itertools.count()

    def put(self, message: object) -> bool:
        """Close the matcher, and leave a message. Return False if the executor has stopped."""
        self._messages[key := next(self._keys)] = message
        return self.matcher.relay(key)

    def take(self, key: int) -> object:
        return self._messages.pop(key)
