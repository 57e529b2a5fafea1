"""A guest's runtime, as the other threads see it. Its one actor is the hub."""

import asyncio
import time

from collective.actors import messages as m
from collective.actors import process
from collective.actors.node import has_compiled_core
from collective.actors.runtime import Closing, Runtime, closing_seconds
from collective.channels.hub import Hub
from collective.cluster.visit import Visit
from collective.config import Config
from collective.devices.base import Device
from collective.errors import ClosedError, CollectiveTimeoutError, ConfigError
from collective.limits import limit_met
from collective.transport.waiting import patience
from collective.work import Work


class Visitor:
    """It is the guest's seat at its hub too. Any thread may call its methods."""

    index, ranks = 0, ()

    def __init__(self, config: Config, name: str, device: Device) -> None:
        self.name, self.device, self.subject = name, device, f"guest {name!r}"
        self.is_closed = False
        self._config, self._visit = config, Visit(config, compiled=has_compiled_core())
        self._runtime = runtime = Runtime(self._live, self._ended)
        self.hub = Hub(runtime, config, self._visit, time.monotonic, name)
        self.entered, self.closed = Work[None](), Closing(runtime.thread)
        self._entry_error: Exception | None = None
        self._is_leaving = asyncio.Event()
        runtime.mail.lifecycle.handle = self._handle
        process.enrol(self)
        runtime.start()

    def close(self, grace: object = None, error: BaseException | None = None) -> Work[None]:
        """Items and calls in flight get `grace` seconds, and none after an `error`."""
        seconds = closing_seconds(grace)
        self.is_closed = True
        if not self.closed.done():
            self._runtime.mail.lifecycle.put(m.Close(seconds, error))
        return self.closed

    def disown(self) -> None:
        """End everything in a forked child, which has none of the threads."""
        self.hub.disown()
        self.entered._listeners.clear()
        self.entered._complete(error=ClosedError("this guest belongs to the parent process."))
        self.closed._listeners.clear()
        self.closed._complete()

    def _handle(self, message: m.ToLifecycle) -> None:
        match message:
            case m.Close(grace, error):
                self.hub.limit_closing(grace if error is None else 0.0)
                self._is_leaving.set()
            case m.Crashed(error):
                self.hub.crashed(error)

    async def _live(self) -> None:
        entering = self._runtime.spawn(self._enter())
        await self._is_leaving.wait()
        entering.cancel()
        await self.hub.close()

    async def _enter(self) -> None:
        config = self._config
        try:
            async with patience(config.connect_timeout):
                await self.hub.attach()
            return self.entered._complete()
        except TimeoutError:
            self._entry_error = CollectiveTimeoutError(
                f"{self.subject} of job {config.job!r} at {config.address}: after "
                f"{config.connect_timeout:g} s, no orchestrator answered ({self._visit.obstacle}). "
                "Check that the job or `collective serve` runs there, or raise connect_timeout."
            )
            self.hub.ended(self._entry_error)
        except Exception as error:
            self._entry_error = error
        self.hub.limit_closing(0.0)
        return self._is_leaving.set()

    def _ended(self, failure: Exception | None) -> None:
        self.hub.abandon()
        process.release(self)
        error = self._entry_error or failure or ClosedError("the guest closed before it attached.")
        self.entered._complete(error=cannot_attach(error, self.name) or error)
        self.closed._complete()


def cannot_attach(error: Exception, name: str) -> ConfigError | None:
    """Return the error of a guest that a limit of its host keeps from starting, if one does."""
    limit = limit_met(error)
    return ConfigError(f"guest {name!r} cannot attach: {limit}.") if limit else None
