"""DiLoCo's outer optimizer: when syncs start and finish, and what a change of ranks does to them.

A sync keeps this rank's delta until it is finished, so its mean can be taken again in a new epoch.
Syncs finish in the order of their starts. One that is due and has failed is a debt, which either
loading another rank's state or `resume` pays.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from collective.annotations import Compression, Timeout
from collective.client import Client
from collective.extension import Steps, reraise_from_handler, reserved
from collective.train.arguments import checking, refusal
from collective.train.driving import outcome_of
from collective.train.follower import Follower
from collective.train.names import next_kind
from collective.train.outer_format import State, Sync, read, write
from collective.train.parameters import compare, manifest
from collective.train.progress import LOSSES, Progress
from collective.train.replica import Replica, Table
from collective.train.transfer import checksum
from collective.work import Work


class Options(NamedTuple):
    sync_every: int
    outer_lr: float
    outer_momentum: float
    fragments: int
    delay: int
    mix: float
    compress: Compression | None


class OuterOptimizer(Follower):
    """With a `progress` it follows an elastic loop, which also keeps the ranks' states alike."""

    def __init__(
        self,
        client: Client,
        progress: Progress | None,
        replica: Replica,
        options: Options,
        site: str,
    ) -> None:
        self._client, self._progress, self.replica = client, progress, replica
        self._options, self._site = options, site
        self._kind = None if progress else next_kind(client, "DiLoCo")
        self._manifest = manifest(replica.parameters, options._asdict())
        # This is None until the first step shows whether steps are taken within blocks.
        self._steps_in_block: bool | None = None
        self.is_catching_up = False
        self._at_begin: tuple[State, Table] | None = None
        zeros = {p: replica.sum(p, []) for p in replica.parameters}
        self.replace(State(0, replica.copy(), zeros))
        if progress is not None:
            progress.follow(self, shares=True)

    def replace(self, state: State) -> None:
        self.state = state
        self._means: dict[Sync, Work[Any]] = {}
        self._opening: Work[Any] | None = None

    def count(self, timeout: Timeout) -> None:
        """Count a step and start its syncs. After a ValueError, nothing has changed."""
        state, replica, every = self.state, self.replica, self._options.sync_every
        if self._progress is not None:
            if self._steps_in_block is (not (is_in_block := self._progress.is_in_block)):
                raise ValueError("call it either always within a step's block, or always after it")
            self._steps_in_block = is_in_block
        replica.arrays.order()
        steps, started = state.steps + 1, []
        for index, parameters in enumerate(replica.fragments):
            if (steps - self._offset(index)) % every == 0:
                local, delta = replica.local(parameters), None
                # An earlier sync that is owed already holds what this one's delta would.
                if not any(sync.fragment == index for sync in state.pending):
                    delta = {
                        p: replica.sum(p, [(state.outer[p], 1), (local[p], -1)]) for p in local
                    }
                started.append(Sync(index, steps, delta))
        if self._progress is None and self._opening is None:
            self._open()
        self._send_again(timeout)
        self._means |= {sync: self._send(sync, None, timeout) for sync in started}
        self.state = state._replace(steps=steps, pending=(*state.pending, *started))

    def finish_step(self) -> Steps[None]:
        try:
            yield from self._finish_due()
        except LOSSES as error:
            reraise_from_handler(error)
            if self._progress is None or self._steps_in_block:
                raise
            self._progress.fail(error)

    def _offset(self, fragment: int) -> int:
        return (fragment + 1) * self._options.sync_every // self._options.fragments

    def _is_due(self, sync: Sync) -> bool:
        return sync.started + self._options.delay <= self.state.steps

    def _name(self) -> str:
        self._kind = self._kind or next_kind(self._client, "DiLoCo")
        return reserved(self._kind)

    def _open(self) -> None:
        """No step waits for this comparison before the first sync is due."""
        state = self.state
        begun = checksum(self.replica.device, [*state.outer.values(), *state.momentum.values()], "")
        start = {"count of steps": state.steps, "checksum of the initial parameters": f"{begun:x}"}
        own = manifest(self.replica.parameters, self._options._asdict() | start), self._site
        self._opening = self._client.all_gather(own, ragged=True, name=self._name())

    def _send_again(self, timeout: Timeout) -> None:
        for sync in self.state.pending:
            if sync not in self._means:
                self._means[sync] = self._send(sync, float(sync.delta is not None), timeout)

    def _send(self, sync: Sync, weight: float | None, timeout: Timeout) -> Work[Any]:
        replica = self.replica
        means = [replica.sum(p, []) for p in replica.fragments[sync.fragment]]
        return self._client.all_reduce(
            list(sync.delta.values()) if sync.delta else means,
            "mean",
            out=means,
            weight=weight,
            compress=self._options.compress,
            name=self._name(),
            timeout=timeout,
        )

    def _finish_due(self) -> Steps[None]:
        while self.state.pending and self._is_due(sync := self.state.pending[0]):
            if self._opening is not None:
                claims = yield from outcome_of(self._opening)
                if len({claim for claim, _ in claims}) > 1:
                    compare("DiLoCo", *zip(*claims, strict=True))
            self._finish(sync, (yield from outcome_of(self._means[sync])))
            del self._means[sync]

    def _finish(self, sync: Sync, means: list[Any]) -> None:
        state, replica = self.state, self.replica
        rate, decay = self._options.outer_lr, self._options.outer_momentum
        outer, momentum = {}, {}
        for p, mean in zip(replica.fragments[sync.fragment], means, strict=True):
            momentum[p] = replica.sum(p, [(state.momentum[p], decay), (mean, 1)])
            terms = [(state.outer[p], 1.0), (mean, -rate), (momentum[p], -rate * decay)]
            outer[p] = replica.sum(p, terms)
        with checking("DiLoCo.step", self._client):
            replica.move_to(outer, self._kept)
        pending = state.pending[1:]
        self.state = State(state.steps, state.outer | outer, state.momentum | momentum, pending)

    @property
    def _kept(self) -> float:
        return self._options.mix if self._options.delay else 0.0

    def _finished(self, fragment: int) -> int:
        """Count the fragment's syncs that have finished, but for a constant."""
        started = (self.state.steps - self._offset(fragment)) // self._options.sync_every
        return started - sum(sync.fragment == fragment for sync in self.state.pending)

    # An elastic loop calls the rest.

    @property
    def debts(self) -> int:
        return 0 if self._steps_in_block else sum(map(self._is_due, self.state.pending))

    def begin(self) -> None:
        may_change = self._steps_in_block is not False
        self._at_begin = (self.state, self.replica.copy()) if may_change else None

    def regroup(self, client: Client) -> None:
        self._client, self._kind = client, None

    def roll_back(self) -> None:
        if self._at_begin is not None:
            self.replace(self._at_begin[0])
            self.replica.move_to(self._at_begin[1])

    def save(self) -> Any:
        pending = tuple(replace(sync, delta=None) for sync in self.state.pending)
        return self._manifest, write(self.replica, self.state._replace(pending=pending), False)

    def load(self, saved: Any, is_new: bool) -> None:
        theirs, stored = saved
        self.is_catching_up = True
        if theirs != self._manifest:
            raise refusal("DiLoCo", self._client, "its options or parameters are not the job's")
        own = {} if is_new else {(s.fragment, s.started): s for s in self.state.pending}
        before = list(map(self._finished, range(self._options.fragments)))
        state = read(self.replica, stored)
        pending = tuple(own.get((sync.fragment, sync.started), sync) for sync in state.pending)
        self.replace(state._replace(pending=pending))
        for index, parameters in enumerate(self.replica.fragments):
            if is_new or self._finished(index) != before[index]:
                outer = {p: state.outer[p] for p in parameters}
                self.replica.move_to(outer, 0.0 if is_new else self._kept)

    def resume(self, client: Client, timeout: Timeout) -> Steps[None]:
        self.is_catching_up = False
        self.replace(self.state)
        self._send_again(timeout)
        yield from self._finish_due()
