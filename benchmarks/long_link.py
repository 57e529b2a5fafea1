"""The benchmark's section on a long link, with plain TCP streams as the yardstick."""

import statistics
import tempfile
from collections.abc import Sequence

from benchmarks import shaped
from benchmarks.long_link_node import SLOW_SECONDS, STREAMS
from benchmarks.tables import MIB, Table, size_text
from benchmarks.timing import chosen

_BITS_PER_SECOND, _ROUND_TRIP = 10e9, 0.1
_MOST_ROUNDS, _PATIENCE = 5, 1200

# A name is a kind of transfer and a contender. Each kind's yardstick is its contender `tcp`.
ROWS = {
    "sum_tcp": f"{STREAMS} plain TCP streams, both ways at once",
    "sum_auto": "all-reduce",
    "sum_encrypted": "all-reduce, `encrypt=True`",
    "sum_one": "all-reduce, `streams=1`",
    "sum_gloo": "Gloo's all-reduce",
    "topic_tcp": f"{STREAMS} plain TCP streams, one way",
    "topic_auto": "a topic's version",
    "topic_encrypted": "a topic's version, `encrypt=True`",
    "topic_one": "a topic's version, `streams=1`",
    "link_tcp": f"{4 * STREAMS} plain TCP streams, one way, with 4 times the bytes",
}


def _yardstick(name: str) -> str:
    return f"{name.partition('_')[0]}_tcp"


def _with_yardsticks(names: Sequence[str]) -> list[str]:
    return [name for name in ROWS if name in {*names, *map(_yardstick, names)}]


def _cells(name: str, samples: dict[str, list[float]], nbytes: int) -> list[str]:
    seconds, megabytes = samples[name], nbytes / 1e6 * (4 if name == "link_tcp" else 1)
    median, yardstick = statistics.median(seconds), statistics.median(samples[_yardstick(name)])
    spread = f" ({megabytes / max(seconds):.0f} to {megabytes / min(seconds):.0f})"
    share = "" if name == _yardstick(name) else f"{yardstick / median:.0%}"
    return [f"{megabytes / median:.0f}{spread if len(seconds) > 1 else ''}", share]


def _table(rounds: int, names: list[str], nbytes: int, losses: Sequence[float]) -> Table:
    header, rows = ["transfer"], [[ROWS[name]] for name in names]
    for loss in losses:
        with tempfile.TemporaryDirectory() as folder:
            (samples,) = shaped.shaped_nodes(
                2,
                _BITS_PER_SECOND,
                "benchmarks.long_link_node",
                *(folder, str(rounds), str(nbytes), *names),
                round_trip=_ROUND_TRIP,
                loss=loss,
                timeout=_PATIENCE,
            )
        header += [f"MB/s, {f'{loss * 100:g}%' if loss else 'no'} loss", f"of {STREAMS} streams"]
        for row, name in zip(rows, names, strict=True):
            row += _cells(name, samples, nbytes)
    title = f"{size_text(nbytes)} between 2 hosts, at a round trip of {_ROUND_TRIP * 1e3:.0f} ms"
    note = (
        f"Rates are for one direction: the median of {rounds}, with the range in brackets. A "
        f"transfer that takes over {SLOW_SECONDS} s is not repeated. Each host may send "
        f"{_BITS_PER_SECOND / 1e9:.0f} Gbit/s, but the cores limit the link before that."
    )
    return Table(title, header, rows, note=note)


def long_link(
    rounds: int,
    only: Sequence[str] = ("*",),
    sizes: Sequence[int] = (256 * MIB,),
    losses: Sequence[float] = (0, 0.001),
) -> list[Table]:
    if not shaped.can_delay():
        return [Table("A long link", [shaped.NO_DELAY], [])]
    names = _with_yardsticks(chosen(list(ROWS), only))
    return [_table(min(rounds, _MOST_ROUNDS), names, nbytes, losses) for nbytes in sizes]
