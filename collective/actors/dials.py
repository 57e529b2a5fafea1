"""The node's dials on demand, each of which goes on until the node ends it."""

import asyncio
from collections.abc import Callable

from collective.actors import messages as m
from collective.actors.mailbox import Mailbox
from collective.transport.connector import DialError, Outcome
from collective.transport.mesh import EXHAUSTED_SECONDS, Mesh

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 1.0


class Dials:
    """One epoch's dials. The node hears of each attempt that fails, and decides what it means.

    The clock `now` stands still while the process is stopped.
    """

    def __init__(
        self,
        mesh: Mesh,
        epoch: int,
        timeout: float,
        mailbox: Mailbox[m.ToNode],
        now: Callable[[], float],
    ) -> None:
        self._mesh, self._epoch, self._timeout, self._mailbox = mesh, epoch, timeout, mailbox
        self._now = now
        self.pending: dict[int, asyncio.Task[None]] = {}

    def start(self, node: int) -> None:
        if node not in self.pending and not self._mesh.closed:
            self.pending[node] = self._mesh.tasks.spawn(self._dial(node))

    def end(self, node: int) -> None:
        if task := self.pending.pop(node, None):
            task.cancel()

    async def _dial(self, node: int) -> None:
        since, pause = self._now(), _FIRST_PAUSE_SECONDS
        while True:
            try:
                return await self._mesh.dial(node, self._timeout)
            except DialError as error:
                exhausted = error.outcome is Outcome.EXHAUSTED
                limit = min(self._timeout, EXHAUSTED_SECONDS) if exhausted else self._timeout
                overdue = self._now() - since >= limit
                self._mailbox.put(m.DialFailed(self._epoch, node, error, overdue))
                if overdue and error.outcome is Outcome.STALLED:
                    # The path has worked until now.
                    since = self._now()
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS, self._timeout / 10)
