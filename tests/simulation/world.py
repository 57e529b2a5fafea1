"""What all kinds of simulated job share: processes on hosts, an orchestrator, and a director."""

import asyncio
import itertools
import math
from collections import defaultdict

from collective import Config
from collective.cluster.orchestrator.service import serve
from tests.simulation.scheduler import Loop, Scheduler
from tests.simulation.system import Process, simulated

# Each table has its choices' weights.
LATENCIES = {50e-6: 3, 500e-6: 3, 3e-3: 1}
LOSSES = {0.0: 9, 0.003: 1}
PORT = 29400


def address(host):
    """These addresses are set aside for examples, and no real socket ever sees them."""
    return f"192.0.2.{host}"


class World:
    """A kind of job sets `network`, `server_host`, `peer_timeout` and `timeout`.

    Its `_direct` runs on a loop that belongs to no process. `server` is the process that has the
    orchestrator. The `history` has `counts` and `pauses`.
    """

    process_class = Process

    def __init__(self, seed, tracing, history):
        self.scheduler = Scheduler(seed, tracing)
        self.random, self.history = self.scheduler.random, history
        self.server, self.is_over = None, False
        self._pids, self._ports = itertools.count(100), defaultdict(itertools.count)
        self._director, self._waiters = Loop(self.scheduler, "director"), []

    @property
    def server_address(self):
        return self.server_host, PORT

    def draw(self, weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    def jitter(self):
        """Return about as long as a few messages take."""
        return self.network.latency * 8 * self.random.random() ** 3

    def note(self, text):
        self.scheduler.note("job", text)

    def _simulate(self, seconds, seams, processes):
        """What is `stuck` of the `processes` by the end has neither exited nor been stopped."""
        with simulated(self.scheduler, seams):
            self._director.create_task(self._direct()).add_done_callback(asyncio.Task.result)
            self.scheduler.run(seconds)
            self.history.counts += self.network.counts
            self.stuck = [p for p in processes if not p.dead and not p.paused]
            self.crashes, self.trace = self.scheduler.crashes, self.scheduler.trace

    # The director waits.

    def changed(self):
        while self._waiters:
            if not (waiter := self._waiters.pop()).cancelled():
                waiter.set_result(None)

    async def until(self, condition):
        while not condition():
            self._waiters.append(self._director.create_future())
            await self._waiters[-1]

    # Processes start, stall and end.

    def _spawn(self, host, program):
        process = self.process_class(self.network, host, next(self._pids), self._ports[host])
        process.create_task(program(process)).add_done_callback(lambda t: self._exit(process, t))
        return process

    def _exit(self, process, task):
        task.result()
        self.scheduler.note(process, "exits")
        self.history.counts["socket left open"] += len(process.files)
        process.kill()
        self.changed()

    def _options(self, **more):
        where = {"address": f"{self.server_host}:{PORT}", "token": "simulated", "transport": "tcp"}
        return where | {"peer_timeout": self.peer_timeout, "timeout": self.timeout} | more

    def start_server(self):
        config = Config(**self._options())
        self.server = self._spawn(self.server_host, lambda _: serve(config, str))
        self.note(f"the orchestrator is {self.server}")

    def kill(self, process):
        self.note(f"{process} is killed")
        process.kill()
        self.changed()

    def pause(self, process):
        process.paused = True
        self.history.pauses[process.pid].append([self.scheduler.now, math.inf])
        self.note(f"{process} is stopped")

    def resume(self, process):
        self.history.pauses[process.pid][-1][1] = self.scheduler.now
        self.note(f"{process} is resumed")
        process.resume()
