from tests.values.kit import pair  # noqa: F401
