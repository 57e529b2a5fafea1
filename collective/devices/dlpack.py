"""`numpy.from_dlpack`, for bfloat16 too, which NumPy does not know."""

import ctypes
from typing import Any

import numpy as np

from collective.devices.base import Array
from collective.formats import Format, numpy_dtype

# These come from dlpack.h: where the type code lies in each kind of capsule, and two of the codes.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_UINT, _BFLOAT = 1, 4

_api, _object, _text = ctypes.pythonapi, ctypes.py_object, ctypes.c_char_p
_name = ctypes.PYFUNCTYPE(_text, _object)(("PyCapsule_GetName", _api))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, _object, _text)(("PyCapsule_GetPointer", _api))


class _Relabelling:
    """A producer whose bfloat16 is exported as uint16. A capsule belongs to its one consumer."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.relabelled = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._producer.__dlpack__(**options)
        if (name := _name(capsule)) in _CODE_OFFSETS:
            address = _pointer(capsule, name) + _CODE_OFFSETS[name]
            code_and_bits = (ctypes.c_uint8 * 2).from_address(address)
            if tuple(code_and_bits) == (_BFLOAT, 16):
                code_and_bits[0], self.relabelled = _UINT, True
        return capsule


def from_dlpack(producer: Any) -> Array:
    """Return an array that shares the producer's memory."""
    relabelling: Any = _Relabelling(producer)
    array = np.from_dlpack(relabelling)
    return array.view(numpy_dtype(Format.BFLOAT16)) if relabelling.relabelled else array
