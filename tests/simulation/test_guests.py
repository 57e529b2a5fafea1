"""The quick share of the jobs with guests, their replay, and planted bugs for each check."""

import asyncio
import math
import os
import subprocess
import sys
from collections import Counter, deque
from pathlib import Path

import pytest

from collective.channels.fetch import Fetch
from collective.channels.memory import Memory
from collective.channels.messages import Account
from collective.channels.outbox import Outbox
from collective.channels.peers import Peers
from collective.channels.putter import Putter
from collective.channels.replica import Replica
from collective.channels.shelf import Shelf
from collective.channels.topic import Updates
from collective.cluster.orchestrator.channel_messages import Holders
from collective.cluster.orchestrator.participation import Participation
from collective.cluster.orchestrator.tracker import Tracker
from collective.transport.waiting import Deadline
from tests.simulation.__main__ import replay_command
from tests.simulation.checks import violations
from tests.simulation.guests.checks import INVARIANTS
from tests.simulation.guests.incidents import INCIDENTS
from tests.simulation.guests.job import GuestJob


def check(seed, only=None):
    job = GuestJob(seed, only=only).run()
    command = replay_command(seed, only, kind="guests")
    assert not violations(job, INVARIANTS), f"to replay it: {command}"
    return job.history.counts


@pytest.mark.slow
@pytest.mark.parametrize("incident", INCIDENTS)
def test_a_job_with_guests_keeps_its_promises_through(incident):
    """A job may have no victim for an incident, so seeds are run until two have met it."""
    met = (seed for seed in range(60) if check(seed, [incident])[f"incident: {incident}"])
    assert next(met) < next(met)


def test_jobs_with_guests_keep_their_promises_and_use_every_way_to_travel():
    ways = "transfer: relayed as it arrives", "transfer: resumed", "chunk: only its changes"
    ways, counts = {*ways, "item: recalled"}, Counter()
    for seed in range(30):
        counts += check(seed) + check(seed, ["relay reset", "getter kill"])
        if seed and ways <= counts.keys():
            break
    assert ways <= counts.keys()


@pytest.mark.slow
def test_a_seed_with_guests_replays_exactly_in_another_process():
    """This process has run other seeds before, and hashes its strings differently."""
    only = ["relay long pause", "getter kill", "restart", "short outage"]
    check(1)
    trace = GuestJob(2, tracing=True, only=only, size=2).run().trace
    command = replay_command(2, only, 2, "guests").replace("python", sys.executable, 1)
    environ, root = os.environ | {"PYTHONHASHSEED": "1"}, Path(__file__).parents[2]
    replay = subprocess.check_output(command, shell=True, text=True, env=environ, cwd=root)
    assert len(trace) > 100 and replay == "\n".join(trace) + "\n"


def test_tracing_changes_nothing_that_happens_to_guests():
    def times(job):
        return [(call.pid, call.verb, call.made, call.ended) for call in job.history.calls]

    assert times(GuestJob(3).run()) == times(GuestJob(3, tracing=True).run())


# Each bug gets a function of the product as its first argument, and takes its place.


def a_block_in_use_is_used_again(allocate, memory, nbytes, *arguments, **options):
    blocks = vars(memory).setdefault("blocks", {})
    return blocks.setdefault(nbytes, allocate(memory, nbytes, *arguments, **options))


def any_version_will_do(obtain, replica, after, deadline):
    return obtain(replica, -1, deadline)


def the_last_value_is_written_over(initialize, updates, *arguments):
    initialize(updates, *arguments)
    updates._used = deque(maxlen=1)


async def the_subscribers_are_waited_for(publish, replica, *arguments):
    number = await publish(replica, *arguments)
    for _ in range(10):
        holders = await replica._station.ask(Holders(replica._name), dict[str, int])
        await asyncio.sleep(0.1 * (min(holders.values(), default=number) < number))
    return number


def a_restart_is_the_end(renewed, participation, **how):
    participation.lost("it has restarted")


async def a_pause_counts_against_the_getter(feed_once, putter, getter, silence):
    began = putter._station.now()
    try:
        await feed_once(putter, getter, silence)
    finally:
        if putter._station.now() - began > putter._station.config.peer_timeout:
            putter._lose(getter.id)


def a_source_may_stall_for_ever(initialize, fetch, *arguments):
    initialize(fetch, *arguments)
    fetch._stall = math.inf


def a_subscriber_is_never_forgotten(leave, tracker, who):
    subscribers = tracker._subscribers
    leave(tracker, who)
    tracker._subscribers = subscribers


def what_was_lent_counts_as_taken(lost, outbox, who):
    if who in outbox._getters:
        outbox.account(who, Account(taken=tuple(outbox._getters[who].lent)))
    lost(outbox, who)


async def a_getter_is_given_up_at_once(lose_later, putter, who):
    putter._lose(who)


def an_item_is_added_twice(add, putter, item):
    add(putter, item)
    add(putter, item)


def an_item_goes_back_to_the_end(restore, shelf, held):
    shelf.ready.update((each.arrival, each) for each in held)
    held.clear()


def a_short_deadline_never_passes(initialize, deadline, seconds, now):
    initialize(deadline, math.inf, now)


def a_connection_is_mislaid(keep, peers, contact, pipe):
    return None


def a_machine_raises(function, *arguments):
    raise KeyError


PLANTED = [
    ("whole", "new shapes", Replica, "obtain", any_version_will_do),
    ("untouched", "new shapes", Updates, "__init__", the_last_value_is_written_over),
    ("calm", "restart", Participation, "renewed", a_restart_is_the_end),
    ("holders", "subscriber kill", Tracker, "leave", a_subscriber_is_never_forgotten),
    ("sockets", "new shapes", Peers, "keep", a_connection_is_mislaid),
    ("no crash", "new shapes", Outbox, "account", a_machine_raises),
    ("whole", "subscriber pause", Memory, "allocate", a_block_in_use_is_used_again),
    ("independence", "subscriber stop", Replica, "publish", the_subscribers_are_waited_for),
    ("newest", "relay stop", Fetch, "__init__", a_source_may_stall_for_ever),
    ("no loss", "getter kill", Outbox, "lost", what_was_lent_counts_as_taken),
    ("no repeat", "new shapes", Putter, "add", an_item_is_added_twice),
    ("order", "new shapes", Shelf, "restore", an_item_goes_back_to_the_end),
    ("progress", "publisher stop", Deadline, "__init__", a_short_deadline_never_passes),
]
# Few jobs show these.
RARE = [
    ("no repeat", "firewall flush", Putter, "_lose_later", a_getter_is_given_up_at_once),
    ("no repeat", "putter long pause", Putter, "_feed_once", a_pause_counts_against_the_getter),
]


@pytest.mark.parametrize(
    ("invariant", "incident", "owner", "name", "bug"),
    [*PLANTED, *(pytest.param(*each, marks=pytest.mark.slow) for each in RARE)],
    ids=[f"{invariant}-{bug.__name__}" for invariant, *_, bug in PLANTED + RARE],
)
def test_a_bug_planted_among_guests_is_found(invariant, incident, owner, name, bug, monkeypatch):
    function = getattr(owner, name)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda *given, **named: bug(function, *given, **named))
        jobs = ((seed, GuestJob(seed, only=[incident]).run()) for seed in range(200))
        seed = next((seed for seed, job in jobs if invariant in violations(job, INVARIANTS)), None)
    assert seed is not None
    check(seed, [incident])


def test_each_check_of_guests_has_a_planted_bug():
    assert {invariant for invariant, *_ in PLANTED} == {*INVARIANTS, "no crash"}
