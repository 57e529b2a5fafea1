"""The calls of torch.distributed on Gloo and on collective, as one of a job's two nodes.

    collective run --nodes 2 -m benchmarks.torch_calls 11 all_reduce 'all_gather*' --sizes 8 4M

Rank 0 prints a line of JSON for each row and size, with each contender's seconds for one call.
"""

import itertools
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _functional_collectives as functional
from torch.distributed.distributed_c10d import _coalescing_manager

import collective
from benchmarks import torch_job
from benchmarks.peers import size
from benchmarks.tables import MIB
from benchmarks.timing import Contender, chosen, race, repeating

# From torch 2.13 on, the older names warn on every call.
_all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

_MOST_GROUPS = 8
_LATE_SECONDS = 0.02
_SPARSE_WIDTH = 256
# This is more than the calls of one row, and so adds 32 KiB to its size.
_ROUTES = 8192


class Setting:
    """One contender's group and tensors. Each rank's input, `x`, has `nbytes` of float32."""

    def __init__(self, group: dist.ProcessGroup, rank: int, nbytes: int) -> None:
        self.group, self.rank, self.peer, self.count = group, rank, 1 - rank, nbytes // 4
        self.values = [(torch.arange(self.count) % 31 + 100 * r + 1).float() for r in (0, 1)]
        self.total = self.values[0] + self.values[1]
        self._starts: list[tuple[Tensor, Tensor]] = []
        self.x = self.input(self.values[rank])

    def input(self, start: Tensor) -> Tensor:
        """Return a tensor that is set to `start` before each check."""
        self._starts.append((tensor := torch.zeros_like(start), start))
        return tensor

    def output(self, count: int) -> Tensor:
        """Return a tensor that is set to wrong numbers before each check."""
        return self.input(torch.full((count,), -1.0))

    def contender(self, case: "Case") -> Contender:
        def check() -> bool:
            for tensor, start in self._starts:
                tensor.copy_(start)
            found = case.found(case.call())
            right = len(found) == len(case.expected) and all(map(torch.equal, found, case.expected))
            # Sums in place would overflow from any other start.
            for tensor, _ in self._starts:
                tensor.zero_()
            return right

        return Contender(repeating(case.call), check)


class Case(NamedTuple):
    """A call, a function from what it returns to this rank's results, and their right values."""

    call: Callable[[], Any]
    found: Callable[[Any], Sequence[Tensor]]
    expected: Sequence[Tensor]


def _writing(
    call: Callable[[], Any], outputs: Sequence[Tensor], expected: Sequence[Tensor]
) -> Case:
    return Case(call, lambda _: outputs, expected)


def _coalesced(s: Setting, each: Any, *lists: Sequence[Tensor]) -> Callable[[], None]:
    def call() -> None:
        with _coalescing_manager(s.group):
            for tensors in zip(*lists, strict=True):
                each(*tensors, group=s.group)

    return call


def all_reduce(s: Setting) -> Case:
    return _writing(partial(dist.all_reduce, s.x, group=s.group), [s.x], [s.total])


def all_reduce_async(s: Setting) -> Case:
    start = partial(dist.all_reduce, s.x, group=s.group, async_op=True)
    return _writing(lambda: start().wait(), [s.x], [s.total])


def all_reduce_future(s: Setting) -> Case:
    start = partial(dist.all_reduce, s.x, group=s.group, async_op=True)
    return Case(lambda: start().get_future().wait(), lambda tensors: tensors, [s.total])


def all_reduce_coalesced(s: Setting) -> Case:
    halves = [s.input(half) for half in s.values[s.rank].chunk(2)]
    return _writing(_coalesced(s, dist.all_reduce, halves), halves, s.total.chunk(2))


def all_reduce_functional(s: Setting) -> Case:
    start: Callable[[], Any] = partial(functional.all_reduce, s.x, "sum", s.group)
    return Case(lambda: start().wait(), lambda total: [total], [s.total])


def all_reduce_sparse(s: Setting) -> Case:
    """These are an embedding's gradients, and the ranks have half of their rows in common."""
    width = _SPARSE_WIDTH if s.count % _SPARSE_WIDTH == 0 else 1
    rows = s.count // width
    both = [
        torch.sparse_coo_tensor(
            torch.arange(rows)[None] + rank * (rows // 2),
            values.view(rows, width),
            (2 * rows, width),
            is_coalesced=True,
            check_invariants=True,
        )
        for rank, values in enumerate(s.values)
    ]

    def call() -> Tensor:
        # The call replaces its tensor's rows, so each needs a copy, which is timed with it.
        dist.all_reduce(x := both[s.rank].clone(), group=s.group)
        return x

    return Case(call, lambda x: [x.to_dense()], [both[0].to_dense() + both[1].to_dense()])


def broadcast(s: Setting) -> Case:
    return _writing(partial(dist.broadcast, s.x, 0, group=s.group), [s.x], [s.values[0]])


def reduce(s: Setting) -> Case:
    call = partial(dist.reduce, s.x, 0, group=s.group)
    return _writing(call, [], []) if s.rank else _writing(call, [s.x], [s.total])


def all_gather(s: Setting) -> Case:
    outputs = [s.output(s.count) for _ in s.values]
    return _writing(partial(dist.all_gather, outputs, s.x, group=s.group), outputs, s.values)


def all_gather_into_tensor(s: Setting) -> Case:
    out = s.output(2 * s.count)
    call = partial(_all_gather_single, out, s.x, group=s.group)
    return _writing(call, [out], [torch.cat(s.values)])


def all_gather_coalesced(s: Setting) -> Case:
    halves = [s.input(half) for half in s.values[s.rank].chunk(2)]
    outputs = [s.output(s.count) for _ in halves]
    expected = [torch.cat([each.chunk(2)[index] for each in s.values]) for index in (0, 1)]
    return _writing(_coalesced(s, _all_gather_single, outputs, halves), outputs, expected)


def gather(s: Setting) -> Case:
    expected = [] if s.rank else s.values
    outputs = [s.output(s.count) for _ in expected]
    return _writing(partial(dist.gather, s.x, outputs or None, 0, group=s.group), outputs, expected)


def scatter(s: Setting) -> Case:
    inputs, out = None if s.rank else [s.input(each) for each in s.values], s.output(s.count)
    return _writing(partial(dist.scatter, out, inputs, 0, group=s.group), [out], [s.values[s.rank]])


def reduce_scatter(s: Setting) -> Case:
    halves, out = [s.input(half) for half in s.values[s.rank].chunk(2)], s.output(s.count // 2)
    call = partial(dist.reduce_scatter, out, halves, group=s.group)
    return _writing(call, [out], [s.total.chunk(2)[s.rank]])


def reduce_scatter_tensor(s: Setting) -> Case:
    out = s.output(s.count // 2)
    call = partial(_reduce_scatter_single, out, s.x, group=s.group)
    return _writing(call, [out], [s.total.chunk(2)[s.rank]])


def reduce_scatter_coalesced(s: Setting) -> Case:
    """Each of the two tensors has the row's size."""
    outputs, own = [s.output(s.count // 2) for _ in range(2)], s.total.chunk(2)[s.rank]
    return _writing(_coalesced(s, _reduce_scatter_single, outputs, [s.x] * 2), outputs, [own] * 2)


def all_to_all_single(s: Setting) -> Case:
    out = s.output(s.count)
    expected = torch.cat([each.chunk(2)[s.rank] for each in s.values])
    return _writing(partial(dist.all_to_all_single, out, s.x, group=s.group), [out], [expected])


def all_to_all_single_split(s: Setting) -> Case:
    """Each rank keeps a quarter of its input, rounded down, and sends the rest."""
    kept, out = s.count // 4, s.output(s.count)
    splits = [[kept, s.count - kept], [s.count - kept, kept]]
    expected = torch.cat([torch.split(s.values[r], splits[r])[s.rank] for r in (0, 1)])
    call = partial(dist.all_to_all_single, out, s.x, splits[s.rank], splits[s.rank], group=s.group)
    return _writing(call, [out], [expected])


def all_to_all_single_routed(s: Setting) -> Case:
    """As in a mixture of experts, the split sizes differ from those of any recent call."""
    out, numbers = s.output(s.count + _ROUTES), itertools.count()
    values = [torch.cat([each, torch.ones(_ROUTES)]) for each in s.values]
    x = s.input(values[s.rank])

    def call() -> list[list[int]]:
        kept = s.count // 4 + next(numbers) % _ROUTES
        splits = [[kept, len(x) - kept], [len(x) - kept, kept]]
        dist.all_to_all_single(out, x, splits[s.rank], splits[s.rank], group=s.group)
        return splits

    def errors(splits: list[list[int]]) -> list[Tensor]:
        return [out - torch.cat([torch.split(values[r], splits[r])[s.rank] for r in (0, 1)])]

    return Case(call, errors, [torch.zeros_like(out)])


def send_recv(s: Setting) -> Case:
    """This is one round trip. Rank 1 replies with what it has received."""
    out, peer, group = s.output(s.count), s.peer, s.group

    def ask() -> None:
        dist.send(s.x, peer, group=group)
        dist.recv(out, peer, group=group)

    def reply() -> None:
        dist.recv(out, peer, group=group)
        dist.send(out, peer, group=group)

    return _writing(reply if s.rank else ask, [out], [s.values[0]])


def batch_isend_irecv(s: Setting) -> Case:
    out = s.output(s.count)
    ops = [
        dist.P2POp(dist.isend, s.x, s.peer, group=s.group),
        dist.P2POp(dist.irecv, out, s.peer, group=s.group),
    ]

    def call() -> None:
        for work in dist.batch_isend_irecv(ops):
            work.wait()

    return _writing(call, [out], [s.values[s.peer]])


def _from_bytes(objects: Sequence[Any]) -> list[Tensor]:
    return [torch.frombuffer(bytearray(each), dtype=torch.float32) for each in objects]


def all_gather_object(s: Setting) -> Case:
    own = s.values[s.rank].numpy().tobytes()

    def call() -> list[Any]:
        objects = [None, None]
        dist.all_gather_object(objects, own, group=s.group)
        return objects

    return Case(call, _from_bytes, s.values)


def broadcast_object_list(s: Setting) -> Case:
    own = None if s.rank else s.values[0].numpy().tobytes()

    def call() -> list[Any]:
        dist.broadcast_object_list(objects := [own], 0, group=s.group)
        return objects

    return Case(call, _from_bytes, s.values[:1])


def _holding(judge: collective.Client, call: Callable[[], object]) -> Contender:
    """Return a contender whose call is right if no rank leaves it before a late one has entered."""

    def check() -> bool:
        time.sleep(_LATE_SECONDS * judge.rank)
        entered = time.monotonic()
        call()
        left = time.monotonic()
        return bool(judge.all_reduce(entered, "max").wait() <= left)

    return Contender(repeating(call), check)


def barrier(judge: collective.Client, backend: str, group: dist.ProcessGroup) -> Contender:
    return _holding(judge, partial(dist.barrier, group=group))


def new_group(judge: collective.Client, backend: str, group: dist.ProcessGroup) -> Contender:
    """This makes a group and passes a barrier on it. Destroying the group is not timed."""
    made: list[dist.ProcessGroup] = []

    def call() -> None:
        made.append(dist.new_group(backend=backend))
        dist.barrier(group=made[-1])

    def tidy() -> None:
        while made:
            dist.destroy_process_group(made.pop())

    return _holding(judge, call)._replace(tidy=tidy, most_calls=_MOST_GROUPS)


UNSIZED = {row.__name__: row for row in (new_group, barrier)}
SIZED = {
    row.__name__: row
    for row in (
        all_reduce,
        send_recv,
        all_reduce_async,
        all_reduce_future,
        all_reduce_coalesced,
        all_reduce_functional,
        all_reduce_sparse,
        broadcast,
        reduce,
        all_gather,
        all_gather_into_tensor,
        all_gather_coalesced,
        gather,
        scatter,
        reduce_scatter,
        reduce_scatter_tensor,
        reduce_scatter_coalesced,
        all_to_all_single,
        all_to_all_single_split,
        all_to_all_single_routed,
        batch_isend_irecv,
        all_gather_object,
        broadcast_object_list,
    )
}


def main() -> None:
    parser = torch_job.parser(__doc__, [*SIZED, *UNSIZED])
    parser.add_argument("--sizes", nargs="+", type=size, default=[8, 4 * MIB])
    arguments = parser.parse_args()
    rows = chosen([*SIZED, *UNSIZED], arguments.only)
    warnings.filterwarnings("ignore", "Sparse invariant checks")
    with torch_job.job() as (judge, groups):
        for row in rows:
            for nbytes in arguments.sizes if row in SIZED else [0]:
                contenders = {}
                for name, group in groups.items():
                    if row in SIZED:
                        setting = Setting(group, judge.rank, nbytes)
                        contenders[name] = setting.contender(SIZED[row](setting))
                    else:
                        contenders[name] = UNSIZED[row](judge, torch_job.BACKENDS[name], group)
                times = race(judge, contenders, arguments.rounds)
                torch_job.report(judge, row=row, bytes=nbytes, **times)


if __name__ == "__main__":
    main()
