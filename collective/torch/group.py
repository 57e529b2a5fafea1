"""The `ProcessGroup`, which passes calls to the `Backend`, through torch's dispatcher or past it.

torch's own class wraps a `Work` from Python in one that can only be waited for: `is_completed`
stays False for ever, and `recv` cannot learn its sender. So the methods here return the `Work` that
the backend made.
"""

# Each method takes all of torch's overloads at once, which its stubs cannot express.
# mypy: disable-error-code="override, assignment"

import os
from collections.abc import Callable
from datetime import timedelta
from types import MethodType
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch._C import _len_torch_dispatch_stack

from _collective_torch import NAME
from collective.client import Client
from collective.torch.backend import Backend, Method, dispatching
from collective.torch.direct import unless_seen
from collective.torch.errors import UsageError
from collective.torch.work import TorchWork


class Operator(NamedTuple):
    """A call's name in `torch.ops.c10d`, and its earlier name as a method of the group."""

    op: str
    formerly: str | None = None


# These go by the name of the backend's method.
OPERATORS = {
    "allreduce": Operator("allreduce_"),
    "allreduce_coalesced": Operator("allreduce_coalesced_"),
    "reduce": Operator("reduce_"),
    "broadcast": Operator("broadcast_"),
    "reduce_scatter": Operator("reduce_scatter_"),
    "reduce_scatter_single": Operator("_reduce_scatter_base_", "_reduce_scatter_base"),
    "reduce_scatter_single_coalesced": Operator(
        "reduce_scatter_tensor_coalesced_", "reduce_scatter_tensor_coalesced"
    ),
    "allgather": Operator("allgather_"),
    "allgather_coalesced": Operator("allgather_coalesced_"),
    "all_gather_single": Operator("_allgather_base_", "_allgather_base"),
    "all_gather_single_coalesced": Operator(
        "allgather_into_tensor_coalesced_", "allgather_into_tensor_coalesced"
    ),
    "gather": Operator("gather_"),
    "scatter": Operator("scatter_"),
    "alltoall": Operator("alltoall_"),
    "all_to_all_single": Operator("alltoall_base_", "alltoall_base"),
    "barrier": Operator("barrier"),
    "send": Operator("send"),
    "recv": Operator("recv_"),
    "recv_anysource": Operator("recv_any_source_"),
}


def through_dispatcher(name: str) -> Method:
    """Return a method that calls torch's own of this name, or of the name that it had formerly."""
    if not hasattr(dist.ProcessGroup, name):
        name = str(OPERATORS[name].formerly)
    inner = getattr(dist.ProcessGroup, name)

    def method(self: "ProcessGroup", *args: Any, **kwargs: Any) -> Any:
        made: list[TorchWork] = []
        outer = dispatching.made
        try:
            dispatching.made = made
            is_seen = self._carrier is None or _len_torch_dispatch_stack()
            wrapped = inner(self if is_seen else self._carrier, *args, **kwargs)
        finally:
            dispatching.made = outer
        # A call on meta tensors never reaches the backend, and a mode may add calls of its own.
        return made[0] if len(made) == 1 else wrapped

    # pybind11 takes this for a call of `super()` only if it is made under the method's own name.
    method.__code__ = method.__code__.replace(co_name=name)
    return method


def add_calls(group: type, method_for: Callable[[str], Method]) -> None:
    """Give a subclass of `ProcessGroup` a method for each operator, under both of its names."""
    for name, operator in OPERATORS.items():
        setattr(group, name, method := method_for(name))
        if operator.formerly:
            setattr(group, operator.formerly, _former_name(operator.formerly, method))


def _former_name(name: str, method: Method) -> property:
    """If C++ finds no override under the new name it tries this one, and would come round again."""

    def get(self: "ProcessGroup") -> Any:
        is_passing = dispatching.made is not None
        return getattr(super(ProcessGroup, self), name) if is_passing else MethodType(method, self)

    return property(get)


class ProcessGroup(dist.ProcessGroup):
    """What `init_process_group("collective")` and `new_group` return, on any version of torch."""

    # If there is one, this group stands for ours in the dispatcher, unless a mode would see it.
    _carrier: Any = None
    # The flight recorder and hooks see only the calls that go through the dispatcher.
    _has_watchers = False

    def __init__(self, backend: Backend, store: Any) -> None:
        self.clients = clients = backend.clients
        super().__init__(clients.cpu.rank, clients.cpu.world_size)  # type: ignore[call-arg]
        self._backend, self._store = backend, store

    # torch's own rank and size are constants, but those of an elastic job change.

    def getRank(self) -> int:
        return self.clients.cpu.rank

    def getSize(self) -> int:
        return self.clients.cpu.world_size

    rank, size = getRank, getSize

    def regroup(self, client: Client) -> None:
        self._backend.regroup(client)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Wait in a plain barrier, since every barrier names all the ranks that are late."""
        limit = timedelta(seconds=timeout) if isinstance(timeout, float) else timeout
        self.barrier(timeout=limit or timedelta(0)).wait()

    def _start_coalescing(self, device: Any) -> None:
        self._backend.start_coalescing()

    def _end_coalescing(self, device: Any) -> TorchWork:
        return self._backend.end_coalescing()

    def set_timeout(self, timeout: timedelta) -> None:
        self._backend.set_timeout(timeout)

    def split_group(self, *args: Any, **kwargs: Any) -> NoReturn:
        """torch's own method would crash the process."""
        complaint = "a group cannot be split or merged; call torch.distributed.new_group instead."
        raise UsageError(f"rank {self.rank()}: {complaint}", [self.rank()])

    merge_remote_group = split_group

    def _enable_collectives_timing(self) -> None:
        """As on Gloo, this does nothing."""

    def shutdown(self) -> None:
        self._let_go()
        self._backend.shutdown()

    def abort(self) -> None:
        self._let_go()
        self._backend.abort()

    def getBackendName(self) -> str:
        return NAME

    def _get_backend_name(self) -> str:
        """Under any other name, a rank with no shard of a `ShardedTensor` asks for its GPU."""
        return "gloo"

    def get_group_store(self) -> Any:
        return self._store

    def _get_sequence_number_for_group(self) -> int:
        return self._backend._get_sequence_number_for_group()

    def _set_sequence_number_for_group(self) -> None:
        self._backend._set_sequence_number_for_group()

    def _let_go(self) -> None:
        """A store may be a server, whose port the next default group needs."""
        self._store = None


def device_types() -> list[torch.device]:
    return [torch.device("cpu"), *([torch.device("cuda")] if torch._C._has_cuda else [])]


def _on_both(name: str) -> Method:
    def method(self: "BackedGroup", *args: Any, **kwargs: Any) -> None:
        self._has_watchers = True
        for group in self, self._carrier:
            getattr(dist.ProcessGroup, name)(group, *args, **kwargs)

    return method


class BackedGroup(ProcessGroup):
    """From torch 2.14 on, the group registers its backend, and the dispatcher finds it there.

    Gloo writes to the flight recorder by itself, and other backends through a hook. That hook waits
    for the GIL under its mutex, and a subclass's calls would wait for the mutex under the GIL. So
    the hook is on a carrier of torch's own class, whose calls let go of the GIL.
    """

    def __init__(self, backend: Backend, store: Any) -> None:
        super().__init__(backend, store)
        c10d: Any = torch._C._distributed_c10d
        self._carrier = c10d.ProcessGroup(self.rank(), self.size())
        custom = dist.ProcessGroup.BackendType.CUSTOM
        for group in self, self._carrier:
            group._set_default_backend(custom)
            for device in device_types():
                group._register_backend(device, custom, backend)  # type: ignore[arg-type]
        self._recorder: Any = None
        # torch does this for the group that it knows.
        if os.environ.get("TORCH_DIST_NAN_CHECK") == "1":
            c10d.NanCheckHook.attach(self._carrier)
            self._has_watchers = True

    def _set_group_desc(self, description: str) -> None:
        """torch has named the group by now, and the recorder reads both as it is attached."""
        c10d: Any = torch._C._distributed_c10d
        for group in self, self._carrier:
            c10d.ProcessGroup._set_group_desc(group, description)
        if self._recorder is None and os.environ.get("TORCH_FR_BUFFER_SIZE") != "0":
            self._recorder, self._has_watchers = c10d.FlightRecorderHook.attach(self._carrier), True

    register_pre_hook = _on_both("register_pre_hook")
    register_post_hook = _on_both("register_post_hook")
    unregister_pre_hook = _on_both("unregister_pre_hook")
    unregister_post_hook = _on_both("unregister_post_hook")

    def gather_single(self, *args: Any, **kwargs: Any) -> TorchWork:
        """The dispatcher cannot reach this method of a backend in Python."""
        return self._backend.gather_single(*args, **kwargs)

    gather_into_tensor = gather_single

    def _let_go(self) -> None:
        super()._let_go()
        if self._recorder:
            self._recorder.remove()


def _method(name: str) -> Method:
    dispatched = through_dispatcher(name)
    return unless_seen(name, dispatched, profiled=dispatched)


add_calls(BackedGroup, _method)
