"""The orchestrator from outside a job: running one alone, and asking one for its status."""

import asyncio
from collections.abc import Callable
from typing import Any

from collective.address import Address
from collective.cluster.orchestrator.link import Link
from collective.cluster.orchestrator.locate import Site, UnreachableError
from collective.cluster.orchestrator.server import Orchestrator
from collective.config import Config
from collective.errors import ClosedError, ConfigError, PeerLostError, printable
from collective.transport import sockets
from collective.transport.channel import ProtocolError, SocketChannel, unpack


async def serve(config: Config, ready: Callable[[str], None]) -> None:
    """Serve any number of jobs until cancelled. `ready` gets the address, with the port bound."""
    try:
        site = await Site.find(config)
    except UnreachableError as error:
        raise ConfigError(f"cannot listen at {config.address}: {error}.") from None
    listeners = site.listen(insist=True)
    orchestrator = Orchestrator(config, listeners, embedded=False)
    try:
        ready(str(Address(site.address.host, sockets.local_address(listeners[0]).port)))
        await asyncio.Event().wait()
    finally:
        await orchestrator.close()


async def query_status(config: Config) -> dict[str, Any]:
    """`{"address": ..., "jobs": {name: job}}`, as plain data whose text is safe to print.

    A job has `phase` ("starting", "running" or "reforming"), `epoch`, `num_nodes`, the node ranks
    that are `missing`, and three lists of nodes: `members`, `joiners`, and those that wait for the
    `next_run`. A node has `id`, `node_rank`, `ranks`, `hostname`, `pid`, `devices`, `compiled`,
    whether it is `waiting` for an epoch, and its `report`, which is None unless it is a member that
    answered in time. With no orchestrator at the address, raises PeerLostError at once.
    """
    try:
        sock = await (await Site.find(config)).dial()
    except UnreachableError as error:
        raise PeerLostError(f"no orchestrator answers at {config.address}: {error}.") from None
    link = Link(SocketChannel(sock), f"at {config.address}", config.peer_timeout, lambda: None)
    try:
        jobs = unpack((await link.call("status"))[1])["jobs"]
        for job in jobs.values():
            for member in job["members"]:
                member["report"] = _read_report(member["report"])
        return {"address": config.address, "jobs": _plain(jobs)}
    except (ProtocolError, TypeError, KeyError, AttributeError, RecursionError):
        raise PeerLostError(f"the orchestrator at {config.address} sent a bad status.") from None
    finally:
        link.close(ClosedError("the status was received"))


def _read_report(packed: bytes | None) -> Any:
    try:
        return None if packed is None else _plain(unpack(packed))
    except (ProtocolError, RecursionError):
        return None


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value if value is None or isinstance(value, int | float) else printable(value)
