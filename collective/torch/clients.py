"""The clients behind one process group, and how their ranks meet through torch's store."""

import sys
import threading
from typing import Any

import torch.distributed as dist

from collective.client import Client
from collective.config import Config, choose
from collective.errors import CollectiveError
from collective.extension import TorchBootstrap, host_of_store, set_default_timeout, set_role
from collective.startup import Coordinator
from collective.torch.errors import UsageError, for_torch


class Clients:
    """A client has one device, so a group has one for the CPU and, once needed, one for a GPU.

    Each is a job of its own, because only a new group's members take part in making it.
    """

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self.store: Any = store
        self._rank, self._size, self._timeout = rank, size, timeout
        self._role = (
            f"torch's rank {dist.get_rank()}, in a sub-group"
            if dist.is_initialized()
            else "torch's default group"
        )
        self._coordinators: list[Coordinator] = []
        self._opening, self._is_opening = threading.RLock(), False
        self._gpu: Client | None = None
        try:
            self.cpu = self._open("cpu")
        except CollectiveError as error:
            raise for_torch(error) from None

    def of(self, tensor: Any) -> Client:
        """Return the client for a call on this tensor. The first on a GPU waits for all ranks."""
        if not getattr(tensor, "is_cuda", False):
            return self.cpu
        with self._opening:
            if self._gpu is None and self._is_opening:
                complaint = "a signal handler has interrupted this group's first call on a GPU."
                raise UsageError(f"rank {self._rank}: {complaint}", [self._rank])
            if self._gpu is None:
                try:
                    self._is_opening = True
                    # This has a place among the CPU's calls, so a rank that passed a CPU tensor
                    # instead, or has died, is named at once.
                    device = str(tensor.device)
                    self.cpu.all_gather({"the first CUDA tensor": device}, ragged=True).wait()
                    self._gpu = self._open(device)
                except CollectiveError as error:
                    raise for_torch(error) from None
                finally:
                    self._is_opening = False
            return self._gpu

    def set_timeout(self, seconds: float) -> None:
        self._timeout = seconds
        for coordinator in self._coordinators:
            set_default_timeout(coordinator.client, seconds)

    def close(self) -> None:
        """Leave. If an exception is unwinding, the other ranks' calls fail with its text."""
        error, self.store = sys.exception(), None
        for coordinator in reversed(self._coordinators):
            coordinator.__exit__(None, error, None)

    def abort(self) -> None:
        self.store = None
        for closing in [coordinator.close(timeout=0) for coordinator in self._coordinators]:
            closing.wait()

    def _open(self, device: str) -> Client:
        # A store that names no host keeps the group on loopback.
        bootstrap = TorchBootstrap(
            lambda: self.store,
            f"collective/{device.partition(':')[0]}",
            near=host_of_store(self.store) or "127.0.0.1",
            name="torch's store",
        )
        coordinator = Coordinator(self._config(device), bootstrap)
        set_role(coordinator, self._role)
        self._coordinators.append(coordinator.__enter__())
        # Until rank 0 has left the store, it could answer the next group of the same name.
        try:
            coordinator.client.barrier(name="init_process_group").wait()
        except BaseException as error:
            coordinator.__exit__(None, error, None)
            raise
        return coordinator.client

    def _config(self, device: str) -> Config:
        """Variables set what torch does not. Its time-out is only a default for connecting."""
        place = {"devices": [device], "num_nodes": self._size, "node_rank": self._rank}
        torchs = {**place, "timeout": self._timeout, "address": None, "serve": None, "join": False}
        return Config(**{"connect_timeout": self._timeout, **choose(None, True, torchs)})
