"""The clients behind one process group, and how their ranks meet through torch's store."""

import sys
import threading
from typing import Any

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from collective.client import Client
from collective.config import Config, choose
from collective.errors import CollectiveError
from collective.extension import TorchBootstrap, set_default_timeout
from collective.startup import Coordinator
from collective.torch.errors import for_torch


class Clients:
    """A client has one device, so a group has one for the CPU and, once needed, one for a GPU.

    Each is a job of its own, because only a new group's members take part in making it.
    """

    def __init__(self, store: Store, rank: int, size: int, timeout: float) -> None:
        self.store: Any = store
        self._rank, self._size, self._timeout = rank, size, timeout
        self._coordinators: list[Coordinator] = []
        self._opening = threading.Lock()
        self._gpu: Client | None = None
        try:
            self.cpu = self._open("cpu")
        except CollectiveError as error:
            raise for_torch(error) from None

    def of(self, tensor: Any) -> Client:
        """The client for a collective on this tensor. The first on a GPU waits for all ranks."""
        if not getattr(tensor, "is_cuda", False):
            return self.cpu
        with self._opening:
            if self._gpu is None:
                try:
                    self._gpu = self._open_gpu(str(tensor.device))
                except CollectiveError as error:
                    raise for_torch(error) from None
            return self._gpu

    def set_timeout(self, seconds: float) -> None:
        self._timeout = seconds
        for coordinator in self._coordinators:
            set_default_timeout(coordinator.client, seconds)

    def close(self) -> None:
        """Called while an exception unwinds, it fails the others' calls with that one's text."""
        error, self.store = sys.exception(), None
        for coordinator in reversed(self._coordinators):
            coordinator.__exit__(None, error, None)

    def abort(self) -> None:
        self.store = None
        for closing in [coordinator.close(timeout=0) for coordinator in self._coordinators]:
            closing.wait()

    def _open_gpu(self, device: str) -> Client:
        # This has a place among the CPU's calls, so a rank that passed a CPU tensor instead, or has
        # died, is named at once.
        self.cpu.all_gather({"the first CUDA tensor": device}, ragged=True).wait()
        return self._open(device)

    def _open(self, device: str) -> Client:
        bootstrap = TorchBootstrap(
            lambda: self.store,
            f"collective/{device.partition(':')[0]}",
            near=_host_of(self.store),
            name="torch's store",
        )
        coordinator = Coordinator(self._config(device), bootstrap).__enter__()
        self._coordinators.append(coordinator)
        # Until rank 0 has left the bootstrap, it could answer the next group of the same name.
        try:
            coordinator.client.barrier(name="init_process_group").wait()
        except BaseException as error:
            coordinator.__exit__(None, error, None)
            raise
        return coordinator.client

    def _config(self, device: str) -> Config:
        torchs: dict[str, Any] = {
            "devices": [device],
            "num_nodes": self._size,
            "node_rank": self._rank,
            "timeout": self._timeout,
            "address": None,
            "serve": None,
            "join": False,
        }
        usual: dict[str, Any] = {"connect_timeout": self._timeout}
        return Config(**usual | choose(None, True, torchs))


def _host_of(store: Any) -> str:
    """A host that all ranks can reach. A store that names none keeps the group on loopback."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return str(store.host) if isinstance(store, TCPStore) else "127.0.0.1"
