"""The kernels' source on the host, under AddressSanitizer and UndefinedBehaviorSanitizer."""

import os
import subprocess
import sys

from tests.cuda import host


def run_sanitized(*args):
    library = host.build(
        "-Og", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"
    )
    asan = subprocess.check_output([host.COMPILER, "-print-file-name=libasan.so"], text=True)
    env = os.environ | {"LD_PRELOAD": asan.strip(), "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, "-m", "tests.cuda.host_checks", library, *args]
    return subprocess.run(
        command, env=env, cwd=host.HERE.parents[1], capture_output=True, text=True
    )


def test_every_kernel_is_clean_and_matches_the_cpu():
    result = run_sanitized()
    assert (result.returncode, result.stdout) == (0, "all checks ran\n"), result.stderr


def test_the_sanitizer_sees_one_byte_too_many():
    assert "heap-buffer-overflow" in run_sanitized("overrun").stderr
