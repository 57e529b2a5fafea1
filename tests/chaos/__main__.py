"""Inflicts seeded faults on jobs that run side by side, and checks what each rank makes of them."""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections import defaultdict
from multiprocessing.connection import wait

from tests.chaos.faults import KINDS
from tests.chaos.job import Failure, Job
from tests.chaos.layouts import LAYOUTS, abilities
from tests.chaos.plants import PLANTS
from tests.chaos.report import report
from tests.chaos.supervisor import possible, schedule, supervise

_PROGRESS_SECONDS = 15


def parse_arguments():
    parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
    add = parser.add_argument
    add("--faults", type=int, default=2000, help="in all, not counting joins (%(default)s)")
    add("--jobs", type=int, default=len(LAYOUTS), help="how many share them (%(default)s)")
    add("--seed", type=int, default=0, help="of the first job; it chooses the layout too")
    add("--peer-timeout", type=float, default=2.0, help="raise it on a busy machine (%(default)s)")
    add("--only", nargs="+", choices=KINDS, default=list(KINDS), metavar="KIND", help=str([*KINDS]))
    add("--plant", choices=PLANTS, help="a bug, to see the run fail")
    add("--loopback", action="store_true", help="make no hosts, as without root")
    arguments = parser.parse_args()
    if not 0 < arguments.jobs <= arguments.faults:
        parser.error("there must be a job, and a fault for each")
    return arguments


def run_job(arguments, can, seed, kinds, pipe):
    """This is a supervisor's process. It sends a message for each fault, and one at the end."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with Job(seed, arguments.peer_timeout, can, arguments.plant) as job:
        try:
            trends = supervise(job, kinds, lambda: pipe.send(("fault",)))
            message = "passed", dict(job.figures), [(str(job.layout), each) for each in trends]
        except Exception as error:
            complaint = str(error) if isinstance(error, Failure) else traceback.format_exc()
            message = "failed", job.account(), complaint
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        pipe.send(message)


def start_jobs(arguments, can, stack):
    """Return the seed of each job that has something to do, by the pipe from its supervisor."""
    seeds = range(arguments.seed, arguments.seed + arguments.jobs)
    kinds = {seed: possible(LAYOUTS[seed % len(LAYOUTS)], can, arguments.only) for seed in seeds}
    seeds, pipes = [seed for seed in seeds if kinds[seed]], {}
    if missing := [n for n in arguments.only if all(KINDS[n] not in kinds[s] for s in seeds)]:
        reason = "these layouts" if len(can) == 2 else "they take root, iproute2 and `ss -K`"
        print(f"Left out ({reason}): {', '.join(missing)}.")
    for number, seed in enumerate(seeds):
        count = len(range(number, arguments.faults, len(seeds)))
        print(f"seed {seed}: {count} faults; {LAYOUTS[seed % len(LAYOUTS)]}", flush=True)
        ours, theirs = multiprocessing.Pipe(duplex=False)
        order = itertools.islice(schedule(seed, kinds[seed]), count)
        terms = arguments, can, seed, order, theirs
        process = multiprocessing.get_context("fork").Process(target=run_job, args=terms)
        with theirs:
            process.start()
        stack.callback(process.join)
        stack.callback(process.terminate)
        pipes[ours] = seed
    return pipes


def follow(arguments, pipes):
    """Return the figures and the trends of all jobs, or exit at the first failure."""
    figures, trends, done = defaultdict(list), [], dict.fromkeys(pipes.values(), 0)
    began = shown = time.monotonic()
    while pipes:
        for pipe in wait(pipes, 1):
            match pipe.recv():
                case ["fault"]:
                    done[pipes[pipe]] += 1
                case "passed", its_figures, its_trends:
                    for key, values in its_figures.items():
                        figures[key] += values
                    trends += its_trends
                    del pipes[pipe]
                case "failed", account, complaint:
                    seed = pipes[pipe]
                    where = f"seed {seed}, after {done[seed]} of its faults"
                    sys.exit("\n".join([*account, f"FAILED ({where}): {complaint}"]))
        if (now := time.monotonic()) - shown >= _PROGRESS_SECONDS or not pipes:
            shown, counts = now, f"{sum(done.values())} of {arguments.faults} faults"
            print(f"{now - began:4.0f} s: {counts} {list(done.values())}", flush=True)
    return figures, trends


def main():
    arguments = parse_arguments()
    can = set() if arguments.loopback else abilities()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    cores = len(os.sched_getaffinity(0))
    print(f"peer_timeout={arguments.peer_timeout:g}, on {cores} cores", flush=True)
    with contextlib.ExitStack() as stack:
        if not (pipes := start_jobs(arguments, can, stack)):
            sys.exit("No job can have any of these faults.")
        figures, trends = follow(arguments, pipes)
    print("", *report(figures, trends), sep="\n", flush=True)
    leaked = [(layout, each.who, each.leaks()) for layout, each in trends if each.leaks()]
    if lines := [f"FAILED ({job}): leak: {who}: {', '.join(what)}" for job, who, what in leaked]:
        sys.exit("\n".join(lines))


if __name__ == "__main__":
    main()
