"""Which gradients share a bucket."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from collective.errors import brief
from collective.train.arguments import checking, integer


def assign_buckets(
    arrays: Iterable[object],
    limits: int | Sequence[int],
    *,
    sparse: Iterable[int] = (),
    indices: Sequence[int] | None = None,
) -> list[list[int]]:
    """Group arrays into buckets by the rule of PyTorch and Paddle, and return their labels.

        assert train.assign_buckets([np.zeros(100, "float32")] * 3, [400, 800]) == [[0], [1, 2]]

    A bucket holds one dtype, and closes once it has as many bytes as that dtype's next limit.

    Args:
        arrays: Anything with `dtype` and `nbytes`.
        limits: Sizes in bytes, of which the last repeats. A limit of 0 closes a bucket at once.
        sparse: The labels that each get a bucket alone.
        indices: The arrays' labels, by default their positions. With them the buckets are in the
            order in which they closed, and without, in the order of their first labels.

    Raises:
        UsageError: An item is no array, a limit is negative, or the labels do not fit the arrays.
    """
    with checking("assign_buckets"):
        sizes = [_dtype_and_bytes(array, i) for i, array in enumerate(arrays)]
        limits = checked_limits(limits, "limits", 0)
        alone = {integer(label, "each of sparse") for label in sparse}
        given = range(len(sizes)) if indices is None else indices
        labels = [integer(label, "an index") for label in given]
        if not len(labels) == len(set(labels)) == len(sizes):
            raise ValueError(f"indices must hold {len(sizes)} different labels, one for each array")
        if unknown := alone.difference(labels):
            raise ValueError(f"sparse holds {brief(unknown.pop())}, which is no array's label")
    buckets: list[list[int]] = []
    filling: dict[str, list[int]] = {}
    filled: Counter[str] = Counter()
    closed: Counter[str] = Counter()
    for label, (dtype, nbytes) in zip(labels, sizes, strict=True):
        if label in alone:
            buckets.append([label])
            continue
        filling.setdefault(dtype, []).append(label)
        filled[dtype] += nbytes
        if filled[dtype] >= limits[min(closed[dtype], len(limits) - 1)]:
            buckets.append(filling.pop(dtype))
            filled[dtype] = 0
            closed[dtype] += 1
    buckets += filling.values()
    return sorted(buckets) if indices is None else buckets


def checked_limits(limits: Any, name: str, least: int) -> list[int]:
    several = limits if isinstance(limits, Iterable) else [limits]
    if not (numbers := [integer(limit, f"each of {name}", least) for limit in several]):
        raise ValueError(f"{name} must hold at least one size in bytes")
    return numbers


def _dtype_and_bytes(array: Any, position: int) -> tuple[str, int]:
    if not (hasattr(array, "dtype") and hasattr(array, "nbytes")):
        raise TypeError(f"arrays[{position}] is a {type(array).__name__}, not an array")
    return getattr(array.dtype, "name", str(array.dtype).removeprefix("torch.")), array.nbytes
