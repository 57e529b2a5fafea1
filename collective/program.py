"""A program: one node's part of one call, as instructions that an executor runs.

A program runs in steps. In step `k` each instruction handles the `k`-th segment of its elements,
once the instructions that it comes `after` have handled theirs. Up to `window` steps are open at a
time, so sends, receives and arithmetic overlap while the memory in use stays bounded.

Instructions address the call's buffers and each other's temporaries. A buffer is a list of dense
arrays, read as the concatenation of their bytes. A temporary holds one segment; the one instruction
that targets it writes it, and it lives until the instructions that read it are done.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from collective.formats import Format, Op

TEMPORARY = -1
CALL_DIVISOR = 0


class Kind(IntEnum):
    SEND = 0  # one source, no target
    RECV = 1  # no source, one target
    REDUCE = (
        2  # each target = (((s0 op s1) op s2) ...) / divisor; with one source, a copy or a cast
    )


class Place(NamedTuple):
    """Where an instruction reads or writes."""

    buffer: int  # an index into the call's buffers, or TEMPORARY
    offset: (
        int  # bytes into that buffer; for a temporary, the index of the instruction that writes it
    )
    format: Format
    weight: int = -1  # for a source: the index of its factor in the call's weights, if it has one


class Instruction(NamedTuple):
    kind: Kind
    count: int  # type: ignore[assignment]  # elements, over all steps
    segment: int  # elements in one step
    sources: tuple[Place, ...] = ()
    targets: tuple[
        Place, ...
    ] = ()  # all of one format; a temporary is an instruction's only target
    after: tuple[
        int, ...
    ] = ()  # earlier instructions, among them the writers of its temporary sources
    gated: bool = True  # it waits until the nodes have agreed on the call
    peer: int = -1  # SEND and RECV: the other node's rank
    tag: int = -1  # SEND and RECV: this transfer's number among those from its node to the other
    op: Op = Op.SUM
    accumulator: Format = Format.UINT8
    # A REDUCE divides its result by this, or by the call's divisor if this is CALL_DIVISOR.
    divisor: int = 1

    def elements(self, step: int) -> int:
        """How many elements this instruction handles in `step`. With none, it is done at once."""
        return max(0, min(self.segment, self.count - step * self.segment))

    def start(self, place: Place, step: int) -> int:
        """The byte of its buffer at which `place` starts in `step`."""
        return place.offset + place.format.nbytes(step * self.segment)


@dataclass(frozen=True, eq=False)
class Program:
    """One node's instructions.

    In a `delegated` program the buffers may lie on a GPU. Its sends and receives then touch only
    temporaries, the temporaries lie in scratch memory that the device provides, and the executor
    hands each REDUCE to the device. A reduced target may be one of its sources exactly; otherwise a
    instruction's places do not overlap.
    """

    instructions: tuple[Instruction, ...] = ()
    window: int = 1
    delegated: bool = False

    @cached_property
    def steps(self) -> int:
        return max(
            (-(-instruction.count // instruction.segment) for instruction in self.instructions),
            default=0,
        )

    @cached_property
    def scratch_offsets(self) -> tuple[int, ...]:
        """Where each instruction's temporary starts within one step's scratch; last, that step's
        size."""
        offsets = [0]
        for instruction in self.instructions:
            size = 0
            if instruction.targets and instruction.targets[0].buffer == TEMPORARY:
                size = instruction.targets[0].format.nbytes(instruction.elements(0))
            offsets.append(offsets[-1] + -(-size // 256) * 256)
        return tuple(offsets)

    @property
    def scratch_bytes(self) -> int:
        return self.scratch_offsets[-1] * min(self.window, self.steps)

    def scratch_start(self, writer: int, step: int) -> int:
        """The byte of a delegated call's scratch at which instruction `writer`'s temporary
        starts."""
        return (step % self.window) * self.scratch_offsets[-1] + self.scratch_offsets[writer]
