"""A node's part in forming one epoch: it asks, connects to the proposed nodes, and is committed."""

import asyncio
from dataclasses import dataclass

from collective.cluster.orchestrator import messages
from collective.cluster.orchestrator.client import OrchestratorClient
from collective.transport.connection import Connection
from collective.transport.mesh import Mesh, MeshSpec
from collective.transport.waiting import patience, until

# The orchestrator has this long to confirm that a node has given up waiting.
_WITHDRAW_SECONDS = 1.0


@dataclass
class Formation:
    """An epoch. `members` and `connections` go by node rank.

    `connections` holds only the new connections, which the receiver owns. Each replaces any earlier
    one to that member, and a member without an entry keeps the one that it has. `key` is the same
    on all nodes, and unique to this run and epoch.
    """

    epoch: int
    members: tuple[messages.Member, ...]
    node_rank: int
    connections: dict[int, Connection]
    key: str


class LateError(Exception):
    """The deadline passed. `absent` is None if the orchestrator did not say whom it waited for."""

    def __init__(self, absent: messages.Absent | None) -> None:
        self.absent = absent


async def form_epoch(
    client: OrchestratorClient, ask: messages.Ask, mesh: Mesh, deadline: float
) -> Formation | None:
    """See one ask through to its epoch. Return None if it is recalled, or raise LateError.

    The caller closes `mesh`, which ends the task that builds it.
    """
    client.send(ask)
    proposal, withdrawn = None, False
    while True:
        try:
            async with patience(_WITHDRAW_SECONDS) if withdrawn else until(deadline):
                decision = await client.decision(ask.ticket)
        except TimeoutError:
            if withdrawn:
                raise LateError(None) from None
            # A commit may be on its way, so the orchestrator has the last word.
            client.send(messages.Withdraw(ask.ticket))
            withdrawn = True
            continue
        except asyncio.CancelledError:
            if client.roster is not None:
                client.send(messages.Withdraw(ask.ticket))
            raise
        match decision:
            case messages.Propose() if proposal is None:
                proposal, roster = decision, client.proposed
                mesh.tasks.spawn(_build(client, mesh, proposal, roster))
            case messages.Commit() if proposal is not None and not mesh.closed:
                client.adopt(roster, rank := proposal.node_rank)
                return Formation(roster.epoch, roster.members, rank, mesh.take(), roster.key)
            case messages.Recall() if not withdrawn:
                return None
            case messages.Withdrawn(_, absent):
                raise LateError(absent)


async def _build(
    client: OrchestratorClient, mesh: Mesh, proposal: messages.Propose, roster: messages.Roster
) -> None:
    ids = [member.id for member in roster.members]
    spec = MeshSpec(roster.key, proposal.node_rank, roster.endpoints, ids)
    if failures := await mesh.build(spec, roster.patience):
        client.doubt(failures)
        client.send(messages.Failed(proposal.ticket, failures, mesh.misconfigured))
    else:
        client.send(messages.Ready(proposal.ticket))
