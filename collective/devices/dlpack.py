"""`numpy.from_dlpack`, with bfloat16 and float8, which NumPy lacks, and writable if it may be."""

import ctypes
from typing import Any

import numpy as np

from collective.devices.base import Array
from collective.formats import dtype_of

# These come from dlpack.h: where the type code lies in each kind of capsule, and the codes.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_UINT = 1
_FOREIGN: dict[tuple[int, ...], str] = {
    (4, 16): "bfloat16",
    (7, 8): "float8_e3m4",
    (8, 8): "float8_e4m3",
    (9, 8): "float8_e4m3b11fnuz",
    (10, 8): "float8_e4m3fn",
    (11, 8): "float8_e4m3fnuz",
    (12, 8): "float8_e5m2",
    (13, 8): "float8_e5m2fnuz",
    (14, 8): "float8_e8m0fnu",
}
# Only a versioned capsule has flags, and so can promise that its memory may be written.
_FLAGS_OFFSET, _READ_ONLY = 24, 1

_api, _object, _text = ctypes.pythonapi, ctypes.py_object, ctypes.c_char_p
_name = ctypes.PYFUNCTYPE(_text, _object)(("PyCapsule_GetName", _api))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, _object, _text)(("PyCapsule_GetPointer", _api))


class _Relabelling:
    """A producer whose foreign types are exported as integers. A capsule has only one consumer."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.relabelled: str | None = None
        self.writable = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._producer.__dlpack__(**options)
        if (name := _name(capsule)) in _CODE_OFFSETS:
            address = _pointer(capsule, name) + _CODE_OFFSETS[name]
            code_and_bits = (ctypes.c_uint8 * 2).from_address(address)
            if foreign := _FOREIGN.get(tuple(code_and_bits)):
                code_and_bits[0], self.relabelled = _UINT, foreign
        if name == b"dltensor_versioned":
            flags = ctypes.c_uint64.from_address(_pointer(capsule, name) + _FLAGS_OFFSET)
            self.writable = not flags.value & _READ_ONLY
        return capsule


class _Writable:
    """Offers a read-only array's memory for writing, and keeps that array alive."""

    def __init__(self, array: Array) -> None:
        self._array = array
        interface = array.__array_interface__
        self.__array_interface__ = interface | {"data": (interface["data"][0], False)}


def from_dlpack(producer: Any) -> Array:
    """Return an array that shares the producer's memory."""
    relabelling: Any = _Relabelling(producer)
    array = np.from_dlpack(relabelling)
    # Before 2.2.5, NumPy makes every such array read-only.
    if relabelling.writable and not array.flags.writeable:
        array = np.asarray(_Writable(array))
    return array.view(dtype_of(relabelling.relabelled)) if relabelling.relabelled else array
