"""Turns the `devices` option into devices. CuPy is imported only if a GPU is asked for."""

from collections.abc import Sequence

from collective.devices.base import Device
from collective.devices.cpu import CPU


def open_devices(option: int | str | Sequence[str]) -> list[Device]:
    if isinstance(option, int):
        return [CPU] * option
    if all(name == "cpu" for name in option):
        return [CPU] * len(option)
    from collective.devices import cuda

    if isinstance(option, str):
        return [cuda.open_device(index) for index in range(cuda.device_count())]
    return [CPU if name == "cpu" else cuda.open_device(int(name[5:])) for name in option]
