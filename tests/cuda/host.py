"""The production kernels, compiled for this CPU and run one thread after another."""

import ctypes
import fcntl
import hashlib
import os
import subprocess
from pathlib import Path

import numpy as np

from collective.devices.cuda import kernels
from collective.devices.cuda.kernels import KERNELS, THREADS, Operand, StridedCopy, View
from collective.formats import BLOCK, Format

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build" / "cuda"
COMPILER = os.environ.get("CXX", "g++")


def compile_once(source, *flags):
    """The path of what the compiler makes of `source`; kept under build/ for later runs."""
    path = BUILD / hashlib.sha256(repr((source, flags, COMPILER)).encode()).hexdigest()[:20]
    BUILD.mkdir(parents=True, exist_ok=True)
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            partial = path.with_suffix(".partial")
            command = [COMPILER, "-std=c++17", "-fPIC", *flags, "-o", partial, "-x", "c++", "-"]
            subprocess.run(command, input=source, text=True, check=True)
            partial.rename(path)
    return path


def build(*flags):
    entries = "".join(f"HOST_ENTRY({kernel.name}, {kernel.argument})\n" for kernel in KERNELS)
    source = (HERE / "host.h").read_text() + kernels.source(KERNELS) + entries
    return compile_once(source, "-shared", "-ffp-contract=off", "-fno-strict-aliasing", *flags)


def argument_size(library, name):
    return ctypes.c_uint.in_dll(library, f"size_of_{name}").value


class HostKernels:
    """Launches on NumPy's memory, with the arguments packed by the production code."""

    def __init__(self, path):
        self._library = ctypes.CDLL(str(path))
        self._tables = []

    def _upload(self, data):
        self._tables.append(np.frombuffer(data, np.uint8).copy())
        return self._tables[-1].ctypes.data

    def _run(self, launch):
        assert len(launch.argument) == argument_size(self._library, launch.kernel.name)
        # There are at most two blocks, so that they have to stride over the tiles.
        self._library[f"run_{launch.kernel.name}"](min(2, launch.tiles), THREADS, launch.argument)
        self._tables.clear()

    def reduce(self, op, accumulator, count, sources, format, targets, divisor):
        """This has the arguments of `numpy_kernels.reduce`."""
        real = np.float32 if accumulator in (Format.FLOAT32, Format.COMPLEX64) else np.float64
        live = [Operand(extent(pieces), kind, w) for kind, pieces, w in sources if real(w) != 0]

        def reduce(targets, format):
            outputs = [Operand(extent(pieces), format) for pieces in targets]
            by = divisor if live else 1
            self._run(kernels.reduce(op, accumulator, count, live, outputs, by, self._upload))

        if not count:
            return
        if [o[1:] for o in live] == [(accumulator, 1)] and (format, divisor) == (accumulator, 1):
            return self.move(next(pieces for _, pieces, w in sources if real(w) != 0), targets)
        if format is not Format.SCALED_INT8:
            return reduce(targets, format)
        padded = -(-count // BLOCK) * BLOCK
        wide = np.full(4 * padded, 0xFF, np.uint8)
        packed = np.empty(format.nbytes(padded), np.uint8)
        reduce([[wide[: 4 * count]]], Format.FLOAT32)
        self._run(kernels.quantize(count, packed.ctypes.data, wide.ctypes.data))
        self.move([packed[: format.nbytes(count)]], targets)

    def move(self, source, targets):
        nbytes = sum(piece.size for piece in source)
        self._run(kernels.move(nbytes, extent(source), list(map(extent, targets)), self._upload))

    def copy(self, pairs):
        copies = [
            StridedCopy(layout(to), layout(of), of.shape, of.dtype, to.dtype != of.dtype)
            for to, of in pairs
        ]
        self._run(kernels.strided(copies, self._upload))


def extent(pieces):
    return [(piece.ctypes.data, piece.size) for piece in pieces if piece.size]


def layout(array):
    return View(array.ctypes.data, array.strides)
