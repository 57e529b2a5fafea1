"""A MASTER_ADDR that means "this host", in a job that may have others.

Launch scripts often give rank 0 `localhost` or `0.0.0.0`, and the other hosts its real address.
That works with torch's store, which listens on every interface whatever it is told.
"""

import contextlib

from collective.address import is_loopback, is_wildcard
from collective.cluster.launch.families import Launcher, detect
from collective.cluster.launch.variables import master_address
from collective.errors import ConfigError

# A listener at this host takes IPv4 too.
EVERY_INTERFACE = "::"


def means_this_host(host: str) -> bool:
    return is_loopback(host) or is_wildcard(host)


def is_on_one_host(launcher: Launcher | None) -> bool:
    """Return whether the launcher shows every rank on this host."""
    return bool(launcher and launcher.size and launcher.local_size == launcher.size)


def all_on_this_host(num_nodes: int) -> bool:
    """Return whether this process has a launcher that shows so many ranks, all on this host.

    A launcher with fewer has started something else, such as one host's part of a Ray cluster.
    """
    with contextlib.suppress(ConfigError):
        if (launcher := detect()) and is_on_one_host(launcher):
            return (launcher.size or 0) >= num_nodes
    return False


def bootstrap_host(store_host: str) -> str:
    """Return a bootstrap store's `near`, given the host at which this process reaches the store."""
    if not means_this_host(store_host):
        return store_host
    # Where the variables are faulty, the store did not come from them.
    with contextlib.suppress(ConfigError):
        master = master_address()
        if master and master.host == store_host.lower() and not is_on_one_host(detect()):
            return EVERY_INTERFACE
    return store_host if is_loopback(store_host) else "127.0.0.1"
