"""Turns the `devices` option into devices. CuPy is imported only if a GPU is asked for."""

from collections.abc import Sequence

from collective.devices import cuda
from collective.devices.base import Device, gpu_of
from collective.devices.cpu import CPU


def open_devices(option: int | str | Sequence[str]) -> list[Device]:
    if isinstance(option, int):
        return [CPU] * option
    if isinstance(option, str):
        return [cuda.open_device(index) for index in range(cuda.device_count())]
    return [device_named(name) for name in option]


def device_named(name: str) -> Device:
    """Return the device "cpu" or "cuda:N", or raise `ConfigError`."""
    return CPU if name == "cpu" else cuda.open_device(int(name[5:]))


def device_of(value: object) -> Device:
    return CPU if (index := gpu_of(value)) is None else cuda.open_device(index)


def share_of_gpus(local_rank: int | None, local_size: int | None) -> list[str]:
    """Return what "cuda" means for one of a host's processes. Too few GPUs are shared.

    A process that does not know its place takes all, and one that knows only its rank takes one.
    """
    gpus = cuda.device_count()
    if local_rank is None:
        start, stop = 0, gpus
    elif local_size is None or local_rank >= local_size:
        start = stop = local_rank % gpus
    else:
        start, stop = (rank * gpus // local_size for rank in (local_rank, local_rank + 1))
    return [f"cuda:{index}" for index in range(start, max(stop, start + 1))]
