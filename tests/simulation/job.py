"""One seed's job: its hosts and processes, the steps that they take, and the incidents' order."""

import asyncio

from collective import Config
from collective.protocol.group import Group
from tests.simulation import incidents
from tests.simulation.history import Excuse, History, Who
from tests.simulation.program import FINISHED, STEPS, Step, run_node
from tests.simulation.system import hostname
from tests.simulation.tcp import Network
from tests.simulation.world import LATENCIES, LOSSES, World, address

# Each table has its choices' weights. A job's cost grows with the square of its size.
_NODES = {2: 22, 3: 44, 4: 20, 5: 5, 6: 5, 8: 2, 9: 1, 12: 1}
_RANKS_ON_A_NODE = {1: 12, 2: 3, 3: 1}
_PEER_TIMEOUTS = {1.0: 20, 2.0: 25, 5.0: 4, 30.0: 1}
_INCIDENTS = {1: 6, 2: 3, 3: 1}
_DISTURBED_STARTS = 0.1


class Job(World):
    """`nodes` has each node's process with its number of ranks.

    The `healthy` nodes are the job's members to which nothing has been done that may lose them.
    With `only`, the job meets those incidents in place of seeded ones, and with `size` it has so
    many nodes.
    """

    def __init__(self, seed, *, tracing=False, only=None, size=None):
        super().__init__(seed, tracing, History())
        self.size, self.peer_timeout = size or self.draw(_NODES), self.draw(_PEER_TIMEOUTS)
        if self.size > 4:
            self.peer_timeout = min(self.peer_timeout, 2.0)
        links = self.draw(LATENCIES), self.draw(LOSSES)
        self.network = Network(self.scheduler, *links, can_cap_back_off=self.random.random() < 0.3)
        count = self.random.randint(min(self.size, 3), self.size) - (self.random.random() < 0.1)
        self.hosts = [address(1 + host) for host in range(count)]
        self.is_embedded = self.random.random() < 0.25
        is_apart = not self.is_embedded and self.random.random() < 0.7
        self.server_host = address(250) if is_apart else self.hosts[0]
        # Whatever else happens, every call ends long before this.
        self.timeout = 20 + 10 * self.peer_timeout
        self.nodes, self.healthy, self.is_parted = {}, [], False
        self.brief_incident, self.suspension = asyncio.Lock(), asyncio.Lock()
        self._only = only
        self._steps, self._wishes = {}, []
        self.usual_step, self._idlers = None, 0
        self._succeeded = self._reforms = 0

    def run(self):
        """Run the job to its end."""
        world = Group.world

        def record(formation, config):
            self._record_roster(formation)
            return world(formation, config)

        self._simulate(8 * self.timeout, [(Group, "world", record)], self.nodes)
        self.history.counts["epoch"] = len(self.history.rosters)
        self.history.counts["job that finished"] = FINISHED in self.history.ends.values()
        return self

    def _record_roster(self, formation):
        ranks = tuple(member.pid for member in formation.members for _ in member.devices)
        self.history.rosters[formation.epoch][self.scheduler.running.pid] = ranks
        self.changed()

    async def _direct(self):
        self.note(
            f"{self.size} nodes on {len(self.hosts)} hosts, peer_timeout={self.peer_timeout:g}, "
            f"latency {self.network.latency:g} s, loss {self.network.loss:g}, the orchestrator "
            + ("in node 0" if self.is_embedded else f"alone on {hostname(self.server_host)}")
        )
        if not self.is_embedded:
            self.start_server()
        places = self.hosts + self.random.choices(self.hosts, k=self.size - len(self.hosts))
        if self.random.random() < 0.5:
            places.sort()
        for rank, host in enumerate(places):
            self.healthy.append(self.start_node(host, num_nodes=self.size, node_rank=rank))
        if self.is_embedded:
            self.server = self.healthy[0]
        if not self._only and self.random.random() < _DISTURBED_STARTS:
            await incidents.disturb_start(self)
        await self.until(
            lambda: len(self.history.rosters.get(0, ())) == self.size or not self.is_running
        )
        for name in self._only or [None] * self.draw(_INCIDENTS):
            await incidents.inflict(self, name)
        self.usual_step = "finish"
        await self.until(lambda: all(p.dead or p.paused for p in self.nodes))
        self.is_over = True
        self.scheduler.stop()

    def start_node(self, host, **options):
        devices = self.draw(_RANKS_ON_A_NODE)
        hosts = self.is_embedded and options.get("node_rank") == 0
        config = Config(**self._options(devices=devices, serve=hosts, **options))
        process = self._spawn(host, lambda process: run_node(self, process, config))
        self.nodes[process] = devices
        self.note(f"{process} starts on {hostname(host)} with {devices} ranks and {options}")
        return process

    # The ranks call these.

    def step(self, epoch, index):
        """The first rank to come to a step decides it for all."""
        if (epoch, index) not in self._steps:
            think = self.random.uniform(0.2, 0.6) * self.peer_timeout if self._idlers else 0.0
            wish = self._wishes.pop() if self._wishes else {}
            kind = wish.pop("kind", None) or self.usual_step or self.draw(STEPS)
            choice, serial = self.random.getrandbits(32), len(self._steps) + 1
            self._steps[epoch, index] = Step(serial, kind, choice, think, **wish)
            self.history.counts[f"step: {kind}"] += 1
            self.changed()
        return self._steps[epoch, index]

    def succeeded(self, step):
        """A call of the whole job has ended well on some rank, so all of them had made it."""
        if step.serial > self._succeeded:
            self._succeeded = step.serial
            self.changed()

    def reforming(self):
        self._reforms += 1
        self.changed()

    # The incidents call these.

    def ranks(self, processes):
        return {Who(p.pid, device) for p in processes for device in range(self.nodes[p])}

    def excuse(self, named, lost=(), **more):
        self.history.excuses.append(Excuse(self.scheduler.now, set(named), set(lost), **more))

    @property
    def epoch(self):
        return max(self.history.rosters)

    @property
    def roster(self):
        """The latest epoch's processes, by world rank."""
        return self.history.roster(self.epoch)

    @property
    def is_running(self):
        ranks = self.ranks(p for p in self.nodes if not p.dead and not p.paused)
        return not ranks <= self.history.ends.keys()

    async def idle(self, seconds):
        """Let time pass, in which the ranks make only a few calls."""
        self._idlers += 1
        await asyncio.sleep(seconds)
        self._idlers -= 1

    async def next_step(self, **wish):
        """Return once some rank has come to a new step, which is as wished."""
        count = len(self._steps)
        self._wishes = [wish] if wish else self._wishes
        await self.until(lambda: len(self._steps) > count or not self.is_running)

    async def next_reform(self):
        """Return once some rank has called `reform()`, or the job has gone on without."""
        count, begun = self._reforms, len(self._steps)
        await self.until(
            lambda: self._reforms > count or self._succeeded > begun or not self.is_running
        )

    async def recovery(self):
        """Return once the whole job has made a new call. From then on, nothing is excused."""
        begun = len(self._steps)
        await self.until(lambda: self._succeeded > begun or not self.is_running)
        if not self.is_running:
            return
        for excuse in self.history.excuses:
            excuse.last_epoch = min(excuse.last_epoch, self.epoch)
        members = (node for node in self.nodes if node.pid in self.roster and not node.dead)
        self.healthy = [n for n in members if not self.ranks([n]) <= self.history.ends.keys()]
