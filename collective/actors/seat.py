"""A node's device as its topics and queues know it, whichever client it has just now."""

from collections.abc import Callable, Mapping

from collective.calls.queue import CallQueue
from collective.protocol.messages import Leaving


class DeviceSeat:
    """`world` returns the node's current queues by the index of the device. Any thread may ask."""

    def __init__(self, queue: CallQueue, world: Callable[[], Mapping[int, CallQueue]]) -> None:
        own = (index for index, each in world().items() if each.relatives is queue.relatives)
        self.index, self.device = next(own, -1), queue.context.device
        self._world, self._first_rank = world, queue.world_rank

    @property
    def ranks(self) -> tuple[int, ...]:
        queue = self._world().get(self.index)
        return (self._first_rank if queue is None else queue.rank,)

    @property
    def name(self) -> str:
        return f"rank {self.ranks[0]}"

    subject = name

    @property
    def is_closed(self) -> bool:
        queue = self._world().get(self.index)
        # A queue that has gone on to the next epoch was read just before the world changed.
        return queue is None or queue.closed not in (None, Leaving.REFORMING, Leaving.REFORMED)
