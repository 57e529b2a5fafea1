"""Which elements of a part have changed since the earlier parts of its lineage. No I/O is here.

Only the places are kept, since the values are in the part itself. So a holder can bring any
subscriber up to date that is a few versions behind, without keeping those versions.
"""

from typing import NamedTuple

# The places may take this share of the part's own size. That is 25 versions of bfloat16 weights of
# which 2% change each time.
_SHARE = 0.25
_MAX_STEPS = 64


class Changes(NamedTuple):
    """The places in one chunk, as `numpy_changes.py` defines them."""

    width: int
    gaps: bytes


class Step(NamedTuple):
    """For each chunk, every element that any serial above `base`, up to `serial`, has changed.

    None stands for the whole chunk. While a part arrives, the list of its last step grows.
    """

    base: int
    serial: int
    chunks: list[Changes | None]

    @property
    def nbytes(self) -> int:
        return sum(len(changes.gaps) for changes in self.chunks if changes)


class History(NamedTuple):
    """The steps that lead to the part with this serial, each from where the last one ended."""

    serial: int
    steps: tuple[Step, ...] = ()

    @property
    def since(self) -> int:
        """The earliest serial from which the changes are known."""
        return self.steps[0].base if self.steps else self.serial

    def knows(self, base: int) -> bool:
        return self.since <= base < self.serial

    def then(self, serial: int, chunks: list[Changes | None]) -> "History":
        return History(serial, (*self.steps, Step(self.serial, serial, chunks)))

    def trimmed(self, nbytes: int) -> "History":
        """Drop the steps that are too old for a part of this size, or that would spare nothing."""
        kept, room = 0, nbytes * _SHARE
        for step in reversed(self.steps[-_MAX_STEPS:]):
            if not any(step.chunks) or (kept and step.nbytes > room):
                break
            kept, room = kept + 1, room - step.nbytes
        return History(self.serial, self.steps[len(self.steps) - kept :])

    def changes(self, base: int, chunk: int) -> list[Changes] | None:
        """Return each step's changes to a chunk since `base`, or None if it must go whole."""
        steps = [step for step in self.steps if step.serial > base]
        found = [each for step in steps for each in step.chunks[chunk : chunk + 1] if each]
        is_known = self.knows(base) and len(found) == len(steps)
        return found if is_known and len({each.width for each in found}) == 1 else None
