"""One job as its supervisor sees it: the processes, and the events that they report."""

import contextlib
import itertools
import json
import os
import random
import secrets
import selectors
import sys
import time
from collections import defaultdict
from dataclasses import dataclass

from tests.chaos.launch import Launched, as_node, as_orchestrator
from tests.chaos.layouts import LAYOUTS, Site
from tests.chaos.node import SHOW_WAITS, STYLES
from tests.meeting import free_address
from tests.network import network

# This is far above what any fault takes, and far below the calls' own time-out.
_HANG_SECONDS = 30
_ROUTINE = "entered", "working", "handled", "sub-group went on"


class Failure(Exception):
    """The library has broken a promise."""


@dataclass(eq=False)
class Process:
    """A node, or with no `devices` the orchestrator. A node that replaces one takes its `place`."""

    child: Launched
    site: Site | None
    place: int = -1
    devices: int = 0
    style: str = ""
    is_veteran: bool = False
    unread: bytes = b""
    has_ended: bool = False

    @property
    def role(self):
        return f"node ({self.devices} as {self.style})" if self.devices else "orchestrator"

    def __repr__(self):
        return f"{self.role} {self.pid}" + (f" on {self.site.name}" if self.site else "")

    def __post_init__(self):
        self.pid = self.child.pid

    def signal(self, number):
        self.child.send_signal(number)


class Job(contextlib.ExitStack):
    """Without the ability to make hosts, all processes are on loopback and have no `site`.

    Attributes:
        nodes: Those that should be working.
        log: The events since the latest fault began, each with its `process`.
        ranks: Each node's ranks, in the `epoch` in which all nodes last worked.
        figures: What was measured, in lists by the kind of fault and the measure.
    """

    def __init__(self, seed, peer_timeout, abilities, plant=None):
        super().__init__()
        self.layout, self.random = LAYOUTS[seed % len(LAYOUTS)], random.Random(seed)
        self.peer_timeout, self.abilities, self._plant = peer_timeout, abilities, plant
        self.nodes, self.log, self.ranks, self.epoch = [], [], {}, -1
        self.figures = defaultdict(list)
        self._processes, self._selector = [], selectors.DefaultSelector()
        self._token, self._earlier = secrets.token_hex(), []

    def start(self):
        self.callback(lambda: [self.discard(process) for process in self._processes.copy()])
        if "hosts" in self.abilities:
            hosts = self.enter_context(network(self.layout.hosts + 1))
            *self.sites, self._home = (Site(host, f"host{n}") for n, host in enumerate(hosts, 1))
            self.address = f"{self._home.address}:29400"
        else:
            self._home, self.sites, self.address = None, [None], free_address()
        self.serve()
        for _ in range(self.layout.nodes):
            self.add_node(num_nodes=self.layout.nodes)
        self.await_work(0)

    # Processes come and go.

    def serve(self):
        child = Launched(
            self._home, as_orchestrator, self.address, self._token, self.layout.encrypt
        )
        self.orchestrator = process = self._watch(Process(child, self._home))

        def is_serving():
            self.require(not process.has_ended, f"{process} has ended")
            return any("serving at" in event["text"] for event in self.seen("output", [process]))

        self.until("the orchestrator does not serve", is_serving)

    def add_node(self, **options):
        """The first node's ranks are tasks, and the second has one rank, for the fast paths."""
        taken = {node.place for node in self.nodes}
        place = next(place for place in itertools.count() if place not in taken)
        style, devices = self.random.choice(STYLES), self.random.choice([1, 1, 1, 2, 2, 3])
        style, devices = {0: ("tasks", 2), 1: ("threads", 1)}.get(place, (style, devices))
        transport = self.layout.transport
        options |= {"address": self.address, "token": self._token, "transport": transport}
        options |= {"peer_timeout": self.peer_timeout, "devices": devices, "environ": False}
        options |= {"encrypt": self.layout.encrypt, "streams": self.layout.streams}
        site, seed = self.sites[place % len(self.sites)], self.random.getrandbits(32)
        terms = f"place {place}", seed, style, self._plant, options
        child = Launched(site, as_node, *terms)
        node = Process(child, site, place, devices, style, place < self.layout.veterans)
        self.nodes.append(self._watch(node))

    def join(self, count):
        began = time.monotonic()
        for _ in range(count):
            self.add_node(join=True)
        self.await_work(began)
        self.figures["join", "count"] += [1] * count

    def await_end(self, process):
        """Return its exit code."""
        self.until(f"{process} does not exit", lambda: process.has_ended)
        code = process.child.wait()
        self.note(f"{process} has exited with {code}")
        self.discard(process)
        return code

    def discard(self, process):
        self._processes.remove(process)
        if not process.has_ended:
            self._selector.unregister(process.child.stdout)
        process.child.__exit__()

    def _watch(self, process):
        self._processes.append(process)
        self._selector.register(process.child.stdout, selectors.EVENT_READ, process)
        return process

    # Events.

    def seen(self, kind, processes=None):
        events = (event for event in self.log if event["event"] == kind)
        return [event for event in events if processes is None or event["process"] in processes]

    def require(self, holds, complaint):
        if not holds:
            raise Failure(complaint)

    def until(self, what, condition):
        """Read events until `condition` gives something, and return that."""
        deadline = time.monotonic() + _HANG_SECONDS + 3 * self.peer_timeout
        while not (found := condition()):
            if time.monotonic() > deadline:
                self._show_waits()
                raise Failure(f"hang: {what}")
            self._read(0.05)
        return found

    def pass_time(self, seconds):
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self._read(left)

    def signal(self, nodes, number):
        """Wait for the handlers too, since signals of one kind merge while they are pending."""
        count = len(self.seen("handled")) + len(nodes)
        for node in nodes:
            node.signal(number)
        self.until("a signal's handler does not return", lambda: len(self.seen("handled")) == count)

    def await_work(self, since, may_go=()):
        """Wait until all nodes have taken a step that began after `since`, in one epoch.

        Return when the last rank had. Any of `may_go` that says it was evicted is left out.
        """

        def first_steps():
            for event in self.seen("evicted", self.nodes):
                self.require(event["process"] in may_go, f"healthy {event['process']} was evicted")
            gone = {event["process"] for event in self.seen("evicted")}
            self.nodes = [node for node in self.nodes if node not in gone]
            for node in self.nodes:
                self.require(not node.has_ended, f"healthy {node} has ended")
            size, epochs = sum(node.devices for node in self.nodes), defaultdict(dict)
            for event in self.seen("working", self.nodes):
                if event["began"] > since and event["size"] == size:
                    epochs[event["epoch"]].setdefault(event["rank"], event)
            return next((ranks for ranks in epochs.values() if len(ranks) == size), None)

        steps = self.until("the nodes do not all work", first_steps)
        self.epoch, self.ranks = steps[0]["epoch"], defaultdict(set)
        for rank, event in steps.items():
            self.ranks[event["process"]].add(rank)
        return max(event["time"] for event in steps.values())

    def account(self):
        """Return the events of the latest two faults, as lines for a person."""
        lines = [f"in epoch {self.epoch}:"]
        lines += [f"  {node}: ranks {sorted(ranks)}" for node, ranks in self.ranks.items()]
        start = self.log[0]["time"] if self.log else time.monotonic()
        for event in [e for e in self._earlier if e["event"] != "log"] + self.log:
            if event["event"] == "output" and event["text"].startswith("  "):
                lines += [event["text"]] * (sys.base_prefix + "/lib" not in event["text"])
            elif event["event"] not in _ROUTINE:
                rest = {k: v for k, v in event.items() if k not in ("time", "process", "event")}
                text = rest.pop("text", "").split("\nThe group is broken.")[0]
                head = f"{event['time'] - start:7.3f} {event['process']}: {event['event']}"
                lines.append(f"{head} {rest or ''} {text}")
        return lines

    def begin_log(self):
        """The events so far have been judged. They are kept for the account of the next fault."""
        self._earlier, self.log = self.log, []

    def note(self, text):
        """Put what the supervisor does into the log."""
        self.log.append({"event": text, "time": time.monotonic(), "process": "supervisor"})

    def _read(self, seconds):
        count = len(self.log)
        for key, _ in self._selector.select(seconds):
            process, data = key.data, os.read(key.fd, 1 << 16)
            if not data:
                process.has_ended = True
                self._selector.unregister(key.fileobj)
            *lines, process.unread = (process.unread + data).split(b"\n")
            self.log += [_parse(line) | {"process": process} for line in lines]
        for event in self.log[count:]:
            is_trace = event["event"] == "output" and event["text"].startswith("Traceback")
            if event["event"] == "wrong" or is_trace:
                self._drain()
                raise Failure(f"{event['process']}: {event['text'].splitlines()[-1]}")

    def _show_waits(self):
        for node in self.nodes:
            with contextlib.suppress(ProcessLookupError):
                node.signal(SHOW_WAITS)
            self._drain()

    def _drain(self):
        """Read what else has been said, for the account of a failure."""
        time.sleep(0.2)
        for key, _ in self._selector.select(0):
            lines = (key.data.unread + os.read(key.fd, 1 << 16)).splitlines()
            self.log += [_parse(line) | {"process": key.data} for line in lines]


def _parse(line):
    if line.startswith(b'{"event"'):
        with contextlib.suppress(ValueError):
            return json.loads(line)
    return {"event": "output", "time": time.monotonic(), "text": line.decode(errors="replace")}
