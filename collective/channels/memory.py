"""The memory that holds a topic's parts. It is reused, and a host's processes share it.

Shared memory is an anonymous file, which another process opens through `/proc`. Each that reads it
holds a shared lock on it, and its owner writes it again only if it can get the exclusive one. The
kernel drops a dead process's lock, and the file with its last descriptor.
"""

import contextlib
import errno
import fcntl
import mmap
import os
import struct
import weakref
from collections import deque
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from collective import limits
from collective.buffers import Bytes
from collective.cluster.orchestrator.channel_messages import Stamp
from collective.transport import memfd

# A shorter part is not worth a mapping.
_LEAST_MAPPED_BYTES = 256 << 10
# Fresh pages cost several times a copy, so this many unused blocks are kept for the next versions.
_SPARE_BLOCKS = 2
# The mappings of so many others' files are kept, since their owners go through them in turn.
_SPARE_MAPPINGS = 3
# Beyond this many, blocks that others still read are left to them.
_LENT_BLOCKS = 16
# A file ends with the stamp of the part that it holds.
_LABEL = struct.Struct("<qq")


class Location(Struct, array_like=True, frozen=True):
    """Where a process of the same host finds a file. Its `name` is random."""

    pid: Annotated[int, Meta(ge=0)]
    descriptor: Annotated[int, Meta(ge=0)]
    name: Annotated[str, Meta(pattern=r"\Acollective-topic-[0-9a-f]{32}\Z")]


class _Block:
    """A mapping, with a `location` if it is a file's. It takes over that descriptor."""

    def __init__(self, size: int, location: Location | None, *, writable: bool = True) -> None:
        self.size, self.location = size, location
        if location is None:
            self.mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):
                self.mapping.madvise(mmap.MADV_HUGEPAGE)
            return
        weakref.finalize(self, os.close, location.descriptor).atexit = False
        if writable:
            os.ftruncate(location.descriptor, size)
            if limits.commits_strictly():
                os.posix_fallocate(location.descriptor, 0, size)
            memfd.seal_size(location.descriptor)
        elif not memfd.has_sealed_size(location.descriptor):
            raise OSError(errno.EPROTO, "the file's size is not sealed")
        elif os.fstat(location.descriptor).st_size != size:
            raise OSError(errno.EPROTO, "the file has another size")
        protection = mmap.PROT_READ | mmap.PROT_WRITE * writable
        self.mapping = mmap.mmap(location.descriptor, size, prot=protection)

    def lock(self, how: int) -> bool:
        try:
            if self.location is not None:
                fcntl.flock(self.location.descriptor, how | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def is_unread(self) -> bool:
        """Return whether no other process reads it. If so, none will until it has a new label."""
        if not self.lock(fcntl.LOCK_EX):
            return False
        self.mapping[-_LABEL.size :] = bytes(_LABEL.size)
        return self.lock(fcntl.LOCK_UN)


class Memory:
    """One topic's blocks in one process. It belongs to the runtime's loop.

    A block is in use for as long as any view of its array lives, on whichever thread.
    """

    def __init__(self, shares: bool) -> None:
        self.shares = shares
        self._pid = os.getpid()
        self._unused: deque[_Block] = deque()
        self._mapped: dict[str, _Block] = {}
        self._most_in_use = 1

    def allocate(
        self, nbytes: int, stamp: Stamp, *, among: int = 1
    ) -> tuple[Bytes, Location | None]:
        """Return memory for one part `among` a version's, and where others find it, if they can."""
        if nbytes < _LEAST_MAPPED_BYTES:
            return np.empty(nbytes, np.uint8), None
        self._most_in_use, size = among, _block_size(nbytes)
        block = self._reuse(size) or self._new(size)
        block.mapping[-_LABEL.size :] = _label(stamp)
        data = np.frombuffer(block.mapping, np.uint8, nbytes)
        weakref.finalize(data, self._unused.append, block).atexit = False
        return data, block.location

    def borrow(
        self, theirs: Location, nbytes: int, stamp: Stamp, *, among: int = 1
    ) -> tuple[Bytes, Location | None]:
        """Do as `allocate`, with a part that another process holds. Raises OSError."""
        self._most_in_use = among
        block = self._mapped.pop(theirs.name, None) or self._open(theirs, _block_size(nbytes))
        is_locked = block.size == _block_size(nbytes) and block.lock(fcntl.LOCK_SH)
        if not is_locked or block.mapping[-_LABEL.size :] != _label(stamp):
            raise OSError(errno.ESTALE, "the file holds another version by now")
        data = np.frombuffer(block.mapping, np.uint8, nbytes)
        weakref.finalize(data, self._give_back, theirs.name, block).atexit = False
        for name in list(self._mapped)[: -_SPARE_MAPPINGS * among]:
            self._mapped.pop(name, None)
        return data, block.location

    def close(self) -> None:
        self._unused = deque(maxlen=0)
        self._mapped.clear()

    def _give_back(self, name: str, block: _Block) -> None:
        # A forked child shares the lock with its parent, which may still need it.
        if os.getpid() == self._pid:
            block.lock(fcntl.LOCK_UN)
            self._mapped[name] = block

    def _reuse(self, size: int) -> _Block | None:
        """Take a block that nobody uses, and let go of those that are not worth keeping."""
        lent: list[_Block] = []
        spare: list[_Block] = []
        while self._unused:
            block = self._unused.popleft()
            (spare if block.is_unread() else lent).append(block)
        if found := next((block for block in reversed(spare) if block.size == size), None):
            spare.remove(found)
        self._unused += lent[-_LENT_BLOCKS * self._most_in_use :]
        self._unused += spare[-_SPARE_BLOCKS * self._most_in_use :]
        return found

    def _new(self, size: int) -> _Block:
        # Where a limit of the host forbids such a file, the part is sent like any other.
        with contextlib.suppress(OSError):
            if self.shares:
                name = f"collective-topic-{os.urandom(16).hex()}"
                block = _Block(size, Location(self._pid, memfd.create(name), name))
                if block.is_unread():
                    return block
        return _Block(size, None)

    def _open(self, theirs: Location, size: int) -> _Block:
        """The file is opened for reading only once its name has shown that it is one of ours."""
        handle = os.open(f"/proc/{theirs.pid}/fd/{theirs.descriptor}", os.O_PATH)
        try:
            if os.readlink(path := f"/proc/self/fd/{handle}") != f"/memfd:{theirs.name} (deleted)":
                raise OSError(errno.ESTALE, "the descriptor is another file's")
            own = Location(self._pid, os.open(path, os.O_RDONLY), theirs.name)
        finally:
            os.close(handle)
        return _Block(size, own, writable=False)


def _label(stamp: Stamp) -> bytes:
    return _LABEL.pack(stamp.lineage, stamp.serial)


def _block_size(nbytes: int) -> int:
    """Sizes are rounded up by as much as an eighth, so a value that varies a little still fits."""
    unit = 1 << (nbytes.bit_length() - 4)
    return (nbytes // unit + 1) * unit + mmap.PAGESIZE
