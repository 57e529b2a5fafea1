"""Inflicts seeded faults on elastic training, natively and under DDP, at each of its phases."""

import argparse
import concurrent.futures
import itertools
import os
import sys

# The nodes outnumber the cores.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

from tests.chaos.training.supervisor import PHASES, SIGNALS, Failure, Job, schedule

KINDS = "native", "under_ddp"
COLUMNS = *SIGNALS, "joins", "tries that failed", "loads after a missed commit"


def parse_arguments():
    parser = argparse.ArgumentParser("python -m tests.chaos.training", description=__doc__)
    add, each_once = parser.add_argument, len(SIGNALS) * len(PHASES)
    add("--faults", type=int, default=4 * each_once, help=f"for each job; {each_once} cover all")
    add("--seed", type=int, default=0)
    add("--jobs", nargs="+", choices=KINDS, default=KINDS)
    add("--only", nargs="+", choices=SIGNALS, default=list(SIGNALS))
    add("--peer-timeout", type=float, default=2.0, help="raise it on a busy machine (%(default)s)")
    add("--plant", action="store_true", help="a bug that skips a step, to see the run fail")
    return parser.parse_args()


def run(arguments, kind):
    seed, where = arguments.seed + KINDS.index(kind), "at the start"
    with Job(kind, seed, arguments.peer_timeout, arguments.plant) as job:
        try:
            job.start()
            faults = itertools.islice(schedule(seed, arguments.only), arguments.faults)
            for index, (fault, phase) in enumerate(faults):
                where = f"in fault {index}, a {fault} at {phase!r}"
                job.inflict(fault, phase)
            where = "at the end"
            steps, error = job.finish()
        except Failure as failure:
            return f"FAILED ({kind}, {where}): {failure}"
    return _row([kind, *(job.counts[name] for name in COLUMNS), steps, f"{error:.0e}"])


def _row(cells):
    return f"| {' | '.join(map(str, cells))} |"


def main():
    arguments, header = parse_arguments(), ["job", *COLUMNS, "steps", "largest error"]
    with concurrent.futures.ProcessPoolExecutor(len(KINDS)) as pool:
        rows = list(pool.map(run, itertools.repeat(arguments), arguments.jobs))
    print(_row(header), _row(["---"] * len(header)), *rows, sep="\n")
    sys.exit(any(row.startswith("FAILED") for row in rows))


if __name__ == "__main__":
    main()
