"""Finds this node's place, and how it meets the rest, from the options and the launcher."""

import contextlib
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from collective.address import is_loopback
from collective.cluster.launch import torch_stores
from collective.cluster.launch.bootstrap import BootstrapStore
from collective.cluster.launch.families import Launcher, detect, sign_of_more_than
from collective.cluster.launch.host_bootstrap import HostBootstrap
from collective.cluster.launch.master import EVERY_INTERFACE, is_on_one_host, means_this_host
from collective.cluster.launch.variables import master_address, text
from collective.cluster.orchestrator.locate import MissingTokenError
from collective.config import MAX_NODES, Config, choose, reads_variables, with_defaults
from collective.devices.choice import share_of_gpus
from collective.errors import ConfigError

_ALONE = "To run alone, pass num_nodes=1."
_SECRET = "COLLECTIVE_TOKEN (one secret for all, such as the output of `openssl rand -hex 16`)"

# A node's k-th meeting under a job name is the other nodes' k-th.
_meetings: dict[tuple[object, ...], Iterator[int]] = defaultdict(itertools.count)


class Meeting(NamedTuple):
    """A way to do without an address. `bootstrap` makes the bootstrap store for a key."""

    place: str
    bootstrap: Callable[[str], BootstrapStore]
    scope: str = ""


class Placement(NamedTuple):
    """A node's place in its job. Making one has no effect, so `collective doctor` can show it.

    It `seems_local` if it meets at a loopback MASTER_ADDR that is open to other hosts too.
    """

    config: Config
    launcher: Launcher | None = None
    meeting: Meeting | None = None
    seems_local: bool = False

    def begin(self) -> tuple[Config, BootstrapStore | None]:
        """Return the arguments of this node's `Coordinator`."""
        config, launcher, meeting = self.config, self.launcher, self.meeting
        if config.devices == "cuda" and launcher and not launcher.owns_gpus:
            local = launcher.local_rank, launcher.local_size
            is_local = meeting is not None and meeting.bootstrap is HostBootstrap
            is_local |= self.seems_local and launcher.local_rank is None
            if launcher.local_size is None and is_local:
                local = launcher.rank, launcher.size
            config = dataclasses.replace(config, devices=share_of_gpus(*local))
        if meeting is None:
            return config, None
        count = next(_meetings[meeting.scope, config.job, config.node_rank])
        return config, meeting.bootstrap(f"collective/{meeting.scope}/{config.job}/{count}")


def place_node(
    config: Config | None = None, /, *, environ: bool = True, **options: Any
) -> Placement:
    """Resolve the options, and let the launcher fill in what is still open."""
    chosen = choose(config, environ, options)
    if not reads_variables(environ):
        return Placement(with_defaults(chosen))
    launcher = None
    placed = "num_nodes" in chosen and "node_rank" in chosen
    if placed or chosen.get("join") or chosen.get("num_nodes") == 1:
        # Here the launcher only divides the GPUs, so its faults do not matter.
        with contextlib.suppress(ConfigError):
            launcher = detect()
    else:
        launcher = detect()
        chosen |= _rank_and_size(chosen, launcher, choose(config, False, options))
    # A launcher cannot know where a job meets that is larger than what it started.
    most = (launcher and launcher.size) or MAX_NODES
    if 1 < chosen.get("num_nodes", 1) <= most and not (chosen.get("address") or chosen.get("join")):
        config = Config(**chosen)
        if meeting := _meeting(config, launcher):
            return Placement(config, launcher, meeting)
        chosen["address"] = _address(config, launcher)
        if (master := master_address()) and is_loopback(master.host):
            return Placement(with_defaults(chosen), launcher, seems_local=not _agent_serves())
    return Placement(with_defaults(chosen), launcher)


def _rank_and_size(
    chosen: Mapping[str, Any], launcher: Launcher | None, keywords: Mapping[str, Any]
) -> dict[str, int]:
    """Return the missing one of `num_nodes` and `node_rank`, or both."""
    if "num_nodes" in chosen:
        # The launcher's rank means nothing in a job of another size.
        fits = launcher is not None and launcher.size in (None, chosen["num_nodes"])
        return {"node_rank": launcher.rank} if launcher and fits else {}
    own_rank = None if "node_rank" in keywords else chosen.get("node_rank")
    if own_rank is not None and (launcher is None or launcher.rank != own_rank):
        raise ConfigError(
            "COLLECTIVE_NODE_RANK is set but COLLECTIVE_NUM_NODES is not. "
            "Set both, or unset COLLECTIVE_NODE_RANK."
        )
    # Other launchers may use srun to start one helper on each host, so its count can be too low.
    known = 1 if launcher is None else launcher.size if launcher.name == "srun" else None
    if known and (sign := sign_of_more_than(known)):
        raise ConfigError(
            f"{sign} shows that this process is one of several, but not how they meet. "
            f"Set COLLECTIVE_NUM_NODES and COLLECTIVE_ADDRESS for every process. {_ALONE}"
        )
    if launcher is None:
        for name in ("MASTER_ADDR", "MASTER_PORT", "LOCAL_RANK"):
            if text(name) not in ("", "-1"):
                raise ConfigError(
                    f"{name} is set but RANK and WORLD_SIZE are not. "
                    f"Set them, or unset {name}. {_ALONE}"
                )
        return {}
    if launcher.size is None:
        raise ConfigError(
            "JOB_COMPLETION_INDEX is set but COLLECTIVE_NUM_NODES is not. "
            f"Set it to the Job's `completions`. {_ALONE}"
        )
    return {"num_nodes": launcher.size, "node_rank": chosen.get("node_rank", launcher.rank)}


def _meeting(config: Config, launcher: Launcher | None) -> Meeting | None:
    """Choose a bootstrap store. Every test here must come out the same on all nodes."""
    if config.node_rank is None or config.serve is False:
        return None
    if launcher and launcher.run and launcher.local_size == launcher.size:
        return Meeting("on this host", HostBootstrap, launcher.run)
    if torch_stores.has_process_group(config.num_nodes):
        return Meeting("through torch.distributed's store", torch_stores.process_group_bootstrap)
    if (master := master_address()) is None:
        return None
    if launcher and (_agent_serves() or launcher.name == "torchrun"):
        serve = not _agent_serves() and launcher.rank == 0
        bootstrap = partial(torch_stores.torchrun_bootstrap, master, serve, config.connect_timeout)
        return Meeting(f"through the store at {master}", bootstrap)
    # With a token, ranks on other hosts may come, and they know only MASTER_PORT.
    if is_loopback(master.host) and (config.token is None or is_on_one_host(launcher)):
        return Meeting("on this host", HostBootstrap, f"port {master.port}")
    return None


def _agent_serves() -> bool:
    """Return whether torchrun's agent holds MASTER_PORT."""
    return text("TORCHELASTIC_USE_AGENT_STORE").lower() == "true"


def _address(config: Config, launcher: Launcher | None) -> str | None:
    """Return the address that the launcher implies, or raise an error that says what to set."""
    if (master := master_address()) and not _agent_serves():
        is_open = (
            means_this_host(master.host)
            and config.token is not None
            and not is_on_one_host(launcher)
        )
        return str(master._replace(host=EVERY_INTERFACE) if is_open else master)
    if launcher is None:
        return None
    guarded = config.token is not None or config.insecure
    if launcher.address is None or config.node_rank != launcher.rank:
        raise ConfigError(_lacking(config, launcher, address=True, token=not guarded))
    if not guarded and not is_loopback(launcher.address.host):
        raise MissingTokenError(_lacking(config, launcher, address=False, token=True))
    return str(launcher.address)


def _lacking(config: Config, launcher: Launcher, *, address: bool, token: bool) -> str:
    names = ["COLLECTIVE_ADDRESS=HOST:PORT (the host of rank 0, and a free port)"] * address
    names += [_SECRET] * token
    flags = " ".join(f"-x {name.replace('=', ' ').split()[0]}" for name in names)
    lacks = " and no ".join(["address"] * address + ["token"] * token)
    advice = launcher.export.format(names=" and ".join(names), flags=flags)
    if address and launcher.name == "RANK and WORLD_SIZE":
        advice += " MASTER_ADDR and MASTER_PORT will do for the address."
    return f"this is one of {config.num_nodes} nodes ({launcher.name}), with no {lacks}. {advice}"
