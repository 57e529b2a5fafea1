"""The CUDA kernels' source compiles, and on the host it gives NumPy's bits."""

import shutil

import pytest

from collective.devices.cuda.kernels import KERNELS
from collective.formats import Format
from tests.cuda import host, host_checks
from tests.reduce_cases import PAIRS


@pytest.fixture(scope="module")
def kernels():
    if not shutil.which(host.COMPILER):
        pytest.skip(f"needs a C++ compiler, and {host.COMPILER} is not installed")
    return host.HostKernels(host.build("-O0"))


@pytest.mark.parametrize("accumulator", sorted({f for _, f in PAIRS}), ids=lambda f: f.name)
def test_reductions_match_numpy(kernels, accumulator):
    for op, format in PAIRS:
        if format is accumulator:
            host_checks.check_reductions(kernels, op, accumulator)


@pytest.mark.parametrize("check", host_checks.OTHER_CHECKS)
def test_kernels_match_numpy(kernels, check):
    check(kernels)


def test_nvrtc_compiles_the_float32_kernel():
    pytest.importorskip("cupy", reason="needs the cuda extra; `make test-cuda` installs it")
    from collective.devices.cuda import compiler

    kernel = next(k for k in KERNELS if Format.FLOAT32.name in k.function)
    assert compiler.image(kernel, "sm_90").startswith(b"\x7fELF")
