"""Simulated processes, and the seams at which the product gets the models in place of Linux."""

import contextlib
import errno
import functools
import gc
import importlib
import logging
import os
import pkgutil
import random
import secrets
import socket
import sys
import time
from types import SimpleNamespace

import uvloop

from collective.actors import process as open_nodes
from collective.actors import system, visitor
from collective.actors.clock import Clock
from collective.actors.reporter import Reporter
from collective.actors.runtime import Runtime
from collective.cluster.orchestrator.job import Session
from collective.transport import hosts
from tests.simulation.scheduler import Loop
from tests.simulation.tcp import Socket

_PACKAGES = "actors", "calls", "cluster.orchestrator", "transport.python_executor"
_HELPER_SECONDS = 0.01


class Process(Loop):
    """A process on the host with the address `host`. All of its threads are its one loop."""

    def __init__(self, network, host, pid, ports):
        super().__init__(network.scheduler, f"pid {pid}")
        self.network, self.host, self.pid, self.ports = network, host, pid, ports

    def kill(self):
        self.dead = True
        for sock in list(self.files.values()):
            sock.close()


class _Runtime(Runtime):
    """Runs the actors on their process's loop, and starts no thread.

    A helper thread's job is a call on that loop, a little later.
    """

    def __init__(self, main, ended):
        super().__init__(main, ended)

        def start():
            self.spawn(main()).add_done_callback(lambda _: ended(None))

        def run_helper(job):
            self.loop.call_later(_HELPER_SECONDS * self.loop.scheduler.random.random() ** 3, job)

        self.run_helper = run_helper
        self.thread = SimpleNamespace(start=start, join=lambda _: None, ident=None)


class _NewSocket(Socket):
    """`socket.socket`, which makes a socket of the process that is running."""

    def __init__(self, family):
        if family == socket.AF_INET6:
            raise OSError(errno.EAFNOSUPPORT, "the simulated hosts have no IPv6")
        assert family == socket.AF_INET
        process = _seams.scheduler.running
        super().__init__(process.network, process)


class _Seams:
    """What the product calls in place of `time`, `socket`, `os` and the rest."""

    scheduler = None

    def __init__(self):
        self.bytes = random.Random()

    def replacements(self):
        """Return each owner of a name, the name, and its new value."""
        modules = {
            time: _like(time, monotonic=self._now, time_ns=lambda: int(1e9 * self._now())),
            secrets: _like(secrets, randbits=self.bytes.getrandbits, token_hex=self._hex),
            socket: _like(socket, socket=_NewSocket, gethostname=self._hostname),
            os: _like(os, getpid=lambda: self._process.pid, urandom=self.bytes.randbytes),
            uvloop: _like(uvloop, new_event_loop=lambda: self._process),
        }
        for package in _PACKAGES:
            path = importlib.import_module(f"collective.{package}").__path__
            for found in pkgutil.iter_modules(path, f"collective.{package}."):
                importlib.import_module(found.name)
        product = [each for name, each in sys.modules.items() if name.startswith("collective.")]
        return [
            *(
                (owner, module.__name__, like)
                for owner in product
                for module, like in modules.items()
                if vars(owner).get(module.__name__) is module
            ),
            (Clock.__init__, "__defaults__", (self._now,)),
            (system, "Runtime", _Runtime),
            (visitor, "Runtime", _Runtime),
            (system, "has_compiled_core", lambda: False),
            (hosts, "host_identity", self._hostname),
            # The simulated network fails beyond the hosts, where they cannot see it.
            (hosts, "is_link_down", lambda ips: False),
            (Reporter, "listed", lambda reporter: contextlib.nullcontext()),
            # A killed node must not be closed when this interpreter exits.
            (open_nodes, "enrol", lambda node: None),
            # Sets of sessions would otherwise be in the order of their addresses.
            (Session, "__hash__", lambda session: session.id),
        ]

    @property
    def _process(self):
        return self.scheduler.running

    def _now(self):
        return self.scheduler.now

    def _hex(self, nbytes):
        return self.bytes.randbytes(nbytes).hex()

    def _hostname(self):
        return hostname(self._process.host)


def hostname(host):
    return f"host{host.rpartition('.')[2]}"


def _like(module, **changes):
    return SimpleNamespace(**vars(module) | changes)


class _Log(logging.Handler):
    """Puts the product's log in the trace. An error there is a crash."""

    def __init__(self, scheduler):
        super().__init__()
        self._scheduler = scheduler

    def emit(self, record):
        scheduler = self._scheduler
        scheduler.note(scheduler.running, f"logs: {record.getMessage()}")
        if record.levelno >= logging.ERROR:
            error = record.exc_info[1] if record.exc_info else RuntimeError(record.getMessage())
            scheduler.crashes.append(error)
            scheduler.stop()


_seams = _Seams()
_replacements = functools.cache(_seams.replacements)


@contextlib.contextmanager
def simulated(scheduler, more=()):
    """Within the block the product lives in the scheduler's world. `more` replaces more names."""
    _seams.scheduler = scheduler
    _seams.bytes.seed(0)
    log = logging.getLogger("collective")
    changes = [
        *_replacements(),
        *more,
        (log, "handlers", [_Log(scheduler)]),
        (log, "propagate", False),
    ]
    originals = [(owner, name, getattr(owner, name)) for owner, name, _ in changes]
    level = log.level
    log.setLevel(logging.ERROR if scheduler.trace is None else logging.INFO)
    # A finalizer would run at a time that the seed does not decide.
    gc.disable()
    try:
        for owner, name, value in changes:
            setattr(owner, name, value)
        yield
    finally:
        scheduler.close()
        for owner, name, value in reversed(originals):
            setattr(owner, name, value)
        log.setLevel(level)
        gc.enable()
