"""The clients behind one process group, and the node that they are views on."""

import itertools
import os
import sys
import threading
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from collective.client import Client
from collective.config import Config, choose
from collective.errors import CollectiveError
from collective.extension import (
    TorchBootstrap,
    break_group,
    host_of_store,
    is_on_one_host,
    is_success,
    open_view,
    set_default_timeout,
    set_role,
)
from collective.startup import Coordinator
from collective.torch.errors import UsageError, for_torch


class Node:
    """This process's node in a job, whose ranks meet through torch's store."""

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        # Variables set what torch does not. Its time-out is only a default for connecting.
        place = {"devices": ["cpu"], "num_nodes": size, "node_rank": rank}
        torchs = {**place, "timeout": timeout, "address": None, "serve": None, "join": False}
        options = choose(None, True, torchs)
        self._connect_timeout: float | None = options.get("connect_timeout")
        self._made = Counter[object]()
        self._store = store
        # A store that names no host keeps the job on loopback.
        near = host_of_store(store) or "127.0.0.1"
        bootstrap = TorchBootstrap(
            lambda: self._store, "collective/cpu", near=near, name="torch's store"
        )
        self._coordinator = Coordinator(
            Config(**{"connect_timeout": timeout, **options}), bootstrap
        )
        role = "torch's default group"
        if dist.is_initialized():
            role = f"torch's rank {dist.get_rank()}, in a sub-group"
        set_role(self._coordinator, role)
        self.client = self._coordinator.__enter__().client
        # Until rank 0 has left the store, it could answer the next group of the same name.
        try:
            self.client.barrier(name="init_process_group").wait()
        except BaseException as error:
            self.close(error)
            raise

    def number_for(self, ranks: Sequence[int]) -> int:
        """The members count alike. torch's names for groups may repeat, or differ between them."""
        self._made[key := tuple(ranks)] += 1
        return self._made[key]

    def view(
        self, key: object, ranks: Sequence[int], devices: Sequence[str], timeout: float
    ) -> Client:
        """Make a group of these ranks, and wait until all of them have."""
        client = open_view(self.client, key, ranks, devices).wait()
        try:
            set_default_timeout(client, timeout)
            client.barrier(name="new_group", timeout=self._connect_timeout).wait()
        except BaseException as error:
            break_group(client, error)
            client.close(timeout=0)
            raise
        return client

    def close(self, error: BaseException | None) -> None:
        self._store = None
        self._coordinator.__exit__(None, error, None)

    def abort(self) -> None:
        self._store = None
        self._coordinator.close(timeout=0).wait()


class Clients:
    """A client has one device, so a group has one for the CPU and, once needed, one for a GPU.

    `ranks` are the group's ranks in the node's job, and `number` tells it from other groups of the
    same ranks. The group that began the job also ends it.
    """

    def __init__(
        self, node: Node, cpu: Client, number: int, ranks: Sequence[int], timeout: float
    ) -> None:
        self.cpu = cpu
        self._node, self._number, self._ranks, self._timeout = node, number, ranks, timeout
        self._gpu_attempts = itertools.count()
        self._opening, self._is_opening = threading.RLock(), False
        self._gpu: Client | None = None

    @classmethod
    def of_new_job(cls, store: Any, rank: int, size: int, timeout: float) -> "Clients":
        try:
            node = Node(store, rank, size, timeout)
        except CollectiveError as error:
            raise for_torch(error) from None
        return cls(node, node.client, 0, range(size), timeout)

    def view(self, ranks: Sequence[int], timeout: float) -> "Clients":
        """Return the clients of another group on the same node."""
        number = self._node.number_for(ranks)
        try:
            cpu = self._node.view(number, ranks, ["cpu"] * len(ranks), timeout)
        except CollectiveError as error:
            raise for_torch(error) from None
        return Clients(self._node, cpu, number, ranks, timeout)

    def can_overlap(self) -> bool:
        """Return whether a call can advance beside the computing without taking a core from it."""
        job = self._node.client
        busy = job.world_size * torch.get_num_threads()
        return not is_on_one_host(job) or busy < len(os.sched_getaffinity(0))

    def on_gpu(self, device: str) -> Client:
        """Return the client for a call on a CUDA tensor. The first waits for all ranks."""
        with self._opening:
            if self._gpu is None and self._is_opening:
                complaint = "a signal handler has interrupted this group's first call on a GPU."
                raise UsageError(f"rank {self.cpu.rank}: {complaint}", [self.cpu.rank])
            if self._gpu is None:
                try:
                    self._is_opening = True
                    self._gpu = self._open_gpu(device)
                except CollectiveError as error:
                    raise for_torch(error) from None
                finally:
                    self._is_opening = False
            return self._gpu

    @property
    def timeout(self) -> timedelta:
        return timedelta(seconds=self._timeout)

    def set_timeout(self, seconds: float) -> None:
        self._timeout = seconds
        for client in self._opened():
            set_default_timeout(client, seconds)

    def close(self) -> None:
        """Leave. If an exception is unwinding, the other ranks' calls fail with its text."""
        error = sys.exception()
        if self.cpu is self._node.client:
            return self._node.close(error)
        for client in self._opened():
            if error is not None and not is_success(error):
                break_group(client, error)
            client.close().wait()

    def abort(self) -> None:
        if self.cpu is self._node.client:
            return self._node.abort()
        for closing in [client.close(timeout=0) for client in self._opened()]:
            closing.wait()

    def _opened(self) -> list[Client]:
        return [self.cpu] if self._gpu is None else [self._gpu, self.cpu]

    def _open_gpu(self, device: str) -> Client:
        # This has a place among the CPU's calls, so a rank that passed a CPU tensor instead, or
        # has died, is named at once.
        key = "the first CUDA tensor"
        firsts: list[dict[str, str]] = self.cpu.all_gather({key: device}, ragged=True).wait()
        devices = [first[key] for first in firsts]
        view = self._number, next(self._gpu_attempts)
        return self._node.view(view, self._ranks, devices, self._timeout)
