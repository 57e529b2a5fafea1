"""Bringing all ranks to one training state, after a failure or a join."""

import operator
from typing import Any

import numpy as np

from collective.client import Client
from collective.errors import MismatchError, UsageError, name_all
from collective.extension import Chain, Steps, reserved
from collective.work import Work

_KIND = "sync_state"


def sync_state(
    client: Client, state: Any, version: int, *, timeout: float | None = None
) -> Work[tuple[Any, int]]:
    """`(state, version)` of the lowest rank with the highest version, on every rank.

    `state` is any value that `broadcast` carries; a rank that has none passes `None, -1`. Leave it
    alone until the Work is done. It is never changed: every rank gets a new copy. `timeout` applies
    to each of the two calls that this makes.
    """
    return Chain(client, _KIND, _sync(client, state, version, timeout))


def _sync(client: Client, state: Any, version: int, timeout: Any) -> Steps[tuple[Any, int]]:
    try:
        offer, valid = np.array([True, operator.index(version)], np.int64), True
    except (TypeError, OverflowError):  # it must still take its place among the others' calls
        offer, valid = np.zeros(2, np.int64), False
    offers = yield client.all_gather(offer, name=reserved(_KIND, first=True), timeout=timeout)
    verdicts, versions = zip(*offers.tolist(), strict=True)
    if not valid:
        complaint = f"version must be an integer of 64 bits, not {version!r:.60}"
        raise UsageError(f"{_KIND} on rank {client.rank}: {complaint}.", [client.rank])
    if refused := [rank for rank, verdict in enumerate(verdicts) if not verdict]:
        raise MismatchError(f"{_KIND}: {name_all(refused)} passed an invalid version.", refused)
    root = versions.index(max(versions))
    given = [state] if client.rank == root else None  # in a list, None is a value too
    (state,) = yield client.broadcast(given, root=root, name=reserved(_KIND), timeout=timeout)
    return state, versions[root]
