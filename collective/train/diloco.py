"""DiLoCo, as a program sees it. `outer.py` has the outer optimizer."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from collective.annotations import Compression, Timeout
from collective.client import Client
from collective.errors import brief
from collective.extension import chain, compression_name
from collective.train.arguments import checking, integer
from collective.train.elastic import Elastic, current, progress_of
from collective.train.outer import Options, OuterOptimizer
from collective.train.outer_format import read, write
from collective.train.parameters import caller_site
from collective.train.replica import Replica
from collective.work import Work, seconds_of


class DiLoCo:
    """Lets each rank train alone, and joins their progress only every so many steps.

        diloco = train.DiLoCo(client, params, sync_every=100)
        for batch in batches:
            local_optimizer_step(params, batch)
            diloco.step().wait()

    All ranks keep the same *outer* parameters and momentum m. At a sync, with d the mean over the
    ranks of (outer - local):

        m = outer_momentum * m + d
        outer -= outer_lr * (d + outer_momentum * m)
        local = outer

    Args:
        client: Its group's ranks are averaged over. With an `Elastic`, make this before the loop.
        params: The local arrays by name, which are updated in place. They must start out the same
            on all ranks.
        sync_every: Each parameter is synced once in this many steps.
        outer_lr: The outer optimizer's learning rate.
        outer_momentum: Its momentum, from 0 up to 1.
        fragments: The parameters are divided, in order, into this many parts of about one size,
            whose syncs are spread evenly over the steps.
        delay: The mean travels during this many further steps, fewer than `sync_every`. After that,
            local = mix * local + (1 - mix) * outer.
        mix: The share of its local parameters that a rank keeps after a delay.
        compress: "float16", "bfloat16" or "int8" rounds what passes between nodes.

    Raises:
        UsageError: An argument is invalid, or a parameter is not a writable array of floating-point
            or complex numbers.
    """

    def __init__(
        self,
        client: Client | Elastic,
        params: Mapping[Any, object],
        *,
        sync_every: int,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.9,
        fragments: int = 1,
        delay: int = 0,
        mix: float = 0.5,
        compress: Compression | None = None,
    ) -> None:
        self._client, progress = client, progress_of(client)
        with checking("DiLoCo", current(client)):
            options = Options(
                integer(sync_every, "sync_every", 1),
                _real(outer_lr, "outer_lr"),
                _real(outer_momentum, "outer_momentum", 1),
                integer(fragments, "fragments", 1),
                integer(delay, "delay", 0),
                _real(mix, "mix", 1),
                compression_name(compress),
            )
            if options.delay >= options.sync_every:
                raise ValueError(f"delay must be less than sync_every, {sync_every}, not {delay}")
            if progress is not None and progress.has_begun:
                raise ValueError("make it before the elastic loop, so that joiners have it too")
            replica = Replica(current(client).device, params, options.fragments)
        self._outer = OuterOptimizer(current(client), progress, replica, options, caller_site())
        self._last: Work[None] | None = None

    def step(self, *, timeout: Timeout = None) -> Work[None]:
        """Count one local optimizer step, and start or finish the syncs that are due.

            await diloco.step()

        Leave `params` alone until the Work is done. In most steps it is done at once. Cancelling
        an await ends only that await.

        In an elastic loop, make this call either always within the block or always after it, and
        take the local step in the same place. Within it, a repeat starts from the `params` that the
        block first had. After it, a fault raises nothing here, and the sync is made up for later.

        Args:
            timeout: The seconds that a sync which starts here may take, its delay included.

        Raises:
            UsageError: The last step's Work is not done, or `params` has changed its shapes.
            MismatchError: The ranks differ in their options, their parameters or where they began.
            CollectiveTimeoutError: A rank did not take this step in time. The group is broken.
            PeerLostError: A rank has gone. The group is broken.
        """
        client = current(self._client)
        with checking("DiLoCo.step", client):
            self._check_idle()
            seconds = None if timeout is None else seconds_of(timeout)
            self._outer.count(seconds)
        self._last = chain(client, "DiLoCo", self._outer.finish_step())
        return self._last

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the outer optimizer's state, as plain data and arrays like `params`.

            checkpoint = {"params": params, "diloco": diloco.state_dict()}

        It does not hold `params`. During a delay it holds this rank's part of the mean.
        """
        return write(self._outer.replica, self._outer.state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict()`, on every rank alike. This does not change `params`.

            diloco.load_state_dict(checkpoint["diloco"])

        Args:
            state: It is copied. A mean that was on its way is sent again by the next step. Within
                an `Elastic`'s `load` it is only checked, since the loop has brought the state.

        Raises:
            UsageError: It is of other parameters or a later release. Nothing was changed.
        """
        with checking("DiLoCo.load_state_dict", current(self._client)):
            self._check_idle()
            loaded = read(self._outer.replica, state)
        # This would take another rank's part of a pending mean for this one's.
        if not self._outer.is_catching_up:
            self._outer.replace(loaded)

    def _check_idle(self) -> None:
        if self._last is not None and not self._last.done():
            raise ValueError("the last step() is not done; await it")


def _real(value: Any, name: str, most: float = math.inf) -> float:
    if not (
        isinstance(value, int | float | np.integer | np.floating) and 0 <= value <= min(most, 1e300)
    ):
        limits = "of 0 or more" if most == math.inf else f"from 0 to {most}"
        raise ValueError(f"{name} must be a number {limits}, not {brief(value)}")
    return float(value)
