"""Long calls in shared memory run one after another, and never wait for one another in a circle."""

import random

import numpy as np
import pytest

from collective import CollectiveError
from tests.calls.kit import needs_core
from tests.jobs import cluster, each

pytestmark = needs_core

# This is more than a window of segments.
LONG = 3 << 20


@pytest.mark.parametrize("size", [2, 3])
def test_one_way_calls_of_two_groups_are_made_in_any_order(size):
    draw = random.Random(0)
    with cluster([1] * size) as world:
        groups = world, each(world, lambda client: client.split(0))
        calls = [
            (group, root, f"call {n}") for group in (0, 1) for n, root in enumerate([0, 1] * 2)
        ]
        arrays = np.zeros((size, len(calls), LONG), "u1")
        made = [(rank, index) for rank in range(size) for index in range(len(calls))]
        for turn in range(15):
            draw.shuffle(made)
            works = []
            for rank, index in made:
                (group, root, name), x = calls[index], arrays[rank, index]
                x[:] = turn + 16 * index if rank == root else 255
                works.append(groups[group][rank].broadcast(x, root=root, out=x, name=name))
            for work in works:
                work.wait(20)
            assert (arrays == (turn + 16 * np.arange(len(calls), dtype="u1"))[:, None]).all()


def test_calls_in_line_end_when_their_group_breaks_and_hold_up_no_other():
    with cluster([1, 1]) as world:
        arrays = np.ones((2, 6, LONG), "f4")
        for _ in range(3):
            pair = each(world, lambda client: client.split(0))
            works = [c.all_reduce(x, "max", out=x) for c in pair for x in arrays[c.rank]]
            pair[1].close(timeout=0)
            for work in works:
                try:
                    assert (work.wait(20) == 1).all()
                except CollectiveError as error:
                    assert error.ranks == (1,)
            sums = [client.all_reduce(x) for client in world for x in arrays[client.rank][:2]]
            assert all((work.wait(20) == 2).all() for work in sums)
