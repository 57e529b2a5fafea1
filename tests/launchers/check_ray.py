"""One Ray instance in the sandbox runs all of ray_driver.py."""

import importlib.util
import json

import pytest


@pytest.fixture(scope="module")
def output(sandbox):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("needs the ray extra")
    return sandbox.run("python tests/launchers/ray_driver.py", RAY_USAGE_STATS_ENABLED=0)


@pytest.fixture(scope="module")
def found(output):
    return json.loads(output.partition("found: ")[2].partition("\n")[0])


def test_the_example_fits_its_line(output):
    assert all(f"rank {rank}: weights [2.0, -3.0]" in output for rank in range(2))


def test_a_name_serves_again_and_again(found):
    assert found["again"] == [[3, 3, 3]] * 2


def test_jobs_of_different_names_form_side_by_side(found):
    assert found["side by side"] == [[1, 1], [1, 1]]


def test_an_actor_that_never_comes_is_named(found):
    for rank, error in enumerate(found["alone"]):
        assert error.startswith("CollectiveTimeoutError") and f"node {1 - rank}" in error


def test_a_name_that_is_being_used_is_refused(found):
    assert found["taken"].startswith("ConfigError") and "its own name" in found["taken"]


def test_options_that_ray_decides_are_refused(found):
    assert found["address"].startswith("ConfigError") and "address=" in found["address"]


def test_a_killed_actor_is_named(found):
    assert found["killed"].startswith("PeerLostError") and "rank 1" in found["killed"]


def test_no_named_actor_is_left(found):
    assert found["left"] == []
