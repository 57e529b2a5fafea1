"""The node's knocks at peers that it does not hear, and at the orchestrator as a witness."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from collective.actors import messages as m
from collective.actors.mailbox import Mailbox
from collective.address import Address, is_loopback, is_wildcard, parse_address
from collective.protocol.silence import Reply
from collective.transport import hosts, sockets
from collective.transport.connector import DialError, Outcome
from collective.transport.mesh import Mesh

# A knock that an outage catches half-way is made again after a tenth of the timeout, or after this.
_SHORTEST_KNOCK_SECONDS = 0.5
_RETRY_SECONDS = 0.1
_FINAL = {Outcome.REFUSED: Reply.NOBODY, Outcome.EXHAUSTED: Reply.UNKNOWN}


class Knocks:
    """One epoch's knocks. The node hears their replies, and `protocol/silence.py` judges them."""

    def __init__(self, mesh: Mesh, epoch: int, timeout: float, mailbox: Mailbox[m.ToNode]) -> None:
        self._mesh, self._epoch, self._mailbox = mesh, epoch, mailbox
        self._seconds = max(timeout / 10, _SHORTEST_KNOCK_SECONDS)
        # The key None stands for the orchestrator.
        self._pending: dict[int | None, asyncio.Task[None]] = {}
        mesh.on_knock = lambda node: self._tell(node, Reply.NODE)

    def start(self, node: int) -> None:
        self._spawn(node, self._knock(node))

    def ask_witness(self) -> None:
        if hosts.is_link_down([host for host, _ in self._mesh.connector.endpoint.addresses]):
            self._mailbox.put(m.Witnessed(self._epoch, False))
        elif self._mesh.spec.served:
            self._spawn(None, self._ask_witness())

    def end(self, node: int | None) -> None:
        if task := self._pending.pop(node, None):
            task.cancel()

    def _spawn(self, node: int | None, knock: Coroutine[Any, Any, None]) -> None:
        self.end(node)
        if self._mesh.closed:
            knock.close()
        else:
            self._pending[node] = self._mesh.tasks.spawn(knock)

    def _tell(self, node: int, reply: Reply) -> None:
        self._mailbox.put(m.Knocked(self._epoch, node, reply))

    async def _knock(self, node: int) -> None:
        connector = self._mesh.connector
        if not connector.can_dial(node):
            return self._tell(node, Reply.UNKNOWN)
        while True:
            try:
                await connector.knock(node, self._seconds, lambda: self._tell(node, Reply.HOST))
                return self._tell(node, Reply.NODE)
            except DialError as error:
                if error.outcome in _FINAL:
                    return self._tell(node, _FINAL[error.outcome])
            await asyncio.sleep(_RETRY_SECONDS)

    async def _ask_witness(self) -> None:
        """An orchestrator that shares a host with a node shows nothing that the node does not."""
        address = parse_address(str(self._mesh.connector.listener.config.address))
        taken = {a.host for e in self._mesh.spec.endpoints for a in e.addresses + e.seen_from(None)}
        try:
            ips = await hosts.look_up(address.host)
        except OSError:
            return
        if taken & {address.host, *ips} or is_loopback(ips[0]) or is_wildcard(ips[0]):
            return
        self._mailbox.put(m.Witnessed(self._epoch, False))
        self._mailbox.put(m.Witnessed(self._epoch, await _witness(Address(ips[0], address.port))))


async def _witness(where: Address) -> bool | None:
    """Return True once the host answers, or None if it is this one."""
    while True:
        try:
            with await sockets.dial(where) as sock:
                return None if sock.getsockname()[0] == sock.getpeername()[0] else True
        except ConnectionRefusedError:
            # The host is a witness even while its orchestrator is being restarted.
            return True
        except OSError:
            await asyncio.sleep(_RETRY_SECONDS)
