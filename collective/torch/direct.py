"""Takes a call straight from the group to the backend, if nothing in the dispatcher would see it.

The dispatcher costs several times what a small call does.
"""

from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, _len_torch_dispatch_stack
from torch._C._autograd import _profiler_enabled
from torch.distributed.distributed_c10d import AllreduceOptions

from collective.errors import CollectiveError
from collective.extension import reraise_from_handler
from collective.torch import turns
from collective.torch.backend import Backend, Method, dispatching
from collective.torch.errors import for_torch
from collective.torch.options import UNSET
from collective.torch.reductions import AS_THEY_ARE
from collective.torch.work import Done

# If this is on, the dispatcher registers each call's `Work`, for `wait_tensor` to find.
_registers_work = torch._C._distributed_c10d._allow_inflight_collective_as_graph_input
_PLAIN = Tensor, torch.nn.Parameter
# These are the names of the leading arguments in all of torch's overloads, in their order.
_LEADING = (
    *("tensor", "tensors"),
    *("output", "outputs", "output_tensor", "output_tensors", "output_lists", "outputTensor"),
    *("input", "inputs", "input_tensor", "input_tensors", "input_list", "inputTensor"),
    *("output_split_sizes", "input_split_sizes"),
)


def unless_seen(name: str, dispatched: Method, profiled: Method) -> Method:
    """Return a group's method. A call that would be seen goes to one of these two."""
    direct = getattr(Backend, name)

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._has_watchers:
            return dispatched(self, *args, **kwargs)
        if kwargs and (len(kwargs) > 1 or "opts" not in kwargs):
            args += tuple(kwargs.pop(key) for key in _LEADING if key in kwargs)
        first = args[0] if args else None
        while type(first) is list and first:
            first = first[0]
        if type(first) in _PLAIN:
            is_special = first.is_meta  # type: ignore[union-attr]
        else:
            is_special = isinstance(first, Tensor) and _is_subclass_for_dispatcher(first)
        # A call that is made while another is in the dispatcher must keep its `Work` apart.
        if is_special or _len_torch_dispatch_stack() or dispatching.made is not None:
            return dispatched(self, *args, **kwargs)
        if _registers_work():
            return dispatched(self, *args, **kwargs)
        if _profiler_enabled():
            return profiled(self, *args, **kwargs)
        return direct(self._backend, *args, **kwargs)

    return _with_shortcut(method, dispatched) if name == "allreduce" else method


def _is_subclass_for_dispatcher(tensor: Tensor) -> bool:
    return bool(tensor.is_meta or torch._C._dispatch_keys(tensor).has(DispatchKey.Python))


def _with_shortcut(general: Method, dispatched: Method) -> Method:
    """A blocking all-reduce of one plain tensor is the commonest call, and each frame slows it."""

    def allreduce(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._has_watchers:
            return dispatched(self, *args, **kwargs)
        backend = self._backend
        if not (
            len(args) == 2
            and type(options := args[1]) is AllreduceOptions
            and not (options.asyncOp or kwargs)
            and type(tensors := args[0]) is list
            and len(tensors) == 1
            and type(x := tensors[0]) is Tensor
            and x.is_cpu
            and not x.is_sparse
            and (op := AS_THEY_ARE.get((hash(options.reduceOp), x.dtype)))
            and options.timeout <= UNSET
            and not (_len_torch_dispatch_stack() or _profiler_enabled() or turns.here.turns)
            and not backend.in_flight
            and backend.coalescing is None
            and dispatching.made is None
        ):
            return general(self, *args, **kwargs)
        backend.count += 1
        try:
            backend.clients.cpu.all_reduce(x, op, out=x).wait()
        except CollectiveError as error:
            reraise_from_handler(error)
            raise for_torch(error) from None
        return Done(tensors, backend.threads)

    return allreduce
