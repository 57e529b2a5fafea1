import logging

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_stray_errors(caplog):
    """An exception that escapes an actor, a task or a callback fails the test that caused it."""
    yield
    records = [record for phase in ("setup", "call") for record in caplog.get_records(phase)]
    assert [record.getMessage() for record in records if record.levelno >= logging.ERROR] == []


@pytest.fixture(autouse=True)
def log_level():
    """`collective serve` raises the level of detail, which must not reach the next test."""
    logger = logging.getLogger("collective")
    level = logger.level
    yield
    logger.setLevel(level)
