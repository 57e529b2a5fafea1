from tests.cuda.fixtures import machine  # noqa: F401
