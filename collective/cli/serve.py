"""`collective serve`."""

import asyncio
import contextlib
import logging
import signal
from typing import Any

import uvloop

from collective.config import Config, resolve
from collective.errors import ConfigError
from collective.extension import serve


def serve_until_stopped(options: dict[str, Any]) -> None:
    """The address goes to standard output once it can be dialled, and the log to standard error."""
    config = resolve(num_nodes=1, node_rank=None, join=False, **options)
    if config.address is None:
        raise ConfigError("no address. Pass --address HOST:PORT or set COLLECTIVE_ADDRESS.")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("collective").setLevel(logging.INFO)
    uvloop.run(_serve(config))


async def _serve(config: Config) -> None:
    task = asyncio.create_task(serve(config, lambda at: print(f"serving at {at}", flush=True)))
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await task
