"""The options: what each accepts, and which source wins."""

import contextlib
import difflib
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self, TypedDict, TypeVar, get_args

from collective.address import canonical_host, is_wildcard, parse_address
from collective.errors import ConfigError, brief, is_quotable

T = TypeVar("T")

MAX_NODES = 4096
MAX_DEVICES = 1024
MAX_STREAMS = 128
# Whoever has recorded a handshake can test guesses at the token, so a key takes a long one.
MIN_KEY_CHARACTERS = 16

Transport = Literal["auto", "tcp", "shm"]
Streams = int | Literal["auto"]
# An editor offers these words. Other text is admitted for the sake of "tree:K".
Strategy = Literal["auto", "centralized", "tree", "ring", "halving_doubling"] | str


class _Default(float):
    """A number of seconds that nobody chose."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """The options of `connect` and `run`, checked, each in its one normal form.

        config = collective.Config(address="first-host:29400", num_nodes=2, token=secret)
        with collective.connect(config, node_rank=0) as coordinator:
            ...

    A field that was not passed holds its default here, but `connect` still fills it from the
    variable `COLLECTIVE_<NAME>`, and then from the launcher. To keep a default, pass it.

    Args:
        devices: A number of CPU clients, a list such as `["cuda:0", "cuda:1"]`, which becomes a
            tuple, or "cuda" for this process's share of the GPUs.
        address: Where the nodes meet. It becomes `host:port` or `[v6]:port`. One node needs none.
        num_nodes: How many nodes the job starts with.
        node_rank: This node's number. By default it gets one when it arrives.
        serve: Whether this process hosts the orchestrator. By default node 0 does, if it can.
        join: Whether to enter a running job at its next `reform()`.
        job: A name that keeps apart the jobs which share an orchestrator.
        token: The shared secret. It is required unless `address` is loopback.
        insecure: Whether to waive that requirement.
        interface: The interface or host to listen on. By default, the one towards `address`.
        transport: "tcp", "shm", or "auto" for shared memory within a host and TCP between hosts.
        local_strategy: The algorithm within a node: "auto", "centralized", "tree:K", "ring" or
            "halving_doubling". "tree" becomes "tree:2".
        global_strategy: The algorithm between nodes, from the same choices.
        reproducible: Whether to reduce in rank order, so that the layout does not change the bits.
        timeout: The seconds that a call may take, or `math.inf`.
        connect_timeout: The seconds to wait for the other nodes at the start.
        peer_timeout: The seconds that a node may be silent before it counts as lost.
        ports: The ports that nodes listen on for one another, such as "29401-29499", for a
            firewall. Each node takes one. By default any free port does.
        advertise: The host that other nodes dial, behind NAT or a container's port mapping. By
            default, the address that this node listens on.
        warn_after: The seconds after which a collective, `reform` or `connect` logs whom it waits
            for.
        cuda_ipc: Whether GPU data may go straight from GPU to GPU between the processes of a host.
        encrypt: Whether every TCP connection uses TLS 1.3, keyed by the token. All processes of a
            job must agree.
        streams: The TCP connections between two nodes, or "auto" for more as the round trip grows.

    Raises:
        ConfigError: An option is unknown or invalid, or contradicts another.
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
    transport: Transport = "auto"
    local_strategy: Strategy = "auto"
    global_strategy: Strategy = "auto"
    reproducible: bool = False
    timeout: float = 600.0
    connect_timeout: float = _Default(300)
    peer_timeout: float = 30.0
    ports: str | int | None = None
    advertise: str | None = None
    warn_after: float = 60.0
    cuda_ipc: bool = True
    encrypt: bool = False
    streams: Streams = "auto"

    def __new__(cls, **options: Any) -> Self:
        _refuse_unknown(options)
        config = super().__new__(cls)
        object.__setattr__(config, "_given", tuple(options))
        return config

    def __post_init__(self) -> None:
        for name, reader in _READERS.items():
            object.__setattr__(self, name, read_value(reader, getattr(self, name), name))
        if self.node_rank is not None and self.node_rank >= self.num_nodes and not self.join:
            raise ConfigError(
                f"node_rank={self.node_rank} needs num_nodes of at least {self.node_rank + 1}, "
                f"not {self.num_nodes}. Node ranks count from 0."
            )
        if self.join and self.serve:
            raise ConfigError("join=True enters a running job, so it cannot go with serve=True.")
        if self.encrypt and self.token is not None and len(self.token) < MIN_KEY_CHARACTERS:
            raise ConfigError(
                f"the token is too short for encrypt=True, which needs {MIN_KEY_CHARACTERS} "
                "characters or more. Use a random one, such as `openssl rand -hex 32` prints."
            )


def resolve(config: Config | None = None, /, *, environ: bool = True, **options: Any) -> Config:
    """Give each option its keyword, else `config`'s value, else its variable, else its default.

    Launchers play no part here. For a node, `launch.placement.place_node` adds what they say.
    """
    return with_defaults(choose(config, environ, options))


def choose(
    config: Config | None,
    environ: object,
    options: Mapping[str, Any],
    variables: Iterable[str] | None = None,
) -> dict[str, Any]:
    """Return the options that somebody gave, in their normal forms. An empty variable is unset.

    With `variables`, only those options are looked for in the environment.
    """
    if config is not None and not isinstance(config, Config):
        raise ConfigError(
            f"expected a collective.Config, not a {type(config).__name__}. "
            'Pass options as keywords, such as address="host:29400".'
        )
    _refuse_unknown(options)
    chosen = {name: getattr(config, name) for name in vars(config)["_given"]} if config else {}
    chosen |= {name: read_value(_READERS[name], value, name) for name, value in options.items()}
    for name in (variables or _READERS) if reads_variables(environ) else ():
        variable = f"COLLECTIVE_{name.upper()}"
        if name not in chosen and unquote(text := os.environ.get(variable, "")):
            chosen[name] = read_value(_READERS[name], text, variable)
    return chosen


def reads_variables(environ: object) -> bool:
    return read_value(_flag, environ, "environ")


def with_defaults(chosen: Mapping[str, Any]) -> Config:
    """Return the final options of a node that has no way to meet others but its address."""
    config = Config(**chosen)
    if config.address is None and (config.num_nodes > 1 or config.join):
        asked = "join=True" if config.join else f"num_nodes={config.num_nodes}"
        raise ConfigError(
            f"{asked} needs an address at which the nodes meet. "
            'Pass address="host:port" or set COLLECTIVE_ADDRESS.'
        )
    return config


def entry_timeout(config: Config) -> float:
    """Return the seconds to wait for a place in a job. For a joiner, only a chosen limit counts."""
    unlimited = config.join and isinstance(config.connect_timeout, _Default)
    return math.inf if unlimited else config.connect_timeout


def port_range(config: Config) -> range:
    """Return the ports that a node may listen on. Port 0 stands for any."""
    first, _, last = str(config.ports or 0).partition("-")
    return range(int(first), int(last or first) + 1)


def _refuse_unknown(names: Iterable[str]) -> None:
    for name in names:
        if name not in _READERS:
            near = difflib.get_close_matches(name.lower(), _READERS, n=1)
            near = [_SYNONYMS[name]] if name in _SYNONYMS else near
            hint = f"Did you mean {near[0]!r}?" if near else f"Options: {', '.join(_READERS)}."
            raise ConfigError(f"unknown option {name!r}. {hint}")


def read_value(reader: Callable[[object], T], value: object, source: str) -> T:
    """Return the value's normal form, or raise a `ConfigError` that names its `source`."""
    try:
        return reader(unquote(value) if isinstance(value, str) else value)
    except ConfigError as error:
        raise ConfigError(str(error) if source in _READERS else f"{source}: {error}") from None
    except ValueError as expected:
        shown = f"a {type(value).__name__}" if source == "token" else f"{brief(value, 200)}"
        raise ConfigError(f"{source} must be {expected}, not {shown}.") from None


def unquote(text: str) -> str:
    text = text.strip()
    while len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" and text[0] not in text[1:-1]:
        text = text[1:-1].strip()
    return text


# Each reader returns the normal form, or raises a ValueError that says what it expected.


def whole_number(low: int, high: int) -> Callable[[object], int]:
    def reader(value: Any) -> int:
        digits = isinstance(value, str) and re.fullmatch(r"[+-]?[0-9]{1,18}", value)
        integral = isinstance(value, numbers.Integral) and not isinstance(value, bool)
        if (digits or integral) and low <= int(value) <= high:
            return int(value)
        raise ValueError(f"a whole number from {low} to {high}")

    return reader


def _flag(value: object) -> bool:
    word = "" if _is_huge(value) else str(value).lower()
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
        with contextlib.suppress(ValueError, OverflowError):
            seconds = float(value.removeprefix("math.") if isinstance(value, str) else value)
    elif hasattr(value, "total_seconds"):
        seconds = float(value.total_seconds())
    if not seconds > 0:
        raise ValueError("a number of seconds above 0, or inf for no limit")
    return seconds


def _is_huge(value: object) -> bool:
    """Python refuses to print an integer with thousands of digits."""
    return isinstance(value, int) and value.bit_length() > 1024


def _text(value: object) -> str:
    if isinstance(value, numbers.Integral) and not (isinstance(value, bool) or _is_huge(value)):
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


def _ports(value: object) -> str:
    text = str(value) if isinstance(value, str | numbers.Integral) and not _is_huge(value) else ""
    # Packet filters write a range with a colon, and word processors with a dash.
    if span := re.fullmatch(r"([0-9]{1,5})(?:\s*[-:\u2013]\s*([0-9]{1,5}))?", text):
        first, last = int(span[1]), int(span[2] or span[1])
        if 0 < first <= last < 65536:
            return str(first) if first == last else f"{first}-{last}"
    raise ValueError('a port from 1 to 65535, or a rising range of them such as "29401-29499"')


def _host(value: object) -> str:
    text = value.removeprefix("[").removesuffix("]") if isinstance(value, str) else ""
    if (host := canonical_host(text)) is None or is_wildcard(host):
        raise ValueError("a host's name or IP address, without a port (see the option ports)")
    return host


def _transport(value: object) -> str:
    if isinstance(value, str) and value.lower() in get_args(Transport):
        return value.lower()
    raise ValueError('"auto", "tcp" or "shm"')


def _streams(value: object) -> int | str:
    if isinstance(value, str) and value.lower() == "auto":
        return "auto"
    try:
        return whole_number(1, MAX_STREAMS)(value)
    except ValueError as expected:
        raise ValueError(f'"auto" or {expected}') from None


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
        with contextlib.suppress(ValueError):
            return whole_number(1, MAX_DEVICES)(value)
    if isinstance(value, str):
        if value.lower() == "cuda":
            return "cuda"
        listed = value[1:-1] if value[:1] + value[-1:] in ("[]", "()") else value
        value = re.split(r"\s*,\s*|\s+", re.sub(r"\s*:\s*", ":", listed).strip().rstrip(","))
    if not isinstance(value, list | tuple) or not 1 <= len(value) <= MAX_DEVICES:
        raise expected
    if not is_quotable(value):
        raise expected
    names = []
    for device in value:
        match = re.fullmatch(r"cpu|cuda\s*:\s*([0-9]{1,4})", unquote(str(device)).lower())
        if match is None:
            raise expected
        names.append("cpu" if match[1] is None else f"cuda:{int(match[1])}")
    return tuple(names)


def _optional(read: Callable[[object], Any], *words: str) -> Callable[[object], Any]:
    """Wrap `read`, so that None and each of `words` mean that the option is not set."""

    def reader(value: object) -> Any:
        unset = value is None or (isinstance(value, str) and value.lower() in words)
        return None if unset else read(value)

    return reader


class Options(TypedDict, total=False):
    """The fields of `Config` as keywords, for `**options: Unpack[Options]`.

    Each is annotated with the reader that checks it.
    """

    devices: Annotated[int | str | Sequence[str], _devices]
    address: Annotated[str | None, _optional(_address, "none")]
    num_nodes: Annotated[int, whole_number(1, MAX_NODES)]
    node_rank: Annotated[int | None, _optional(whole_number(0, MAX_NODES - 1), "none", "auto")]
    serve: Annotated[bool | None, _optional(_flag, "none", "auto", "automatic")]
    join: Annotated[bool, _flag]
    job: Annotated[str, _text]
    token: Annotated[str | None, _optional(_token)]
    insecure: Annotated[bool, _flag]
    interface: Annotated[str | None, _optional(_text, "none", "auto")]
    transport: Annotated[Transport, _transport]
    local_strategy: Annotated[Strategy, _strategy]
    global_strategy: Annotated[Strategy, _strategy]
    reproducible: Annotated[bool, _flag]
    timeout: Annotated[float, _seconds]
    connect_timeout: Annotated[float, _seconds]
    peer_timeout: Annotated[float, _seconds]
    ports: Annotated[str | int | None, _optional(_ports, "none", "any", "auto")]
    advertise: Annotated[str | None, _optional(_host, "none", "auto")]
    warn_after: Annotated[float, _seconds]
    cuda_ipc: Annotated[bool, _flag]
    encrypt: Annotated[bool, _flag]
    streams: Annotated[Streams, _streams]


_READERS = {name: get_args(hint)[1] for name, hint in Options.__annotations__.items()}

# Other libraries have these names for our options.
_SYNONYMS = {
    "rank": "node_rank",
    "world_size": "num_nodes",
    "nnodes": "num_nodes",
    "init_method": "address",
    "master_addr": "address",
    "tls": "encrypt",
    "ssl": "encrypt",
}
