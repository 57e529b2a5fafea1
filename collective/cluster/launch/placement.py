"""From the options and the launcher's variables to this node's place, and how it meets the rest."""

import contextlib
import dataclasses
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from collective.address import is_loopback
from collective.cluster.launch import torch_stores
from collective.cluster.launch.bootstrap import BootstrapStore
from collective.cluster.launch.families import Launch, detect
from collective.cluster.launch.host_bootstrap import HostBootstrap
from collective.cluster.launch.variables import Variables
from collective.cluster.orchestrator.locate import MissingTokenError
from collective.config import MAX_NODES, Config, choose, reads_variables, settle
from collective.devices.choice import share_of_gpus
from collective.errors import ConfigError

_ALONE = "To run alone, pass num_nodes=1."
_SECRET = "COLLECTIVE_TOKEN (one secret for all, such as the output of `openssl rand -hex 16`)"

# A node's k-th meeting under a job name is the other nodes' k-th.
_meetings: dict[tuple[object, ...], Iterator[int]] = defaultdict(itertools.count)


@dataclass(frozen=True)
class Meeting:
    """A way to do without an address. `bootstrap` makes the bootstrap for a key."""

    place: str
    bootstrap: Callable[[str], BootstrapStore]
    scope: str = ""


@dataclass(frozen=True)
class Placement:
    """Making one has no effect, so that `collective doctor` can show it."""

    config: Config
    launch: Launch | None = None
    meeting: Meeting | None = None

    def begin(self) -> tuple[Config, BootstrapStore | None]:
        """The arguments of this node's `Coordinator`."""
        config, launch, meeting = self.config, self.launch, self.meeting
        if config.devices == "cuda" and launch and not launch.owns_gpus:
            share = share_of_gpus(launch.local_rank, launch.local_size)
            config = dataclasses.replace(config, devices=share)
        if meeting is None:
            return config, None
        count = next(_meetings[meeting.scope, config.job, config.node_rank])
        return config, meeting.bootstrap(f"collective/{meeting.scope}/{config.job}/{count}")


def place_node(
    config: Config | None = None, /, *, environ: bool = True, **options: Any
) -> Placement:
    """As `resolve`, and then the launcher fills in what is still open."""
    chosen = choose(config, environ, options)
    if not reads_variables(environ):
        return Placement(settle(chosen))
    variables = Variables(os.environ)
    launch = None
    if _needs_launcher(chosen):
        launch = detect(variables)
        chosen |= _place(chosen, launch, variables, choose(config, False, options))
    else:
        with contextlib.suppress(ConfigError):  # it could only have divided the GPUs
            launch = detect(variables)
    if chosen.get("address") or chosen.get("join") or chosen.get("num_nodes", 1) == 1:
        return Placement(settle(chosen), launch)
    # A launcher cannot know where a job meets that is larger than what it started.
    larger = launch is not None and chosen["num_nodes"] > (launch.size or MAX_NODES)
    placement = None if larger else _meet(Config(**chosen), launch, variables)
    return placement or Placement(settle(chosen))


def _needs_launcher(chosen: Mapping[str, Any]) -> bool:
    complete = "num_nodes" in chosen and "node_rank" in chosen
    return not (complete or chosen.get("join") or chosen.get("num_nodes") == 1)


def _place(
    chosen: Mapping[str, Any],
    launch: Launch | None,
    variables: Variables,
    keywords: Mapping[str, Any],
) -> dict[str, int]:
    """The missing one of `num_nodes` and `node_rank`, or both."""
    if "num_nodes" in chosen:
        # The launcher's rank means nothing in a job of another size.
        fits = launch is not None and launch.size in (None, chosen["num_nodes"])
        return {"node_rank": launch.rank} if launch and fits else {}
    own_rank = None if "node_rank" in keywords else chosen.get("node_rank")
    if own_rank is not None and (launch is None or launch.rank != own_rank):
        raise ConfigError(
            "COLLECTIVE_NODE_RANK is set but COLLECTIVE_NUM_NODES is not. "
            "Set both, or unset COLLECTIVE_NODE_RANK."
        )
    if launch is None:
        for name in ("MASTER_ADDR", "MASTER_PORT", "LOCAL_RANK"):
            if variables[name] not in ("", "-1"):
                raise ConfigError(
                    f"{name} is set but RANK and WORLD_SIZE are not. "
                    f"Set them, or unset {name}. {_ALONE}"
                )
        return {}
    if launch.size is None:
        raise ConfigError(
            "JOB_COMPLETION_INDEX is set but COLLECTIVE_NUM_NODES is not. "
            f"Set it to the Job's `completions`. {_ALONE}"
        )
    return {"num_nodes": launch.size} | (
        {} if "node_rank" in chosen else {"node_rank": launch.rank}
    )


def _meet(config: Config, launch: Launch | None, variables: Variables) -> Placement | None:
    """Every test here must come out the same on all nodes."""
    through_bootstrap = config.node_rank is not None and config.serve is not False
    if through_bootstrap and launch and launch.run and launch.local_size == launch.size:
        return Placement(config, launch, Meeting("on this host", HostBootstrap, launch.run))
    if through_bootstrap and torch_stores.has_process_group(config.num_nodes):
        bootstrap = torch_stores.process_group_bootstrap
        return Placement(config, launch, Meeting("through torch.distributed's store", bootstrap))

    master = variables.master()
    agent = variables["TORCHELASTIC_USE_AGENT_STORE"].lower() == "true"
    if through_bootstrap and master and launch and (agent or launch.launcher == "torchrun"):
        serve = not agent and launch.rank == 0

        def torchrun_bootstrap(key: str) -> BootstrapStore:
            seconds = config.connect_timeout
            return torch_stores.torchrun_bootstrap(key, master, serve=serve, seconds=seconds)

        return Placement(
            config, launch, Meeting(f"through the store at {master}", torchrun_bootstrap)
        )
    if through_bootstrap and master and is_loopback(master.host):
        if launch and launch.local_size is None:
            launch = dataclasses.replace(launch, local_rank=launch.rank, local_size=launch.size)
        return Placement(
            config, launch, Meeting("on this host", HostBootstrap, f"port {master.port}")
        )

    if master is not None and not agent:
        return Placement(dataclasses.replace(config, address=str(master)), launch)
    if launch is None:
        return None
    guarded = config.token is not None or config.insecure
    if launch.address is None or config.node_rank != launch.rank:
        raise ConfigError(_lacking(config, launch, address=True, token=not guarded))
    if not guarded and not is_loopback(launch.address.host):
        raise MissingTokenError(_lacking(config, launch, address=False, token=True))
    return Placement(dataclasses.replace(config, address=str(launch.address)), launch)


def _lacking(config: Config, launch: Launch, *, address: bool, token: bool) -> str:
    names = ["COLLECTIVE_ADDRESS=HOST:PORT (the host of rank 0, and a free port)"] * address
    names += [_SECRET] * token
    flags = " ".join(f"-x {name.replace('=', ' ').split()[0]}" for name in names)
    lacks = " and no ".join(["address"] * address + ["token"] * token)
    advice = launch.export.format(names=" and ".join(names), flags=flags)
    if address and launch.launcher == "RANK and WORLD_SIZE":
        advice += " MASTER_ADDR and MASTER_PORT will do for the address."
    return f"this is one of {config.num_nodes} nodes ({launch.launcher}), with no {lacks}. {advice}"
