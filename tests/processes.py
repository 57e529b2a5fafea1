"""Nodes in processes of their own, which a test can direct, stop and kill."""

import contextlib
import json
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import psutil

import collective
from tests.meeting import free_address
from tests.variant import varied

ROOT = Path(__file__).parents[1]
# Far below the calls' time-out and far above any detection: it tells the two apart, and no more.
PROMPT = 15
OPTIONS = {"timeout": 60, "connect_timeout": 60, "environ": False}
TRANSPORTS = ["tcp", "shm", "python"]

_PUPPET = """
import json, os, pickle, sys, time
import numpy as np
import collective

try:
    coordinator = collective.connect(**json.loads(sys.argv[1])).__enter__()
except collective.CollectiveError as error:
    print(pickle.dumps(error).hex(), flush=True)
    raise
with coordinator:
    client, clients = coordinator.clients[0], coordinator.clients
    for line in sys.stdin:
        answer = None
        try:
            exec(json.loads(line))
        except collective.CollectiveError as error:
            answer = error
        print(pickle.dumps(answer).hex(), flush=True)
"""


@contextlib.contextmanager
def process(command, **how):
    """A child in a session of its own, which ends with the block, and its children with it."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(command, text=True, cwd=ROOT, **pipes, **how) as child:
        try:
            yield child
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def script(code, *args, prefix=(), **how):
    return process([*prefix, sys.executable, "-c", code, *map(json.dumps, args)], **how)


class Forked(contextlib.AbstractContextManager):
    """As `script`, but forked from a server that has done the imports, which take a second."""

    _context = multiprocessing.get_context("forkserver")
    _server = forkserver.ForkServer()  # not the global one, which other tests load with torch
    _server.set_forkserver_preload(["collective", __name__])

    def __init__(self, code, *args, env=(), quiet=False):
        (theirs_in, ours_in), (ours_out, theirs_out) = (self._context.Pipe(False) for _ in "io")
        with theirs_in, ours_in, ours_out, theirs_out:
            terms = code, args, dict(env), quiet, theirs_in, theirs_out
            self._process = self._context.Process(target=_run_forked, args=terms, daemon=True)
            connect = self._server.connect_to_new_process
            with mock.patch.object(forkserver, "connect_to_new_process", connect):
                self._process.start()
            self.stdin = os.fdopen(os.dup(ours_in.fileno()), "w")
            self.stdout = os.fdopen(os.dup(ours_out.fileno()))
        self.pid, self.kill = self._process.pid, self._process.kill

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self, timeout=PROMPT):
        self._process.join(timeout)
        return self._process.exitcode

    def __exit__(self, *_):
        self.kill()
        self._process.join()
        self._process.close()
        self.stdout.close()
        with contextlib.suppress(BrokenPipeError):
            self.stdin.close()


def _run_forked(code, args, variables, quiet, stdin, stdout):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.dup2(stdout.fileno(), 1)
    if quiet:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    sys.stdin, sys.argv[1:] = os.fdopen(stdin.fileno(), closefd=False), map(json.dumps, args)
    os.environ.update(variables)
    exec(code, {"__name__": "__main__"})


@contextlib.contextmanager
def orchestrator(address="127.0.0.1:0", prefix=(), **options):
    """A stand-alone orchestrator's process and address."""
    code = (
        "import asyncio, json, sys, collective, collective.extension as o\n"
        "config = collective.Config(**json.loads(sys.argv[1]))\n"
        "asyncio.run(o.serve(config, lambda address: print(address, flush=True)))"
    )
    options = varied(options | {"address": address})
    with script(code, options, prefix=prefix) if prefix else Forked(code, options) as child:
        yield child, child.stdout.readline().strip()


class Puppet:
    """Runs the code that it is told, with `coordinator`, `client` and `clients` at hand.

    If it cannot connect, that error is its only answer.
    """

    def __init__(self, child):
        self.child = child
        self.kill = child.kill

    def tell(self, code):
        # One that could not connect has ended, and has left its answer.
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(code), file=self.child.stdin, flush=True)

    def answer(self):
        """What the oldest code assigned to `answer`, or the CollectiveError that it raised."""
        return pickle.loads(bytes.fromhex(self.child.stdout.readline()))

    def do(self, code):
        self.tell(code)
        return self.answer()

    def stop(self):
        self.child.send_signal(signal.SIGSTOP)
        eventually(lambda: psutil.Process(self.child.pid).status() == psutil.STATUS_STOPPED)

    def wake(self):
        self.child.send_signal(signal.SIGCONT)


class Job(contextlib.ExitStack):
    """Starts nodes, here or in processes, over one of the `TRANSPORTS`. Its end is theirs."""

    def __init__(self, transport="tcp", **options):
        super().__init__()
        self._variables = {"_COLLECTIVE_NO_CORE": "1"} if transport == "python" else {}
        transport = "tcp" if transport == "python" else transport
        self.options = {**OPTIONS, "address": free_address(), "transport": transport, **options}

    def here(self, **options):
        with mock.patch.dict(os.environ, self._variables):
            coordinator = collective.connect(**varied(self.options | options))
        self.callback(lambda: coordinator._system.close(error=RuntimeError("over")).wait(30))
        return coordinator

    def away(self, prefix=(), prelude="", **options):
        """With a `prefix`, it is a new interpreter that this command starts."""
        options, variables = varied(self.options | options), self._variables
        if prefix:
            child = script(prelude + _PUPPET, options, prefix=prefix, env=os.environ | variables)
        else:
            child = Forked(prelude + _PUPPET, options, env=variables)
        return Puppet(self.enter_context(child))

    def on(self, host, prelude="", **options):
        """A node that is forked onto one of `network`'s hosts, and first runs `prelude` there."""
        return self.away(prelude=host.entry + prelude, **options)

    def start(self, layout, away, prefix=()):
        """The clients of the nodes here, by rank, and the puppet of node `away`."""
        self.options["num_nodes"] = len(layout)
        puppet = self.away(prefix, node_rank=away, devices=layout[away])
        others = [self.here(node_rank=n, devices=d) for n, d in enumerate(layout) if n != away]
        clients = [client for coordinator in others for client in coordinator.clients]
        puppet.do("pass")
        return clients, puppet


def outcome(work, seconds=PROMPT):
    """The work's result or its CollectiveError, which must come long before any time-out."""
    try:
        return work.wait(seconds)
    except collective.CollectiveError as error:
        return error


def outcomes(clients, call):
    return [outcome(work) for work in [call(client) for client in clients]]


def everywhere(puppets, code):
    """Have all run the code at once, and return their answers."""
    for puppet in puppets:
        puppet.tell(code)
    return [puppet.answer() for puppet in puppets]


def blamed(errors, kind=collective.PeerLostError, text=""):
    """The ranks that each of these errors names."""
    for error in errors:
        assert type(error) is kind and text in str(error), repr(error)
    return [error.ranks for error in errors]


def eventually(condition):
    deadline = time.monotonic() + PROMPT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
