import pytest

from tests.channels.kit import Party


@pytest.fixture
def party():
    with Party() as party:
        yield party


@pytest.fixture(params=["tcp", "auto"])
def either(request):
    """A party whose versions go through connections, and one that shares them in memory."""
    with Party(request.param) as party:
        yield party
