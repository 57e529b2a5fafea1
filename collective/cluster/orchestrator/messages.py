"""What nodes tell the orchestrator about themselves, and the checks on it.

From a node:

    arrive profile                              once, first
    ask ticket devices min_nodes patience endpoint    for a place in the next epoch
    ready ticket | failed ticket {id: why} misconfigured    how its connections turned out
    withdraw ticket                             it no longer asks
    suspect epoch id unreachable
    call n op args... (+ value) | cancel n      the store, joiners, leave, status
    ping | report n (+ report)

From the orchestrator:

    welcome embedded | waitlisted
    propose ticket epoch key node_rank patience host_id (+ roster)
    commit ticket | recall ticket               recall: the ask is void, ask again
    absent ticket numbers why                   answers withdraw: whom it still waited for
    missing node_ranks why                      the same, from an orchestrator that is closing
    dismiss error text node_ranks               refused or evicted, for good
    reply n value (+ value) | refuse n text
    pong | report n

A ticket numbers a node's asks, so that it can tell an answer to an earlier one.
"""

from dataclasses import dataclass
from typing import Any

from collective.address import Address, as_ip
from collective.config import MAX_DEVICES, MAX_NODES
from collective.errors import printable
from collective.transport.channel import ProtocolError
from collective.transport.mesh import Endpoint

AGREED_OPTIONS = ("transport", "local_strategy", "global_strategy", "reproducible")
MAX_REPORT = 1 << 20


@dataclass(frozen=True)
class Member:
    """A node of an epoch."""

    id: int  # stable across epochs
    host: str  # equal exactly for nodes that share a kernel and a network namespace
    hostname: str
    pid: int
    devices: tuple[str, ...]
    compiled: bool  # it has the C core


@dataclass(frozen=True)
class Profile:
    """What a node says when it arrives."""

    job: str
    num_nodes: int
    node_rank: int | None
    join: bool
    options: dict[str, str | bool]  # the values of AGREED_OPTIONS
    host: str
    hostname: str
    pid: int
    compiled: bool

    def __str__(self) -> str:
        return f"pid {self.pid} on {self.hostname}"


@dataclass(frozen=True)
class Ask:
    """A node's request for a place in the next epoch."""

    ticket: int
    devices: tuple[str, ...]
    min_nodes: int
    patience: float  # seconds that it allows for making the connections
    endpoint: Endpoint


def malformed(message: object) -> ProtocolError:
    kind = message[0] if isinstance(message, list) and message else None
    return ProtocolError(
        f"a malformed {_text(kind) if isinstance(kind, str) else 'kind of'} message"
    )


def read_profile(value: object) -> Profile:
    match value:
        case {
            "job": str(job),
            "num_nodes": int(num_nodes),
            "node_rank": int() | None as node_rank,
            "join": bool(join),
            "options": dict(options),
            "host": str(host),
            "hostname": str(hostname),
            "pid": int(pid),
            "compiled": bool(compiled),
        } if (
            1 <= num_nodes <= MAX_NODES
            and (join or node_rank is None or 0 <= node_rank < num_nodes)
            and all(isinstance(options.get(name), str | bool) for name in AGREED_OPTIONS)
        ):
            agreed = {name: options[name] for name in AGREED_OPTIONS}
            agreed |= {name: _text(v) for name, v in agreed.items() if isinstance(v, str)}
            where = _text(host), _text(hostname)
            return Profile(_text(job), num_nodes, node_rank, join, agreed, *where, pid, compiled)
    raise ProtocolError("a malformed profile")


def write_ask(ask: Ask) -> list[Any]:
    return [ask.ticket, ask.devices, ask.min_nodes, ask.patience, _write_endpoint(ask.endpoint)]


def read_ask(fields: object) -> Ask:
    match fields:
        case [int(ticket), devices, int(min_nodes), float(patience), endpoint] if patience > 0:
            return Ask(ticket, _devices(devices), min_nodes, patience, _read_endpoint(endpoint))
    raise ProtocolError("a malformed ask")


def write_seat(node: int, profile: Profile, ask: Ask) -> list[Any]:
    """One entry of a proposal's roster."""
    endpoint = _write_endpoint(ask.endpoint)
    return [node, profile.hostname, profile.pid, ask.devices, profile.compiled, endpoint]


def read_roster(value: object) -> list[tuple[Member, Endpoint]]:
    if not isinstance(value, list):
        raise ProtocolError("a malformed roster")
    return [_read_seat(seat) for seat in value]


def _read_seat(value: object) -> tuple[Member, Endpoint]:
    match value:
        case [int(node), str(hostname), int(pid), devices, bool(compiled), where]:
            endpoint = _read_endpoint(where)
            member = Member(node, endpoint.host, _text(hostname), pid, _devices(devices), compiled)
            return member, endpoint
    raise ProtocolError("a malformed roster")


def _write_endpoint(endpoint: Endpoint) -> list[Any]:
    return [endpoint.host, endpoint.addresses, endpoint.unix]


def _read_endpoint(value: object) -> Endpoint:
    match value:
        case [str(host), list(addresses), str() | None as unix] if len(addresses) <= 64:
            found = tuple(_address(address) for address in addresses)
            return Endpoint(_text(host), found, unix and _text(unix))
    raise ProtocolError("a malformed endpoint")


def _address(value: object) -> Address:
    match value:
        case [str(host), int(port)] if as_ip(host) is not None and 0 < port < 65536:
            return Address(_text(host), port)
    raise ProtocolError("a malformed address")


def _devices(value: object) -> tuple[str, ...]:
    listed = isinstance(value, list) and len(value) <= MAX_DEVICES
    if isinstance(value, list) and listed and all(isinstance(name, str) for name in value):
        return tuple(_text(name) for name in value)
    raise ProtocolError("a malformed list of devices")


def _text(text: str) -> str:
    return printable(text, 255)
