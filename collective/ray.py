"""Forms a job among Ray actors. Importing this module imports Ray."""

import asyncio
import contextlib
from typing import Any

import ray

from collective.config import Config, choose
from collective.errors import ConfigError
from collective.extension import BootstrapStore
from collective.startup import Coordinator

__all__ = ["connect"]


async def connect(job: str, *, num_nodes: int, node_rank: int, **options: Any) -> Coordinator:
    """Join a job from each of `num_nodes` actors, and return this one's coordinator once all have.

        async with await collective.ray.connect("fit", num_nodes=4, node_rank=rank) as coordinator:
            total = await coordinator.client.all_reduce(x)

    The actors find one another, and a token, through Ray. Launchers' variables are ignored. The
    caller closes the coordinator. A failure, or cancelling the await, has closed it already.

    Args:
        job: The name to meet under. Jobs that start at the same time need different ones.
        num_nodes: The number of actors.
        node_rank: This actor's number, from 0.
        **options: Those of `collective.connect`, except `address`, `serve` and `join`.

    Raises:
        ConfigError: Ray is not running, an option is invalid, or the name is in use.
        CollectiveTimeoutError: An actor has not arrived within `connect_timeout`.
    """
    if not ray.is_initialized():
        raise ConfigError("collective.ray.connect needs Ray. Call it in an actor.")
    environ = options.pop("environ", True)
    fixed = {"address": None, "serve": None, "join": False}
    if given := sorted(fixed.keys() & options.keys()):
        raise ConfigError(f"actors meet through Ray. For {given[0]}=, use collective.connect.")
    options |= {"job": job, "num_nodes": num_nodes, "node_rank": node_rank, **fixed}
    config = Config(**choose(None, environ, options))
    if config.node_rank is None:
        raise ConfigError(f"node_rank must be a number from 0 to {config.num_nodes - 1}.")
    async with contextlib.AsyncExitStack() as undo:
        coordinator = await undo.enter_async_context(Coordinator(config, _RayBootstrap(config.job)))
        # Until node 0 has taken its notice down, the next job of this name could read it.
        await asyncio.gather(*(client.barrier() for client in coordinator.clients))
        undo.pop_all()
    return coordinator


class _Notice:
    def __init__(self, notice: bytes) -> None:
        self._notice = notice

    def read(self) -> bytes:
        return self._notice


class _RayBootstrap(BootstrapStore):
    """A named actor. Node 0 owns it, so Ray removes it if node 0 dies."""

    def __init__(self, job: str) -> None:
        super().__init__("Ray", ray.util.get_node_ip_address())
        self._job, self._actor = job, f"collective/{job}"

    async def show(self, notice: bytes) -> None:
        maker = ray.remote(_Notice).options(name=self._actor, num_cpus=0)
        try:
            actor = await asyncio.to_thread(maker.remote, notice)
        except ValueError as error:
            raise ConfigError(
                f"another node 0 is starting a job called {self._job!r} in this Ray namespace. "
                "Give each job its own name."
            ) from error
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.to_thread(ray.kill, actor)

    async def read(self) -> bytes:
        pause = 0.01
        while True:
            # These errors mean that node 0 has not arrived yet.
            with contextlib.suppress(ValueError, ray.exceptions.RayActorError):
                actor = await asyncio.to_thread(ray.get_actor, self._actor)
                return bytes(await actor.read.remote())
            await asyncio.sleep(pause := min(pause * 1.3, 0.25))
