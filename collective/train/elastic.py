"""The elastic loop, as a program sees it. `progress.py` has the ranks' agreement."""

from collections.abc import AsyncIterator, Callable, Iterator
from types import TracebackType
from typing import Any, Self

from collective.annotations import Timeout
from collective.client import Client
from collective.config import MAX_NODES
from collective.errors import brief
from collective.extension import is_whole_job
from collective.train.arguments import checking, integer, refusal
from collective.train.driving import Routine, run_awaiting, run_blocking
from collective.train.progress import Progress
from collective.work import seconds_of


class Elastic:
    """A training loop that goes on while nodes die, leave and join, and loses no step.

        elastic = train.Elastic(client, save=lambda: state, load=state.update)
        for step in elastic.steps(1000):
            with step:
                mean = step.client.all_reduce(gradient(state, step.number), "mean").wait()
            if step.committed:
                apply(state, mean)

    Founders and joiners make it alike. Whenever a block starts, and when the loop ends, all ranks
    hold the same state, in which each earlier step was applied exactly once. So a block computes
    and communicates, and the state changes only after it, if the step was committed.

    Args:
        client: A client of the whole job. Every rank runs the loop.
        save: It returns the state, as any value that `send` carries, and need not copy it. It is
            called when the first loop begins, and whenever a rank is behind.
        load: It takes another rank's state, in new arrays, and is called only on a rank that is
            behind. In `async for`, both functions may be async.
        min_nodes: With fewer nodes than this, the loop waits for joiners.

    Raises:
        UsageError: An argument is invalid.
    """

    def __init__(
        self,
        client: Client,
        *,
        save: Callable[[], Any],
        load: Callable[[Any], Any],
        min_nodes: int = 1,
    ) -> None:
        if not isinstance(client, Client):
            raise refusal("Elastic", None, f"client must be a client, not {brief(client)}")
        with checking("Elastic", client):
            if not is_whole_job(client):
                raise ValueError("it needs a client of the whole job, not a sub-group's")
            for name, function in {"save": save, "load": load}.items():
                if not callable(function):
                    raise TypeError(f"{name} must be a function, not {brief(function)}")
            if (min_nodes := integer(min_nodes, "min_nodes", 1)) > MAX_NODES:
                raise ValueError(f"min_nodes must be {MAX_NODES:,} or less, not {min_nodes}")
        self._progress = Progress(client, save, load, min_nodes)

    @property
    def client(self) -> Client:
        """The current epoch's client. It changes only between steps.

        print(f"{elastic.client.world_size} ranks")
        """
        return self._progress.client

    def steps(self, stop: int, *, start: int = 0, timeout: Timeout = None) -> "Loop":
        """Iterate, with `for` or `async for`, until the steps below `stop` have been applied.

            for step in elastic.steps(1000, start=checkpoint["step"]):
                ...

        A step that was not committed comes again, unless another rank has committed it. A later
        loop goes on from where this one ended.

        Args:
            stop: The number after the last step's.
            start: The step that the state is ready for, as after a checkpoint. Only a founder's
                first loop reads it, and the highest wins.
            timeout: The seconds that each of the loop's own waits may take: for a commit, for the
                next epoch, and for a rank to catch up. By default it is the option of that name.

        Raises:
            UsageError: An argument is invalid, the state cannot travel, or a step's block was
                skipped.
            CollectiveTimeoutError: There were fewer than `min_nodes` nodes for too long.
            PeerLostError: This node was evicted, the orchestrator is lost, or no rank with the
                state is left.

        If an exception or a cancellation comes out of a block or the iterator, the other ranks go
        on without this one, unless it is back in a loop within a second. The loop cannot see one
        that comes between blocks, and the step may then be half applied, so let that end the rank.
        """
        with checking("Elastic.steps", self.client):
            if self._progress.is_in_block:
                raise ValueError("it cannot be called within a step's block")
            stop, start = integer(stop, "stop", 0), integer(start, "start", 0)
            seconds = None if timeout is None else seconds_of(timeout)
        self._progress.open(start, seconds)
        return Loop(self._progress, stop)

    def leave(self) -> None:
        """End this rank's loop after the current step, and close its client. No step is lost.

            signal.signal(signal.SIGTERM, lambda *_: elastic.leave())

        Any thread or signal handler may call it, and it returns at once. The others hear of it at
        the next commit, so between two blocks the current step is the one to come.
        """
        self._progress.is_leaving = True


class ElasticStep:
    """One try at a step. Use it once, in `with` or `async with`.

        with step:
            mean = step.client.all_reduce(gradient, "mean").wait()

    The block swallows `PeerLostError` and `CollectiveTimeoutError`, and nothing else. Its end waits
    until every rank has finished it. Wait for the block's calls within it.

    Attributes:
        number: The step's number.
        client: The client for its calls.
        committed: Once the block has ended, this says whether to apply the step.
    """

    __slots__ = ("_is_used", "_progress", "client", "committed", "number")

    def __init__(self, progress: Progress) -> None:
        self._progress, self._is_used = progress, False
        self.number: int = progress.number
        self.client: Client = progress.client
        self.committed: bool = False

    def __repr__(self) -> str:
        return f"<step {self.number}{', committed' if self.committed else ''}>"

    def __enter__(self) -> Self:
        progress = self._progress
        if self._is_used or not progress.is_ready or self.number != progress.number:
            raise refusal(f"step {self.number}", self.client, "a step's block can run only once")
        self._is_used = True
        progress.begin()
        return self

    def __exit__(
        self, _: object, error: BaseException | None, __: TracebackType | None, /
    ) -> bool | None:
        if error is not None:
            return self._progress.abort(error)
        try:
            self._progress.vote().wait()
        except BaseException as raised:
            if not self._progress.abort(raised):
                raise
        else:
            self._progress.commit()
            self.committed = True
        return None

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(
        self, _: object, error: BaseException | None, __: TracebackType | None, /
    ) -> bool | None:
        if error is not None:
            return self._progress.abort(error)
        try:
            await self._progress.vote()
        except BaseException as raised:
            if not self._progress.abort(raised):
                raise
        else:
            self._progress.commit()
            self.committed = True
        return None


class Loop(Iterator[ElasticStep], AsyncIterator[ElasticStep]):
    """The iterator of `Elastic.steps`."""

    def __init__(self, progress: Progress, stop: int) -> None:
        self._progress, self._stop = progress, stop
        self._step: ElasticStep | None = None
        self._number, self._has_ended = -1, False

    def __next__(self) -> ElasticStep:
        progress = self._progress
        if not (progress.is_ready and self._number < progress.number < self._stop):
            self._has_ended = self._has_ended or not run_blocking(self._advance())
            if self._has_ended:
                raise StopIteration
        self._step = step = ElasticStep(progress)
        self._number = step.number
        return step

    async def __anext__(self) -> ElasticStep:
        progress = self._progress
        if not (progress.is_ready and self._number < progress.number < self._stop):
            self._has_ended = self._has_ended or not await run_awaiting(self._advance())
            if self._has_ended:
                raise StopAsyncIteration
        self._step = step = ElasticStep(progress)
        self._number = step.number
        return step

    def _advance(self) -> Routine[bool]:
        progress, step = self._progress, self._step
        if progress.is_in_block or (step is not None and not step._is_used):
            complaint = "its `with` block must have run and ended before the next step"
            raise refusal(f"step {progress.number}", progress.client, complaint)
        return progress.advance(self._stop)


def current(client: Client | Elastic) -> Client:
    return client.client if isinstance(client, Elastic) else client


def progress_of(client: Client | Elastic | None) -> Progress | None:
    return client._progress if isinstance(client, Elastic) else None
