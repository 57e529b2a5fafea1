"""The text form of an address."""

import ipaddress
import re
from typing import NamedTuple

from collective.caches import memoized
from collective.errors import ConfigError

_LABEL = r"[a-z0-9_](?:[a-z0-9_-]{0,61}[a-z0-9_])?"
_NAME = re.compile(rf"{_LABEL}(?:\.{_LABEL})*\.?")
_ZONE = re.compile(r"[A-Za-z0-9_.-]{1,15}")


class Address(NamedTuple):
    """`host` is a name or an IP address, without brackets."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(text: str) -> Address:
    """Read `host:port` or `[v6]:port`, with or without `tcp://`. Port 0 passes."""

    def refuse(reason: str) -> ConfigError:
        return ConfigError(f"address {text!r} {reason}. Write it as host:port or [v6]:port.")

    scheme, separator, rest = text.strip().rpartition("://")
    if separator and scheme.lower() != "tcp":
        raise refuse("has a scheme other than tcp://")
    rest = rest.removesuffix("/")
    host, colon, port = (part.strip() for part in rest.rpartition(":"))
    if not colon or not port or rest.endswith("]"):
        raise refuse("has no port")
    if host.startswith("[") and host.endswith("]"):
        host = host[1:-1]
        if ":" not in host:
            raise refuse("has brackets around something other than an IPv6 address")
    elif ":" in host:
        raise refuse("has several colons outside brackets")
    if not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > 65535:
        raise refuse("has a port that is not a number from 0 to 65535")
    if not host:
        raise refuse("has no host")
    canonical = canonical_host(host)
    if canonical is None:
        raise refuse("has a host that is neither a name nor an IP address")
    return Address(canonical, int(port))


def canonical_host(host: str) -> str | None:
    """Return the one spelling of a host name or IP address, or None if it is neither."""
    if (ip := as_ip(host)) is not None:
        _, scoped, zone = host.partition("%")
        return None if scoped and not _ZONE.fullmatch(zone) else str(ip)
    name = host.lower()
    # The resolver would read "10.1" or "300" as an IP address that nobody meant.
    numeric = name.rstrip(".").rpartition(".")[2].isdigit()
    valid = host.isascii() and len(name) <= 253 and _NAME.fullmatch(name) and not numeric
    return name if valid else None


@memoized
def as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Return `host` as an IP address, or None for a name. An IPv4-mapped one counts as IPv4."""
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return None
    return (ip.ipv4_mapped or ip) if ip.version == 6 else ip


def is_loopback(host: str) -> bool:
    """Say whether `host` means loopback on every machine, whatever its resolver says."""
    if (ip := as_ip(host)) is not None:
        return ip.is_loopback
    return host.rstrip(".").rpartition(".")[2] in ("localhost", "ip6-localhost", "ip6-loopback")


def is_wildcard(host: str) -> bool:
    return (ip := as_ip(host)) is not None and ip.is_unspecified
