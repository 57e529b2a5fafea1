"""Importing this registers the backend for `torch.distributed.init_process_group("collective")`."""

try:
    import torch.distributed as _dist
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError(
        "collective.torch needs PyTorch: pip install torch", name=_error.name
    ) from _error

from collective.torch import group as _group

__all__: list[str] = []

_dist.Backend.register_backend(_group.NAME, _group.ProcessGroup, devices=["cpu", "cuda"])
_dist.monitored_barrier = _group.admitting_ours(_dist.monitored_barrier)
