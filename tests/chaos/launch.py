"""Starts a job's processes, each on its host."""

import os
import sys
import threading
from multiprocessing import forkserver

from collective import cli
from tests.chaos import node
from tests.processes import Forked


class Launched(Forked):
    """Runs `role(*terms)` at a `Site`, or on this host if that is None."""

    _server = forkserver.ForkServer()
    _server.set_forkserver_preload([__name__, "collective.cli.serve"])

    def __init__(self, site, role, *terms):
        start = f"import {__name__} as launch; launch.prepare(); launch.{role.__name__}(*{terms!r})"
        super().__init__(site.entry + start if site else start)


def prepare():
    os.dup2(1, 2)
    threading.Thread(target=_end_with_supervisor, daemon=True).start()


def _end_with_supervisor():
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def as_node(*terms):
    node.main(*terms)


def as_orchestrator(address, token, encrypt):
    os.environ.update(COLLECTIVE_TOKEN=token, COLLECTIVE_ENCRYPT=str(encrypt))
    sys.argv = ["collective", "serve", "--address", address]
    cli.main()
