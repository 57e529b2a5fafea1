"""Bringing all ranks to one training state, after a failure or a join."""

import operator
from typing import Any, TypeVar

import numpy as np

from collective.client import Client
from collective.errors import MismatchError, brief, name_all
from collective.extension import Steps, chain, reraise_from_handler, reserved
from collective.train.arguments import refusal
from collective.work import Work

T = TypeVar("T")

_KIND = "sync_state"


def sync_state(
    client: Client, state: T | None, version: int, *, timeout: float | None = None
) -> Work[tuple[T, int]]:
    """Give every rank the `(state, version)` of the lowest rank with the highest version.

        client = await client.reform()
        weights, step = await train.sync_state(client, weights, step)

    Every rank gets a new copy. Cancelling an await ends only that await: the call goes on, and
    still reads `state`.

    Args:
        client: Every rank of its group makes this call.
        state: Any value that `broadcast` carries. It is never changed. Leave it alone until the
            Work is done. A rank that has none passes None.
        version: An integer of 64 bits, such as the step count, or -1 for no state.
        timeout: The seconds for each of the two calls that this makes.

    Raises:
        UsageError: This rank's version is invalid, or its state won and cannot travel.
        MismatchError: Another rank's is. The group goes on.
        CollectiveTimeoutError: A rank did not call in time. The group is broken.
        PeerLostError: A rank has gone. The group is broken.
    """
    return chain(client, _KIND, _sync(client, state, version, timeout))


def _sync(client: Client, state: Any, version: int, timeout: Any) -> Steps[tuple[Any, int]]:
    try:
        offer, valid = np.array([True, operator.index(version)], np.int64), True
    except (TypeError, OverflowError) as error:
        reraise_from_handler(error)
        # The call must still take its place among the other ranks'.
        offer, valid = np.zeros(2, np.int64), False
    offers = yield client.all_gather(offer, name=reserved(_KIND, first=True), timeout=timeout)
    verdicts, versions = zip(*offers.tolist(), strict=True)
    if not valid:
        raise refusal(_KIND, client, f"version must be an integer of 64 bits, not {brief(version)}")
    if refused := [rank for rank, verdict in enumerate(verdicts) if not verdict]:
        raise MismatchError(f"{_KIND}: {name_all(refused)} passed an invalid version.", refused)
    root = versions.index(max(versions))
    # In a list, a state of None is a value too.
    given = [state] if client.rank == root else None
    (state,) = yield client.broadcast(given, root=root, name=reserved(_KIND), timeout=timeout)
    return state, versions[root]
