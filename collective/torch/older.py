"""The `ProcessGroup` up to torch 2.13, whose dispatcher cannot call a `Backend` in Python.

A call that goes through the dispatcher carries a dispatch key that is otherwise unused, below the
modes' and above the devices', and a kernel on that key calls the backend. No other group's calls
meet these kernels.
"""

# mypy: disable-error-code="override, assignment, no-untyped-call"

import functools
import threading
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist

from collective.torch.backend import Backend, Method, dispatching
from collective.torch.direct import unless_seen
from collective.torch.group import (
    OPERATORS,
    ProcessGroup,
    add_calls,
    device_types,
    through_dispatcher,
)

_C: Any = torch._C
_KEY_NAME = "CustomRNGKeyId"
_KEY = _C._parse_dispatch_key(_KEY_NAME)


class _Pending(threading.local):
    """This is the call in the dispatcher: its group, its operator, and what makes it of tensors."""

    call: tuple[ProcessGroup, str, Callable[..., Any]] | None = None


_pending = _Pending()


class OlderGroup(ProcessGroup):
    """It also answers for the C++ `Backend` that it cannot have."""

    supports_splitting = supports_coalescing = supports_time_estimate = supports_shrinking = False
    use_pg_for_symm_mem_rendezvous = False
    _set_default_timeout = ProcessGroup.set_timeout

    def __init__(self, backend: Backend, store: Any) -> None:
        super().__init__(backend, store)
        self._name = self._description = ""

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def options(self) -> Any:
        return self._backend.options

    @property
    def _device_types(self) -> list[torch.device]:
        return device_types()

    def _get_backend(self, device: Any) -> Self:
        return self

    def supports_tensor_alloc(self, device: Any) -> bool:
        return False


def _method(name: str) -> Method:
    direct, dispatched = getattr(Backend, name), through_dispatcher(name)
    label = f"c10d::{OPERATORS[name].op}"

    def with_key(self: OlderGroup, *args: Any, **kwargs: Any) -> Any:
        def call(*tensors: Any) -> Any:
            return direct(self._backend, *tensors, *args[len(tensors) :], **kwargs)

        _register_kernels()
        outer = _pending.call
        try:
            _pending.call = self, label, call
            with _C._IncludeDispatchKeyGuard(_KEY):
                return dispatched(self, *args, **kwargs)
        finally:
            _pending.call = outer

    def profiled(self: OlderGroup, *args: Any, **kwargs: Any) -> Any:
        with _C._profiler._RecordFunctionFast(label, torch.utils._pytree.tree_leaves(args)[:1]):
            return direct(self._backend, *args, **kwargs)

    return unless_seen(name, with_key, profiled)


_libraries: list[Any] = []
_registering = threading.RLock()


def _register_kernels() -> None:
    with _registering:
        if not _libraries:
            _libraries.append(others := torch.library.Library("_", "IMPL"))
            others.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
            _libraries.append(ours := torch.library.Library("c10d", "IMPL"))
            for operator in OPERATORS.values():
                op = getattr(torch.ops.c10d, operator.op).default
                ours.impl(op, functools.partial(_kernel, op), _KEY_NAME)


class _Handing(dist.ProcessGroup):
    """C++ keeps a `Work` of Python's alive only if it has had it from a group's method.

    A wait for any other would hang once Python has dropped it.
    """

    def __init__(self, work: dist.Work) -> None:
        super().__init__(0, 1)  # type: ignore[call-arg]
        self._work = work

    def barrier(self, *args: Any, **kwargs: Any) -> dist.Work:
        return self._work


def _kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
    """An operator takes its tensors and then the group. Some return the outputs with the work."""
    count = [argument.name for argument in op._schema.arguments].index("process_group")
    group, label, call = _pending.call or (None, None, None)
    is_meta = any(tensor.is_meta for tensor in torch.utils._pytree.tree_leaves(args[:count]))
    is_pending = label == op.name() and ProcessGroup.unbox(args[count]) is group
    if call is None or is_meta or not is_pending:
        with _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_KEY)):
            return op(*args, **kwargs)
    outer = dispatching.made
    try:
        # The calls of a hook or a signal handler that runs meanwhile are not in the dispatcher.
        dispatching.made = None
        # A barrier's tensor only says which device it is on.
        ours = call(*args[: 0 if op is torch.ops.c10d.barrier.default else count])
    finally:
        dispatching.made = outer
    if outer is not None:
        outer.append(ours)
    work = dist.ProcessGroup.barrier(_Handing(ours), dist.BarrierOptions()).boxed()
    return work if len(op._schema.returns) == 1 else (args[0], work)


add_calls(OlderGroup, _method)
