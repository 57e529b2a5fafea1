"""Runs many seeds on all cores, or replays one with its trace."""

import argparse
import multiprocessing
import os
import shlex
import sys
import time
from collections import Counter
from functools import partial

from tests.simulation.checks import violations
from tests.simulation.incidents import INCIDENTS
from tests.simulation.job import Job


def replay_command(seed, only=None, size=None):
    words = ["python", "-m", "tests.simulation", "--seed", str(seed)]
    words += (word for name in only or () for word in ("--only", name))
    return shlex.join(words + ["--nodes", str(size)] * bool(size))


def _run(seed, **fixed):
    began = time.process_time()
    job = Job(seed, **fixed).run()
    return seed, violations(job), job.history.counts, time.process_time() - began


def _report(seed, found):
    for name, evidence in found.items():
        print(f"seed {seed} breaks {name!r}: {evidence}", flush=True)
    return bool(found)


def _replay(seed, **fixed):
    job = Job(seed, tracing=True, **fixed).run()
    print(*job.trace, sep="\n")
    return _report(seed, violations(job))


def _run_all(seeds, workers, **fixed):
    began, cpu, counts, failed = time.monotonic(), 0.0, Counter(), 0
    with multiprocessing.Pool(workers) as pool:
        for seed, found, more, seconds in pool.imap(partial(_run, **fixed), seeds, 10):
            cpu, failed = cpu + seconds, failed + _report(seed, found)
            counts.update(more)
    for name, count in sorted((+counts).items()):
        print(f"{count:10,} {name}")
    print(f"{len(seeds):,} seeds, {failed} failed, in {time.monotonic() - began:.0f} s", end=" ")
    print(f"and {1000 * cpu / len(seeds):.0f} ms of CPU each")
    if failed:
        print(f"To replay one with its trace: {replay_command('SEED', **fixed)}")
    return bool(failed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--seed", type=int, help="replay this seed, and print its trace")
    parser.add_argument("--only", action="append", choices=INCIDENTS, help="a fixed incident")
    parser.add_argument("--nodes", type=int, help="a fixed number of nodes")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    fixed = {"only": options.only, "size": options.nodes}
    if options.seed is not None:
        return _replay(options.seed, **fixed)
    seeds = range(options.first, options.first + options.seeds)
    return _run_all(seeds, options.workers, **fixed)


if __name__ == "__main__":
    sys.exit(main())
