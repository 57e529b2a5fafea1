"""What `import torch` runs of collective, and all that is patched in `torch.distributed`.

torch calls `autoload` in every process, as a `torch.backends` entry point. So this module stands
outside the package and imports none of it, and the backend is loaded only once a job asks for it.
Nor is it registered before then: up to torch 2.13, that alone changes a group of "cpu:gloo".
"""

import functools
import importlib
import logging
import os
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

NAME = "collective"
REPLACE = "COLLECTIVE_REPLACE"
# From 2.14 on, torch finds a backend by its entry point, and Python can subclass its `Backend`.
# No version string may make this raise, since that would fail `import torch`.
IS_OLDER = [int(number) for number in re.findall(r"\d+", torch.__version__)[:2]] < [2, 14]

log = logging.getLogger(NAME)

_patched: set[tuple[object, str]] = set()


def autoload() -> None:
    """An exception would fail `import torch`, so one is only logged."""
    try:
        if dist.is_available():
            replace_if_asked()
            if IS_OLDER:
                patch(dist.Backend, "__new__", _loading_ours)
                patch(dist.distributed_c10d, "_check_single_backend_availability", _finding_ours)
    except Exception as error:
        level = logging.WARNING if os.environ.get(REPLACE) else logging.DEBUG
        log.log(level, "collective cannot hook into torch %s: %r", torch.__version__, error)


def replace_if_asked() -> None:
    if os.environ.get(REPLACE):
        patch(dist.BackendConfig, "get_device_backend_map", _replacing_gloo)


def admit_ours() -> None:
    """Up to torch 2.13, two functions serve only the backends that they know."""
    if IS_OLDER:
        patch(dist.distributed_c10d, "_set_pg_timeout", _setting_ours)
        for module in dist, dist.distributed_c10d:
            patch(module, "monitored_barrier", _monitoring_ours)


def patch(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Put `wrapper` around a function of torch's, once. It takes that as its first argument."""
    if (owner, name) not in _patched:
        torchs = getattr(owner, name)

        @functools.wraps(torchs)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(torchs, *args, **kwargs)

        setattr(owner, name, patched)
        _patched.add((owner, name))


def _loading_ours(torchs: Callable[..., str], cls: type, name: str) -> str:
    """torch makes a `Backend` of the name that a job gives it, before it looks that up."""
    if isinstance(name, str) and NAME in name.lower().replace(":", ",").split(","):
        importlib.import_module("collective.torch")
    return torchs(cls, name)


def _finding_ours(torchs: Callable[..., bool], backend_name: str) -> bool:
    """`is_backend_available` looks only among the backends that are registered already."""
    if str(backend_name).lower() == NAME:
        importlib.import_module("collective.torch")
    return torchs(backend_name)


def _replacing_gloo(torchs: Callable[..., dict[str, str]], config: object) -> dict[str, str]:
    """The group is ours, but torch keeps "gloo" as its name, which is what the job expects."""
    backends, asked = torchs(config), os.environ.get(REPLACE, "")
    if asked.lower() not in ("", "gloo"):
        errors = importlib.import_module("collective.torch.errors")
        raise errors.ConfigError(f"{REPLACE} must be 'gloo' or empty, not {asked!r}.")
    if not asked or "gloo" not in backends.values():
        return backends
    if set(backends.values()) != {"gloo"}:
        # One group of ours would take the other backend's devices too.
        _say_once(f"{REPLACE}=gloo: a group of {config} mixes backends, so it keeps Gloo.")
        return backends
    importlib.import_module("collective.torch")
    return dict.fromkeys(backends, NAME)


def announce() -> None:
    """A job's first rank calls this when it has made a group."""
    if os.environ.get(REPLACE):
        _say_once(f"{REPLACE}=gloo: torch.distributed runs on collective in place of Gloo.")


_said: set[str] = set()


def _say_once(text: str) -> None:
    if text not in _said:
        _said.add(text)
        log.warning("%s", text)


def _ours(group: Any) -> Any:
    chosen = dist.group.WORLD if group is None else group
    return chosen if isinstance(chosen, dist.ProcessGroup) and chosen.name() == NAME else None


def _setting_ours(torchs: Callable[..., None], timeout: Any, group: Any = None) -> Any:
    return ours.set_timeout(timeout) if (ours := _ours(group)) else torchs(timeout, group)


def _monitoring_ours(
    torchs: Callable[..., None],
    group: Any = None,
    timeout: Any = None,
    wait_all_ranks: bool = False,
) -> Any:
    if ours := _ours(group):
        return ours.monitored_barrier(timeout, wait_all_ranks)
    return torchs(group, timeout, wait_all_ranks)
