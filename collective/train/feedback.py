"""Error feedback: what compression loses in one step is added to a later one.

Values are rounded at every hop, after they have been added to other ranks', so no rank can tell
the error alone. But if each keeps `residual += contribution - result`, the mean of the residuals is
the whole error so far, wherever it arose. Every step takes that mean, uncompressed, for one part of
each bucket in turn, and adds it to the result.
"""

from collections.abc import Sequence
from typing import Any

from collective.client import Client
from collective.extension import Arrays, wide
from collective.train.dense import DenseBucket
from collective.work import Work

# After this many steps, every element has had its turn.
PERIOD = 32


class Feedback:
    """The residuals of a reducer. If any rank's are `spoiled` by an overflow, all must `forget`."""

    def __init__(self, client: Client, arrays: Arrays, buckets: Sequence[DenseBucket]) -> None:
        self._client, self._arrays = client, arrays
        self._residuals = {bucket: bucket.flat(wide(bucket.dtype)) for bucket in buckets}
        self._turn = 0
        self.forget()

    def forget(self) -> None:
        """Drop the residuals: a step that overflowed is skipped, and its errors may be huge."""
        for residuals in self._residuals.values():
            self._arrays.blend(residuals.whole, [])
        self.spoiled = False

    def start(self, name: str) -> Work[Any]:
        """Replace the next part of the residuals by its mean, which leaves that mean as it was."""
        self._turn = (self._turn + 1) % PERIOD
        parts = [flat.whole[slice(*self._part(bucket))] for bucket, flat in self._residuals.items()]
        return self._client.all_reduce(parts, "mean", out=parts, name=name)

    def correct(self, bucket: DenseBucket, used: Sequence[bool]) -> None:
        """Add the part that is due to the bucket's means, and note this step's error.

        The call of `start` and the bucket's must be done. An unused parameter keeps its residual.
        """
        blend, means, residuals = self._arrays.blend, bucket.means, self._residuals[bucket]
        first, last = self._part(bucket)
        for parameter, contribution in bucket.sent().items():
            if not used[parameter.index]:
                continue
            start = bucket.starts[parameter]
            due = slice(max(first, start), min(last, start + parameter.size))
            if due.start < due.stop:
                blend(means.whole[due], [(means.whole[due], 1.0), (residuals.whole[due], 1.0)])
            residual = residuals[parameter]
            blend(residual, [contribution, (means[parameter], -1.0), (residual, 1.0)])
        self.spoiled |= not self._arrays.is_finite(residuals.whole)

    def _part(self, bucket: DenseBucket) -> tuple[int, int]:
        return bucket.size * self._turn // PERIOD, bucket.size * (self._turn + 1) // PERIOD
