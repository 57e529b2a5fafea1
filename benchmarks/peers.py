"""collective against Gloo and Open MPI, in the same processes and in alternating rounds.

Times are microseconds for one call. A ratio is the faster peer's time over ours, so more is better.
Every contender's result is checked first. Run nothing else meanwhile.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks import model, plot, tables, training_tables

SECTIONS = {
    "all_reduce": tables.all_reduce,
    "crowded": tables.crowded,
    "operations": tables.operations,
    "behaviour": tables.behaviour,
    "line_rate": tables.line_rate,
    "reducer": training_tables.reducer,
    "ddp": training_tables.ddp,
    "model": model.model,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--plot", metavar="FILE", help="draw the all_reduce section")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()!r}")
    for name in arguments.sections or SECTIONS:
        found = SECTIONS[name](arguments.rounds)
        for table in found:
            print(table.markdown(), flush=True)
        if name == "all_reduce" and arguments.plot:
            plot.plot(found, arguments.plot)


if __name__ == "__main__":
    main()
