"""What NVRTC makes of each kernel, for the A100 and the H100."""

import os
import re
import shutil
import subprocess
import sysconfig

import pytest

from collective.devices.cuda import compiler
from collective.devices.cuda.kernels import KERNELS, QUANTIZE

# NVIDIA's exact division tests for infinity with these; and it divides integers by way of a float.
HARMLESS_FLUSHES = re.compile(
    r"^\$__internal\S+div_rn_noftz\S+:.*?(?=^\$|\Z)|F2I\.FTZ\.U32", re.MULTILINE | re.DOTALL
)


def disassemble(image, directory):
    wheel = os.path.join(sysconfig.get_path("purelib"), "nvidia", "cu13", "bin")
    path = os.pathsep.join([wheel, os.environ["PATH"], "/usr/local/cuda/bin"])
    tool = shutil.which("nvdisasm", path=path)
    assert tool, "nvdisasm is missing: pip install nvidia-cuda-nvdisasm"
    (directory / "kernel.cubin").write_bytes(image)
    return subprocess.check_output([tool, "--print-code", directory / "kernel.cubin"], text=True)


def flushes(code):
    return "FTZ" in HARMLESS_FLUSHES.sub("", code)


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_wide_accesses_no_spills_and_no_flush_to_zero(kernel, target, tmp_path):
    image, log = compiler.build(kernel, target, "--ptxas-options=-v")
    code = disassemble(image, tmp_path)
    assert f"{kernel.name}:" in code and "EXIT" in code
    assert "LDG.E.128" in code
    # Quantized blocks are 260 bytes apart, so wider stores would be misaligned.
    assert "STG.E.128" in code or kernel is QUANTIZE
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log
    assert not re.search(r"\b(LDL|STL)\b", code)
    assert "warning" not in log
    assert not flushes(code)


def test_the_check_sees_flush_to_zero_where_there_is_some(tmp_path, monkeypatch):
    options = [option.replace("ftz=false", "ftz=true") for option in compiler.OPTIONS]
    monkeypatch.setattr(compiler, "OPTIONS", options)
    kernel = next(kernel for kernel in KERNELS if "complex64" in kernel.name)
    assert flushes(disassemble(compiler.build(kernel, "sm_90")[0], tmp_path))


@pytest.mark.parametrize(
    "kernel", [k for k in KERNELS if re.search("float|complex|quant", k.name)], ids=lambda k: k.name
)
def test_every_operation_rounds_by_itself(kernel):
    """With an explicit rounding mode, the assembler may not fuse a product and a sum either."""
    ptx = compiler.build(kernel, "compute_80")[0].decode()
    operations = set(re.findall(r"\b(?:add|sub|mul|div|fma|mad|rcp)\.[\w.]*f(?:32|64)\b", ptx))
    assert operations and all(re.fullmatch(r"(add|sub|mul|div)\.rn\.f..", o) for o in operations)
    assert ".ftz" not in ptx


def test_a_gpu_newer_than_nvrtc_gets_ptx_and_an_older_one_is_refused():
    assert compiler.target_for(90) == "sm_90"
    assert compiler.target_for(990).startswith("compute_")
    with pytest.raises(ValueError, match=r"compute capability 3\.5"):
        compiler.target_for(35)
