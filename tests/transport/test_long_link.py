"""A job on a link that really delays packets, between network namespaces made here."""

import pytest

from benchmarks import shaped
from tests.variant import HAS_TLS, needs_core

pytestmark = needs_core


def reports(round_trip, **variables):
    terms = {"round_trip": round_trip, "variables": variables, "timeout": 100}
    (found,) = shaped.shaped_nodes(3, 1e9, "tests.transport.far_node", **terms)
    return found["nodes"]


def test_a_long_link_gets_more_streams_and_a_wider_window_and_keeps_the_bits():
    """Three nodes make the order of a sum show. Only node 0 is far from the others."""
    if not shaped.can_delay():
        pytest.skip(shaped.NO_DELAY)
    near, far = reports(0), reports(0.03, COLLECTIVE_ENCRYPT=str(HAS_TLS))
    assert [[node["streams"] for node in job] for job in (near, far)] == [[1, 0, 1], [16, 0, 1]]
    assert {node["window"] for node in near} == {128}
    (window,) = {node["window"] for node in far}
    assert 1024 >= window > 700
    assert all(node["bits"] == near[0]["bits"] for node in near + far)
