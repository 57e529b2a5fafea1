"""The client: one rank's handle on its group."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from collective.actors.call import Call, call_site
from collective.actors.letters import Receipt
from collective.actors.lifecycle import Lifecycle
from collective.actors.member import Member
from collective.errors import UsageError
from collective.formats import FORMATS, dtype_of
from collective.ops.all_gather import AllGather
from collective.ops.all_reduce import AllReduce
from collective.ops.all_to_all import AllToAll
from collective.ops.barrier import Barrier
from collective.ops.broadcast import Broadcast
from collective.ops.gather import Gather
from collective.ops.reduce import Reduce
from collective.ops.reduce_scatter import ReduceScatter
from collective.ops.scan import Scan
from collective.ops.scatter import Scatter
from collective.ops.split import Split
from collective.requests.point_to_point import Recv, Send
from collective.stats import Stats
from collective.store import Store
from collective.work import Work


class Client:
    """One rank. Any thread and any loop may use it.

    Every call is registered when it is made, and returns a `Work`. Until that is done, leave the
    call's input and `out` alone. After a failure that breaks the group, `out` is undefined; after
    any other, nothing has been changed.

    The ranks' collectives are matched in the order of making, for each `name` apart. `timeout` is
    in seconds, and defaults to the option of that name.
    """

    def __init__(self, lifecycle: Lifecycle, member: Member) -> None:
        group = member.group
        hosts = group.setting.topology.host_of
        self._lifecycle, self._member = lifecycle, member
        self._questions = itertools.count()
        self.rank: int = member.rank
        self.world_size: int = len(group.ranks)
        self.local_rank: int = hosts[: self.rank].count(hosts[self.rank])
        self.local_size: int = hosts.count(hosts[self.rank])
        self.node_rank: int = group.nodes.index(group.node)
        self.num_nodes: int = len(group.nodes)
        self.device: str = member.context.device.name
        self.epoch: int = member.coordinator.epoch
        self.is_main: bool = self.rank == 0
        self.store: Store = Store(lifecycle, member)

    def __repr__(self) -> str:
        names = "rank world_size local_rank local_size node_rank num_nodes device epoch is_main"
        return f"Client({', '.join(f'{name}={getattr(self, name)!r}' for name in names.split())})"

    @property
    def stats(self) -> Stats:
        """The counters as they stand now."""
        self._member.calls()
        stats = self._member.stats
        return Stats(stats.calls, stats.bytes, stats.waited_for.copy())

    def all_reduce(
        self,
        x: Any,
        op: str = "sum",
        *,
        out: Any = None,
        weight: float | None = None,
        compress: str | None = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Work[Any]:
        """The reduction of all ranks' `x`, with the same bits on every rank.

        With `weight`, a mean is Σwx / Σw. `compress` trades precision for bytes between nodes.
        """
        if weight is None and compress is None:
            return self._member.repeatable(AllReduce, name, timeout, x, (op,), out)
        return self._member.collective(AllReduce, name, timeout, x, op, out, weight, compress)

    def reduce(
        self,
        x: Any,
        op: str = "sum",
        *,
        root: int = 0,
        out: Any = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Work[Any]:
        """The reduction on `root`. Elsewhere None, and `out` is left as it is."""
        return self._member.repeatable(Reduce, name, timeout, x, (op, root), out)

    def scan(
        self,
        x: Any,
        op: str = "sum",
        *,
        exclusive: bool = False,
        out: Any = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Work[Any]:
        """Reduce `x` over the ranks from 0 to this one, from left to right.

            offset = await client.scan(len(batch), exclusive=True) or 0

        Args:
            x: An array, a scalar, or dicts and lists of them, to leave alone until the call ends.
            op: As for `all_reduce`. A "mean" divides by the number of ranks that were reduced.
            exclusive: Leave this rank out. Rank 0 then gets None, and its `out` is left as it is.
            out: Where the result goes. It may be `x`.

        Raises:
            MismatchError: The ranks differ in shape, dtype, op or `exclusive`. Nothing was changed.
        """
        return self._member.repeatable(Scan, name, timeout, x, (op, exclusive), out)

    def broadcast(
        self,
        x: Any = None,
        *,
        root: int | None = 0,
        out: Any = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Work[Any]:
        """The root's `x`. What another rank passes is checked against it, and not changed.

        With `root=None`, the root is the one rank that passes a value.
        """
        return self._member.repeatable(Broadcast, name, timeout, x, (root,), out)

    def all_gather(
        self,
        x: Any,
        *,
        ragged: bool = False,
        out: Any = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Work[Any]:
        """Every rank's `x`, stacked; or if `ragged`, in a list, whatever their shapes."""
        return self._member.repeatable(AllGather, name, timeout, x, (ragged,), out)

    def gather(
        self,
        x: Any,
        *,
        root: int = 0,
        ragged: bool = False,
        out: Any = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Work[Any]:
        """As `all_gather` on `root`. Elsewhere None, and `out` is ignored."""
        return self._member.repeatable(Gather, name, timeout, x, (root, ragged), out)

    def scatter(
        self,
        parts: Any = None,
        *,
        root: int = 0,
        out: Any = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Work[Any]:
        """The root's `parts[rank]`. Other ranks' `parts` are ignored."""
        return self._member.repeatable(Scatter, name, timeout, parts, (root,), out)

    def reduce_scatter(
        self,
        x: Any,
        op: str = "sum",
        *,
        out: Any = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Work[Any]:
        """This rank's piece of the reduction, cut as `numpy.array_split` cuts axis 0."""
        return self._member.repeatable(ReduceScatter, name, timeout, x, (op,), out)

    def all_to_all(
        self, parts: Any, *, out: Any = None, name: str | None = None, timeout: float | None = None
    ) -> Work[Any]:
        """Every rank's `parts[rank]`: an array for an array, and a list for a list."""
        return self._member.repeatable(AllToAll, name, timeout, parts, (), out)

    def barrier(self, *, name: str | None = None, timeout: float | None = None) -> Work[None]:
        """Done once every rank has called it."""
        return self._member.collective(Barrier, name, timeout)

    def split(
        self,
        color: int | str | None,
        key: float | None = None,
        *,
        name: str | None = None,
        timeout: float | None = None,
    ) -> "Work[Client | None]":
        """A client of the ranks with this color, ordered by key and then rank. None for None."""
        return self._member.collective(Split, name, timeout, color, key)

    def send(
        self, x: Any, dst: int, *, tag: int | str = 0, timeout: float | None = None
    ) -> Work[None]:
        """Done once `x` has left. That takes a `recv` only if `dst` would hold over 64 MiB."""
        member = self._member
        call = Call(member, "send", call_site(1))
        return member.point_to_point(
            call, member.coordinator.postbox.send, timeout, Send, x, dst, tag
        )

    def recv(
        self,
        src: int | None = None,
        *,
        tag: int | str = 0,
        out: Any = None,
        timeout: float | None = None,
    ) -> Work[Any]:
        """The next message with this tag from `src`, or from anybody; `work.source` says who.

        A time-out, or a cancelled await, loses no message: it is there for the next `recv`.
        """
        member = self._member
        call, receive = Receipt(member, call_site(1)), member.coordinator.postbox.receive
        return member.point_to_point(call, receive, timeout, Recv, src, tag, out)

    def joiners(self, *, timeout: float | None = None) -> Work[int]:
        """How many nodes wait to join. The k-th call gets the same answer on every rank."""
        lifecycle, group = self._lifecycle, self._member.group
        ask = partial(lifecycle.rendezvous.joiners, group.id, next(self._questions))
        start = partial(lifecycle.errands.start, "there was no answer", ask)
        return self._member.errand("joiners", timeout, lambda: start)

    def reform(self, *, min_nodes: int = 1, timeout: float | None = None) -> "Work[Client]":
        """This rank's client in the next epoch: the survivors in order, and then the joiners.

        Every surviving client calls it, whether or not the group is broken. From then on this
        client and its sub-groups make no more calls, though after a failure it may ask again.
        """
        member = self._member

        def make() -> Callable[[Call], None]:
            if member.group is not member.coordinator.world:
                raise ValueError("only a client of the whole job can reform, not a sub-group's")
            if operator.index(min_nodes) < 1:
                raise ValueError(f"min_nodes must be 1 or more, not {min_nodes}")
            member.leave("called reform()", close=False)
            return partial(self._lifecycle.reform, operator.index(min_nodes))

        return member.errand("reform", timeout, make)

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> Any:
        """A new array in the memory that this client's transport moves fastest.

        Other nodes of this host read such an array where it lies. It stays valid after `close`.
        """
        try:
            sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
            kind = dtype_of(dtype)
            if kind not in FORMATS or any(size < 0 for size in sizes):
                raise ValueError(f"there is no array of shape {shape} and dtype {kind} to send")
        except (TypeError, ValueError) as error:
            raise UsageError(f"empty on rank {self.rank}: {error}.", [self.rank]) from None
        member, arena = self._member, self._lifecycle.arena
        if member.closed:
            raise member.closed_error(Call(member, "empty", call_site(1)))
        nbytes = math.prod(sizes) * kind.itemsize
        shared = nbytes and self.device == "cpu" and member.coordinator.node.shares_memory
        if arena and shared and (block := arena.allocate(nbytes)) is not None:
            return block.view(kind).reshape(sizes)
        return member.context.device.empty(sizes, kind)

    def close(self, *, timeout: float | None = None) -> Work[None]:
        """Make no more calls; a client of the whole job also closes its sub-groups.

        Calls in flight get `timeout` seconds, by default `peer_timeout`, and then fail.
        """
        return self._lifecycle.close_client(self._member, timeout)
