"""`init`: the default process group, from our own options."""

from typing import Unpack

import torch.distributed as dist

from collective.errors import CollectiveError
from collective.extension import place_node
from collective.startup import ConnectOptions, Coordinator
from collective.torch import ddp, registration
from collective.torch.clients import Node
from collective.torch.errors import ConfigError, UsageError, for_torch

# A `timedelta` cannot be endless, and torch counts its milliseconds in 32 bits.
_LONGEST_SECONDS = 2e6


def init(**options: Unpack[ConnectOptions]) -> None:
    """Make torch's default process group, in place of `init_process_group`, with no torch store.

        collective.torch.init(address="host:29400", num_nodes=4)

    It waits for the other nodes, or with `join=True` until the job lets this one in. The job then
    waits for the joiner's elastic loop, so do slow things before this call. Until that loop, a
    joiner's DDP wrappers and barriers make no call, and it can make no other.

    `torch.distributed.destroy_process_group()` leaves the job.

    Args:
        options: Those of `collective.connect`. A process is one rank, so `devices` stays 1, and its
            first CUDA tensor chooses its GPU.

    Raises:
        UsageError: There is a default group already.
        ConfigError: An option is invalid, or conflicts with another node's.
        CollectiveTimeoutError: Some nodes had not arrived within `connect_timeout`.
    """
    if dist.is_initialized():
        raise UsageError("collective.torch.init: there is a default process group already.")
    if (devices := options.setdefault("devices", 1)) not in (1, ["cpu"], ("cpu",)):
        raise ConfigError(f"under torch a process is one rank, so devices is 1, not {devices!r}.")
    try:
        config, bootstrap = place_node(**options).begin()
        node = Node(Coordinator(config, bootstrap))
    except CollectiveError as error:
        raise for_torch(error) from None
    if node.is_newcomer:
        ddp.admit_newcomer()
    registration.make_default_group(node, min(config.timeout, _LONGEST_SECONDS))
