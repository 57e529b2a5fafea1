"""The backend "collective" of `torch.distributed`. torch loads it when a job asks for that name.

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

from collective.client import Client as _Client
from collective.torch import registration as _registration
from collective.torch.elastic import Elastic
from collective.torch.startup import init

__all__ = ["Elastic", "client", "init"]


def client(group: _dist.ProcessGroup | None = None) -> _Client:
    """Return the native client behind a process group, directly.

        print(collective.torch.client().stats.straggler)

    Its collectives take their places among the group's own, unless they have a `name`. It is the
    CPU's client, and `destroy_process_group` closes it.

    Args:
        group: A group that runs on this backend. By default it is the default group.

    Raises:
        UsageError: There is no such group, this rank is not in it, or it has another backend.
    """
    return _registration.our_group(group, "client").clients.cpu


_registration.register()
