"""What `DistributedDataParallel` needs of a backend in Python, and of a group that changes."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch.distributed as dist
from torch._C._distributed_c10d import BuiltinCommHookType
from torch.nn.parallel import DistributedDataParallel

from _collective_torch import patch
from collective.torch import turns
from collective.torch.group import ProcessGroup

# These are the wrappers on groups of ours, each with its hook in C++ if it has one.
_wrappers: WeakKeyDictionary[DistributedDataParallel, Any] = WeakKeyDictionary()


def install() -> None:
    patch(DistributedDataParallel, "_ddp_init_helper", _make_reducer)
    patch(DistributedDataParallel, "register_comm_hook", _register_hook)
    patch(DistributedDataParallel, "_register_builtin_comm_hook", _register_builtin_hook)


def _register_hook(torchs: Callable[..., None], model: Any, state: object, hook: Any) -> None:
    """A hook's state may name any group, so this holds whatever the model's own group is."""
    is_bare = callable(hook) and not isinstance(hook, InTurns)
    torchs(model, state, InTurns(hook) if is_bare else hook)


class InTurns:
    """Stands for a hook, and can be pickled if that can. It has its calls take turns."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        self._hook = hook
        functools.update_wrapper(self, hook, updated=())

    def __call__(self, state: object, bucket: object) -> Any:
        return turns.run_hook(self._hook, state, bucket)

    def __reduce__(self) -> tuple[Any, ...]:
        return InTurns, (self._hook,)


def _register_builtin_hook(torchs: Callable[..., None], model: Any, comm_hook_type: Any) -> None:
    """This hook in C++ insists on a future that C++ has completed. Its twin gives the same bits."""
    group, halves = model.process_group, BuiltinCommHookType.FP16_COMPRESS
    if isinstance(group, ProcessGroup) and comm_hook_type == halves:
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        model.register_comm_hook(group, fp16_compress_hook)
    else:
        torchs(model, comm_hook_type)
        if model in _wrappers:
            _wrappers[model] = comm_hook_type


def _make_reducer(torchs: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    torchs(model, *args, **kwargs)
    if isinstance(model.process_group, ProcessGroup):
        _wrappers.setdefault(model, None)


def admit_newcomer() -> None:
    """A joiner makes its wrappers alone, since the others made theirs long ago."""
    patch(DistributedDataParallel, "__init__", _construct)


def _construct(torchs: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    call, world = inspect.signature(torchs).bind(*args, **kwargs), dist.group.WORLD
    if isinstance(world, ProcessGroup) and world.clients.is_newcomer:
        call.arguments["init_sync"] = False
    torchs(*call.args, **call.kwargs)


def wrappers_on(group: ProcessGroup) -> list[Any]:
    return [model for model in _wrappers if model.process_group is group]


def renew(model: Any) -> None:
    """Give a wrapper a reducer like a joiner's. The old one has reordered its buckets, or failed.

    torch's `_update_process_group` would keep the order of the buckets.
    """
    model._remove_autograd_hooks()
    parameters, sparse = model._build_params_for_reducer()
    names = model._build_debug_param_to_name_mapping(parameters)
    model._ddp_init_helper(parameters, sparse, names, model.static_graph)
    model._has_rebuilt_buckets, model.require_forward_param_sync = False, True
    if model.static_graph:
        model.static_graph = False
        with warnings.catch_warnings(action="ignore"):
            model._set_static_graph()
    hooks, model._comm_hooks = model._comm_hooks, []
    for hook, state in hooks:
        model.register_comm_hook(state, hook)
    if (builtin := _wrappers[model]) is not None:
        model._register_builtin_comm_hook(builtin)


def restart_hooks(model: Any, seed: int) -> None:
    """PowerSGD begins anew on all ranks, since its state is each rank's own and goes by bucket."""
    from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState

    for _, state in model._comm_hooks:
        if isinstance(state, PowerSGDState):
            state.iter, state.rng = 0, np.random.RandomState(seed)
            state.error_dict, state.p_memory_dict, state.q_memory_dict = {}, {}, {}
