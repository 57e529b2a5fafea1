"""Which gradients share a bucket."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from collective.train.arguments import checking, integer


def assign_buckets(
    arrays: Iterable[Any],
    limits: int | Sequence[int],
    *,
    sparse: Iterable[int] = (),
    indices: Sequence[int] | None = None,
) -> list[list[int]]:
    """Buckets of labels, where the i-th array's label is `indices[i]`, or i.

    A bucket holds one dtype, and closes once it has as many bytes as that dtype's next limit; the
    last limit repeats. A label in `sparse` is a bucket alone. With `indices` the buckets are in the
    order in which they closed, and without, in the order of their first labels.
    """
    with checking("assign_buckets"):
        sizes = [_dtype_and_bytes(array, i) for i, array in enumerate(arrays)]
        limits, alone = checked_limits(limits, "limits"), set(sparse)
        given = range(len(sizes)) if indices is None else indices
        labels = [integer(label, "an index") for label in given]
        if not len(labels) == len(set(labels)) == len(sizes):
            raise ValueError(f"indices must hold {len(sizes)} different labels, one for each array")
        if unknown := alone.difference(labels):
            raise ValueError(f"sparse holds {unknown.pop()!r:.60}, which is no array's label")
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


def checked_limits(limits: Any, name: str) -> list[int]:
    several = limits if isinstance(limits, Iterable) else [limits]
    if not (numbers := [integer(limit, f"each of {name}", 1) for limit in several]):
        raise ValueError(f"{name} must hold at least one size in bytes")
    return numbers


def _dtype_and_bytes(array: Any, position: int) -> tuple[str, int]:
    if not (hasattr(array, "dtype") and hasattr(array, "nbytes")):
        raise TypeError(f"arrays[{position}] is a {type(array).__name__}, not an array")
    return getattr(array.dtype, "name", str(array.dtype).removeprefix("torch.")), array.nbytes
