"""Times contenders against one another, in alternating rounds in the same processes."""

import json
import os
import sys
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np
import uvloop

import collective

ROUND_SECONDS = 0.03
_MANY_CALLS = 10

Held = tuple[collective.Client, np.ndarray]  # An array and the rank that holds it.


class Contender(NamedTuple):
    repeat: Callable[[int], object]  # makes the call this many times
    check: Callable[[], bool]  # makes it once more on fresh values, and says if they came out right
    # This undoes what a round's calls have left behind, once all ranks have stopped their clocks.
    tidy: Callable[[], object] = lambda: None
    most_calls: int = sys.maxsize


def repeating(call: Callable[[], object]) -> Callable[[int], None]:
    def repeat(times: int) -> None:
        for _ in range(times):
            call()

    return repeat


def awaiting(call: Callable[[], Awaitable[object]]) -> Callable[[int], None]:
    async def repeat(times: int) -> None:
        for _ in range(times):
            await call()

    loop = uvloop.new_event_loop()
    return lambda times: loop.run_until_complete(repeat(times))


def summing(
    call: Callable[[], object], arrays: list[np.ndarray], client: collective.Client
) -> Contender:
    """A contender whose call sums these arrays in place over the client's group."""
    return checked_sum(repeating(call), [(client, array) for array in arrays])


def checked_sum(repeat: Callable[[int], object], held: Sequence[Held]) -> Contender:
    """As `summing`, for a call that `repeat` makes on the arrays of one or more local ranks."""
    pattern, size = np.arange(31), held[0][0].world_size
    total = sum(pattern + rank for rank in range(size))

    def check() -> bool:
        for client, array in held:
            array[:] = np.resize(pattern + client.rank, array.size)
        repeat(1)
        right = all(np.array_equal(array, np.resize(total, array.size)) for _, array in held)
        for _, array in held:
            array[:] = 0
        return right

    return Contender(repeat, check)


def _move_to_own_core(index: int) -> None:
    """A scheduler can leave two spinning processes on one core for seconds. This pins none."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[index % len(cores)]])
    os.sched_setaffinity(0, cores)


def race(
    judge: collective.Client, contenders: Mapping[str, Contender], rounds: int
) -> dict[str, float]:
    """Each contender's seconds per call: the median round, and in each round the slowest rank.

    A shared machine changes speed between rounds, so each is first scaled to the median one's pace.
    """

    def seconds(contender: Contender, times: int) -> float:
        _move_to_own_core(judge.node_rank)
        judge.barrier().wait()
        if times > 1:
            contender.repeat(1)  # the ranks leave the barrier at different moments
        start = time.perf_counter()
        contender.repeat(times)
        slowest = float(judge.all_reduce((time.perf_counter() - start) / times, "max").wait())
        contender.tidy()
        return slowest

    def check(name: str) -> None:
        if not judge.all_reduce(np.bool_(contenders[name].check()), "and").wait():
            raise SystemExit(f"{name} gave a wrong result")
        contenders[name].tidy()

    def filling_a_round(contender: Contender, times: int) -> int:
        return max(1, min(contender.most_calls, int(ROUND_SECONDS / seconds(contender, times))))

    counts = {}
    for name, contender in contenders.items():
        check(name)
        counts[name] = 1
        for _ in range(2):
            counts[name] = min(10 * counts[name] + 40, filling_a_round(contender, counts[name]))
        counts[name] = filling_a_round(contender, counts[name])
    samples = np.array(
        [[seconds(each, counts[name]) for name, each in contenders.items()] for _ in range(rounds)]
    )
    # A short call may take another path once it has been repeated.
    for name in contenders:
        if counts[name] >= _MANY_CALLS:
            check(name)
    paces = np.exp(np.log(samples).mean(axis=1, keepdims=True))
    medians = np.median(samples / paces, axis=0) * np.median(paces)
    return dict(zip(contenders, medians.tolist(), strict=True))


def run_scenario(scenario: Callable[..., object], numbers: Sequence[str]) -> None:
    """As one node of a job. Rank 0 prints the figures as a line of JSON."""
    with collective.connect() as coordinator:
        figures = scenario(coordinator.client, *map(int, numbers))
        if coordinator.client.is_main:
            print(json.dumps(figures), flush=True)


def chosen(rows: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """Return the rows that match one of the shell patterns, or all if there is no pattern."""
    for pattern in patterns:
        if not any(fnmatchcase(row, pattern) for row in rows):
            raise SystemExit(f"{pattern!r} matches none of {', '.join(rows)}")
    return [row for row in rows if any(fnmatchcase(row, each) for each in patterns or "*")]
