"""collective against Gloo and three MPIs, in the same processes and in alternating rounds.

Times are microseconds for one call. A ratio is the peer's time over ours, so more is better.
Every contender's result is checked. Run nothing else meanwhile.
"""

import argparse
import inspect
import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks import (
    channel_tables,
    elastic_tables,
    encryption,
    long_link,
    model,
    planning,
    scale,
    tables,
    torch_tables,
    training_tables,
)

SECTIONS = {
    "fastest": tables.fastest,
    "calls": tables.calls,
    "clients": tables.clients,
    "crowded": tables.crowded,
    "operations": tables.operations,
    "behaviour": tables.behaviour,
    "idle": tables.idle,
    "line_rate": tables.line_rate,
    "encryption": encryption.encryption,
    "long_link": long_link.long_link,
    "reducer": training_tables.reducer,
    "elastic": elastic_tables.elastic,
    "diloco": elastic_tables.diloco,
    "torch": torch_tables.calls,
    "steps": torch_tables.steps,
    "topics": channel_tables.topics,
    "queues": channel_tables.queues,
    "model": model.model,
    "planning": planning.planning,
    "scale": scale.scale,
}


def size(text: str) -> int:
    """Bytes, written as 8, 64k or 16M. Each of two ranks must get whole float32 elements."""
    match = re.fullmatch(r"(\d+)([km]?)", text.lower())
    nbytes = int(match[1]) * {"": 1, "k": tables.KIB, "m": tables.MIB}[match[2]] if match else 0
    if not nbytes or nbytes % 8:
        raise argparse.ArgumentTypeError(f"{text!r} is not a multiple of 8 like 8, 64k or 16M")
    return nbytes


def node_count(text: str) -> int:
    if not text.isdecimal() or not 3 <= int(text) <= scale.MAX_NODES:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 3 to {scale.MAX_NODES}")
    return int(text)


def loss(text: str) -> float:
    """A share of the packets, written as 0.001 or 0.1%."""
    match = re.fullmatch(r"(\d*\.?\d+)(%?)", text)
    if not match or (share := float(match[1]) / (100 if match[2] else 1)) >= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share below 1 like 0, 0.001 or 0.1%")
    return share


# An option narrows the sections that have a parameter of its name.
OPTIONS = {
    "rows": {"choices": tables.CALLS},
    "only": {"help": "rows by name or pattern, such as all_reduce, 'all_gather*' or pipeline"},
    "ops": {"choices": ("all_reduce", *tables.OPERATIONS)},
    "sizes": {"type": size, "help": "8, 64k, 16M and so on"},
    "nodes": {"type": node_count, "help": f"3 to {scale.MAX_NODES}"},
    "losses": {"type": loss, "help": "shares of the packets, such as 0 or 0.001"},
    "transports": {"choices": tables.TRANSPORTS},
    "peers": {"choices": tables.PEERS},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--plot", metavar="FILE", help="draw the all-reduces of section fastest")
    takers = {
        option: [
            n for n, section in SECTIONS.items() if option in inspect.signature(section).parameters
        ]
        for option in OPTIONS
    }
    for option, rules in OPTIONS.items():
        text = f"for {', '.join(takers[option])}: {rules.get('help', '%(choices)s')}"
        parser.add_argument(f"--{option}", nargs="+", metavar="X", **rules | {"help": text})
    arguments = parser.parse_args()
    sections = arguments.sections or list(SECTIONS)
    if unknown := set(sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()!r}")
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    given = {option: chosen for option in OPTIONS if (chosen := getattr(arguments, option))}
    for option in given:
        if not set(sections) & set(takers[option]):
            parser.error(f"--{option} is only for {', '.join(takers[option])}")
    drawn = []
    for name in sections:
        options = {option: chosen for option, chosen in given.items() if name in takers[option]}
        for table in SECTIONS[name](arguments.rounds, **options):
            print(table.markdown(), flush=True)
            drawn += [table] if table.figures else []
    if arguments.plot:
        if not drawn:
            parser.error("--plot found no all-reduce of section fastest to draw")
        # matplotlib takes longer to import than one row takes to measure.
        from benchmarks.plot import plot

        plot(drawn, arguments.plot)


if __name__ == "__main__":
    main()
