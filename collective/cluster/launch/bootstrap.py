"""Meeting with no agreed address: node 0 binds a free port and posts it where the others look."""

import contextlib
import dataclasses
import json
import secrets
import socket
from abc import ABC, abstractmethod

from collective.address import Address, is_loopback, is_wildcard, parse_address
from collective.cluster.launch.master import all_on_this_host, means_this_host
from collective.cluster.orchestrator.locate import GIVE_A_KEY, MissingTokenError
from collective.config import Config
from collective.errors import ConfigError
from collective.transport import hosts, tls


class BootstrapStore(ABC):
    """A place that the nodes of one job can read, and that is trusted with its token.

    `Coordinator(config, bootstrap)` meets through it. `config` has `num_nodes` and `node_rank`, and
    no address. Node 0 hosts the orchestrator on a free port and shows that address, with a fresh
    token unless `config` has its own, which is never shown. All of it happens on the runtime's
    loop, within `connect_timeout`, and ends when the coordinator closes. A lone node needs none.

    `near` is a host that all nodes can reach: node 0 listens on the interface that leads there,
    so a loopback one keeps the job on loopback. With none, it listens at its own name. With a
    wildcard it listens on every interface if `config` has a token, and else on loopback; the other
    nodes then dial their own `near`. The option `interface` wins over all of these.

    A store carries the notice in the clear. So with `encrypt`, a fresh token is made only for a
    job whose nodes are all on one host, and that job then stays on loopback.
    """

    def __init__(self, name: str, near: str | None) -> None:
        self.name, self.near = name, near

    @abstractmethod
    async def show(self, notice: bytes) -> None:
        """Offer `notice` to every reader until cancelled."""

    @abstractmethod
    async def read(self) -> bytes:
        """Wait for a notice that is on offer now, never one that an earlier run has left."""


async def as_host(config: Config, bootstrap: BootstrapStore) -> Config:
    """Return node 0's options: port 0 at an address that the others can dial, and a token."""
    is_open = config.insecure and not config.encrypt
    token = config.token or (None if is_open else secrets.token_urlsafe(32))
    near = bootstrap.near
    if _takes_key_from(bootstrap, config):
        near, config = "127.0.0.1", dataclasses.replace(config, interface=None)
    elif near is not None and is_wildcard(near) and config.token is None:
        near = "127.0.0.1"
    host = await _own_host(near, config.interface)
    return dataclasses.replace(config, address=str(Address(host, 0)), token=token, serve=True)


def write_notice(address: str, fresh_token: str | None) -> bytes:
    fields = {"address": address, "token": fresh_token, "host": hosts.host_identity()}
    return json.dumps(fields).encode()


async def as_guest(config: Config, bootstrap: BootstrapStore) -> Config:
    """Return another node's options, once node 0 has arrived."""
    needs_key = _takes_key_from(bootstrap, config)
    notice = await bootstrap.read()
    try:
        fields = json.loads(notice)
        address, token = str(fields["address"]), config.token or fields["token"]
        elsewhere = fields["host"] != hosts.host_identity()
    except (ValueError, LookupError, TypeError):
        raise ConfigError(
            f"{bootstrap.name} holds something other than node 0's address."
        ) from None
    if needs_key and elsewhere:
        raise _no_key(bootstrap)
    host, port = parse_address(address)
    if is_wildcard(host) and bootstrap.near is not None and not means_this_host(bootstrap.near):
        address = str(Address(bootstrap.near, port))
    elif elsewhere and is_wildcard(host):
        raise ConfigError(
            "node 0 is on another host, but this process has no address of that host. "
            "Here, set MASTER_ADDR to one."
        )
    elif elsewhere and is_loopback(host):
        raise ConfigError(
            f"node 0 is on another host, and listens only on its loopback ({address}). There, set "
            "COLLECTIVE_INTERFACE, or a MASTER_ADDR that the other hosts can reach. With one "
            "COLLECTIVE_TOKEN on all nodes, a loopback MASTER_ADDR will do."
        )
    return dataclasses.replace(config, address=address, token=token, serve=False)


def _takes_key_from(bootstrap: BootstrapStore, config: Config) -> bool:
    """Return whether a fresh token is to be the key, or raise if that could leave this host."""
    if not config.encrypt:
        return False
    tls.require()
    if config.token is not None:
        return False
    near = bootstrap.near
    if near is None or not (means_this_host(near) or all_on_this_host(config.num_nodes)):
        raise _no_key(bootstrap)
    return True


def _no_key(bootstrap: BootstrapStore) -> MissingTokenError:
    return MissingTokenError(
        f"encrypt=True needs a token of your own here, since a fresh one would cross hosts in the "
        f"clear, through {bootstrap.name}. {GIVE_A_KEY}"
    )


async def _own_host(near: str | None, interface: str | None) -> str:
    if interface is not None:
        return (await hosts.interface_hosts(interface))[0]
    if near is not None and means_this_host(near):
        return (await hosts.look_up(near))[0]
    if near is not None and not hosts.is_own_name(near):
        with contextlib.suppress(OSError):
            for ip in await hosts.look_up(near):
                if (local := _end_towards(ip)) is not None:
                    return local
    name = near if near is not None and hosts.is_own_name(near) else socket.gethostname()
    try:
        await hosts.look_up(name)
    except OSError:
        return "127.0.0.1"
    return name


def _end_towards(ip: str) -> str | None:
    """Return the local end of the route to `ip`. Connecting a datagram socket sends nothing."""
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((ip, 9))
        return str(probe.getsockname()[0])
    return None
