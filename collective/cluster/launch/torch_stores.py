"""The stores that torch keeps at MASTER_PORT. torch is imported only under torchrun."""

import importlib
import sys
from datetime import timedelta
from typing import Any

from collective.address import Address
from collective.cluster.launch.bootstrap import BootstrapStore
from collective.cluster.launch.master import bootstrap_host
from collective.cluster.launch.torch_bootstrap import TorchBootstrap
from collective.errors import ConfigError

_LONGEST_SECONDS = 7 * 24 * 3600

# A store that this process serves is shared with a later init_process_group, which a faster rank
# may already have begun, so it is never closed.
_served: list[Any] = []


def has_process_group(size: int) -> bool:
    """Return whether the script has already started torch.distributed, with this many ranks."""
    dist = sys.modules.get("torch.distributed")
    return bool(
        dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() == size
    )


def process_group_bootstrap(key: str) -> BootstrapStore:
    dist = sys.modules["torch.distributed"]
    store = dist.distributed_c10d._get_default_store()
    near = host_of_store(store)
    return TorchBootstrap(lambda: store, key, near=near, name="torch.distributed's store")


def host_of_store(store: Any) -> str | None:
    """Return a bootstrap store's `near` for this store of torch's, if a `TCPStore` is under it."""
    dist = sys.modules["torch.distributed"]
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return bootstrap_host(str(store.host)) if isinstance(store, dist.TCPStore) else None


def torchrun_bootstrap(master: Address, serve: bool, seconds: float, key: str) -> BootstrapStore:
    """The agent serves the store, unless it has left that to rank 0."""
    try:
        # An import on the bootstrap store's thread could meet the script's own half-way.
        dist = importlib.import_module("torch.distributed")
    except ImportError as error:
        raise ConfigError(
            f"torchrun's store needs torch in this environment ({error}). "
            "Install it, or set COLLECTIVE_ADDRESS and COLLECTIVE_TOKEN."
        ) from error

    def open_store() -> Any:
        store = dist.TCPStore(
            master.host,
            master.port,
            is_master=serve,
            timeout=timedelta(seconds=min(seconds + 1, _LONGEST_SECONDS)),
            wait_for_workers=False,
            multi_tenant=True,
        )
        if serve:
            _served.append(store)
        return store

    near = bootstrap_host(master.host)
    return TorchBootstrap(open_store, key, near=near, name=f"torchrun's store at {master}")
