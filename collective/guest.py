"""`attach`, and the guest that it returns."""

import functools
import os
import re
import secrets
import socket
from collections.abc import Sequence
from typing import TypedDict, Unpack

from collective.actors.visitor import Visitor, cannot_attach
from collective.annotations import Timeout
from collective.channels.guest_store import ask_store
from collective.channels.queue import MAX_BYTES, Queue
from collective.channels.topic import Topic
from collective.cluster.orchestrator.channel_messages import MAX_NAME
from collective.config import Config, Streams, Transport, choose
from collective.devices.choice import open_devices
from collective.errors import ConfigError, brief
from collective.scope import Scope
from collective.signals import reraise_from_handler
from collective.store import Store
from collective.values.plain import plain_text
from collective.work import Work


class AttachOptions(TypedDict, total=False):
    """The keywords of `attach`: the fields of `Config` that need no rank, and `environ`."""

    devices: int | str | Sequence[str]
    address: str | None
    job: str
    token: str | None
    insecure: bool
    interface: str | None
    transport: Transport
    timeout: float
    connect_timeout: float
    peer_timeout: float
    ports: str | int | None
    advertise: str | None
    encrypt: bool
    streams: Streams
    environ: bool


class Guest(Scope):
    """A process that takes part in a job without a rank, from `attach`.

        async with collective.attach(address="trainer:29400") as guest:
            update = await guest.topic("policy").get()

    No collective and no `reform()` waits for a guest, or fails with it. Entering the block, with or
    without `async`, waits for the orchestrator, and so does awaiting the guest. Leaving the block
    closes it, and with an exception does so at once.

    Attributes:
        name: Its name in `holders()` and `collective status`.
        device: Where the arrays that it gets lie: "cpu" or "cuda:N".
        store: The job's key-value store.

    Raises:
        ConfigError: Another guest has its name, or a limit of the host is too low.
        AuthError: The token is wrong or missing.
        CollectiveTimeoutError: No orchestrator answered within `connect_timeout`.
    """

    _system: Visitor

    def __init__(self, visitor: Visitor, /) -> None:
        self._system = visitor
        self.name: str = visitor.name
        self.device: str = visitor.device.name
        self.store: Store = Store(functools.partial(ask_store, visitor.hub, visitor))

    def __repr__(self) -> str:
        return f"Guest(name={self.name!r}, device={self.device!r})"

    def topic(self, name: str) -> Topic:
        """Return a handle on the job's topic of this name, directly.

            policy = guest.topic("policy")

        Args:
            name: Any text of up to 255 characters.

        Raises:
            UsageError: The name is no such text.
        """
        return Topic(self._system.hub, self._system, name)

    def queue(self, name: str, *, max_bytes: int = MAX_BYTES) -> Queue:
        """Return a handle on the job's queue of this name, directly.

            rollouts = guest.queue("rollouts")

        Args:
            name: Any text of up to 255 characters.
            max_bytes: How much this process may have put that is not yet taken.

        Raises:
            UsageError: The name is no such text, or `max_bytes` no integer above 0.
        """
        return Queue(self._system.hub, self._system, name, max_bytes)

    def close(self, *, timeout: Timeout = None) -> Work[None]:
        """Leave the job, once all that this guest has put was taken.

            guest.close().wait()

        Args:
            timeout: The seconds to wait for that, by default `peer_timeout`. What is left then is
                dropped, with a warning. A later `close` can bring that deadline forward.

        Raises:
            UsageError: `timeout` is no number of seconds. This is raised directly.

        Cancelling an await does not stop the closing.
        """
        return self._system.close(timeout)


def attach(*, name: str | None = None, **options: Unpack[AttachOptions]) -> Guest:
    """Begin to attach to a job as a guest, and return at once.

        with collective.attach(address="trainer:29400", name="worker-3") as guest:
            guest.queue("rollouts").put(rollout).wait()

    Args:
        name: A name that no other guest of the job has. By default one is made up.
        options: The fields of `Config` that need no rank. What is not given comes from
            `COLLECTIVE_<NAME>`, unless `environ=False`. A launcher's variables play no part.

    Raises:
        ConfigError: The name, an option, a variable or the device is invalid. Nothing was started.
    """
    name, config = _name(name), _config(dict(options))
    devices = open_devices(config.devices)
    if len(devices) != 1 and config.devices != "cuda":
        raise ConfigError(f'a guest has one device, such as "cuda:0", not {len(devices)}.')
    try:
        return Guest(Visitor(config, name, devices[0]))
    except (OSError, MemoryError) as error:
        reraise_from_handler(error)
        raise cannot_attach(error, name) or error from None


def _config(options: dict[str, object]) -> Config:
    environ, own = options.pop("environ", True), AttachOptions.__optional_keys__
    chosen = choose(None, environ, options, variables=own)
    if others := sorted(chosen.keys() - own):
        raise ConfigError(
            f"a guest has no rank, so it takes no {others[0]}=. Use connect() for that."
        )
    if chosen.get("address") is None:
        raise ConfigError('a guest needs the job\'s address="host:port", or COLLECTIVE_ADDRESS.')
    return Config(**chosen)


def _name(name: object) -> str:
    if name is None:
        return f"{socket.gethostname().partition('.')[0]}-{os.getpid()}-{secrets.token_hex(2)}"
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME or not name.isprintable():
        raise ConfigError(
            f"name must be printable text of 1 to {MAX_NAME} characters, not {brief(name)}."
        )
    if re.fullmatch(r"rank [0-9]+", name):
        raise ConfigError(f"the name {name!r} is kept for a client. Choose another.")
    return plain_text(name)
