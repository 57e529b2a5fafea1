"""`collective metrics`: an HTTP server that asks the jobs whenever Prometheus asks it."""

import asyncio
import contextlib
import logging
import math
import signal
import socket
import threading
import time
from collections.abc import Iterable

from collective.cli.jobs import Data, fetch
from collective.config import Config, resolve
from collective.errors import AuthError, CollectiveError, ConfigError, printable
from collective.extension import Address, Question, parse_address

try:
    from prometheus_client import start_http_server
    from prometheus_client.core import CollectorRegistry, Metric
except ModuleNotFoundError:
    raise ConfigError(
        "`collective metrics` needs prometheus_client: pip install 'collective-runtime[metrics]'"
    ) from None

from collective.cli.measures import Measures

log = logging.getLogger("collective.metrics")

# However many ask the server, it leaves the jobs alone for this long after each query.
_FRESH_SECONDS = 1.0
# Prometheus gives up on a scrape after 10 s by default.
_QUERY_SECONDS = 8.0
# An HTTP client that stalls for this long is dropped.
_CLIENT_SECONDS = 10.0


class _Collector:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._measures = Measures()
        self._lock = threading.Lock()
        self._asked = -math.inf
        self._trouble: str | None = None

    def collect(self) -> Iterable[Metric]:
        with self._lock:
            if time.monotonic() - self._asked >= _FRESH_SECONDS:
                self.refresh()
            return self._measures.families()

    def refresh(self) -> None:
        """Ask the jobs. A wrong token is raised the first time, since waiting will not mend it."""
        status, trouble = None, None
        try:
            status = asyncio.run(self._ask_jobs())
        except (CollectiveError, OSError) as error:
            trouble = str(error) or f"there was no answer within {_QUERY_SECONDS:g} s."
            if isinstance(error, AuthError) and self._asked == -math.inf:
                raise
        if trouble != self._trouble:
            log.warning("%s", printable(trouble or "there is an answer again."))
        self._asked, self._trouble = time.monotonic(), trouble
        self._measures.update(status, self._asked)

    async def _ask_jobs(self) -> Data:
        async with asyncio.timeout(_QUERY_SECONDS):
            return await fetch(self._config, Question(counters=True))


def serve_metrics(options: Data, listen: str) -> None:
    """Serve until Ctrl-C or SIGTERM. The URL goes to standard output once it can be fetched."""
    where = parse_address(listen)
    config = resolve(num_nodes=1, node_rank=None, join=False, **options)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    collector, registry = _Collector(config), CollectorRegistry()
    collector.refresh()
    registry.register(collector)
    socket.setdefaulttimeout(_CLIENT_SECONDS)
    try:
        server, thread = start_http_server(where.port, where.host, registry)
    except OSError as error:
        raise ConfigError(f"cannot listen at {where}: {error.strerror or error}.") from None
    # By default a client that stalls or hangs up costs a traceback.
    server.handle_error = lambda *_: None  # type: ignore[method-assign]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        print(f"serving at http://{Address(where.host, server.server_port)}/metrics", flush=True)
        thread.join()
