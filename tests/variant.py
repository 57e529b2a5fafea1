"""Jobs with encryption and streams, which pytest's `--encrypt` and `--streams` make of any."""

import importlib.util

import pytest

from collective.config import MIN_KEY_CHARACTERS

HAS_CORE = importlib.util.find_spec("collective._core") is not None
HAS_TLS = HAS_CORE and importlib.util.find_spec("collective._tls") is not None
needs_core = pytest.mark.skipif(not HAS_CORE, reason="the C core is not built")
needs_tls = pytest.mark.skipif(not HAS_TLS, reason="collective._tls is not built")

TOKEN = "a token that is long enough for a key"
ENCRYPTED = {"encrypt": True, "token": TOKEN}
# These are a test's options in the clear and under TLS.
EITHER_WAY = [
    pytest.param({}, id="clear"),
    pytest.param(ENCRYPTED, id="encrypted", marks=needs_tls),
]

# tests/conftest.py fills this in.
CHOSEN = {}


def varied(options):
    """Return the options of a process with the chosen ones added. A test's own come first.

    Encryption takes a long token, so a short or missing one is padded.
    """
    result = CHOSEN | options
    if CHOSEN.get("encrypt") and "encrypt" not in options:
        result["token"] = (options.get("token") or "").ljust(MIN_KEY_CHARACTERS, "#")
    return result


def lanes(transport="tcp"):
    """Return how many TCP connections join two nodes on a short link."""
    return 1 if transport == "python" else CHOSEN.get("streams", 1)
