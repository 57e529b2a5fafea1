"""The quick share of the simulation, its replay, and planted bugs that each check must find."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from collective.actors import losses
from collective.cluster.orchestrator.membership import Membership
from collective.cluster.rendezvous import Rendezvous
from collective.protocol import agreement
from collective.protocol.deadlines import Deadlines
from collective.protocol.departures import Departures
from collective.protocol.silence import Silence
from tests.simulation.__main__ import replay_command
from tests.simulation.checks import INVARIANTS, violations
from tests.simulation.incidents import INCIDENTS, power_failure
from tests.simulation.job import Job


def check(seed, only=None, size=None):
    job = Job(seed, only=only, size=size).run()
    assert not violations(job), f"to replay it: {replay_command(seed, only, size)}"
    return job


@pytest.mark.parametrize("incident", INCIDENTS)
def test_a_simulated_job_keeps_its_promises_through(incident):
    """A job may have no victim for an incident, so seeds are run until two have met it."""
    met = (s for s in range(30) if check(s, [incident]).history.counts[f"incident: {incident}"])
    assert next(met) < next(met)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(228, id="a dial gives up before any connection is late"),
        pytest.param(1149, id="it had asked for a reform before"),
        pytest.param(1814, id="a node's peers are all on the orchestrator's host"),
        pytest.param(2142, id="a node's peers are all on one host"),
    ],
)
def test_a_host_that_was_cut_off_is_named_and_gives_way(seed):
    check(seed, ["long outage"])


@pytest.mark.parametrize(("seed", "size"), [(6, 4), (13, 5), (22, 5)])
def test_a_node_that_loses_two_hosts_in_turn_does_not_take_itself_for_cut_off(
    seed, size, monkeypatch
):
    async def two_in_turn(job):
        await power_failure(job)
        await job.idle(job.peer_timeout + 0.5)
        await power_failure(job)

    causes, declare = set(), losses.Losses.declare

    def record(self, nodes, cause, how):
        causes.add(cause)
        declare(self, nodes, cause, how)

    monkeypatch.setattr(losses.Losses, "declare", record)
    monkeypatch.setitem(INCIDENTS, "two", INCIDENTS["power failure"]._replace(run=two_in_turn))
    assert check(seed, ["two"], size).history.counts["incident: two"] == 1
    assert losses.Cause.SILENT in causes and losses.Cause.CUT_OFF not in causes


def test_simulated_jobs_keep_their_promises_through_seeded_incidents():
    for seed in range(25):
        check(seed)


def test_a_seed_replays_exactly_in_another_process():
    """This process has run other seeds before, and hashes its strings differently."""
    only = ["short outage", "kill", "restart", "join"]
    check(1)
    trace = Job(2, tracing=True, only=only, size=4).run().trace
    command = replay_command(2, only, 4).replace("python", sys.executable, 1)
    environ, root = os.environ | {"PYTHONHASHSEED": "1"}, Path(__file__).parents[2]
    replay = subprocess.check_output(command, shell=True, text=True, env=environ, cwd=root)
    assert len(trace) > 100 and replay == "\n".join(trace) + "\n"


def test_tracing_changes_nothing_that_happens():
    def times(job):
        return [(part.who, part.label, part.made, part.ended) for part in job.history.parts()]

    assert times(Job(3).run()) == times(Job(3, tracing=True).run())


# Each bug gets a function of the product as its first argument, and takes its place.


def the_lowest_rank_speaks_for_all(resolve, kind, descriptions):
    if kind.call == "split":
        descriptions = descriptions[:1] * len(descriptions)
    return resolve(kind, descriptions)


def nothing_is_found(function, *arguments):
    return None


def a_pause_is_not_counted(review, silence, now, paused, signs):
    return review(silence, now, 0, signs)


def no_back_off_is_allowed_for(allowance, silence, watch):
    return silence.timeout


def a_reset_is_a_death(lose, self, peers, cause, how=""):
    return lose(self, peers, losses.Cause.LOST, how)


def the_highest_node_goes_first(propose, membership, nodes, left_out, now):
    nodes = list(nodes)
    return propose(membership, nodes[::-1] if membership.members else nodes, left_out, now)


def a_machine_raises(function, *arguments):
    raise KeyError


PLANTED = [
    ("agreement", "short pause", 3, agreement, "resolve", the_lowest_rank_speaks_for_all),
    ("progress", "close", 3, Departures, "check", nothing_is_found),
    ("progress", "absence", 3, Deadlines, "_verdict", nothing_is_found),
    ("calm", "shared pause", 3, Silence, "review", a_pause_is_not_counted),
    ("calm", "short outage", 3, Silence, "_allowance", no_back_off_is_allowed_for),
    ("blame", "long outage", 3, Silence, "is_cut_off", nothing_is_found),
    ("blame", "long outage", 3, Rendezvous, "cut_off", nothing_is_found),
    ("membership", "long outage", 2, Rendezvous, "cut_off", nothing_is_found),
    ("membership", "reset", 2, losses.Losses, "lose", a_reset_is_a_death),
    ("one roster", "reform", 3, Membership, "_propose", the_highest_node_goes_first),
    ("no crash", "kill", 3, Silence, "ended", a_machine_raises),
]


@pytest.mark.parametrize(
    ("invariant", "incident", "size", "owner", "name", "bug"),
    PLANTED,
    ids=[f"{invariant}-{name}-{bug.__name__}" for invariant, *_, name, bug in PLANTED],
)
def test_a_planted_bug_is_found(invariant, incident, size, owner, name, bug, monkeypatch):
    function = getattr(owner, name)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda *arguments: bug(function, *arguments))
        jobs = ((seed, Job(seed, only=[incident], size=size).run()) for seed in range(200))
        seed = next((seed for seed, job in jobs if invariant in violations(job)), None)
    assert seed is not None
    check(seed, [incident], size)


def test_each_check_has_a_planted_bug():
    assert {invariant for invariant, *_ in PLANTED} == {*INVARIANTS, "no crash"}
