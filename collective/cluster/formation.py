"""A node's part in forming one epoch: it asks, connects to the proposed nodes, and is committed."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass

from collective.cluster.orchestrator import messages
from collective.cluster.orchestrator.client import OrchestratorClient
from collective.errors import PeerLostError
from collective.transport.connection import Connection
from collective.transport.connector import MeshSpec
from collective.transport.mesh import Mesh
from collective.transport.waiting import Deadline, patience

# The orchestrator has this long to confirm that a node has given up waiting.
_WITHDRAW_SECONDS = 1.0


@dataclass
class Formation:
    """An epoch. `members` and `connections` go by node rank.

    `connections` holds only the new connections, and `mesh` makes any that are needed later. The
    receiver owns both. Each new connection replaces any earlier one to that member, and of the
    others those are kept that were probed for `key`. That is the same on all nodes, and unique to
    this run and epoch.
    """

    epoch: int
    members: tuple[messages.Member, ...]
    node_rank: int
    connections: dict[int, Connection]
    key: str
    mesh: Mesh


class LateError(Exception):
    """The deadline passed. `absent` is None if the orchestrator did not say whom it waited for."""

    def __init__(self, absent: messages.Absent | None) -> None:
        self.absent = absent


async def form_epoch(
    client: OrchestratorClient,
    ask: messages.Ask,
    mesh: Mesh,
    used: Collection[int],
    deadline: Deadline,
) -> Formation | None:
    """See one ask through to its epoch. Return None if it is void, or raise LateError.

    Without an epoch the caller closes `mesh`, which ends the task that builds it. The connections
    to the members that were `used` are kept.
    """
    client.send(ask)
    proposal, withdrawn = None, False
    while True:
        try:
            async with patience(_WITHDRAW_SECONDS) if withdrawn else deadline.enforced():
                decision = await client.decision(ask.ticket)
        except TimeoutError:
            if withdrawn:
                raise LateError(None) from None
            # A commit may be on its way, so the orchestrator has the last word.
            client.send(messages.Withdraw(ask.ticket))
            withdrawn = True
            continue
        except (asyncio.CancelledError, PeerLostError):
            # An orchestrator that comes back would otherwise evict this node for not connecting.
            if client.roster is not None:
                client.send(messages.Withdraw(ask.ticket))
            raise
        match decision:
            case messages.Propose() if client.is_cut_off != ask.was_cut_off and not withdrawn:
                # The ask was older than the outage, and the next one voids this proposal.
                return None
            case messages.Propose() if proposal is None:
                proposal, roster = decision, client.proposed
                mesh.tasks.spawn(_build(client, mesh, used, proposal, roster))
            case messages.Commit() if proposal is not None and not mesh.closed:
                client.adopt(roster, rank := proposal.node_rank)
                connections = mesh.take()
                return Formation(roster.epoch, roster.members, rank, connections, roster.key, mesh)
            case messages.Recall() if not withdrawn:
                return None
            case messages.Withdrawn(_, absent):
                raise LateError(absent)


async def _build(
    client: OrchestratorClient,
    mesh: Mesh,
    used: Collection[int],
    proposal: messages.Propose,
    roster: messages.Roster,
) -> None:
    ids = [member.id for member in roster.members]
    served = roster.orchestrator_rank is None
    spec = MeshSpec(roster.key, proposal.node_rank, roster.endpoints, ids, served)
    failures = await mesh.build(spec, roster.patience, used)
    if mesh.limit is not None:
        # A node reports a limit of its own host under its own id.
        client.send(messages.Failed(proposal.ticket, {ids[spec.node_rank]: mesh.limit}, True))
    elif failures:
        client.doubt(failures)
        client.send(messages.Failed(proposal.ticket, failures, mesh.connector.misconfigured))
    else:
        client.send(messages.Ready(proposal.ticket))
