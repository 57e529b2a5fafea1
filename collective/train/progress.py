"""How the ranks of an elastic loop agree on which steps have been applied.

A block ends in a vote, which is one short all-reduce. A rank that sees the vote through knows that
every rank has finished the block, and applies the step. A fault may let only some see that, but
none can pass the next vote without the others, so they are at most one step apart.

After any fault or change, the ranks reform and are *levelled*: they gather how far each has come,
those that are behind load the state of the first that is not, and all vote. A rank's number rises
only with its state, so levelling can itself be cut short, and is then done again.
"""

import inspect
import logging
import secrets
import time
from collections.abc import Callable
from typing import Any, NoReturn
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from collective.annotations import Timeout
from collective.client import Client
from collective.errors import (
    CollectiveError,
    CollectiveTimeoutError,
    MismatchError,
    PeerLostError,
    name_all,
)
from collective.extension import (
    break_group,
    count_joiners,
    device_named,
    error_of,
    has_joined,
    reraise_from_handler,
    reserved,
    when_done,
)
from collective.train.arguments import checking, refusal
from collective.train.driving import Pause, Routine
from collective.train.follower import Follower
from collective.train.standings import NO_STATE, Standing, in_past_loops, sources_and_behind
from collective.train.transfer import checksum, transfer
from collective.work import Work

log = logging.getLogger("collective")

LOSSES = PeerLostError, CollectiveTimeoutError

# A step that has failed this often among the same ranks is not going to succeed.
_MAX_FAILURES = 10
# Rank 0 asks for joiners at most this often, and no step waits for the answer.
_JOINERS_SECONDS = 0.05
# What is only asked of the orchestrator in passing gets this long.
_ASKING_SECONDS = 1.0
# A rank that is to leave waits this long for `min_nodes`.
_LEAVING_SECONDS = 2.0
# The store holds the last loop that some rank has seen to its end under this key.
_ENDED = reserved("elastic", first=True)

# One `Elastic` may follow another on a client. These are the generation of the last whose state the
# client has held, and a reform of its that has not been seen through.
_generations: WeakKeyDictionary[Client, int] = WeakKeyDictionary()
_reforms: WeakKeyDictionary[Client, Work[Client]] = WeakKeyDictionary()


class _CallbackError(Exception):
    """Carries an error of `save` or `load` past the handler of the loop's own losses."""


class Progress:
    """One rank's place in an elastic loop. Only the loop's thread or task runs its methods.

    Attributes:
        number: The step that comes next.
        is_ready: The next block can start with no word to the other ranks.
        is_leaving: A signal handler may set this.
        followers: All that are told of blocks and epochs.
    """

    def __init__(
        self, client: Client, save: Callable[[], Any], load: Callable[[Any], Any], min_nodes: int
    ) -> None:
        self.client, self._save, self._load, self._min_nodes = client, save, load, min_nodes
        self.number = NO_STATE
        self.timeout: Timeout = None
        self.is_ready = self.is_leaving = self.is_in_block = self.has_begun = False
        self.followers: WeakSet[Follower] = WeakSet()
        self._is_followed = False
        # A joiner has made these too, so their states travel with the user's.
        self._sharing: list[Follower] = []
        self._id, self._checksum = secrets.randbits(63), 0
        self._members: list[int] = []
        self._failures = self._generation = 0
        self._is_level = self._must_reform = self._needs_checksum = False
        # The others have heard that this rank leaves, and then it has.
        self._is_released = self._has_left = False
        # A block has begun, and this rank does not know whether any has committed it.
        self._is_in_doubt = False
        # This epoch has met a loss, and the program has been given an error and not come back.
        self._has_failed = self._is_away = False
        # This is the latest loss since a step was last committed here.
        self._error: BaseException | None = None
        self._ending: list[int] | None = None
        self._joiners: Work[int] | None = None
        self._next_asking = 0.0
        # Its odd shape keeps a vote from matching a call of the program's.
        self._ballot, self._tally = (np.zeros((1, 1, 2), np.uint32) for _ in range(2))
        self._counts = self._tally.data.cast("B").cast("I")
        self._news = self._tally.data.cast("B").cast("Q")
        self._marks = self._ballot.data.cast("B").cast("I")

    def follow(self, follower: Follower, shares: bool = False) -> None:
        self.followers.add(follower)
        self._is_followed = True
        if shares and not self.has_begun:
            self._sharing.append(follower)

    def open(self, start: int, timeout: Timeout) -> None:
        """A loop begins. Only the first one's `start` counts."""
        if not self.has_begun and (self.client in _generations or not has_joined(self.client)):
            self.number, self._needs_checksum = start, True
            self._generation = _generations.get(self.client, -1) + 1
            self._must_reform = self.client in _reforms
        self.has_begun, self.timeout = True, timeout

    # A block runs.

    def begin(self) -> None:
        self.is_in_block = self._is_in_doubt = True
        self.is_ready = False
        # Even an empty `WeakSet` takes as long to walk as half a vote.
        if self._is_followed:
            for follower in self.followers:
                follower.begin()

    def vote(self) -> Work[Any]:
        """Say that this rank has come this far, whether it leaves, and whether nodes wait."""
        client = self.client
        if client.is_main and time.monotonic() >= self._next_asking:
            self._look_for_joiners()
        self._marks[0] = self.is_leaving
        return client.all_reduce(self._ballot, out=self._tally, timeout=self.timeout)

    def commit(self) -> None:
        """The block's vote has passed."""
        self.number += 1
        self.is_in_block = self._is_in_doubt = False
        self._checksum, self._failures, self._error = 0, 0, None
        if not self._news[0]:
            self.is_ready = not self._must_reform
        elif self._counts[0] == self.client.world_size:
            # All are leaving. Levelling first finds any joiner that has only just come.
            self._is_level = False
        else:
            self._count()

    def abort(self, error: BaseException) -> bool:
        """The block or its vote has raised. Return whether the loop goes on after that."""
        self.is_in_block = False
        if (loss := self._loss_in(error)) is None:
            self._give_way(error)
        else:
            self.fail(loss)
        return loss is not None

    def _loss_in(self, error: BaseException) -> Exception | None:
        """A task group gathers its tasks' errors, and counts as a loss if all of those are."""
        if isinstance(error, BaseExceptionGroup):
            losses = list(map(self._loss_in, error.exceptions))
            return None if None in losses else losses[0]
        if not isinstance(error, Exception):
            return None
        is_loss = isinstance(error, LOSSES) or any(each.is_loss(error) for each in self.followers)
        return error if is_loss else None

    def fail(self, error: BaseException) -> None:
        """A peer was lost, or a call timed out. The others hear of it when this rank reforms."""
        if not self._has_failed:
            self._has_failed, self._error, self._failures = True, error, self._failures + 1
            cause = str(error).partition("\n")[0]
            log.warning("rank %d reforms %s: %s", self.client.rank, self._place(), cause)
        self.is_ready, self._must_reform = False, True

    def _give_way(self, error: BaseException) -> None:
        """The program gets this error. It may take its time, and the others must not wait."""
        self.is_ready, self._must_reform, self._is_away = False, True, True

        def break_next_epoch() -> None:
            if reforming is not None and self._is_away and not error_of(reforming):
                break_group(reforming.wait(), error)

        if reforming := _reforms.get(self.client):
            when_done(reforming, break_next_epoch)
        elif not isinstance(error, MismatchError):
            break_group(self.client, error)

    def _look_for_joiners(self) -> None:
        if (asked := self._joiners) is None or asked.done():
            if asked is not None and error_of(asked) is None and asked.wait():
                self._marks[1] = 1
            self._joiners = count_joiners(self.client, _ASKING_SECONDS)
            self._next_asking = time.monotonic() + _JOINERS_SECONDS

    def _count(self) -> None:
        """The last ranks to hold the state leave only once they have handed it to any joiners."""
        leavers, joiners = self._counts
        if leavers or joiners:
            self._must_reform = True
            is_needed = joiners and leavers == self.client.world_size
            self._is_released = bool(self._marks[0] and not is_needed)

    # Between blocks, the ranks change.

    def advance(self, stop: int) -> Routine[bool]:
        """Do what must come before the next block, and return whether there is one."""
        self._is_away = False
        try:
            while not self._has_left:
                if self._is_released:
                    yield from self._leave()
                elif self._must_reform:
                    if not (yield from self._reform(stop)):
                        return False
                elif (goes_on := (yield from self._proceed(stop))) is not None:
                    return goes_on
            return False
        except _CallbackError as carrier:
            self._give_way(error := carrier.args[0])
        except BaseException as raised:
            self._give_way(raised)
            raise
        raise error

    def _proceed(self, stop: int) -> Routine[bool | None]:
        """Return None if the ranks have more to do first."""
        try:
            if not self._is_level:
                if (standings := (yield from self._meet(stop))) is None:
                    return False
                yield from self._level(standings)
            elif self.number < stop:
                self._must_reform = self.client.num_nodes < self._min_nodes
                self.is_ready = not self._must_reform
                return self.is_ready or None
            elif (yield from self._end(stop)):
                return False
        except LOSSES as error:
            if self.number == NO_STATE and isinstance(error, CollectiveTimeoutError):
                # If this rank reformed, it could have every rank that holds the state evicted.
                raise
            self.fail(error)
        return None

    def _end(self, stop: int) -> Routine[bool]:
        """Wait until all ranks hold the last step, and return whether they are still the job's."""
        client, self.is_ready = self.client, False
        self._ending = ending = [self._members[0], client.epoch, stop]
        yield from self._ask_for_joiners()
        yield self.vote()
        self._count()
        if not self._must_reform and client.world_size > 1:
            # A rank whose vote has failed would wait in vain for this one to reform.
            client.store.set(_ENDED, ending, timeout=_ASKING_SECONDS)
        self._ending = None
        return not self._must_reform

    def _ask_for_joiners(self) -> Routine[None]:
        if self.client.is_main:
            try:
                self._marks[1] = yield count_joiners(self.client, _ASKING_SECONDS)
            except CollectiveError as error:
                reraise_from_handler(error)

    def _leave(self) -> Routine[None]:
        self._has_left, self.is_ready = True, False
        log.info("rank %d leaves %s", self.client.rank, self._place())
        yield self.client.close()

    def _reform(self, stop: int) -> Routine[bool]:
        """Get the next epoch's client, and return True unless the loop has ended instead."""
        if self._failures >= _MAX_FAILURES:
            self._give_up()
        # Unless a step is sure to be left, more nodes may never be needed.
        min_nodes = self._min_nodes if self.number + self._is_in_doubt < stop else 1
        reforming, patient = _reforms.get(self.client), time.monotonic()
        if reforming is None or (reforming.done() and error_of(reforming)):
            reforming = self.client.reform(min_nodes=min_nodes, timeout=self.timeout)
            _reforms[self.client] = reforming
        while not reforming.done():
            yield Pause(reforming)
            if not reforming.done() and (yield from self._has_ended_elsewhere(stop)):
                return False
            if not self.is_leaving or min_nodes == 1:
                patient = time.monotonic()
            elif time.monotonic() - patient > _LEAVING_SECONDS:
                self._is_released = True
                return True
        try:
            client = reforming.wait()
        except LOSSES as error:
            reraise_from_handler(error)
            self._is_released = self.is_leaving
            if self._is_released:
                return True
            if self.number >= stop and not self._has_failed and self.client.rank not in error.ranks:
                log.warning(
                    "rank %d has ended its loop, but cannot reform: %s", self.client.rank, error
                )
                return False
            cause = f"\nIt had to reform after this: {self._error}" if self._error else ""
            text = f"rank {self.client.rank} cannot go on {self._place()}. {error}{cause}"
            raise type(error)(text, error.ranks) from None
        self._enter(client)
        return True

    def _has_ended_elsewhere(self, stop: int) -> Routine[bool]:
        if self._ending is None or self._ending[-1] != stop:
            return False
        try:
            ended = yield self.client.store.get(_ENDED, timeout=0)
        except CollectiveError as error:
            reraise_from_handler(error)
            return False
        return bool(ended == self._ending)

    def _give_up(self) -> NoReturn:
        error, self._failures = self._error, 0
        kind = CollectiveTimeoutError if isinstance(error, TimeoutError) else PeerLostError
        text = f"the same ranks have failed {_MAX_FAILURES} times in a row, last with: {error}"
        text = f"rank {self.client.rank} gives up {self._place()}: {text}"
        raise kind(text, getattr(error, "ranks", ()))

    def _enter(self, client: Client) -> None:
        del _reforms[self.client]
        if self.client in _generations:
            _generations[client] = _generations[self.client]
        self.client, self._is_level, self._must_reform = client, False, False
        self._ending = self._joiners = None
        self._has_failed = False
        self._marks[1], self._next_asking = 0, 0.0
        for follower in self.followers:
            follower.regroup(client)

    # The ranks are levelled.

    def _meet(self, stop: int) -> Routine[list[Standing] | None]:
        """Wait until all ranks are in one loop. Return None if this rank's is over for the others.

        A joiner thus passes through the earlier loops, and what lies between them, before it loads.
        """
        if self._needs_checksum:
            self._checksum, self._needs_checksum = (yield from self._take_checksum()), False
        while True:
            standings = yield from self._gather(stop)
            over = in_past_loops(standings)
            if self.client.rank in over:
                return None
            if not over:
                return standings

    def _level(self, standings: list[Standing]) -> Routine[None]:
        client, newest = self.client, max(standings, key=lambda standing: standing.version)
        if newest.number == NO_STATE:
            raise _CallbackError(PeerLostError("Elastic: every rank that held the state has gone."))
        if self.number == NO_STATE and (stop := standings[client.rank].stop) != newest.stop:
            complaint = f"the job is in a loop that stops at {newest.stop}, and this one at {stop}"
            raise refusal("Elastic.steps", client, complaint)
        if self._is_in_doubt and self.number == newest.number:
            for follower in self.followers:
                follower.roll_back()
            self._is_in_doubt = False
        self._generation = max(standing.generation for standing in standings)
        sources, behind = sources_and_behind(standings, newest)
        if behind:
            state: Any = (yield from self._saved()) if client.rank in sources else None
            state = yield from transfer(client, sources, behind, state, self.timeout)
            if client.rank in behind:
                yield from self._catch_up(state, newest)
        for follower in self._sharing:
            yield from follower.resume(client, self.timeout)
        yield from self._ask_for_joiners()
        yield self.vote()
        self._is_level = True
        _generations[client] = self._generation
        self._count()
        if client.is_main:
            loaded = f"; {name_all(behind)} loaded the state" if behind else ""
            log.info("%d ranks go on %s%s", client.world_size, self._place(), loaded)

    def _take_checksum(self) -> Routine[int]:
        """Founders may begin with different states. This also shows whether one can travel."""
        helpers, users = yield from self._saved()
        device = device_named(self.client.device)
        with checking("Elastic", self.client):
            return checksum(device, users, "save()") ^ checksum(device, helpers, "a helper")

    def _gather(self, stop: int) -> Routine[list[Standing]]:
        client, credit = self.client, -sum(follower.debts for follower in self._sharing)
        place = self._generation, stop, client.node_rank, self._id
        own = Standing(self.number, credit, self._checksum, *place)
        while True:
            try:
                # It has no name, so a joiner that makes another call first gets an error at once.
                rows = yield client.all_gather(np.array(own, np.int64), timeout=self.timeout)
                break
            except MismatchError as error:
                reraise_from_handler(error)
                log.warning("a rank has made a call on its way to the elastic loop: %s", error)
        standings = [Standing(*row) for row in rows.tolist()]
        if (members := [standing.id for standing in standings]) != self._members:
            self._members, self._failures = members, 0
        return standings

    def _saved(self) -> Routine[tuple[Any, Any]]:
        return [each.save() for each in self._sharing], (yield from _call(self._save))

    def _catch_up(self, state: tuple[Any, Any], newest: Standing) -> Routine[None]:
        helpers, users = state
        if len(helpers) != len(self._sharing):
            complaint = f"the job made {len(helpers)} accumulators and DiLoCos before its loop"
            raise refusal(
                "Elastic", self.client, f"{complaint}, and this rank {len(self._sharing)}"
            )
        is_next = self._is_in_doubt and self.number + 1 == newest.number
        is_current = (self.number, self._checksum) == (newest.number, newest.checksum)
        # A state that is half loaded must never be taken for one that is whole.
        self.number, self._is_in_doubt = NO_STATE, False
        for follower, saved in zip(self._sharing, helpers, strict=True):
            follower.load(saved, is_new=not (is_next or is_current))
        if not is_current:
            yield from _call(self._load, users)
        self.number, self._checksum, self._failures = newest.number, newest.checksum, 0

    def _place(self) -> str:
        return "before it has the state" if self.number == NO_STATE else f"at step {self.number}"


def _call(function: Callable[..., Any], *args: Any) -> Routine[Any]:
    try:
        result = function(*args)
        return (yield result) if inspect.isawaitable(result) else result
    except (*LOSSES, StopIteration) as error:
        raise _CallbackError(error) from None
