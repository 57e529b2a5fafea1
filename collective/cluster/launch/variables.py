"""A launcher's variables, read as people type them. Every error names the variable."""

import os

from collective.address import Address, parse_address
from collective.config import read_value, unquote, whole_number
from collective.errors import ConfigError

# Scripts for torch give these the value -1 to say that they are not distributed.
_UNSET_BY_MINUS_ONE = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def text(name: str) -> str:
    """Return the variable without spaces and quotes. An unset one is the same as an empty one."""
    return "" if is_minus_one(name) else unquote(os.environ.get(name, ""))


def is_minus_one(name: str) -> bool:
    """Return whether it is one of torch's variables, and is -1, which counts as unset."""
    return name in _UNSET_BY_MINUS_ONE and unquote(os.environ.get(name, "")) == "-1"


def number(name: str, low: int, high: int) -> int | None:
    return read_value(whole_number(low, high), text(name), name) if text(name) else None


def both(first: str, second: str) -> bool:
    """Return whether both are set. One without the other is an error."""
    for present, absent in ((first, second), (second, first)):
        if text(present) and not text(absent):
            why = f" ({absent}=-1 counts as unset)" if is_minus_one(absent) else ""
            raise ConfigError(
                f"{present} is set but {absent} is not{why}. Set both, or unset {present}."
            )
    return bool(text(first))


def master_address() -> Address | None:
    if not both("MASTER_ADDR", "MASTER_PORT"):
        return None
    port = number("MASTER_PORT", 1, 65535)
    host = text("MASTER_ADDR").lower().removeprefix("tcp://")
    bare_v6 = ":" in host and not host.startswith("[")
    try:
        return parse_address(f"[{host}]:{port}" if bare_v6 else f"{host}:{port}")
    except ConfigError:
        raise ConfigError(
            "MASTER_ADDR must be a host name or an IP address, without a port, "
            f"not {text('MASTER_ADDR')!r:.200}."
        ) from None
