"""A value as its arrays' bytes end to end, which is how they travel and costs least to hold."""

import numpy as np

from collective.buffers import Bytes
from collective.devices.cpu import CPU
from collective.values.tree import PLAIN, Layout, TreeSpec, Value, allocate

NO_TREE = TreeSpec(())
# A shorter array is copied, so that it does not keep the bytes of all the others alive.
_MIN_VIEW_BYTES = 64 << 10


def flat_layout(nbytes: int) -> Layout:
    """Return the layout under which any value of this size can be received in one piece."""
    return Layout(PLAIN, (), nbytes)


def bytes_of(value: Value) -> Bytes:
    """Return the bytes of a value that has a flat layout."""
    return value.blob[0] if value.blob else np.empty(0, np.uint8)


def spread(data: Bytes, layout: Layout, tree_spec: TreeSpec) -> Value:
    """Return the value whose bytes these are. It takes them over."""
    value, start = allocate(layout, tree_spec, CPU), 0
    for arrays in value.arrays, value.blob:
        for index, array in enumerate(arrays):
            view = np.ndarray(array.shape, array.dtype, data, start)
            start += array.nbytes
            if array.nbytes >= _MIN_VIEW_BYTES and view.flags.aligned:
                arrays[index] = view
            else:
                array[...] = view
    return value
