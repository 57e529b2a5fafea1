"""One seed's job with guests: who has which roles, at what pace, and how it comes to rest."""

import asyncio
import contextlib
import itertools
import math
from collections import defaultdict

from collective import Config
from tests.simulation.guests import incidents
from tests.simulation.guests.history import Excuse, History
from tests.simulation.guests.program import (
    GETTER,
    PUBLISHER,
    PUTTER,
    SUBSCRIBER,
    Guest,
    Step,
    Trainer,
)
from tests.simulation.guests.seams import ForgetfulProcess, seams
from tests.simulation.guests.values import Model
from tests.simulation.system import hostname
from tests.simulation.tcp import Network
from tests.simulation.world import LATENCIES, LOSSES, World, address

# Each table has its choices' weights.
_TRAINERS = {0: 3, 1: 3, 2: 3, 3: 1}
_WORKERS = {2: 3, 3: 4, 4: 2, 6: 1}
_GETTERS = {1: 5, 2: 4, 3: 1}
_PEER_TIMEOUTS = {1.0: 10, 2.0: 10, 10.0: 1}
_WINDOWS = {600: 2, 2000: 1}
_BUFFERS = {2000: 1, math.inf: 2}
_INCIDENTS = {1: 6, 2: 3, 3: 1}
# Nothing listens here, so a process that advertises it can only call back.
_NAT = address(200)
# A rush lasts for so many beats.
_RUSH = 4


class GuestJob(World):
    """`members` are its trainers and guests, living or not. With `size` it has so many trainers.

    A transfer takes about a `beat`. The programs are that quick only in a *rush*, around an
    incident, since whole time-outs at that pace would take too long to simulate.
    """

    process_class = ForgetfulProcess

    def __init__(self, seed, *, tracing=False, only=None, size=None):
        super().__init__(seed, tracing, History())
        chance = self.random.random
        self.size = self.draw(_TRAINERS) if size is None else size
        self.peer_timeout, self.timeout = self.draw(_PEER_TIMEOUTS), 3600.0
        links = self.draw(LATENCIES), self.draw(LOSSES), chance() < 0.3
        self.network = Network(self.scheduler, *links, self.draw(_WINDOWS), self.draw(_BUFFERS))
        self.beat = 0.002 + 25 * self.network.latency
        # Whatever a calm job has to catch up on, it does so within this time.
        self.patience = 10 + 5 * self.peer_timeout
        self.trainer_hosts = [address(1 + self.random.randrange(3)) for _ in range(self.size)]
        self.guest_hosts = [address(11 + host) for host in range(self.random.randint(2, 4))]
        self._hidden_host = self.guest_hosts[0] if chance() < 0.2 else None
        self.is_embedded = bool(self.size) and chance() < 0.35
        self.server_host = self.trainer_hosts[0] if self.is_embedded else address(250)
        self.trainers_publish = bool(self.size) and chance() < 0.8
        self.is_sharded = self.trainers_publish and self.size > 1 and chance() < 0.5
        self.gives_versions, self.model = chance() < 0.3, Model(self)
        self.is_publishing = self.is_putting = True
        self.is_doomed = self.wants_reform = self._is_closing = False
        self.members, self._processes = [], []
        # These were the last to pass on a chunk, and to have the orchestrator take a publication.
        self.relay = self.publisher = None
        self.brief_incident = asyncio.Lock()
        self._only, self._steps, self._runs = only, {}, itertools.count()
        self._rush_ends, self._dozing = 0.0, []

    def run(self):
        """Run the job to its end."""
        self._simulate(20 * self.patience, seams(self), self._processes)
        return self

    async def _direct(self):
        self.note(
            f"{self.size} trainers, peer_timeout={self.peer_timeout:g}, latency "
            f"{self.network.latency:g} s, loss {self.network.loss:g}, sharded: {self.is_sharded}, "
            f"the orchestrator {'in node 0' if self.is_embedded else 'apart'}"
        )
        self._start()
        await self.until(lambda: all(member.is_in for member in self.members))
        names = self._only or [None] * self.draw(_INCIDENTS)
        for left, name in zip(reversed(range(len(names))), names, strict=True):
            if not self.is_doomed:
                await incidents.inflict(self, name, is_last=not left)
        if not self.is_doomed:
            await self._come_to_rest()
        self._is_closing = True
        self.rush()
        for guest in self.running(kind=Guest):
            guest.leave()
        await self.until(lambda: all(p.dead or p.paused for p in self._processes))
        self.is_over = True
        self.scheduler.stop()

    async def _come_to_rest(self):
        """Nothing more is published or put, and those that are gone come to count as lost."""
        self.is_publishing = self.is_putting = False
        await asyncio.sleep(1.5 * self.peer_timeout + 0.5)
        self.fill_vacancies()
        await self.within(self.patience, lambda: all(each.is_in for each in self.running()))
        await self.expect_newest(at_rest=True)
        putters = {putter.pid for putter in self.running(PUTTER)}
        await self.within(self.patience, lambda: putters <= self.history.flushed())
        self.history.drained = putters
        await self.expect_newest(at_rest=True)
        had = {each: each.version for each in self.running(SUBSCRIBER) if each.version >= 0}
        call = self.random.choice(self.running()).ask_holders()
        await self.within(self.patience, lambda: call.ended)
        self.history.holders.append((call.value, {each.name: had[each] for each in had}))

    # Processes start.

    def _start(self):
        chance, getters = self.random.random, self.draw(_GETTERS)
        if not self.is_embedded:
            self.start_server()
        trainers_get = min(self.size, getters) if chance() < 0.8 else 0
        roles = [[GETTER] * (rank < trainers_get) for rank in range(self.size)]
        self.start_trainers(
            [own + [SUBSCRIBER] * (chance() < 0.2) + [PUTTER] * (chance() < 0.1) for own in roles]
        )
        if self.is_embedded:
            self.server = self.members[0].process
        publishers = 0 if self.trainers_publish else 1 + (chance() < 0.2)
        for index in range(max(publishers, getters - trainers_get)):
            gets = index < getters - trainers_get
            self.start_guest([PUBLISHER] * (index < publishers) + [GETTER] * gets)
        for index in range(self.draw(_WORKERS)):
            self.start_guest([SUBSCRIBER] + [PUTTER] * (not index or chance() < 0.5))

    def start_trainers(self, roles):
        run = next(self._runs)
        for rank, (host, own) in enumerate(zip(self.trainer_hosts, roles, strict=True)):
            place = {"num_nodes": self.size, "node_rank": rank, "devices": 1}
            config = Config(**self._options(**place, serve=self.is_embedded and not rank))
            self._enlist(Trainer(self, own), host, config, run)

    def start_guest(self, roles):
        host = self.random.choice(self.guest_hosts * 3 + self.trainer_hosts[:1])
        name = f"guest-{len(self.members)}" if self.random.random() < 0.8 else None
        options = self._options(name=name, advertise=_NAT if host == self._hidden_host else None)
        self._enlist(Guest(self, roles), host, options)

    def _enlist(self, member, host, *arguments):
        member.process = self._spawn(host, lambda _: member.run(*arguments))
        self.members.append(member)
        self._processes.append(member.process)
        what = f"{type(member).__name__.lower()} {member.roles}"
        self.note(f"{member.process} starts on {hostname(host)} as a {what}")

    def fill_vacancies(self):
        if self.is_publishing and not self.publishers():
            self.start_guest([PUBLISHER])
        if not self.running(GETTER):
            self.start_guest([GETTER])

    # The programs call these.

    async def pace(self):
        if self.scheduler.now < self._rush_ends:
            return await asyncio.sleep(2 * self.beat * self.random.random())
        loop = asyncio.get_running_loop()
        self._dozing.append(woken := asyncio.Event())
        loop.call_later(self.random.uniform(0.3, 0.9) * self.peer_timeout, woken.set)
        await woken.wait()

    def step(self, key):
        """The first trainer to come to a step decides it for all."""
        if key not in self._steps:
            kind = "finish" if self._is_closing else "reform" if self.wants_reform else "all_reduce"
            mark = self.model.advance() if self.trainers_publish and self.is_publishing else None
            self._steps[key], self.wants_reform = Step(len(self._steps) + 1, kind, mark), False
        return self._steps[key]

    def relaying(self, process):
        self.relay = next(member for member in self.members if member.process is process)
        self.changed()

    def publishing(self, pid):
        self.publisher = next(member for member in self.members if member.pid == pid)
        self.changed()

    # The incidents call these.

    def running(self, role=None, kind=object):
        found = (each for each in self.members if each.is_running and isinstance(each, kind))
        return [each for each in found if role is None or role in each.roles]

    def publishers(self):
        return self.running(PUBLISHER) + self.running(kind=Trainer) * self.trainers_publish

    def rush(self):
        self._rush_ends = self.scheduler.now + _RUSH * self.beat
        while self._dozing:
            self._dozing.pop().set()

    def excuse(self, *what, pids=None):
        self.history.excuses.append(Excuse(what, pids and set(pids), self.scheduler.now))
        return self.history.excuses[-1]

    @contextlib.contextmanager
    def excusing(self, *what, pids=None):
        excuse = self.excuse(*what, pids=pids)
        yield
        excuse.until = self.scheduler.now

    async def within(self, seconds, condition):
        """Return whether the condition has come true in that time."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.until(condition)
        return condition()

    async def expect_newest(self, *, at_rest=False):
        """The subscribers must reach the version that is newest now, or `at_rest` by then."""
        limit = math.inf if at_rest else self._newest()

        def behind():
            newest = min(limit, self._newest())
            subscribers = [] if self.is_doomed else self.running(SUBSCRIBER)
            return {each.pid: each.version for each in subscribers if each.version < newest}

        if not await self.within(self.patience, lambda: not behind()):
            newest = min(limit, self._newest())
            self.history.lags.append(f"these pids never got version {newest}: {behind()}")

    def _newest(self):
        """Return the newest version that running processes have got, or have published in full."""
        members, parts = {each.pid: each for each in self.running()}, defaultdict(int)
        for call in self.history.of("publish"):
            if call.succeeded and call.pid in members:
                parts[call.value, call.about] += 1
        whole = [number for (number, about), count in parts.items() if count == about.parts]
        return max([-1, *whole, *(each.version for each in members.values())])
