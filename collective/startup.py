"""`connect`, and the coordinator that it returns."""

from typing import Unpack

from collective.actors.system import ActorSystem, cannot_start
from collective.annotations import Timeout
from collective.client import Client
from collective.cluster.launch.bootstrap import BootstrapStore
from collective.cluster.launch.placement import place_node
from collective.config import Config, Options
from collective.devices.choice import open_devices
from collective.errors import UsageError
from collective.scope import Scope
from collective.signals import reraise_from_handler
from collective.work import Work


class ConnectOptions(Options, total=False):
    """The keywords of `connect` and `run`: the fields of `Config`, and `environ`."""

    environ: bool


class Coordinator(Scope):
    """This process's part of a job, from `connect`. Use it in a `with` block, or `close` it.

        async with collective.connect() as coordinator:
            await coordinator.client.barrier()

    Entering the block, with or without `async`, waits for the other nodes, and so does awaiting
    the coordinator. If that wait is cancelled, the node closes. Leaving the block with an
    exception fails the other ranks' calls with that exception's text.

    Raises:
        ConfigError: The options conflict with another node's, or a limit of the host is too low.
        AuthError: The token is wrong or missing.
        CollectiveTimeoutError: Some nodes had not arrived within `connect_timeout`.
    """

    _system: ActorSystem

    def __init__(self, config: Config, bootstrap: BootstrapStore | None = None, /) -> None:
        try:
            self._system = ActorSystem(config, open_devices(config.devices), Client, bootstrap)
        except (OSError, MemoryError) as error:
            reraise_from_handler(error)
            raise cannot_start(error, config) or error from None

    @property
    def clients(self) -> tuple[Client, ...]:
        """The current epoch's clients, one for each device. It blocks until the job has started.

            works = [client.all_reduce(client.rank) for client in coordinator.clients]

        Raises:
            CollectiveError: The job could not start.
        """
        self._system.entered.wait()
        return self._system.clients

    @property
    def client(self) -> Client:
        """The only client. It blocks until the job has started.

            client = collective.connect().client

        Raises:
            UsageError: There are several devices, so `clients` is needed.
        """
        clients = self.clients
        if len(clients) != 1:
            raise UsageError(f"this coordinator has {len(clients)} clients; use .clients.")
        return clients[0]

    def close(self, *, timeout: Timeout = None) -> Work[None]:
        """Close all of the clients, and leave the job.

            coordinator.close().wait()

        Args:
            timeout: The seconds that calls in flight get before they fail, by default
                `peer_timeout`. A later `close` can bring that deadline forward.

        Raises:
            UsageError: `timeout` is no number of seconds. This is raised directly.

        Cancelling an await does not stop the closing.
        """
        return self._system.close(timeout)


def connect(config: Config | None = None, /, **options: Unpack[ConnectOptions]) -> Coordinator:
    """Begin to join a job, and return at once.

        with collective.connect(address="host:29400", num_nodes=2) as coordinator:
            coordinator.client.barrier().wait()

    Args:
        config: Options that were put together beforehand.
        options: The fields of `Config`. What is not given comes from `COLLECTIVE_<NAME>`, and then
            from the launcher's variables, unless `environ=False`.

    Raises:
        ConfigError: An option, a variable or a device is invalid. Nothing was started.
    """
    return Coordinator(*place_node(config, **options).begin())
