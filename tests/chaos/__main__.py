"""Inflicts the faults, one at a time, and checks what every surviving rank makes of each."""

import argparse
import contextlib
import json
import queue
import random
import signal
import statistics
import sys
import threading
import time
from collections import Counter, defaultdict

from tests.processes import Forked, orchestrator

PEER_TIMEOUT = 1.0
HANG_SECONDS = 30
FAULTS_PER_JOB = 25
# By seed, so that each size meets each transport. Among 8 or 9 nodes, some pairs must be dialled.
SIZES = 3, 8, 8, 3
FAULTS = {"kill": 8, "stop": 3, "pause": 2, "two kills": 3, "Ctrl-C": 3}  # and their weights


class Chaos(contextlib.ExitStack):
    """One job, of `size` nodes or one more before each fault, with one or two ranks each."""

    def __init__(self, options, figures, seed, size):
        super().__init__()
        self.size = size
        self.random, self.options, self.figures = random.Random(seed), options, figures
        self.nodes = {}  # the processes that should be working, and their numbers of ranks
        self.events, self.log = queue.Queue(), []  # the log begins at the latest fault

    def start(self):
        for _ in range(self.size):
            self.add(num_nodes=self.size)
        self.await_recovery(0)

    def add(self, **options):
        options = self.options | options | {"devices": self.random.choice([1, 1, 2])}
        code = f"import collective, tests.chaos.job as job; collective.run(job.main, **{options!r})"
        node = self.enter_context(Forked(code, quiet=True))

        def read():
            with contextlib.suppress(ValueError):  # the pipe was closed
                for line in node.stdout:
                    self.events.put(json.loads(line))

        threading.Thread(target=read, daemon=True).start()
        self.nodes[node] = options["devices"]

    def until(self, what, condition):
        deadline = time.monotonic() + HANG_SECONDS
        while not (found := condition()):
            self.require(time.monotonic() < deadline, f"hang: {what}")
            with contextlib.suppress(queue.Empty):
                self.log.append(event := self.events.get(timeout=1))
                self.require(event["event"] != "wrong", event.get("text"))
        return found

    def require(self, holds, complaint):
        if not holds:
            notable = [json.dumps(event) for event in self.log if event["event"] != "working"]
            sys.exit("\n".join([*notable, f"FAILED: {complaint}"]))

    def seen(self, kind, nodes):
        pids = {node.pid for node in nodes}
        return [event for event in self.log if event["event"] == kind and event["pid"] in pids]

    def await_recovery(self, since):
        """Wait until all nodes work in one epoch. Returns when the last rank began to."""

        def first_steps():
            size, epochs = sum(self.nodes.values()), defaultdict(dict)
            for event in self.seen("working", self.nodes):
                if event["time"] > since and event["size"] == size:
                    epochs[event["epoch"]].setdefault(event["rank"], event)
            return next((ranks for ranks in epochs.values() if len(ranks) == size), None)

        self.steps = self.until("the nodes do not all work", first_steps)
        self.epoch = self.steps[0]["epoch"]
        return max(event["time"] for event in self.steps.values())

    def join(self, count):
        self.log, began = [], time.monotonic()
        for _ in range(count):
            self.add(join=True)
        self.await_recovery(began)
        self.require(not self.seen("failed", self.nodes), "a join broke the group")
        self.figures["joins"] += [None] * count

    def inflict(self, fault):
        victims = self.random.sample(list(self.nodes), 2 if fault == "two kills" else 1)
        ranks = [[r for r, e in sorted(self.steps.items()) if e["pid"] == v.pid] for v in victims]
        time.sleep(self.random.uniform(0, 0.03))
        self.log, epoch, began = [], self.epoch, time.monotonic()
        first = {"stop": signal.SIGSTOP, "pause": signal.SIGSTOP, "Ctrl-C": signal.SIGINT}
        victims[0].send_signal(first.get(fault, signal.SIGKILL))
        if fault == "pause":
            time.sleep(PEER_TIMEOUT / 5)
            victims[0].send_signal(signal.SIGCONT)
            self.await_recovery(time.monotonic())
            return self.require(self.epoch == epoch, "a short pause broke the group")
        if fault == "two kills":  # the second often falls within the reform
            time.sleep(self.random.uniform(0, 0.04))
            victims[1].kill()
        elif fault == "Ctrl-C":
            self.require(victims[0].wait(HANG_SECONDS) == 1, "Ctrl-C did not end it")
            self.figures["Ctrl-C: exited"].append(time.monotonic() - began)
        devices = [self.nodes.pop(victim) for victim in victims]
        recovered = self.await_recovery(began)
        errors = [event for event in self.seen("failed", self.nodes) if event["epoch"] == epoch]
        self.require(len(errors) == sum(self.nodes.values()), "a survivor saw no error")
        self.require(all(e["ranks"] in ranks for e in errors), f"ranks {ranks} were not named")
        detected = max(event["time"] for event in errors)
        self.figures[f"{fault}: named"].append(detected - began)
        self.figures[f"{fault}: working again"].append(recovered - detected)
        if fault == "stop":
            victims[0].send_signal(signal.SIGCONT)
            self.until("a woken node", lambda: len(self.seen("out", victims)) == devices[0])
            told = all("evicted" in event["text"] for event in self.seen("out", victims))
            self.require(told, "a woken node was not told of its eviction")
        for victim in victims:
            self.require(victim.wait(HANG_SECONDS) is not None, "hang: a node does not exit")

    def run(self, count):
        faults = self.random.choices(list(FAULTS), list(FAULTS.values()), k=count)
        for fault in faults:
            wanted = self.random.choice([self.size, self.size + 1])
            if len(self.nodes) < wanted:
                self.join(wanted - len(self.nodes))
            self.inflict(fault)
        return faults


def main():
    parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=200, help="how many, not counting joins")
    parser.add_argument("--seed", type=int, default=0, help="of the first job; even ones use TCP")
    parser.add_argument("--nodes", type=int, help="at least; by default 3 or 8, by the seed")
    arguments = parser.parse_args()
    figures, done, seed = defaultdict(list), Counter(), arguments.seed
    per_job = min(FAULTS_PER_JOB, -(-arguments.faults // 2))
    with orchestrator() as (_, address):
        while left := arguments.faults - done.total():
            transport = ["tcp", "shm"][seed % 2]
            options = {"address": address, "job": f"seed-{seed}", "transport": transport}
            options |= {"peer_timeout": PEER_TIMEOUT, "environ": False}
            size = arguments.nodes or SIZES[seed % len(SIZES)]
            with Chaos(options, figures, seed, size) as chaos:
                chaos.start()
                done.update(chaos.run(min(left, per_job)))
            print(f"seed {seed}, {transport}, {size} nodes: {done.total()} faults", flush=True)
            seed += 1
    kinds = ", ".join(f"{fault} {count}" for fault, count in sorted(done.items()))
    print(f"{done.total()} faults ({kinds}) and {len(figures.pop('joins', ()))} joins:")
    print("no hang, no wrong result, no wrong name\n")
    print(f"{f'seconds on the slowest rank; peer_timeout {PEER_TIMEOUT:g} s':48} median   worst")
    for name, seconds in sorted(figures.items()):
        print(f"{name:48} {statistics.median(seconds):6.3f}  {max(seconds):6.3f}")


if __name__ == "__main__":
    main()
