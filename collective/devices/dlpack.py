"""`numpy.from_dlpack`, for bfloat16 too, which NumPy does not know."""

import ctypes
from typing import Any

import numpy as np

from collective.devices.base import Array
from collective.formats import DTYPES, Format

# From dlpack.h: where the type code lies in each kind of capsule, and two of the codes.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_UINT, _BFLOAT = 1, 4

_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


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
    """An array that shares the producer's memory."""
    relabelling: Any = _Relabelling(producer)
    array = np.from_dlpack(relabelling)
    return array.view(DTYPES[Format.BFLOAT16]) if relabelling.relabelled else array
