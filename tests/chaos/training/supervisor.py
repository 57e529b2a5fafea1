"""Runs one job through its faults, one at a time, and judges what its nodes report."""

import contextlib
import importlib
import itertools
import json
import queue
import random
import signal
import threading
import time
from collections import Counter
from multiprocessing import forkserver

import numpy as np
import psutil

from tests.chaos.training import node
from tests.processes import Forked, eventually, orchestrator

NODES, PATIENCE, TOLERANCE = 4, 60, 1e-10
PHASES = node.STEP_PHASES + node.MEMBER_PHASES + node.JOINER_PHASES
# A pause is a stop that ends before the others give the node up.
SIGNALS = {
    "kill": signal.SIGKILL,
    "leave": signal.SIGTERM,
    "stop": signal.SIGSTOP,
    "pause": signal.SIGSTOP,
}


class Failure(Exception):
    pass


def schedule(seed, faults):
    """Yield each fault at each phase, in one seeded order after another."""
    rng, pairs = random.Random(seed), list(itertools.product(faults, PHASES))
    while True:
        yield from rng.sample(pairs, len(pairs))


class Node(contextlib.ExitStack):
    """`seen` holds the latest value of each key in its reports."""

    def __init__(self, child, ranks, events):
        super().__init__()
        self.child, self.ranks, self.seen, self.endings = self.enter_context(child), ranks, {}, []

        def read():
            with contextlib.suppress(ValueError):
                for line in child.stdout:
                    events.put((self, json.loads(line)))
            events.put((self, {"has_exited": True}))

        threading.Thread(target=read, daemon=True).start()

    def order(self, orders):
        print(json.dumps(orders), file=self.child.stdin, flush=True)


class Job(contextlib.ExitStack):
    def __init__(self, kind, seed, peer_timeout, plant):
        super().__init__()
        self._kind, self._plant, self._peer_timeout = kind, plant, peer_timeout
        self._module = importlib.import_module(f"{__package__}.{kind}")
        self._rng, self._events = random.Random(seed), queue.Queue()
        self._nodes, self.counts = [], Counter()

        class Launched(Forked):
            _server = forkserver.ForkServer()
            _server.set_forkserver_preload([node.__name__, self._module.__name__])

        self._launch = Launched

    def start(self):
        _, address = self.enter_context(orchestrator())
        self._options = {"address": address, "num_nodes": NODES, "serve": False, "environ": False}
        self._options |= {"peer_timeout": self._peer_timeout, "timeout": PATIENCE}
        self._options["transport"] = self._rng.choice(["tcp", "shm"])
        for rank in range(NODES):
            self._add({}, node_rank=rank)
        self._await_step()

    def inflict(self, fault, phase):
        """The job has all of its nodes before this, and again after it."""
        delay = self._rng.choice([0, self._rng.uniform(0, 0.002)])
        orders = {phase: {"signal": SIGNALS[fault], "delay": delay}}
        failures = self.counts["tries that failed"]
        if phase in node.JOINER_PHASES:
            victim = self._join(orders)
        else:
            (victim := self._rng.choice(self._nodes)).order(orders)
            if phase in node.MEMBER_PHASES:
                self._until(lambda: victim.seen.pop("is_armed", False), "the order's receipt")
                self._join({})
        self._until(lambda: victim.seen.pop("struck", False), f"the phase {phase!r}")
        victim.seen.pop("is_armed", None)
        if fault == "pause":
            self._resume(victim, after=self._rng.uniform(0.01, 0.2 * self._peer_timeout))
        else:
            self._nodes.remove(victim)
        self._await_step()
        if fault != "pause":
            self._bury(victim, fault)
        while len(self._nodes) != NODES:
            if len(self._nodes) < NODES:
                self._join({})
                self._await_step()
            else:
                self._nodes.remove(leaver := self._rng.choice(self._nodes))
                leaver.child.send_signal(signal.SIGTERM)
                self._await_step()
                self._bury(leaver, "leave")
        if fault in ("leave", "pause") and self.counts["tries that failed"] > failures:
            raise Failure("the others lost a step")
        self.counts[fault] += 1

    def finish(self):
        """Return the count of steps, and the weights' largest error."""
        self._nodes[0].order({"end": True})
        self._until(lambda: all(len(n.endings) == n.ranks for n in self._nodes), "the end")
        endings = {(e["steps"], e["weights"]) for each in self._nodes for e in each.endings}
        if len(endings) > 1:
            raise Failure("the ranks ended with different weights")
        ((steps, weights),), alone = endings, self._module.Model()
        for number in range(steps):
            alone.step_alone(number)
        error = np.abs(np.frombuffer(bytes.fromhex(weights)) - alone.weights()).max()
        if not error <= TOLERANCE:
            raise Failure(f"wrong weights: they are off by {error:.1e} after {steps} steps")
        return steps, error

    def _add(self, orders, **options):
        ranks = self._rng.randint(1, self._module.MOST_RANKS)
        terms = self._kind, ranks, orders, self._plant, self._options | options
        code = f"import json, sys, {node.__name__} as n; n.main(*map(json.loads, sys.argv[1:]))"
        self._nodes.append(Node(self._launch(code, *terms), ranks, self._events))
        self.enter_context(self._nodes[-1])
        return self._nodes[-1]

    def _join(self, orders):
        self.counts["joins"] += 1
        return self._add(orders, join=True)

    def _resume(self, victim, after):
        time.sleep(after)
        eventually(lambda: psutil.Process(victim.child.pid).status() == psutil.STATUS_STOPPED)
        victim.child.send_signal(signal.SIGCONT)

    def _bury(self, victim, fault):
        if fault == "stop":
            self._resume(victim, after=0)
        self._until(lambda: victim.seen.get("has_exited"), "the victim's end")
        last = {"stop": "error", "leave": "has_left"}.get(fault)
        if last and (last not in victim.seen or victim.child.wait()):
            raise Failure(f"the victim did not end as it should: {victim.seen}")
        victim.close()

    def _await_step(self):
        """Wait until all nodes, and no others, have committed a step together."""
        size = sum(each.ranks for each in self._nodes)
        after = max(each.seen.get("committed", -1) for each in self._nodes)

        def is_past(each):
            return each.seen.get("size") == size and each.seen["committed"] > after

        self._until(lambda: all(map(is_past, self._nodes)), f"a step by {size} ranks")

    def _until(self, condition, what):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            try:
                source, event = self._events.get(timeout=max(0, deadline - time.monotonic()))
            except queue.Empty:
                raise Failure(f"hang: {what} never came: {[n.seen for n in self._nodes]}") from None
            self._note(source, event)

    def _note(self, source, event):
        if "weights" in event:
            return source.endings.append(event)
        if source in self._nodes:
            if "error" in event or ("has_exited" in event and not source.endings):
                raise Failure(f"a healthy node has ended: {source.seen | event}")
            self.counts["tries that failed"] += "failed" in event
            was_member = "committed" in source.seen
            self.counts["loads after a missed commit"] += was_member and "has_loaded" in event
        return source.seen.update(event)
