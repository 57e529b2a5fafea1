"""A program: one node's part of one call, as steps that an executor runs.

A program runs in laps. In lap `k` each step handles the `k`-th segment of its elements, once the
steps that it comes `after` have handled theirs. Up to `window` laps are open at a time, so sends,
receives and arithmetic overlap while the memory in use stays bounded.

Steps address the call's buffers and each other's temporaries. A buffer is a list of dense arrays,
read as the concatenation of their bytes. A temporary holds one segment; the one step that targets
it writes it, and it lives until the steps that read it are done.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from collective.devices.formats import Format, Op

TEMPORARY = -1


class Kind(IntEnum):
    SEND = 0  # one source, no target
    RECV = 1  # no source, one target
    FOLD = 2  # each target = (((s0 op s1) op s2) ...) / divisor; with one source, a copy or a cast


class Place(NamedTuple):
    """Where a step reads or writes."""

    buffer: int  # an index into the call's buffers, or TEMPORARY
    offset: int  # bytes into that buffer; for a temporary, the index of the step that writes it
    format: Format
    weight: int = -1  # for a source: the index of its factor in the call's weights, if it has one


class Step(NamedTuple):
    kind: Kind
    count: int  # type: ignore[assignment]  # elements, over all laps
    segment: int  # elements in one lap
    sources: tuple[Place, ...] = ()
    targets: tuple[Place, ...] = ()  # all of one format; a temporary is a step's only target
    after: tuple[int, ...] = ()  # earlier steps, among them the writers of its temporary sources
    gated: bool = True  # it waits until the nodes have agreed on the call
    peer: int = -1  # SEND and RECV: the other node's rank
    tag: int = -1  # SEND and RECV: this transfer's number among those from its node to the other
    op: Op = Op.SUM
    accumulator: Format = Format.UINT8
    divide: bool = False  # FOLD: divide by the call's divisor

    def elements(self, lap: int) -> int:
        """How many elements this step handles in `lap`. With none, it is done at once."""
        return max(0, min(self.segment, self.count - lap * self.segment))

    def start(self, place: Place, lap: int) -> int:
        """The byte of its buffer at which `place` starts in `lap`."""
        return place.offset + place.format.nbytes(lap * self.segment)


@dataclass(frozen=True, eq=False)
class Program:
    """One node's steps.

    In a `delegated` program the buffers may lie on a GPU. Its sends and receives then touch only
    temporaries, the temporaries lie in scratch memory that the device provides, and the executor
    hands each FOLD to the device. A folded target may be one of its sources exactly; otherwise a
    step's places do not overlap.
    """

    steps: tuple[Step, ...] = ()
    window: int = 1
    delegated: bool = False

    @cached_property
    def laps(self) -> int:
        return max((-(-step.count // step.segment) for step in self.steps), default=0)

    @cached_property
    def scratch_offsets(self) -> tuple[int, ...]:
        """Where each step's temporary starts within one lap's scratch; last, that lap's size."""
        offsets = [0]
        for step in self.steps:
            size = 0
            if step.targets and step.targets[0].buffer == TEMPORARY:
                size = step.targets[0].format.nbytes(step.elements(0))
            offsets.append(offsets[-1] + -(-size // 256) * 256)
        return tuple(offsets)

    @property
    def scratch_bytes(self) -> int:
        return self.scratch_offsets[-1] * min(self.window, self.laps)

    def scratch_start(self, writer: int, lap: int) -> int:
        """The byte of a delegated call's scratch at which step `writer`'s temporary starts."""
        return (lap % self.window) * self.scratch_offsets[-1] + self.scratch_offsets[writer]
