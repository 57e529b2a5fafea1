"""Takes one job through its faults, one at a time."""

import random
from collections import defaultdict

from tests.chaos import leaks
from tests.chaos.faults import KINDS
from tests.chaos.node import HURRY, TIDY
from tests.chaos.outcomes import Outcome

# This share of the faults strikes while the ranks are cancelling their awaits.
_HASTY_SHARE = 0.2


def schedule(seed, kinds):
    """Yield each kind once, and then rounds in which each comes as often as its weight says."""
    order, deck = random.Random(f"order {seed}"), list(kinds)
    while True:
        yield from order.sample(deck, len(deck))
        deck = [kind for kind in kinds for _ in range(kind.weight)]


def possible(layout, abilities, names):
    return [KINDS[name] for name in names if KINDS[name].needs(layout, abilities)]


def supervise(job, kinds, on_fault):
    """Inflict these faults, and return the trends of the processes that lived long enough."""
    samples = defaultdict(list)
    job.start()
    for number, kind in enumerate(kinds):
        _refill(job)
        if number % leaks.FAULTS_PER_SAMPLE == 0:
            veterans = [node for node in job.nodes if node.is_veteran]
            job.signal(veterans, TIDY)
            for process in job.orchestrator, *veterans:
                samples[process].append(leaks.sample(process.pid))
        job.note(kind.name)
        if job.random.random() < _HASTY_SHARE:
            job.signal(job.nodes, HURRY)
        job.pass_time(job.random.uniform(0, 0.03))
        kind.strike(job, Outcome(job, kind.name))
        job.figures[kind.name, "count"].append(1)
        job.begin_log()
        on_fault()
    trends = [leaks.trend(process.role, life) for process, life in samples.items()]
    return [each for each in trends if each.faults >= leaks.SHORTEST_LIFE]


def _refill(job):
    """Have new nodes take the places of those that were lost, which must break nothing."""
    missing = job.layout.nodes + (job.random.random() < 0.2) - len(job.nodes)
    if missing > 0:
        outcome = Outcome(job, "join")
        job.note("join")
        job.join(missing)
        outcome.forbid(job.nodes)
        job.begin_log()
