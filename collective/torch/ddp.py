"""What `DistributedDataParallel`'s communication hooks need of a backend in Python."""

import functools
from collections.abc import Callable
from typing import Any

from torch._C._distributed_c10d import BuiltinCommHookType
from torch.nn.parallel import DistributedDataParallel

from _collective_torch import patch
from collective.torch import turns
from collective.torch.group import ProcessGroup


def install() -> None:
    patch(DistributedDataParallel, "register_comm_hook", _register_hook)
    patch(DistributedDataParallel, "_register_builtin_comm_hook", _register_builtin_hook)


def _register_hook(torchs: Callable[..., None], model: Any, state: object, hook: Any) -> None:
    """A hook's state may name any group, so this holds whatever the model's own group is."""
    torchs(model, state, InTurns(hook) if callable(hook) else hook)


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
