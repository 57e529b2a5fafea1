"""Importing this registers "collective" as a backend of `torch.distributed`.

    import collective.torch

    torch.distributed.init_process_group("collective")

torch gives each group its ranks and its time-out, and `COLLECTIVE_<NAME>` variables give the other
options. Calls raise the usual `CollectiveError`s, which are also torch's `DistBackendError`. A wait
that Ctrl-C or its own time-out ends leaves the call running, and its tensors in use.
"""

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
