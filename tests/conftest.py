import logging

import pytest
from hypothesis import HealthCheck, settings

from tests import variant

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--encrypt", action="store_true", help="give the kits' jobs encrypt=True")
    parser.addoption("--streams", type=int, metavar="N", help="give the kits' jobs streams=N")


def pytest_configure(config):
    for name in "encrypt", "streams":
        if value := config.getoption(name):
            variant.CHOSEN[name] = value
    if config.getoption("encrypt") and not variant.HAS_TLS:
        raise pytest.UsageError("--encrypt needs collective._tls, which is not built")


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


@pytest.fixture
def patient_streams(monkeypatch):
    """A stream that is slow to be made is left out, which a busy machine must not cause."""
    monkeypatch.setattr("collective.transport.streams._SPARE_SECONDS", 30)
