"""The figures of a run that has ended, as tables in Markdown."""

import statistics

from tests.chaos.faults import KINDS
from tests.chaos.leaks import ALLOWED_GROWTH, SHORTEST_LIFE


def _table(head, rows):
    return ["", *(f"| {' | '.join(map(str, row))} |" for row in [head, ["---"] * len(head), *rows])]


def _spread(seconds):
    if not seconds:
        return ""
    median, worst = statistics.median(seconds), max(seconds)
    if median < 1:
        return f"{median * 1000:.0f} / {worst * 1000:.0f} ms"
    return f"{median:.2f} / {worst:.2f} s"


def report(figures, trends):
    """`trends` are pairs of a job's layout and the trend of one of its processes."""
    counts = {name: len(figures[name, "count"]) for name in KINDS if figures[name, "count"]}
    joins, teams, awaits = (
        len(figures[name, "count"]) for name in ("join", "sub-group", "cancelled await")
    )
    lines = [
        f"{sum(counts.values())} faults and {joins} joins: no hang, wrong value or wrong blame.",
        f"Ranks went on in a sub-group {teams} times, and cancelled at least {awaits} awaits.",
        "Times are the slowest rank's, as median / worst.",
    ]
    lines += _table(
        ["fault", "count", "to the error", "to the next checked step"],
        [
            [name, count, *(_spread(figures[name, what]) for what in ("detection", "recovery"))]
            for name, count in counts.items()
        ],
    )
    if not trends:
        return [*lines, "", f"Leaks were not judged: no process lived for {SHORTEST_LIFE} faults."]
    return lines + _table(
        ["job", "process", "faults", *ALLOWED_GROWTH],
        [
            [layout, who, faults, *(f"{early[name]:g} → {late[name]:g}" for name in ALLOWED_GROWTH)]
            for layout, (who, faults, early, late) in trends
        ],
    )
