"""What is done to a job with guests, and what each incident excuses.

An incident is a coroutine that returns once it is over. It raises `Unsuited`, before it has done
anything, if the job has no victim for it. Most are something that befalls a guest in some role.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NamedTuple

from tests.simulation.guests.history import May
from tests.simulation.guests.program import GETTER, PUBLISHER, PUTTER, SUBSCRIBER, Guest, Trainer
from tests.simulation.incidents import Unsuited
from tests.simulation.system import hostname

INCIDENTS = {}
_OVERLAPS, _ENDINGS = 0.35, 0.5
# A process finds an orchestrator that is back within this time.
_REDIAL_SECONDS = 0.6


class _Incident(NamedTuple):
    """One that `is_brief` is harmless because of its length, which another would add to.

    One that `needs_versions` strikes alone, and while a publisher goes on.
    """

    run: Callable
    weight: int
    is_brief: bool = False
    needs_versions: bool = False


def _incident(weight, **traits):
    def register(incident):
        INCIDENTS[incident.__name__.replace("_", " ")] = _Incident(incident, weight, **traits)
        return incident

    return register


async def inflict(job, name, is_last):
    """Strike in a rush, perhaps twice at once, and wait for the subscribers to catch up.

    The last strike may also end the publishing or the putting, so that nothing later makes up
    for what has gone astray.
    """
    job.rush()
    await asyncio.sleep(job.beat * job.random.uniform(1, 4))
    weights = {name: incident.weight for name, incident in INCIDENTS.items()}
    names = [name or job.draw(weights)]
    if name is None and job.random.random() < _OVERLAPS:
        names.append(job.draw(weights))
    if any(INCIDENTS[each].needs_versions for each in names):
        del names[1:]
        is_last = False
    for activity in ("is_publishing", "is_putting") if is_last else ():
        if job.random.random() < _ENDINGS:
            job.scheduler.after(job.beat * job.random.uniform(0, 2), setattr, job, activity, False)
    delays = 0, job.random.choice([job.jitter(), job.beat, _share(job, 0, 1.2)])
    await asyncio.gather(*(_strike(job, *each) for each in zip(names, delays, strict=False)))
    if not job.is_doomed:
        job.fill_vacancies()
        job.rush()
        await job.expect_newest()


async def _strike(job, name, delay):
    incident = INCIDENTS[name]
    await asyncio.sleep(delay)
    async with job.brief_incident if incident.is_brief else contextlib.nullcontext():
        if job.is_doomed:
            return
        job.note(f"incident: {name}")
        job.rush()
        try:
            await incident.run(job)
        except Unsuited:
            return job.note("it has no victim")
        job.history.counts[f"incident: {name}"] += 1


def _choose(job, candidates):
    if not (candidates := list(candidates)):
        raise Unsuited
    return job.random.choice(candidates)


def _share(job, least, most):
    return job.random.uniform(least, most) * job.peer_timeout


# These befall a guest.


async def _pause(job, guest):
    job.pause(guest.process)
    await asyncio.sleep(_share(job, 0.05, 0.6))
    job.resume(guest.process)


async def _long_pause(job, guest):
    """It wakes at about the time when it is given up, or well after."""
    with job.excusing(May.BE_LOST, May.WAIT, May.REUSE_NUMBERS, pids=[guest.pid]):
        job.pause(guest.process)
        await asyncio.sleep(_share(job, 0.9, 2.5))
        job.resume(guest.process)
        job.rush()
        await asyncio.sleep(_REDIAL_SECONDS)


async def _stop(job, guest):
    job.excuse(May.BE_LOST, pids=[guest.pid])
    job.pause(guest.process)


async def _kill(job, guest):
    job.excuse(May.BE_LOST, pids=[guest.pid])
    job.kill(guest.process)


async def _close(job, guest):
    guest.leave(job.random.choice([None, None, 0]))
    await job.until(lambda: guest.process.dead or guest.process.paused)


async def _relay(job):
    """Return a guest that is in the middle of a version which it passes on as it arrives."""
    job.relay = None
    for _ in range(5):
        job.rush()
        # A version that goes whole takes long enough to be struck on its way.
        job.model.must_reshape = True
        if await job.within(4 * job.beat, lambda: job.relay in job.running(kind=Guest)):
            return job.relay
    raise Unsuited


def _befall(role, fate, weight):
    async def run(job):
        if role == "relay":
            return await fate(job, await _relay(job))
        return await fate(job, _choose(job, (g for g in job.running(role, Guest) if g.is_in)))

    name = role + fate.__name__.replace("_", " ")
    INCIDENTS[name] = _Incident(run, weight, is_brief=fate is _pause)


for _role, _fates in {
    SUBSCRIBER: {_pause: 1, _long_pause: 2, _stop: 1, _kill: 2},
    "relay": {_pause: 2, _long_pause: 3, _stop: 3, _kill: 3, _close: 2},
    PUBLISHER: {_long_pause: 2, _stop: 1, _close: 2},
    GETTER: {_pause: 2, _long_pause: 4, _stop: 3, _kill: 4, _close: 4},
    PUTTER: {_long_pause: 2, _kill: 2, _close: 3},
}.items():
    for _fate, _weight in _fates.items():
        _befall(_role, _fate, _weight)


# The job changes.


@_incident(3)
async def late_subscriber(job):
    for _ in range(job.random.randint(1, 3)):
        job.start_guest([SUBSCRIBER, PUTTER])


@_incident(2)
async def late_getter(job):
    job.start_guest([GETTER])


@_incident(4)
async def getter_turns_away(job):
    """It stays in the job, and asks for nothing more once one of its gets has been given up."""
    getter = _choose(job, (each for each in job.running(GETTER) if each.is_in))
    getter.roles = [role for role in getter.roles if role != GETTER]


@_incident(2)
async def new_shapes(job):
    job.model.must_reshape = True


@_incident(4)
async def reform(job):
    _choose(job, job.running(kind=Trainer))
    job.wants_reform = True
    await job.within(job.patience, lambda: not job.wants_reform)


def _kill_trainers(job, victims):
    trainers = [each.pid for each in job.members if isinstance(each, Trainer)]
    job.excuse(May.BREAK_GROUP, pids=trainers)
    job.excuse(May.BE_LOST, pids=[victim.pid for victim in victims])
    for victim in victims:
        job.kill(victim.process)


@_incident(5, is_brief=True)
async def publisher_restart(job):
    """A guest that publishes is killed and started anew, or else all of the trainers are."""
    if guests := job.running(PUBLISHER):
        await _kill(job, victim := job.random.choice(guests))
        await asyncio.sleep(job.random.choice([0, _share(job, 0, 1)]))
        return job.start_guest(victim.roles)
    trainers = job.running(kind=Trainer)
    if job.is_embedded or not job.size or [each.is_in for each in trainers] != [True] * job.size:
        raise Unsuited
    _kill_trainers(job, trainers)
    await asyncio.sleep(job.random.choice([job.beat, _share(job, 0, 1)]))
    job.start_trainers([each.roles for each in trainers])
    await job.within(job.patience, lambda: all(each.is_in for each in job.running()))


@_incident(3)
async def trainer_kill(job):
    """The others reform, and a sharded value then has fewer parts."""
    trainers = [each for each in job.running(kind=Trainer) if each.is_in]
    victims = (each for each in trainers if each.process is not job.server and len(trainers) > 1)
    _kill_trainers(job, [_choose(job, victims)])


@_incident(1)
async def orchestrator_ends(job):
    """The node that hosts it is killed. All that is left to do is to fail and to close."""
    victim = _choose(job, (each for each in job.running() if each.process is job.server))
    job.is_doomed = True
    job.excuse(*May)
    job.kill(victim.process)
    await asyncio.sleep(_share(job, 0, 2))


async def _restart(job, seconds, *what):
    if job.is_embedded:
        raise Unsuited
    with job.excusing(May.WAIT, May.REUSE_NUMBERS, *what):
        job.kill(job.server)
        await asyncio.sleep(seconds)
        job.start_server()
        job.rush()
        await asyncio.sleep(_REDIAL_SECONDS)


@_incident(7, is_brief=True)
async def restart(job):
    await _restart(job, job.random.choice([0, _share(job, 0, 0.4)]))


@_incident(3, is_brief=True)
async def unanswered_publication(job):
    """The orchestrator takes a publication, and restarts before its answer has got through."""
    if job.is_embedded:
        raise Unsuited
    publisher = _choose(job, (each for each in job.publishers() if each.is_in))
    job.publisher = None
    if not await job.within(4 * job.beat, lambda: job.publisher is publisher):
        raise Unsuited
    with job.excusing(May.WAIT):
        with _cut(job, publisher.process.host, [job.server_host]):
            await asyncio.sleep(min(job.beat, 0.1) * job.random.random())
            job.kill(job.server)
        await _restart(job, 0)
        await asyncio.sleep(job.peer_timeout / 2)


@_incident(2, is_brief=True)
async def long_restart(job):
    await _restart(job, _share(job, 0.8, 2), May.LOSE_ORCHESTRATOR, May.BREAK_GROUP)


# The network fails.


def _connections(job):
    processes = dict.fromkeys([*(each.process for each in job.running()), job.server])
    found = (sock for process in processes for sock in process.files.values())
    return [sock for sock in found if sock.is_established and sock.peer.process in processes]


def _is_to_server(job, sock):
    return job.server_address in (sock.getsockname(), sock.getpeername())


async def _reset(job, sockets):
    """Only a connection between two trainers can be one that carries collectives."""
    trainers = {each.pid for each in job.members if isinstance(each, Trainer)}
    with contextlib.ExitStack() as excuses:
        for sock in sockets:
            ends = {sock.process.pid, sock.peer.process.pid}
            if _is_to_server(job, sock):
                excuses.enter_context(job.excusing(May.WAIT, pids=ends))
            elif ends <= trainers:
                job.excuse(May.BREAK_GROUP, pids=trainers)
            excuses.enter_context(job.excusing(May.MISS_GOODBYE, pids=ends))
            job.note(f"the connection from {sock.process} to {sock.peer.process} is reset")
            sock.reset(both_ends=job.random.random() < 0.7)
        await asyncio.sleep(_REDIAL_SECONDS + job.peer_timeout / 4)


@_incident(8)
async def reset(job):
    sockets = [sock for sock in _connections(job) if not _is_to_server(job, sock)]
    await _reset(job, dict.fromkeys(_choose(job, sockets) for _ in range(3)))


@_incident(3)
async def relay_reset(job):
    process = (await _relay(job)).process
    sockets = (sock for sock in _connections(job) if sock.process is process)
    await _reset(job, [sock for sock in sockets if not _is_to_server(job, sock)])


@_incident(4)
async def orchestrator_reset(job):
    await _reset(job, [_choose(job, (s for s in _connections(job) if _is_to_server(job, s)))])


@_incident(3)
async def firewall_flush(job):
    """All connections between one host and the others are reset, the orchestrator's too."""
    ends = [sock for sock in _connections(job) if sock.process.host != sock.peer.process.host]
    host = _choose(job, ends).process.host
    await _reset(job, [sock for sock in ends if sock.process.host == host])


def _hosts(job):
    return sorted({*job.trainer_hosts, *job.guest_hosts, job.server_host})


@contextlib.contextmanager
def _cut(job, host, others):
    job.note(f"{hostname(host)} is cut off from {', '.join(map(hostname, others))}")
    job.network.cut([host], others)
    yield
    job.network.mend([host], others)
    job.note("the links are back")
    job.rush()


@_incident(5, is_brief=True)
async def short_outage(job):
    """Any host may be cut off, the orchestrator's too."""
    seconds, hosts = _share(job, 0.05, 0.6), _hosts(job)
    with job.excusing(May.WAIT, May.MISS_GOODBYE):
        with _cut(job, job.random.choice(hosts), hosts):
            await asyncio.sleep(seconds)
        # Its connections are back only after their back-off.
        await asyncio.sleep(seconds + 0.5)


@contextlib.contextmanager
def _excusing_hosts(job, hosts, *what):
    """The excuse is for whoever is on those hosts by its end."""
    with job.excusing(May.BE_LOST, May.LOSE_GETTERS, *what):
        excuse = job.history.excuses[-1]
        yield
    excuse.pids = {each.pid for each in job.members if each.process.host in hosts}


@_incident(4)
async def long_outage(job):
    """A host that has only guests is cut off for so long that they may count as lost."""
    host, seconds = job.random.choice(job.guest_hosts), _share(job, 0.8, 2.5)
    with _excusing_hosts(job, [host], May.WAIT, May.LOSE_ORCHESTRATOR, May.REUSE_NUMBERS):
        with _cut(job, host, _hosts(job)):
            await asyncio.sleep(seconds)
        await asyncio.sleep(seconds + 0.5)


@_incident(4, needs_versions=True)
async def partition(job):
    """Two hosts of subscribers cannot reach each other, and must get new versions all the same."""
    hosts = {each.process.host for each in job.running(SUBSCRIBER)} & set(job.guest_hosts)
    hosts = sorted(hosts - {each.process.host for each in job.publishers()})
    if len(hosts) < 2:
        raise Unsuited
    one, other = job.random.sample(hosts, 2)
    with _excusing_hosts(job, [one, other]):
        with _cut(job, one, [other]):
            await asyncio.sleep(_share(job, 0.3, 1.5))
            await job.expect_newest()
        await asyncio.sleep(job.peer_timeout)
