"""The node's dials on demand, each of which goes on until the node ends it."""

import asyncio
import time

from collective.actors import messages as m
from collective.actors.mailbox import Mailbox
from collective.transport.connector import DialError, Outcome
from collective.transport.mesh import Mesh

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 1.0


class Dials:
    """One epoch's dials. The node hears of each attempt that fails, and decides what it means."""

    def __init__(self, mesh: Mesh, epoch: int, timeout: float, mailbox: Mailbox[m.ToNode]) -> None:
        self._mesh, self._epoch, self._timeout, self._mailbox = mesh, epoch, timeout, mailbox
        self.pending: dict[int, asyncio.Task[None]] = {}

    def start(self, node: int) -> None:
        if node not in self.pending and not self._mesh.closed:
            self.pending[node] = self._mesh.tasks.spawn(self._dial(node))

    def end(self, node: int) -> None:
        if task := self.pending.pop(node, None):
            task.cancel()

    async def _dial(self, node: int) -> None:
        since, pause = time.monotonic(), _FIRST_PAUSE_SECONDS
        while True:
            try:
                return await self._mesh.dial(node, self._timeout)
            except DialError as error:
                overdue = time.monotonic() - since >= self._timeout
                self._mailbox.put(m.DialFailed(self._epoch, node, error, overdue))
                if overdue and error.outcome is Outcome.STALLED:
                    # The path has worked until now.
                    since = time.monotonic()
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS, self._timeout / 4)
