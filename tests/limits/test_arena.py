"""The allocator behind `client.empty`."""

import os
import random
import resource
import time

import pytest

from collective import limits
from collective.transport.arena import Arena
from tests.calls.kit import needs_core

pytestmark = needs_core
PAGE = resource.getpagesize()


@pytest.fixture
def arena():
    yield (arena := Arena())
    arena.close()


def resident(arena):
    return os.fstat(arena.descriptor).st_blocks * 512


def test_arrays_start_as_zeros_never_overlap_and_give_their_pages_back(arena):
    rng, live = random.Random(0), []
    for mark in range(1500):
        if live and rng.random() < 0.45:
            array, own = live.pop(rng.randrange(len(live)))
            assert (array[::PAGE] == own).all()
        else:
            array = arena.allocate(
                rng.randrange(1, rng.choice([1 << 13] * 30 + [1 << 18, 1 << 22]))
            )
            assert not array[::PAGE].any()
            array[::PAGE] = own = mark % 255 + 1
            live.append((array, own))
    assert all((array[::PAGE] == own).all() for array, own in live)
    del array, live
    assert resident(arena) == 0


def test_holes_are_used_again(arena):
    arrays = [arena.allocate(PAGE) for _ in range(8000)]
    size = os.fstat(arena.descriptor).st_size
    del arrays[::2]
    arrays += [arena.allocate(PAGE) for _ in range(4000)]
    assert os.fstat(arena.descriptor).st_size == size


@pytest.mark.slow
def test_thousands_of_holes_do_not_slow_it(arena):
    """A search of the holes made this hundreds of times slower. The best of many tries counts."""

    def least_time():
        times = []
        for _ in range(300):
            start = time.thread_time_ns()
            kept = arena.allocate(2 * PAGE)
            times.append(time.thread_time_ns() - start)
            del kept
        return min(times)

    arrays = [arena.allocate(PAGE)]
    without = least_time()
    arrays += [arena.allocate(PAGE) for _ in range(40_000)]
    del arrays[::2]
    assert least_time() < 10 * without


def test_where_the_host_does_not_overcommit_pages_are_taken_at_once(monkeypatch):
    """Touching a shared page that such a host cannot find would end the process with SIGBUS."""
    monkeypatch.setattr(limits, "commits_strictly", lambda: True)
    arena = Arena()
    array = arena.allocate(3 << 20)
    assert resident(arena) == array.size
    arena.close()


def test_past_the_limit_on_files_it_warns_once_and_gives_nothing(arena, caplog):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, before[1]))
    try:
        assert [arena.allocate(2 << 30) for _ in range(2)] == [None, None]
        assert arena.allocate(1 << 20).size == 1 << 20
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    (warning,) = caplog.messages
    assert "over 1,024 MiB (raise `ulimit -f`)" in warning
