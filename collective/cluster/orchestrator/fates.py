"""What to tell the nodes that were dismissed while away, and those of runs that have ended."""

from collections import OrderedDict

from collective.cluster.orchestrator.messages import Dismiss
from collective.transport.codec import decode, encode

_MAX_BYTES = 4 << 20
# An entry costs about this many bytes beyond its message.
_OVERHEAD = 256


class Fates:
    """Maps a node's id, or a run's, to its dismissal. The oldest are forgotten first."""

    def __init__(self) -> None:
        self._entries: OrderedDict[int | str, bytes] = OrderedDict()
        self._bytes = 0

    def record(self, key: int | str, fate: Dismiss) -> None:
        if key not in self._entries:
            self._entries[key] = encoded = encode(fate)
            self._bytes += len(encoded) + _OVERHEAD
        while self._bytes > _MAX_BYTES:
            self._bytes -= len(self._entries.popitem(last=False)[1]) + _OVERHEAD

    def find(self, key: int | str | None) -> Dismiss | None:
        encoded = None if key is None else self._entries.get(key)
        fate: Dismiss | None = None if encoded is None else decode(encoded, Dismiss)
        return fate
