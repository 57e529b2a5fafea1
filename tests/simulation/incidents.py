"""What is done to a job, and what each incident excuses. Most of them excuse nothing or little.

An incident is a coroutine that returns once it is over. It raises `Unsuited`, before it has done
anything, if the job has no victim for it.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NamedTuple

from tests.simulation.system import hostname

INCIDENTS = {}
# These may strike while the job is still reforming after another.
_FOLLOWERS = {
    "kill": 4, "stop": 1, "short pause": 1, "shared pause": 1, "short outage": 2, "reset": 2,
    "orchestrator reset": 1, "restart": 1,
}  # fmt: skip
# These may strike while it is starting.
_AT_START = "short pause", "shared pause", "short outage", "orchestrator reset", "restart"
# A node finds an orchestrator that is back within this time.
_REDIAL_SECONDS = 0.5


class Unsuited(Exception):
    pass


class _Incident(NamedTuple):
    """One that `is_brief` is harmless because of its length, which another would add to."""

    run: Callable
    weight: int
    is_brief: bool


def _incident(weight, *, is_brief=False):
    def register(incident):
        name = incident.__name__.strip("_").replace("_", " ")
        INCIDENTS[name] = _Incident(incident, weight, is_brief)
        return incident

    return register


async def inflict(job, name=None):
    """Strike in the middle of some step, perhaps again in the reform, and wait for the recovery."""
    for _ in range(job.random.randint(1, 2)):
        await job.next_step()
    await asyncio.sleep(2 * job.jitter())
    weights = {name: incident.weight for name, incident in INCIDENTS.items()}
    strikes = [_strike(job, name or job.draw(weights))]
    if name is None and job.random.random() < 0.25:
        strikes.append(_follow(job))
    await asyncio.gather(*strikes)
    await job.recovery()


async def disturb_start(job):
    await asyncio.sleep(40 * job.network.latency * job.random.random())
    await _strike(job, job.random.choice(_AT_START), "at the start")
    await job.recovery()


async def _follow(job):
    await job.next_reform()
    await asyncio.sleep(4 * job.jitter())
    await _strike(job, job.draw(_FOLLOWERS), "in a reform")


async def _strike(job, name, when=None):
    incident = INCIDENTS[name]
    async with job.brief_incident if incident.is_brief else contextlib.nullcontext():
        if not job.is_running:
            return
        job.note(f"incident: {name}")
        try:
            await incident.run(job)
        except Unsuited:
            return job.note("it has no victim")
        job.history.counts[f"incident: {name}"] += 1
        job.history.counts[f"incident: {when}"] += when is not None


def _choose(job, candidates):
    if not (candidates := list(candidates)):
        raise Unsuited
    return job.random.choice(candidates)


def _give_up(job, victims, **more):
    """The job may name and lose these nodes. With the orchestrator's, it may end altogether."""
    job.healthy = [node for node in job.healthy if node not in victims]
    ranks = job.ranks(victims)
    job.excuse(ranks, job.ranks(job.nodes) if job.server in victims else ranks, **more)


def _node(job):
    """Return a node that the job can do without. One in ten may hold the orchestrator."""
    spared = None if job.random.random() < 0.1 else job.server
    return _choose(job, (n for n in job.healthy if n is not spared and len(job.healthy) > 1))


def _host(job):
    """Return a host that the job can do without, its nodes, and all other hosts."""
    hosts = sorted({node.host for node in job.healthy})
    host = _choose(job, (each for each in hosts if each != job.server_host and len(hosts) > 1))
    nodes = [node for node in job.nodes if node.host == host and not node.dead]
    return host, nodes, [each for each in (*job.hosts, job.server_host) if each != host]


def _share(job, least, most):
    return job.random.uniform(least, most) * job.peer_timeout


# Processes die and stall.


@_incident(10)
async def kill(job):
    victim = _node(job)
    _give_up(job, [victim])
    job.kill(victim)


@_incident(3)
async def stop(job):
    victim = _node(job)
    _give_up(job, [victim])
    job.pause(victim)


@_incident(3)
async def long_pause(job):
    """The node wakes at about the time when it is given up, or well after."""
    victim = _node(job)
    _give_up(job, [victim])
    job.pause(victim)
    await job.idle(_share(job, 0.9, 1.3) + job.random.uniform(0, 2.5))
    # If it woke in the middle of the whole job's pause, that would not be a shared one.
    async with job.suspension:
        job.resume(victim)


@_incident(3, is_brief=True)
async def short_pause(job):
    victim = _choose(job, (p for p in (*job.healthy, job.server) if not p.paused and not p.dead))
    job.pause(victim)
    await job.idle(_share(job, 0.05, 0.6))
    job.resume(victim)


@_incident(4, is_brief=True)
async def shared_pause(job):
    """A scheduler suspends the job, with or without its orchestrator, and resumes it bit by bit."""
    async with job.suspension:
        await _suspend(job)
    await job.idle(0.5)


async def _suspend(job):
    victims = [node for node in job.nodes if not node.dead and not node.paused]
    victims += [job.server] * (not job.is_embedded and job.random.random() < 0.5)
    for victim in victims:
        job.pause(victim)
        await asyncio.sleep(job.jitter())
    await job.idle(_share(job, 1.1, 3))
    job.random.shuffle(victims)
    for victim in victims:
        job.resume(victim)
        await job.idle(_share(job, 0, 0.6) / len(victims))


# The network fails.


async def _outage(job, side, others, seconds):
    job.note(f"{', '.join(map(hostname, side))} cut off for {seconds:.3f} s")
    job.network.cut(side, others)
    await job.idle(seconds)
    job.network.mend(side, others)
    job.note("the links are back")


@_incident(5, is_brief=True)
async def short_outage(job):
    """Any host may be cut off, the orchestrator's too. Most outages are close to the limit."""
    hosts = sorted({*job.hosts, job.server_host})
    seconds = 0.8 * job.peer_timeout * (1 - job.random.random() ** 2)
    await _outage(job, [job.random.choice(hosts)], hosts, seconds)
    # Its connections are back only after their back-off.
    await job.idle(seconds + 0.5)


def _cut_off(job, nodes):
    """Without a third host, be it the orchestrator's, nobody can tell which has been cut off.

    If the host is then back in time for the reform, the side with more nodes goes on.
    """
    is_clear = len({job.server_host, *(node.host for node in job.healthy)}) > 2
    _give_up(job, nodes)
    if not is_clear:
        others = job.ranks(job.healthy)
        job.excuse(others, others if len(nodes) >= len(job.healthy) else ())


@_incident(4)
async def long_outage(job):
    host, nodes, others = _host(job)
    _cut_off(job, nodes)
    seconds = _share(job, 0.8, 1.3) + job.random.uniform(0, 2.5)
    await _outage(job, [host], others, seconds)
    await job.idle(min(seconds, job.peer_timeout))


@_incident(2)
async def power_failure(job):
    host, nodes, others = _host(job)
    _give_up(job, nodes)
    job.note(f"{hostname(host)} is gone")
    job.network.cut([host], others)
    job.hosts.remove(host)
    for node in nodes:
        job.kill(node)


@_incident(2)
async def partition(job):
    """The hosts fall into two sides for good, and both still reach the orchestrator."""
    hosts = sorted({node.host for node in job.healthy})
    if len(hosts) < 2 or job.server_host in job.hosts:
        raise Unsuited
    side = job.random.sample(hosts, job.random.randint(1, len(hosts) // 2))
    job.excuse(everybody := job.ranks(job.nodes), everybody)
    job.note(f"{', '.join(map(hostname, side))} parted from the rest")
    job.network.cut(side, [host for host in job.hosts if host not in side])
    job.healthy, job.is_parted = [], True


def _reset(job, sock):
    job.note(f"the connection from {sock.process} to {sock.peer.process} is reset")
    sock.reset(both_ends=job.random.random() < 0.7)


def _connections(job, processes):
    found = (sock for process in dict.fromkeys(processes) for sock in process.files.values())
    return [sock for sock in found if sock.is_established and sock.peer.process in processes]


def _is_to_server(job, sock):
    return job.server_address in (sock.getsockname(), sock.getpeername())


@_incident(6)
async def reset(job):
    """Calls may fail and name either end, but both stay in the job."""
    sock = _choose(job, (s for s in _connections(job, job.healthy) if not _is_to_server(job, s)))
    job.excuse(job.ranks([sock.process, sock.peer.process]))
    _reset(job, sock)
    await job.idle(0.6 + job.peer_timeout / 4)


@_incident(2)
async def firewall_flush(job):
    """All connections between one host and the others are reset, the orchestrator's too."""
    host = job.random.choice(job.hosts)
    ends = _connections(job, [*job.healthy, job.server])
    sockets = [sock for sock in ends if sock.process.host == host != sock.peer.process.host]
    if not sockets:
        raise Unsuited
    for sock in sockets:
        if not _is_to_server(job, sock):
            job.excuse(job.ranks([sock.process, sock.peer.process]))
        _reset(job, sock)
    await job.idle(0.6 + job.peer_timeout / 4)


@_incident(3)
async def orchestrator_reset(job):
    sockets = _connections(job, [*job.healthy, job.server])
    _reset(job, _choose(job, (sock for sock in sockets if _is_to_server(job, sock))))
    await _reform_soon(job)


@_incident(4, is_brief=True)
async def restart(job):
    if job.is_embedded or job.server.dead or job.server.paused:
        raise Unsuited
    job.excuse((), empties_store=True)
    job.kill(job.server)
    reforming = asyncio.ensure_future(_reform_soon(job))
    await job.idle(_share(job, 0, 0.5))
    job.start_server()
    await asyncio.gather(reforming, job.idle(_REDIAL_SECONDS))


async def _reform_soon(job):
    """Only a reform shows whether the nodes still have their orchestrator."""
    await job.idle(job.random.choice([0, _share(job, 0, 1)]))
    await reform(job)


# The programs leave, or change the job.


@_incident(3)
async def close(job):
    """A node closes, or just one of its ranks."""
    victim = _node(job)
    ranks = sorted(job.ranks([victim]) - job.history.ends.keys())
    ranks = set(job.random.choice([ranks, ranks[-1:]]))
    job.healthy.remove(victim)
    job.excuse(ranks, job.ranks(job.nodes) if victim is job.server else ranks)
    await job.next_step(kind="close", victims=ranks)


@_incident(3)
async def raise_(job):
    victim = _node(job)
    _give_up(job, [victim])
    await job.next_step(kind="raise", victims=job.ranks([victim]))


@_incident(3)
async def absence(job):
    """One rank does not make a call in time. The other ranks of its node stay in the job."""
    victim = _node(job)
    rank = max(job.ranks([victim]) - job.history.ends.keys())
    job.healthy.remove(victim)
    job.excuse({rank}, job.ranks(job.nodes) if victim is job.server else {rank}, times_out=True)
    await job.next_step(kind="be absent", victims={rank}, timeout=0.3)


@_incident(3)
async def reform(job):
    await job.next_step(kind="next epoch")


def _start_joiner(job):
    if job.is_parted:
        raise Unsuited
    job.usual_step = "joiners"
    return job.start_node(job.random.choice(job.hosts), join=True)


@_incident(2)
async def failed_join(job):
    """A joiner dies or stops at some point of its way in."""
    joiner = _start_joiner(job)
    await asyncio.sleep(60 * job.network.latency * job.random.random())
    _give_up(job, [joiner])
    if not joiner.dead:
        job.random.choice([job.kill, job.pause])(joiner)
    job.usual_step = None


@_incident(4)
async def join(job):
    joiner = _start_joiner(job)
    await job.idle(20 * job.network.latency)
    await job.until(lambda: joiner.pid in job.roster or joiner.dead or not job.is_running)
    job.usual_step = None
