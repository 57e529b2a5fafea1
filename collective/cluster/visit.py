"""How a guest reaches a job, as the rendezvous is how a node does."""

import dataclasses
from collections.abc import Callable

from collective.cluster.orchestrator.participation import Participation
from collective.cluster.orchestrator.seeker import Seeker
from collective.config import Config
from collective.transport import hosts
from collective.transport.listener import Listener
from collective.transport.waiting import Tasks


class Visit:
    """A guest never hosts the orchestrator."""

    def __init__(self, config: Config, *, compiled: bool) -> None:
        self._config, self._compiled = config, compiled
        self._seeker = Seeker(dataclasses.replace(config, serve=False))

    @property
    def obstacle(self) -> str:
        """Why no orchestrator has answered so far."""
        return self._seeker.obstacle

    async def participate(self, report: Callable[[bytes], object], tasks: Tasks) -> Participation:
        """Keep trying until an orchestrator answers."""
        await self._seeker.pause()
        return await self._seeker.connect(Participation, report, tasks)

    def listen(self) -> Listener:
        where = hosts.host_identity(), self._seeker.connection_hosts
        # A guest has no rings, and so no use for a Unix socket.
        config = dataclasses.replace(self._config, transport="tcp")
        return Listener(config, *where, compiled=self._compiled)
