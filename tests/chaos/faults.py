"""The kinds of fault. Each strikes a working job, and returns once that works again."""

import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from tests.chaos.node import CALL_ALONE, CALL_TOGETHER, HURRY

# An outage up to this share of `peer_timeout` must break nothing.
_HARMLESS_SHARE = 0.8
# Suspended processes are resumed within this many seconds of one another.
_RESUME_SECONDS = 0.5
_SIGNALS_IN_A_BURST = 6


class Kind(NamedTuple):
    name: str
    strike: Callable
    weight: int
    needs: Callable


KINDS = {}


def kind(name, weight, needs=lambda layout, abilities: True):
    """The faults that only wait for a time-out are the rarer ones."""

    def register(strike):
        KINDS[name] = Kind(name, strike, weight, needs)
        return strike

    return register


def _has_hosts(layout, abilities):
    return "hosts" in abilities


def _has_third_host(layout, abilities):
    """It takes a third host to tell which of two was cut off."""
    return "hosts" in abilities and layout.hosts >= 3


def _remove(job, count=1):
    """Choose the nodes that a fault will cost the job."""
    victims = job.random.sample([node for node in job.nodes if not node.is_veteran], count)
    job.nodes = [node for node in job.nodes if node not in victims]
    job.note(f"victims: {victims}")
    return victims


# Processes end.


@kind("kill", 6)
def kill(job, outcome):
    (victim,) = _remove(job)
    victim.signal(signal.SIGKILL)
    outcome.broken([victim])
    job.await_end(victim)


@kind("two kills", 2)
def two_kills(job, outcome):
    """The second often falls within the reform."""
    victims = _remove(job, 2)
    victims[0].signal(signal.SIGKILL)
    job.pass_time(job.random.uniform(0, 0.08))
    victims[1].signal(signal.SIGKILL)
    outcome.broken(victims)
    for victim in victims:
        job.await_end(victim)


@kind("Ctrl-C", 2)
def interrupt(job, outcome):
    """If it strikes while a rank makes a call, the first error names that rank alone."""
    (victim,) = _remove(job)
    victim.signal(signal.SIGINT)
    outcome.broken([victim], whole=False)
    job.require(job.await_end(victim) == 128 + signal.SIGINT, "Ctrl-C did not end it")


@kind("preemption", 2)
def preempt(job, outcome):
    """The handler of SIGTERM uses the store, closes the clients, and waits for all that."""
    (victim,) = _remove(job)
    victim.signal(signal.SIGTERM)
    outcome.broken([victim], whole=False)
    job.require(job.await_end(victim) == 0, "it did not exit cleanly")
    job.require(not job.seen("handler failed"), "a call failed in its handler")


# Processes stand still.


@kind("stop", 1)
def stop(job, outcome):
    (victim,) = _remove(job)
    victim.signal(signal.SIGSTOP)
    outcome.broken([victim])
    victim.signal(signal.SIGCONT)
    outcome.evicted([victim])


@kind("pause", 2)
def pause(job, outcome):
    victim = job.random.choice([*job.nodes, job.orchestrator])
    job.note(f"paused: {victim}")
    victim.signal(signal.SIGSTOP)
    job.pass_time(job.random.uniform(0, 0.5) * job.peer_timeout)
    victim.signal(signal.SIGCONT)
    outcome.unharmed()


@kind("suspension", 1)
def suspend(job, outcome):
    """All nodes are stopped, with or without the orchestrator, and resumed apart."""
    processes = job.nodes + [job.orchestrator] * job.random.randrange(2)
    for process in job.random.sample(processes, len(processes)):
        process.signal(signal.SIGSTOP)
    job.pass_time(2 * job.peer_timeout)
    for number, process in enumerate(job.random.sample(processes, len(processes))):
        job.pass_time(bool(number) * _RESUME_SECONDS / (len(processes) - 1))
        job.note(f"resumed: {process}")
        process.signal(signal.SIGCONT)
    outcome.unharmed()


# The program is interrupted.


@kind("signals", 4)
def signals(job, outcome):
    """Handlers wait for the store and for messages, or on all nodes for a collective."""
    for _ in range(_SIGNALS_IN_A_BURST):
        job.signal(job.nodes, job.random.choice([CALL_ALONE, CALL_TOGETHER]))
        job.pass_time(job.random.uniform(0, 0.005))
    outcome.unharmed()


@kind("kill amid signals", 2)
def kill_amid_signals(job, outcome):
    """The handlers' calls meet the fault and the reform. They may fail, and must end."""
    (victim,) = _remove(job)
    victim.signal(signal.SIGKILL)
    for _ in range(_SIGNALS_IN_A_BURST):
        job.signal(job.nodes, CALL_ALONE)
        job.pass_time(job.random.uniform(0, 0.01))
    outcome.broken([victim], but=["handler failed"])
    job.await_end(victim)


@kind("cancellations", 4)
def cancellations(job, outcome):
    """Every rank gives up each of its waits for a few steps, as `waiting.py` describes."""

    def cancelled():
        return sum(event.get("cancelled", 0) for event in job.seen("working"))

    while not cancelled():
        job.signal(job.nodes, HURRY)
        outcome.unharmed()
    job.figures["cancelled await", "count"] += [1] * cancelled()


# The network fails.


def _cut(job, sites):
    """Cut one of these hosts off. Return it, and its nodes."""
    site = job.random.choice(sites)
    job.note(f"cut off: {site.name}")
    site.move("island")
    return site, [node for node in job.nodes if node.site is site]


def _mortal_sites(job):
    spared = {node.site for node in job.nodes if node.is_veteran}
    return list(dict.fromkeys(node.site for node in job.nodes if node.site not in spared))


def _restore(job, site):
    site.move("main")
    job.note("restored")


def _await_calm(job):
    """A connection stays silent until TCP's back-off ends, which would add to the next fault."""

    def is_calm():
        if any(site.is_backing_off() for site in [*job.sites, job.orchestrator.site]):
            return job.pass_time(0.2)
        return True

    job.until("TCP backs off for ever", is_calm)


@kind("short outage", 2, _has_hosts)
def short_outage(job, outcome):
    """Any host is cut off, the orchestrator's too. Moving its cable is counted in."""
    seconds = job.random.uniform(0.2, _HARMLESS_SHARE) * job.peer_timeout
    site, _ = _cut(job, [*job.sites, job.orchestrator.site])
    moving = time.monotonic() - outcome.began
    job.pass_time(seconds - 3 * moving)
    _restore(job, site)
    job.note(f"it lasted at most {time.monotonic() - outcome.began:.2f} s")
    outcome.unharmed()
    _await_calm(job)
    outcome.forbid(job.nodes)


@kind("middling outage", 1, _has_third_host)
def middling_outage(job, outcome):
    """It ends at about the verdict. If the group breaks, the host is named, and it may stay."""
    site, nodes = _cut(job, _mortal_sites(job))
    job.pass_time(job.random.uniform(_HARMLESS_SHARE, 1.4) * job.peer_timeout)
    _restore(job, site)
    job.await_work(time.monotonic(), may_go=nodes)
    _await_calm(job)
    job.await_work(time.monotonic(), may_go=nodes)
    if outcome.has_broken():
        outcome.broken(nodes, may_go=nodes)
        _check_names(job, outcome, site, nodes)
        outcome.evicted([node for node in nodes if node not in job.nodes])
    else:
        outcome.forbid(job.nodes, but=["store failed"])
        outcome.forbid([node for node in job.nodes if node not in nodes])


@kind("long outage", 1, _has_third_host)
def long_outage(job, outcome):
    """It lasts until the others have gone on, and the host's own ranks have seen their errors."""
    site, nodes = _cut(job, _mortal_sites(job))
    job.nodes = [node for node in job.nodes if node not in nodes]
    outcome.broken(nodes)
    _check_names(job, outcome, site, nodes)
    _restore(job, site)
    outcome.evicted(nodes)


def _check_names(job, outcome, site, nodes):
    """On both sides of the cut, every error names the host."""
    errors = outcome.errors(list(outcome.ranks))
    outcome.blamed(errors, nodes)
    for event in errors:
        job.require(f"on {site.name}" in event["text"], f"an error does not name {site.name}")


@kind("reset between nodes", 4, lambda layout, can: "resets" in can and layout.transport != "shm")
def reset_between_nodes(job, outcome):
    """Calls may fail, and their errors may name either end. Nobody is evicted."""
    nodes = {node.pid: node for node in job.nodes}
    ends = {(c.local, c.remote): c for site in job.sites for c in site.connections()}
    pairs = [(c, ends[c.remote, c.local]) for c in ends.values() if (c.remote, c.local) in ends]
    near, far = job.random.choice(pairs)
    culprits = [nodes[near.pid], nodes[far.pid]]
    job.note(f"reset: {culprits}")
    outcome.began = time.monotonic()
    job.require(culprits[0].site.reset(near), "the connection had ended by itself")
    outcome.broken(culprits)


@kind("reset to the orchestrator", 4, lambda layout, can: "resets" in can)
def reset_to_orchestrator(job, outcome):
    """One connection or several are reset, at either end. Not even a store call notices."""
    sites = job.random.choice([job.sites, [job.orchestrator.site]])
    ends = [(s, c) for s in sites for c in s.connections() if job.address in (c.local, c.remote)]
    for site, connection in job.random.sample(ends, job.random.choice([1, 1, len(ends)])):
        job.note(f"reset: {connection}")
        job.require(site.reset(connection), "the connection had ended by itself")
    outcome.unharmed()


@kind("restart", 2, lambda layout, abilities: layout.restarts)
def restart(job, outcome):
    """`collective serve` is ended and started again. Only the store's old keys are lost.

    If it stays away for long, the calls that wait for it fail too.
    """
    number = job.random.choice([signal.SIGKILL, signal.SIGTERM])
    job.note(f"{number.name}: {job.orchestrator}")
    job.orchestrator.signal(number)
    job.await_end(job.orchestrator)
    job.pass_time(job.random.choice([0, 0, 0, 0.1, 0.3, 1.2]) * job.peer_timeout)
    job.serve()
    was_long = time.monotonic() - outcome.began > _HARMLESS_SHARE * job.peer_timeout
    outcome.unharmed(but=["store failed"])
    errors = job.seen("store failed")
    for text in (event["text"] for event in errors):
        job.require("keys are gone" in text or (was_long and "lost the orchestrator" in text), text)
    told = {event["rank"] for event in errors}
    job.require(told == outcome.ranks_of(job.nodes), "a rank has not noticed that keys are gone")
