"""The node's knocks at peers that it does not hear, and at a third host as a witness."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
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
        # The key None stands for the witness.
        self._pending: dict[int | None, asyncio.Task[None]] = {}
        mesh.on_knock = lambda node: self._tell(node, Reply.NODE)

    def start(self, node: int) -> None:
        self._spawn(node, self._knock(node, partial(self._tell, node)))

    def ask_witness(self, node: int | None) -> None:
        if hosts.is_link_down([host for host, _ in self._mesh.connector.endpoint.addresses]):
            self._witnessed(False)
        else:
            self._spawn(None, self._ask_witness(node))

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

    def _witnessed(self, reachable: bool | None) -> None:
        self._mailbox.put(m.Witnessed(self._epoch, reachable))

    async def _knock(self, node: int, tell: Callable[[Reply], None]) -> None:
        connector = self._mesh.connector
        if not connector.can_dial(node):
            return tell(Reply.UNKNOWN)
        while True:
            try:
                await connector.knock(node, self._seconds, lambda: tell(Reply.HOST))
                return tell(Reply.NODE)
            except DialError as error:
                if error.outcome in _FINAL:
                    return tell(_FINAL[error.outcome])
            await asyncio.sleep(_RETRY_SECONDS)

    async def _ask_witness(self, node: int | None) -> None:
        if self._mesh.spec.served and (where := await self._lone_orchestrator()):
            self._witnessed(False)
            self._witnessed(await _witness(where))
        elif node is not None:
            self._witnessed(False)
            await self._knock(node, self._hear_witness)

    def _hear_witness(self, reply: Reply) -> None:
        self._witnessed(None if reply is Reply.UNKNOWN else True)

    async def _lone_orchestrator(self) -> Address | None:
        """An orchestrator that shares a host with a node shows nothing that the node does not."""
        address = parse_address(str(self._mesh.connector.listener.config.address))
        taken = {a.host for e in self._mesh.spec.endpoints for a in e.addresses + e.seen_from(None)}
        try:
            ips = await hosts.look_up(address.host)
        except OSError:
            return None
        if taken & {address.host, *ips} or is_loopback(ips[0]) or is_wildcard(ips[0]):
            return None
        return Address(ips[0], address.port)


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
