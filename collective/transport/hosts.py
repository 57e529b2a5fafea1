"""Names, interfaces, and the identity of this host."""

import asyncio
import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
from collections.abc import Collection
from functools import partial
from pathlib import Path

from collective.address import Address, as_ip, canonical_host, is_loopback, is_wildcard
from collective.errors import ConfigError
from collective.transport import sockets
from collective.transport.waiting import on_own_thread

_SIOCGIFFLAGS, _SIOCGIFADDR, _IFF_RUNNING = 0x8913, 0x8915, 0x40


def host_identity() -> str:
    """Return text that processes share exactly if they share a kernel and a network namespace."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/thread-self/ns/net').st_ino}"
    except OSError:
        return socket.gethostname()


def is_own_name(host: str) -> bool:
    own = socket.gethostname().lower().partition(".")[0]
    return not is_loopback(host) and as_ip(host) is None and host.partition(".")[0] == own


async def look_up(host: str) -> list[str]:
    """Return the IP addresses of `host`, best first, or raise OSError."""
    if as_ip(host) is not None:
        return [host]
    if is_loopback(host):
        return ["::1"] if host.startswith("ip6-") else ["127.0.0.1", "::1"]
    ask = partial(socket.getaddrinfo, host.encode(), None, type=socket.SOCK_STREAM)
    answers = await asyncio.wrap_future(on_own_thread(ask, "collective-look-up"))
    return list(dict.fromkeys(str(answer[4][0]) for answer in answers))


async def interface_hosts(interface: str) -> list[str]:
    """Return the IP addresses that the option `interface` stands for."""
    names = [name for _, name in socket.if_nameindex()]
    spelled = [name for name in names if name.lower() == interface.lower()]
    if spelled:
        if found := _addresses_of(interface if interface in names else spelled[0]):
            return found
        raise ConfigError(f"interface {interface!r} has no IP address that other hosts can dial.")
    host = canonical_host(interface.removeprefix("[").removesuffix("]"))
    if host is not None and not is_wildcard(host):
        with contextlib.suppress(OSError):
            if found := [ip for ip in await look_up(host) if _is_local(ip)]:
                return found
    raise ConfigError(
        f"interface {interface!r} is neither an interface ({', '.join(names)}) "
        "nor an address of this host."
    )


def is_link_down(ips: Collection[str]) -> bool:
    """Return whether an interface with one of these addresses is known to be down or unplugged."""
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            answer = fcntl.ioctl(probe, _SIOCGIFFLAGS, struct.pack("40s", os.fsencode(name)))
            (flags,) = struct.unpack_from("H", answer, 16)
            if not flags & _IFF_RUNNING and any(ip in ips for ip in _addresses_of(name)):
                return True
    return False


def _is_local(ip: str) -> bool:
    try:
        sockets.listen(Address(ip, 0)).close()
    except OSError:
        return False
    return True


def _addresses_of(interface: str) -> list[str]:
    found = []
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", interface.encode()))
        found.append(socket.inet_ntoa(answer[20:24]))
    with contextlib.suppress(OSError):
        for line in Path("/proc/thread-self/net/if_inet6").read_text().splitlines():
            digits, *_, name = line.split()
            ip = ipaddress.IPv6Address(int(digits, 16))
            if name == interface and not ip.is_link_local:
                found.append(str(ip))
    return [ip for ip in found if _is_local(ip)]
