"""What each GPU is, and whether it computes right: for `collective doctor`."""

from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from collective.devices import cuda
from collective.devices.base import Device
from collective.errors import ConfigError
from collective.formats import Format
from collective.program import Instruction, Kind, Place, Program

SELF_TEST_SECONDS = 60


class Finding(NamedTuple):
    """What was found of the GPU "cuda:N". There is no `problem` if its self-test passed."""

    device: str
    description: str
    problem: str | None


def survey() -> list[Finding]:
    """Examine each GPU, or raise the `ConfigError` that says why there are none. This blocks."""
    return [_examine(index) for index in range(cuda.device_count())]


def _examine(index: int) -> Finding:
    description, problem = "", None
    try:
        description = _describe(index)
        # The GPU before it takes part, so that the path between GPUs is tried too.
        if not _computes_right([cuda.open_device(index), cuda.open_device(max(index - 1, 0))]):
            problem = "its mean of two arrays differs from the CPU's"
    except TimeoutError:
        problem = f"its self-test had not finished after {SELF_TEST_SECONDS} s"
    except (ConfigError, RuntimeError) as error:
        problem = str(error)
    return Finding(f"cuda:{index}", description, problem)


def _describe(index: int) -> str:
    from cupy.cuda import runtime

    facts = runtime.getDeviceProperties(index)
    others = (other for other in range(cuda.device_count()) if other != index)
    peers = [f"cuda:{other}" for other in others if runtime.deviceCanAccessPeer(index, other)]
    return (
        f"{facts['name'].decode(errors='replace')}, {facts['totalGlobalMem'] / 2**30:.0f} GiB,"
        f" compute capability {facts['major']}.{facts['minor']},"
        f" peer access to {', '.join(peers) or 'no other GPU'}"
    )


def _computes_right(devices: list[Device]) -> bool:
    """Compare a mean in place, of numbers from the subnormal to the large, with NumPy's."""
    count = 100_003
    bits = np.random.default_rng(0).integers(0, 0x7E00_0000, (2, count), np.uint32)
    bits[:, ::2] >>= 8
    inputs = bits.view(np.float32)
    arrays = [device.empty((count,), inputs.dtype) for device in devices]
    for device, array, values in zip(devices, arrays, inputs, strict=True):
        device.copy([(array, values)], None)
    sources = tuple(Place(buffer, 0, Format.FLOAT32) for buffer in (0, 2))
    targets = tuple(Place(buffer, 0, Format.FLOAT32) for buffer in (1, 3))
    mean = Instruction(Kind.REDUCE, count, count, sources, targets)
    program = Program((mean._replace(accumulator=Format.FLOAT32, divisor=2),), delegated=True)
    buffers = [[array] for array in arrays for _ in range(2)]
    events = [device.record_event() for device in devices]
    delegate = devices[0].make_delegate(program, devices, events, buffers, (), 1.0)
    ended: Future[BaseException | None] = Future()
    delegate.reduce(0, 0, ended.set_result)
    error = ended.result(SELF_TEST_SECONDS)
    delegate.close()
    if error is not None:
        raise error
    results = np.empty_like(inputs)
    for device, array, result in zip(devices, arrays, results, strict=True):
        device.copy([(result, array)], None)
    return bool(results.tobytes() == 2 * ((inputs[0] + inputs[1]) / np.float32(2)).tobytes())
