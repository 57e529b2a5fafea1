"""Jobs with guests, here or in processes of their own."""

import asyncio
import os
from unittest import mock

import numpy as np

import collective
from collective.transport.hosts import host_identity
from tests.processes import Forked, Job, Puppet, orchestrator
from tests.variant import varied

_GUEST = """
import json, os, pickle, sys, time
import numpy as np
import collective
from tests.channels.kit import same, weights

with collective.attach(**json.loads(sys.argv[1])) as guest:
    topic, queue = guest.topic("policy"), guest.queue("rollouts")
    for line in sys.stdin:
        answer = None
        try:
            exec(json.loads(line))
        except collective.CollectiveError as error:
            answer = error
        print(pickle.dumps(answer).hex(), flush=True)
"""
_ELSEWHERE = "import collective.transport.hosts as h; h.host_identity = lambda: {!r}\n"


def weights(version, count=1 << 19, share=0.02):
    """Halves of any bits, NaNs among them, of which `share` change with each version.

    They are not bfloat16, whose import would cost each worker a second.
    """
    bits = np.random.default_rng(0).integers(0, 1 << 16, count, np.uint16)
    for step in range(1, version + 1):
        bits[np.random.default_rng(step).random(count) < share] += 1
    return bits.view(np.float16)


def same(a, b):
    return (a.dtype, a.shape) == (b.dtype, b.shape) and a.tobytes() == b.tobytes()


class Party(Job):
    """A job with guests. With `served`, its orchestrator is a process of its own."""

    def __init__(self, transport="tcp", *, served=True, **options):
        super().__init__(transport, **options)
        if served:
            self.serve()

    def serve(self):
        self.server, _ = self.enter_context(orchestrator(**self._for_orchestrator()))

    def guest(self, name=None, *, host=None, wait=True, **options):
        """A guest in this process. With `host`, it pretends to be on that one."""
        identity = host or host_identity()
        # The guest asks which host it is on only once it has reached the orchestrator.
        with mock.patch("collective.transport.hosts.host_identity", return_value=identity):
            guest = collective.attach(name=name, **self._for_guests(options))
            self.callback(lambda: guest.close(timeout=0).wait(30))
            return guest.__enter__() if wait else guest

    def worker(self, name=None, *, host=None, prelude="", **options):
        """A guest in a process of its own, with `guest`, `topic` and `queue` at hand."""
        prelude += _ELSEWHERE.format(host) if host else ""
        options = self._for_guests(options) | {"name": name}
        puppet = Puppet(self.enter_context(Forked(prelude + _GUEST, options)))
        puppet.do("pass")
        return puppet

    def status(self):
        # A worker imports this module, and should not wait for the commands' libraries.
        from collective.cli.jobs import Question, fetch

        options = varied(self._for_orchestrator())
        return asyncio.run(fetch(collective.Config(**options), Question()))["jobs"].get("default")

    def received(self, name, topic="policy"):
        """The bytes that connections have brought this guest."""
        processes = self.status()["topics"][topic]["processes"]
        return sum(each["received_bytes"] for each in processes if each["name"] == name)

    def _for_orchestrator(self):
        return {k: v for k, v in self.options.items() if k in ("address", "token", "encrypt")}

    def _for_guests(self, options):
        return {k: v for k, v in varied(self.options | options).items() if k != "num_nodes"}


def open_blocks(pid="self"):
    """The shared files of topics that a process has open."""
    names = set()
    for fd in os.listdir(f"/proc/{pid}/fd"):
        try:
            names.add(os.readlink(f"/proc/{pid}/fd/{fd}"))
        except OSError:
            continue
    return {name for name in names if "collective-topic" in name}
