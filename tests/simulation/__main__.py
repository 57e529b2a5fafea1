"""Runs many seeds on all cores, or replays one with its trace."""

import argparse
import multiprocessing
import os
import shlex
import sys
import time
from collections import Counter
from functools import partial
from typing import NamedTuple

from tests.simulation import checks, incidents
from tests.simulation.guests import checks as guest_checks
from tests.simulation.guests import incidents as guest_incidents
from tests.simulation.guests.job import GuestJob
from tests.simulation.job import Job


class _Kind(NamedTuple):
    """A kind of job, of which so many `seeds` are run by default."""

    job: type
    incidents: dict
    invariants: dict
    seeds: int


_KINDS = {
    "ranks": _Kind(Job, incidents.INCIDENTS, checks.INVARIANTS, 10_000),
    "guests": _Kind(GuestJob, guest_incidents.INCIDENTS, guest_checks.INVARIANTS, 3_000),
}


def replay_command(seed, only=None, size=None, kind="ranks"):
    words = ["python", "-m", "tests.simulation", "--kind", kind, "--seed", str(seed)]
    words += (word for name in only or () for word in ("--only", name))
    return shlex.join(words + ["--nodes", str(size)] * (size is not None))


def _run(kind, seed, **fixed):
    began = time.process_time()
    job = _KINDS[kind].job(seed, **fixed).run()
    found = checks.violations(job, _KINDS[kind].invariants)
    return seed, found, job.history.counts, job.trace, time.process_time() - began


def _report(seed, found):
    for name, evidence in found.items():
        print(f"seed {seed} breaks {name!r}: {evidence}", flush=True)
    return bool(found)


def _replay(kind, seed, **fixed):
    _, found, _, trace, _ = _run(kind, seed, tracing=True, **fixed)
    print(*trace, sep="\n")
    return _report(seed, found)


def _run_all(kind, seeds, workers, **fixed):
    began, cpu, counts, failed = time.monotonic(), 0.0, Counter(), 0
    with multiprocessing.Pool(workers) as pool:
        for seed, found, more, _, seconds in pool.imap(partial(_run, kind, **fixed), seeds, 10):
            cpu, failed = cpu + seconds, failed + _report(seed, found)
            counts.update(more)
    for name, count in sorted((+counts).items()):
        print(f"{count:10,} {name}")
    print(f"{len(seeds):,} seeds of {kind}, {failed} failed,", end=" ")
    print(f"in {time.monotonic() - began:.0f} s and {1000 * cpu / len(seeds):.0f} ms of CPU each")
    if failed:
        print(f"To replay one with its trace: {replay_command('SEED', **fixed, kind=kind)}")
    return bool(failed)


def main():
    names = dict.fromkeys(name for kind in _KINDS.values() for name in kind.incidents)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=_KINDS, help="of job; by default each that fits")
    parser.add_argument("--seeds", type=int, help="how many seeds of each kind to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--seed", type=int, help="replay this seed, and print its trace")
    parser.add_argument("--only", action="append", choices=names, help="a fixed incident")
    parser.add_argument("--nodes", type=int, help="a fixed number of nodes")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    fixed = {"only": options.only, "size": options.nodes}
    kinds = [options.kind] if options.kind else _KINDS
    kinds = [kind for kind in kinds if set(options.only or ()) <= _KINDS[kind].incidents.keys()]
    if not kinds:
        parser.error("these incidents are not all of one kind of job, or not of the one named")
    if options.seed is not None:
        return _replay(kinds[0], options.seed, **fixed)
    failed = False
    for kind in kinds:
        seeds = range(options.first, options.first + (options.seeds or _KINDS[kind].seeds))
        failed |= _run_all(kind, seeds, options.workers, **fixed)
    return failed


if __name__ == "__main__":
    sys.exit(main())
