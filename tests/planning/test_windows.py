"""How many steps are in flight, as the round trip grows."""

import pytest

from collective.planning.topology import Topology
from collective.planning.tuning import KIB, MIB, Setting

TWO_HOSTS = [[1], [1]]
ROUND_TRIPS = [0, 1e-4, 1e-3, 0.005, 0.01, 0.02, 0.04, 0.1, 1, 7200]
STEPS = [0, 1, 4 * KIB, 256 * KIB, 300 * KIB, MIB, 8 * MIB, 64 * MIB]


def window(hosts, step_bytes, round_trip, **more):
    return Setting(Topology.of(hosts), round_trip=round_trip, **more).window(step_bytes)


@pytest.mark.parametrize("round_trip", [0, 1e-4, 0.005])
def test_on_a_short_link_the_window_holds_32_mib_in_2_to_128_steps(round_trip):
    found = [window(TWO_HOSTS, step, round_trip) for step in STEPS]
    assert found == [128, 128, 128, 128, 109, 32, 4, 2]


def test_on_a_long_link_it_holds_two_round_trips_of_25_gbit_a_second():
    assert [window(TWO_HOSTS, MIB, seconds) for seconds in (0.01, 0.02, 0.04)] == [59, 119, 238]


@pytest.mark.parametrize("gpus", [False, True])
@pytest.mark.parametrize("step", STEPS)
def test_it_never_shrinks_with_the_round_trip_and_holds_256_mib_at_most(step, gpus):
    found = [window(TWO_HOSTS, step, seconds, gpus=gpus) for seconds in ROUND_TRIPS]
    assert found == sorted(found) and found[0] < found[-1] <= 1024
    assert found[-1] * step <= 256 * MIB


@pytest.mark.parametrize(("gpus", "least"), [(False, 2), (True, 3)])
def test_steps_that_are_larger_than_the_bound_still_overlap(gpus, least):
    assert window(TWO_HOSTS, 512 * MIB, 1, gpus=gpus) == least


@pytest.mark.parametrize("hosts", [[[2]], [[1, 1]]])
@pytest.mark.parametrize("gpus", [False, True])
def test_within_a_host_a_distant_orchestrator_changes_nothing(hosts, gpus):
    assert len({window(hosts, 256 * KIB, seconds, gpus=gpus) for seconds in ROUND_TRIPS}) == 1


def test_gpus_get_more_than_three_steps_only_on_a_long_link_and_where_they_need_no_slab():
    assert [window(TWO_HOSTS, 8 * MIB, seconds, gpus=True) for seconds in (1e-3, 0.1)] == [3, 32]
    assert window([[1, 1], [1]], 8 * MIB, 0.1, gpus=True) == 3
