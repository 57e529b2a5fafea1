"""What the runtime asks of a device."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from collective.program import Program

# A NumPy array or a CuPy array.
Array = Any


class DeviceError(RuntimeError):
    """A device failed or ran out of memory. The message starts with its name."""

    def __init__(self, device: str, cause: str) -> None:
        super().__init__(device, cause)
        self.device = device

    def __str__(self) -> str:
        return "{} failed: {}".format(*self.args)


class AbandonedError(DeviceError):
    """Work never began, because its stream event was abandoned. Nobody is at fault for that."""


class StreamEvent(Protocol):
    """A point in a device's work, from `Device.record_event`. Any thread may call its methods."""

    def reached(self) -> bool:
        """Whether the work before it is over. Does not block."""

    def wait(self) -> None:
        """Block until it is reached. Raises `DeviceError` if it never will be, or is abandoned."""

    def abandon(self) -> None:
        """Unless it has been reached, whatever waits for it fails with `AbandonedError`."""


class Device(Protocol):
    """One client's device. Any thread may call its methods."""

    name: str  # "cpu" or "cuda:N"

    def activate(self) -> None:
        """Make this the calling thread's current device."""

    def view(self, value: Any) -> Array:
        """An array that shares the memory of a user's array, tensor or buffer.

        Called on the caller's thread. Raises `ValueError` or `TypeError`, with words for the user,
        if `value` is no array, lies on another device, or would lose meaning as a plain array.
        """

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """A new dense array that is safe to write from the runtime's streams at once."""

    def address(self, array: Array) -> int:
        """The address of the array's first element."""

    def record_event(self) -> StreamEvent | None:
        """The work that the calling thread has queued so far, for others to wait on."""

    def copy(self, pairs: Sequence[tuple[Array, Array]], after: StreamEvent | None) -> None:
        """Copy each (target, source) pair, once `after` is reached, and block until that is done.

        The two have one shape and dtype, but any strides and byte order. Either may be a NumPy
        array on the host.
        """

    def to_torch(self, array: Array) -> Any:
        """A torch tensor that shares the array's memory."""

    def make_delegate(
        self,
        program: Program,
        devices: Sequence["Device"],
        events: Sequence[StreamEvent | None],
        buffers: Sequence[Sequence[Array]],
        weights: Sequence[float],
        divisor: float,
    ) -> "Delegate":
        """Make the delegate of a run, without blocking. The first GPU among `devices` is asked.

        Local client `i` has `devices[i]` and `events[i]`, and owns buffers `2i` and `2i + 1`. Some
        clients may be on the CPU, and a GPU client's buffer may hold NumPy arrays beside its CuPy
        ones, because scalars and plain data stay on the host.
        """


class Delegate(Protocol):
    """Runs the reductions of one call's delegated program. The runtime's loop calls its methods.

    None of them blocks.
    """

    scratch: np.ndarray[Any, np.dtype[np.uint8]]  # `program.scratch_bytes` of pinned host memory

    def reduce(
        self, instruction: int, step: int, done: Callable[[BaseException | None], None]
    ) -> None:
        """Start an instruction's segment. Any thread calls `done`, once, when nothing touches its
        places.

        A failure, which names the device, is passed to `done` and never raised.
        """

    def close(self) -> None:
        """Give back the scratch. No reduction is running."""
