"""Makes the arrays that a value is received into, and then the user's result from those."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np

from collective.devices.base import Array, Device
from collective.devices.cpu import CPU, resizable_tensor
from collective.devices.tensors import tensor_array
from collective.formats import gpu_tensor_dtype, numpy_dtype
from collective.signals import reraise_from_handler
from collective.values import plain, registry
from collective.values.keys import restore_keys
from collective.values.layout import (
    ARRAY,
    MAPPING,
    NATIVE,
    NUMPY_SCALAR,
    PACKED,
    PLAIN,
    PYTHON_SCALAR,
    TENSOR,
    Layout,
    Structure,
    TreeSpec,
    Value,
    spec_bytes,
)

_Items = Iterator[Any]
# A shorter tensor is received into an array, which costs less to make and to hold, and then copied.
_MIN_DIRECT_BYTES = 4096


def allocate(
    layout: Layout, tree_spec: TreeSpec, device: Device, out: Value | None = None
) -> Value:
    """Return a value to receive into: `out`'s arrays if there is one, or else new ones."""
    blob = [np.empty(layout.plain_bytes, np.uint8)] if layout.plain_bytes else []
    if out is not None:
        own = out.tree_spec
        if own.mentions != tree_spec.mentions:
            own = own._replace(mentions=tree_spec.mentions)
        return Value(layout, own, out.arrays, blob, out.given, (), out.homes)
    arrays, kinds = [], tree_spec.kinds
    # `np.empty` would widen a string type of no characters.
    host: Any = np.ndarray
    on_gpu = device is not CPU
    native = device.empty if on_gpu else host
    for index, (element, shape) in enumerate(layout.arrays):
        kind = kinds[index]
        dtype = gpu_tensor_dtype(element) if on_gpu and kind == TENSOR else numpy_dtype(element)
        if kind == TENSOR and not on_gpu and spec_bytes((element, shape)) >= _MIN_DIRECT_BYTES:
            arrays.append(tensor_array(shape, dtype))
        elif isinstance(kind, int):
            arrays.append((host if kind >= NUMPY_SCALAR else native)(shape, dtype))
        else:
            arrays += [(host if each >= NUMPY_SCALAR else native)((), dtype) for each in kind]
    return Value(layout, tree_spec, arrays, blob)


def check_registered(layout: Layout, tree_spec: TreeSpec) -> None:
    """Raise ValueError if `rebuild` would meet a type that this process has not registered."""
    for mention in tree_spec.mentions:
        registry.find(mention)


def rebuild(value: Value, device: Device) -> Any:
    """Return what the user gets for a value that has been received into."""
    structure, (kinds, containers, _) = value.layout.structure, value.tree_spec
    if structure == ARRAY and value.given is None and isinstance(own := kinds[0], int):
        return as_kind(value.arrays[0], own, device)
    leaves = iter(plain.unpack(value.blob[0].data) if value.blob else ())
    if value.given is not None:
        for home, key, array, kind in value.homes:
            home[key] = next(leaves) if array is None else as_kind(array, kind, device)
        return value.given
    if structure == PLAIN:
        return next(leaves)
    arrays, results = iter(value.arrays), []
    for own in kinds:
        if own == NATIVE:
            results.append(next(arrays))
        elif own == PYTHON_SCALAR:
            results.append(next(arrays).item())
        elif isinstance(own, int):
            results.append(as_kind(next(arrays), own, device))
        else:
            results.append([as_kind(next(arrays), each, device) for each in own])
    return _build(structure, iter(results), leaves, iter(containers), iter(value.types))


def as_kind(array: Array, kind: int, device: Device) -> Any:
    if kind >= PYTHON_SCALAR:
        return array.tolist()
    if kind == TENSOR:
        if (tensor := resizable_tensor(array)) is not None:
            return tensor
        try:
            return device.to_torch(array)
        except ImportError as error:
            reraise_from_handler(error)
            # The sender has torch, and this process has not.
            return array
    return array if kind == NATIVE else array[()]


def _build(
    structure: Structure, results: _Items, leaves: _Items, containers: _Items, types: _Items
) -> Any:
    """Build a container from the next items: `results` for its specs, `leaves` for plain data."""
    container, own_type = next(containers), next(types, None)
    if structure == PACKED:
        children = next(results)
    else:
        children = []
        for child in structure[1]:
            if child == ARRAY:
                children.append(next(results))
            elif child == PLAIN:
                children.append(next(leaves))
            else:
                children.append(_build(child, results, leaves, containers, types))
        if structure[0] == MAPPING:
            built: dict[Any, Any] = OrderedDict() if own_type is OrderedDict else {}
            for key, index in restore_keys(structure[2], container):
                built[key] = children[index]
            return built
    if type(container) is tuple:
        return registry.instance(container, children, own_type)
    return getattr(own_type, "_make", tuple)(children) if container else children
