"""TLS 1.3 on a connection, keyed by the token. `core/tls/tls.c` has OpenSSL do it."""

import hmac
import importlib
import socket
from typing import Any

from collective.errors import ConfigError
from collective.transport import sockets
from collective.transport.bundle import Bundle

# An end renews its sending key after this many records, which is 1 GiB at most, or seconds.
# RFC 8446 allows AES-GCM about 360 times as many.
RENEWAL_RECORDS = 1 << 16
RENEWAL_SECONDS = 3600.0

MISSING = (
    "this installation was built without OpenSSL. Install a C compiler and OpenSSL's headers "
    "(libssl-dev or openssl-devel), and then reinstall with `pip install --force-reinstall "
    "--no-cache-dir`."
)


def require() -> Any:
    """Return the module that does the work, or raise a ConfigError."""
    try:
        importlib.import_module("collective._core")
        return importlib.import_module("collective._tls")
    except ModuleNotFoundError:
        raise ConfigError(f"encrypt=True cannot work, as {MISSING}") from None
    except ImportError as error:
        raise ConfigError(f"encrypt=True cannot work, as OpenSSL does not load: {error}.") from None


async def secure(sock: socket.socket, token: str | None, *, dials: bool) -> Bundle:
    """Return the connection under TLS. If the other end lacks the key, the errno is EBADMSG."""
    if not token:
        raise ValueError("TLS needs a token")
    # The label keeps the key apart from the handshake's proofs, which the token signs too.
    key = hmac.digest(token.encode(errors="surrogatepass"), b"collective TLS 1.3 key", "sha256")
    cipher, bundle = require().cipher, Bundle(sock)
    bundle.core.encrypt(cipher, key, dials, RENEWAL_RECORDS, RENEWAL_SECONDS)
    while not bundle.core.shake_hands():
        await sockets.readable(sock)
    return bundle
