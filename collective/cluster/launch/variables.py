"""A launcher's variables, read as people type them."""

import re
from collections.abc import Mapping

from collective.address import Address, parse_address
from collective.config import unquote
from collective.errors import ConfigError


class Variables:
    """An empty variable counts as unset. Every error names the variable."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ

    def __getitem__(self, name: str) -> str:
        return unquote(self._environ.get(name, ""))

    def number(self, name: str, low: int, high: int) -> int | None:
        if not (text := self[name]):
            return None
        if re.fullmatch(r"\+?[0-9]{1,18}", text) and low <= int(text) <= high:
            return int(text)
        raise ConfigError(f"{name} must be a whole number from {low} to {high}, not {text!r:.200}.")

    def both(self, first: str, second: str) -> bool:
        """Whether both are set. One without the other is an error."""
        for present, absent in ((first, second), (second, first)):
            if self[present] and not self[absent]:
                raise ConfigError(
                    f"{present} is set but {absent} is not. Set both, or unset {present}."
                )
        return bool(self[first])

    def master(self) -> Address | None:
        if not self.both("MASTER_ADDR", "MASTER_PORT"):
            return None
        port = self.number("MASTER_PORT", 1, 65535)
        host = self["MASTER_ADDR"].lower().removeprefix("tcp://")
        bare_v6 = ":" in host and not host.startswith("[")
        try:
            return parse_address(f"[{host}]:{port}" if bare_v6 else f"{host}:{port}")
        except ConfigError:
            raise ConfigError(
                "MASTER_ADDR must be a host name or an IP address, without a port, "
                f"not {self['MASTER_ADDR']!r:.200}."
            ) from None
