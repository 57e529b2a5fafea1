"""When a peer that sends nothing counts as lost."""

from collections.abc import Mapping

from collective.protocol.deadlines import TICK_SECONDS

# A peer counts as silent only if it still is this much later. This process may itself have been
# stopped, and not yet have read what came meanwhile.
_CONFIRM_SECONDS = 0.3


class Silence:
    """Finds the peers that have sent nothing, not even a heartbeat, for `timeout` seconds."""

    def __init__(self, timeout: float, num_nodes: int) -> None:
        self.timeout = timeout
        self.heartbeat = min(timeout / 4, max(0.5, num_nodes / 32))
        self._doubted_since: float | None = None

    def review(self, now: float, last_heard: Mapping[int, float]) -> list[int]:
        """Return the nodes that are to count as lost."""
        if now - min(last_heard.values(), default=now) <= self.timeout:
            self._doubted_since = None
        elif self._doubted_since is None:
            self._doubted_since = now
        elif now - self._doubted_since >= _CONFIRM_SECONDS:
            # Nodes that were cut off together were last heard up to a heartbeat apart.
            least = self.timeout - self.heartbeat
            return sorted(node for node, then in last_heard.items() if now - then > least)
        return []

    def pause(self, now: float, last_heard: Mapping[int, float]) -> float:
        """Return how long the next `review` can wait: until a peer may have timed out."""
        return max(TICK_SECONDS, min(last_heard.values(), default=now) + self.timeout - now)
