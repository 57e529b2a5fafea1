"""Anonymous files in memory, and their seals.

A Python that was built against an old C library, as conda-forge's is, has neither
`os.memfd_create` nor these constants, whatever the host that runs it can do.
"""

import ctypes
import errno
import fcntl
import os

# These come from linux/memfd.h and linux/fcntl.h, and are the same on every architecture.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1, 2, 4
_SEALS = _F_SEAL_SEAL | _F_SEAL_SHRINK | _F_SEAL_GROW

_libc = ctypes.CDLL(None, use_errno=True)


def create(name: str) -> int:
    """Return the descriptor of an empty file that can be sealed, or raise OSError."""
    if not hasattr(_libc, "memfd_create"):
        raise OSError(errno.ENOSYS, "the C library has no memfd_create")
    descriptor: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return descriptor


def seal_size(descriptor: int) -> None:
    """Fix the file's size for good, so that nobody can turn an access to it into a SIGBUS."""
    fcntl.fcntl(descriptor, _F_ADD_SEALS, _SEALS)


def has_sealed_size(descriptor: int) -> bool:
    return fcntl.fcntl(descriptor, _F_GET_SEALS) & _SEALS == _SEALS
