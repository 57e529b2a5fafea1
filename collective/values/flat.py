"""A value as its arrays' bytes end to end, which is how they travel and costs least to hold."""

from dataclasses import replace

import numpy as np

from collective.buffers import Bytes, flat
from collective.devices.base import Array
from collective.devices.cpu import CPU
from collective.devices.tensors import MAX_COPIED_BYTES, is_in_tensor, tensor_array
from collective.values.ties import repeats
from collective.values.tree import PLAIN, TENSOR, Layout, TreeSpec, Value, allocate

NO_TREE = TreeSpec(())
# A shorter array is copied, so that it does not keep the bytes of all the others alive.
MIN_VIEW_BYTES = 64 << 10


def flat_layout(nbytes: int) -> Layout:
    """Return the layout under which any value of this size can be received in one piece."""
    return Layout(PLAIN, (), nbytes)


def bytes_of(value: Value) -> Bytes:
    """Return the bytes of a value that has a flat layout."""
    return value.blob[0] if value.blob else np.empty(0, np.uint8)


def spread(data: Bytes, layout: Layout, tree_spec: TreeSpec) -> Value:
    """Return the value whose bytes these are. It takes them over.

    A tied array is its first one itself, until `separated`.
    """
    value, start = allocate(layout, tree_spec, CPU), 0
    for arrays, firsts in (value.arrays, repeats(value)), (value.blob, {}):
        for index, array in enumerate(arrays):
            if index in firsts:
                arrays[index] = arrays[firsts[index]]
            elif array.nbytes:
                view = np.ndarray(array.shape, array.dtype, data, start)
                # A structured dtype does not say how its fields are best aligned.
                is_aligned = view.flags.aligned and not (array.dtype.names and start % 16)
                start += array.nbytes
                if array.nbytes >= MIN_VIEW_BYTES and is_aligned:
                    arrays[index] = view
                elif array.dtype.names:
                    # Assigning a structure would leave its padding as the memory was.
                    flat(array, written=True)[:] = flat(view, written=False)
                else:
                    array[...] = view
    return value


def separated(value: Value) -> tuple[Value, list[tuple[Array, Array]]]:
    """Return the value with arrays fit for its user, and the (target, source) copies to fill them.

    None of them is in two places, and a long tensor's lies in torch's memory.
    """
    shared = {at for at, first in repeats(value).items() if value.arrays[at] is value.arrays[first]}
    # A packed list of scalars has an array for each of them.
    kinds = (k for own in value.tree_spec.kinds for k in ([own] if isinstance(own, int) else own))
    arrays, pairs = value.arrays.copy(), []
    for at, (source, kind) in enumerate(zip(value.arrays, kinds, strict=True)):
        is_long = kind == TENSOR and source.nbytes > MAX_COPIED_BYTES
        if is_long and (at in shared or _is_view(source)):
            arrays[at] = tensor_array(source.shape, source.dtype)
        elif at in shared:
            arrays[at] = np.empty_like(source)
        else:
            continue
        pairs.append((arrays[at], source))
    return replace(value, arrays=arrays) if pairs else value, pairs


def _is_view(array: Array) -> bool:
    """Return whether the array lies in a message's flat bytes, as `spread` may leave it."""
    return isinstance(array, np.ndarray) and array.base is not None and not is_in_tensor(array)
