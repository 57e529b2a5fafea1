"""The options: what each accepts, and which source wins."""

import difflib
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from collective.address import parse_address
from collective.errors import ConfigError

MAX_NODES = 4096
MAX_DEVICES = 1024


class _Default(float):
    """A number of seconds that nobody chose."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """The options of `connect` and `run`, checked, each in its one normal form.

    `devices` becomes a count, "cuda", or a tuple of "cpu" and "cuda:N". `address` becomes
    `host:port` or `[v6]:port`. The strategy "tree" becomes "tree:2". A field that was not passed
    holds its default here, and `connect` still fills it from the variables.
    """

    devices: int | str | Sequence[str] = 1
    address: str | None = None
    num_nodes: int = 1
    node_rank: int | None = None
    serve: bool | None = None
    join: bool = False
    job: str = "default"
    token: str | None = field(default=None, repr=False)
    insecure: bool = False
    interface: str | None = None
    transport: str = "auto"
    local_strategy: str = "auto"
    global_strategy: str = "auto"
    reproducible: bool = False
    timeout: float = 600.0
    connect_timeout: float = _Default(300)
    peer_timeout: float = 30.0

    def __new__(cls, **options: Any) -> Self:
        _refuse_unknown(options)
        config = super().__new__(cls)
        object.__setattr__(config, "_given", tuple(options))
        return config

    def __post_init__(self) -> None:
        for name in _READERS:
            object.__setattr__(self, name, _read(name, getattr(self, name), source=name))
        if self.node_rank is not None and self.node_rank >= self.num_nodes and not self.join:
            raise ConfigError(
                f"node_rank={self.node_rank} needs num_nodes of at least {self.node_rank + 1}, "
                f"not {self.num_nodes}. Node ranks count from 0."
            )
        if self.join and self.serve:
            raise ConfigError("join=True enters a running job, so it cannot go with serve=True.")


def resolve(config: Config | None = None, /, *, environ: bool = True, **options: Any) -> Config:
    """Settle each option: a keyword, else `config`'s, else its variable, else its default.

    Launchers play no part here. For a node, `launch.placement.place_node` adds what they say.
    """
    return settle(choose(config, environ, options))


def choose(config: Config | None, environ: bool, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that somebody gave, in their normal forms."""
    if config is not None and not isinstance(config, Config):
        raise ConfigError(
            f"expected a collective.Config, not a {type(config).__name__}. "
            'Pass options as keywords, such as address="host:29400".'
        )
    _refuse_unknown(options)
    chosen = {name: getattr(config, name) for name in vars(config)["_given"]} if config else {}
    chosen |= {name: _read(name, value, source=name) for name, value in options.items()}
    return _own_variables(os.environ, chosen) | chosen if reads_variables(environ) else chosen


def reads_variables(environ: object) -> bool:
    return bool(_read("join", environ, source="environ"))


def settle(chosen: Mapping[str, Any]) -> Config:
    settled = Config(**chosen)
    if settled.address is None and (settled.num_nodes > 1 or settled.join):
        asked = "join=True" if settled.join else f"num_nodes={settled.num_nodes}"
        raise ConfigError(
            f"{asked} needs an address at which the nodes meet. "
            'Pass address="host:port" or set COLLECTIVE_ADDRESS.'
        )
    return settled


def entry_timeout(config: Config) -> float:
    """Seconds to wait for a place in a job. For a joiner, only a chosen limit counts."""
    unlimited = config.join and isinstance(config.connect_timeout, _Default)
    return math.inf if unlimited else config.connect_timeout


def _own_variables(variables: Mapping[str, str], chosen: Mapping[str, Any]) -> dict[str, Any]:
    """The `COLLECTIVE_<NAME>` variables. An empty one counts as unset."""
    found = {}
    for name in _READERS:
        variable = f"COLLECTIVE_{name.upper()}"
        if name not in chosen and unquote(text := variables.get(variable, "")):
            found[name] = _read(name, text, source=variable)
    return found


def _refuse_unknown(names: Iterable[str]) -> None:
    for name in names:
        if name not in _READERS:
            near = difflib.get_close_matches(name.lower(), _READERS, n=1)
            near = [_SYNONYMS[name]] if name in _SYNONYMS else near
            hint = f"Did you mean {near[0]!r}?" if near else f"Options: {', '.join(_READERS)}."
            raise ConfigError(f"unknown option {name!r}. {hint}")


def _read(name: str, value: object, source: str) -> Any:
    try:
        return _READERS[name](unquote(value) if isinstance(value, str) else value)
    except ConfigError as error:
        raise ConfigError(str(error) if source == name else f"{source}: {error}") from None
    except ValueError as expected:
        shown = f"a {type(value).__name__}" if name == "token" else f"{value!r:.200}"
        raise ConfigError(f"{source} must be {expected}, not {shown}.") from None


def unquote(text: str) -> str:
    text = text.strip()
    while len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" and text[0] not in text[1:-1]:
        text = text[1:-1].strip()
    return text


# Each reader returns the normal form, or raises a ValueError that says what it expected.


def _whole(value: object, low: int, high: int) -> int:
    if isinstance(value, str) and re.fullmatch(r"[+-]?[0-9]{1,18}", value):
        value = int(value)
    integral = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if integral and low <= (number := int(value)) <= high:  # type: ignore[call-overload]
        return int(number)
    raise ValueError(f"a whole number from {low} to {high}")


def _flag(value: object) -> bool:
    word = str(value).lower()
    if word in ("1", "true", "yes", "on", "y"):
        return True
    if word in ("0", "false", "no", "off", "n"):
        return False
    raise ValueError("true or false")


def _seconds(value: object) -> float:
    if isinstance(value, _Default):
        return value
    seconds = math.nan
    if isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        try:
            seconds = float(value.removeprefix("math.") if isinstance(value, str) else value)
        except (ValueError, OverflowError):
            seconds = math.nan
    elif hasattr(value, "total_seconds"):
        seconds = float(value.total_seconds())
    if not seconds > 0:
        raise ValueError("a number of seconds above 0, or inf for no limit")
    return seconds


def _text(value: object) -> str:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        value = str(value)
    if isinstance(value, str) and 0 < len(value) <= 255 and value.isprintable():
        return value
    raise ValueError("printable text of 1 to 255 characters")


def _token(value: object) -> str | None:
    if isinstance(value, bytes):
        value = unquote(value.decode(errors="surrogateescape"))
    if not isinstance(value, str):
        raise ValueError("text")
    return value or None


def _address(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError('text such as "host:29400"')
    return str(parse_address(value))


def _transport(value: object) -> str:
    if isinstance(value, str) and value.lower() in ("auto", "tcp", "shm"):
        return value.lower()
    raise ValueError('"auto", "tcp" or "shm"')


def _strategy(value: object) -> str:
    word = re.sub(r"[\s_-]+", "_", value.lower()) if isinstance(value, str) else ""
    if word in ("auto", "centralized", "ring", "halving_doubling"):
        return word
    if (tree := re.fullmatch(r"tree(?:_?:_?([0-9]{1,9}))?", word)) and "-" not in str(value):
        arity = int(tree[1] or 2)
        if arity >= 2:
            return f"tree:{arity}"
    raise ValueError(
        '"auto", "centralized", "tree", "tree:K" with K of 2 or more, "ring" or "halving_doubling"'
    )


def _devices(value: object) -> int | str | tuple[str, ...]:
    expected = ValueError(
        f'a count from 1 to {MAX_DEVICES}, "cuda", or a list such as ["cuda:0", "cuda:1"]'
    )
    if isinstance(value, numbers.Number) or (isinstance(value, str) and value.isdigit()):
        try:
            return _whole(value, 1, MAX_DEVICES)
        except ValueError:
            raise expected from None
    if isinstance(value, str):
        if value.lower() == "cuda":
            return "cuda"
        listed = value[1:-1] if value[:1] + value[-1:] in ("[]", "()") else value
        value = re.split(r"\s*,\s*|\s+", re.sub(r"\s*:\s*", ":", listed).strip().rstrip(","))
    if not isinstance(value, list | tuple) or not 1 <= len(value) <= MAX_DEVICES:
        raise expected
    names = []
    for device in value:
        match = re.fullmatch(r"cpu|cuda\s*:\s*([0-9]{1,4})", unquote(str(device)).lower())
        if match is None:
            raise expected
        names.append("cpu" if match[1] is None else f"cuda:{int(match[1])}")
    return tuple(names)


def _optional(read: Callable[[object], Any], *words: str) -> Callable[[object], Any]:
    """`read`, but None and each of `words` mean that the option is not set."""

    def reader(value: object) -> Any:
        unset = value is None or (isinstance(value, str) and value.lower() in words)
        return None if unset else read(value)

    return reader


_READERS: dict[str, Callable[[object], Any]] = {
    "devices": _devices,
    "address": _optional(_address, "none"),
    "num_nodes": lambda value: _whole(value, 1, MAX_NODES),
    "node_rank": _optional(lambda value: _whole(value, 0, MAX_NODES - 1), "none", "auto"),
    "serve": _optional(_flag, "none", "auto", "automatic"),
    "join": _flag,
    "job": _text,
    "token": _optional(_token),
    "insecure": _flag,
    "interface": _optional(_text, "none", "auto"),
    "transport": _transport,
    "local_strategy": _strategy,
    "global_strategy": _strategy,
    "reproducible": _flag,
    "timeout": _seconds,
    "connect_timeout": _seconds,
    "peer_timeout": _seconds,
}

# What other libraries call the same thing.
_SYNONYMS = {
    "rank": "node_rank",
    "world_size": "num_nodes",
    "nnodes": "num_nodes",
    "init_method": "address",
    "master_addr": "address",
}
