"""The orchestrator from outside a job: running one alone, and asking one for its status."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from msgspec import Struct, structs

from collective.cluster.orchestrator import messages
from collective.cluster.orchestrator.client import OrchestratorClient
from collective.cluster.orchestrator.locate import Site, UnreachableError
from collective.cluster.orchestrator.seeker import Seeker
from collective.config import Config
from collective.errors import ClosedError, PeerLostError, printable
from collective.transport.channel import SocketChannel
from collective.transport.codec import ProtocolError, decode


async def serve(config: Config, ready: Callable[[str], None]) -> None:
    """Serve any number of jobs until cancelled. `ready` gets the address, with the port bound."""
    seeker = Seeker(config, embedded=False)
    async with contextlib.aclosing(await seeker.host()):
        ready(str(seeker.address))
        await asyncio.Event().wait()


async def query_status(config: Config, question: bytes = b"") -> dict[str, Any]:
    """Return `{"address": ..., "jobs": {name: job}}`, as plain data whose text is safe to print.

    A job has `phase` ("starting", "running", "reforming" or "guests only"), `epoch`, `num_nodes`,
    the node ranks that are `missing`, and three lists of nodes: `members`, `joiners`, and those
    that wait for the `next_run`. A node has `id`, `node_rank`, `ranks`, `hostname`, `pid`,
    `devices`, `compiled`, whether it is `waiting` for an epoch, and its `report`, which is None
    unless it is a member that answered `question` in time.

    A job also has `participants`, each with `id`, its name if it is a `guest`, `label`, `hostname`,
    `pid` and `report`; `topics`, each with its `newest` version and its `subscribers`' versions;
    and `queues`, each with its getters' ids.

    With no orchestrator at the address, raises PeerLostError at once.
    """
    try:
        channel = SocketChannel(await (await Site.find(config)).dial())
    except UnreachableError as error:
        raise PeerLostError(f"no orchestrator answers at {config.address}: {error}.") from None
    client = OrchestratorClient(
        channel, f"at {config.address}", config.peer_timeout, lambda _: None
    )
    try:
        _, encoded = await client.call(messages.Status(), question)
        jobs = decode(encoded, dict[str, messages.JobStatus])
    except ProtocolError:
        raise PeerLostError(f"the orchestrator at {config.address} sent a bad status.") from None
    finally:
        client.close(ClosedError("the status was received"))
    return {"address": config.address, "jobs": plain(jobs)}


def plain(value: Any) -> Any:
    """Return `value` as dicts, lists, numbers and printable text. Bytes are read as a report."""
    match value:
        case bytes():
            return _read_report(value)
        case Struct():
            return plain(structs.asdict(value))
        case dict():
            return {plain(key): plain(item) for key, item in value.items()}
        case list() | tuple():
            return [plain(item) for item in value]
    return value if value is None or isinstance(value, int | float) else printable(value)


def _read_report(encoded: bytes) -> Any:
    """A report is any plain data. The TypeError is for a list that serves as a key."""
    try:
        return plain(decode(encoded, Any))
    except (ProtocolError, TypeError, RecursionError):
        return None
