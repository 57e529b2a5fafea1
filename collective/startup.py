"""`connect`, and the coordinator that it returns."""

from collections.abc import Generator
from types import TracebackType
from typing import Any, Self

from collective.actors.lifecycle import Lifecycle
from collective.client import Client
from collective.cluster.launch.bootstrap import BootstrapStore
from collective.cluster.launch.placement import place_node
from collective.config import Config
from collective.devices.choice import open_devices
from collective.errors import UsageError
from collective.work import Work


class Coordinator:
    """This process's part of a job. Use it in `with` or `async with`, or `close` it.

    Leaving the block with an exception fails the other ranks' calls with that exception's text.
    """

    def __init__(self, config: Config, bootstrap: BootstrapStore | None = None, /) -> None:
        self._lifecycle = Lifecycle(config, open_devices(config.devices), Client, bootstrap)

    @property
    def clients(self) -> tuple[Client, ...]:
        """The current epoch's, one for each device. Blocks until the job has started."""
        self._lifecycle.entered.wait()
        return self._lifecycle.clients

    @property
    def client(self) -> Client:
        """The only client."""
        clients = self.clients
        if len(clients) != 1:
            raise UsageError(f"this coordinator has {len(clients)} clients; use .clients.")
        return clients[0]

    def close(self, *, timeout: float | None = None) -> Work[None]:
        """Leave the job. Calls in flight get `timeout` seconds, by default `peer_timeout`."""
        return self._lifecycle.close(timeout)

    def __enter__(self) -> Self:
        try:
            self._lifecycle.entered.wait()
        except BaseException as error:
            self._leave(error).wait()
            raise
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            self._leave(error).wait()
        except KeyboardInterrupt as interrupt:
            self._leave(interrupt).wait()
            raise

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        try:
            await self._lifecycle.entered
        except BaseException as error:
            await self._leave(error)
            raise
        return self

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            await self._leave(error)
        except BaseException as interrupt:
            self._leave(interrupt)
            raise

    def _leave(self, error: BaseException | None) -> Work[None]:
        return self._lifecycle.close(error=None if is_success(error) else error)


def is_success(error: BaseException | None) -> bool:
    """Whether leaving with this exception is an ordinary way to end."""
    return (
        error is None
        or isinstance(error, GeneratorExit)
        or (isinstance(error, SystemExit) and not error.code)
    )


def connect(config: Config | None = None, /, **options: Any) -> Coordinator:
    """Begin to join a job, and return at once. `options` are the fields of `Config`.

    What is not given comes from `COLLECTIVE_<NAME>`, and then from the launcher's variables, unless
    `environ=False`. Entering the coordinator's block, or awaiting it, waits for the other nodes.
    """
    return Coordinator(*place_node(config, **options).begin())
