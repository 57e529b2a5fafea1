"""Builds the C core under sanitizers. Objects are kept under build/, named for all their inputs."""

import fcntl
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CORE = ROOT / "collective" / "core"
BUILD = ROOT / "build" / "sanitizers"
# Only clang has libFuzzer, and only the thread sanitizer of gcc can be preloaded into Python.
CLANG, GCC = os.environ.get("CLANG", "clang"), os.environ.get("GCC", "gcc")

COMMON = ["-std=gnu11", "-D_GNU_SOURCE", "-g1", "-fno-omit-frame-pointer", "-fPIC"]
MEMORY = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# The inputs are choices and not values, so tracing comparisons would only cost time.
GUIDED = ["-fsanitize=fuzzer-no-link", "-fno-sanitize-coverage=trace-cmp"]
COVERAGE = ["-fprofile-instr-generate", "-fcoverage-mapping"]
# The rig stands between the core and these, to keep its own time, to say what a socket has not
# sent, and to make allocations fail.
ALLOCATORS = ["malloc", "realloc", "aligned_alloc", "posix_memalign", "mremap"]
REPLACED = ["clock_gettime", "ioctl", *ALLOCATORS]
# The kernels of the wider instruction sets take long to compile, and share the baseline's source.
WIDE_KERNELS = ["reduce_avx2", "reduce_avx512"]


class Bug(NamedTuple):
    """A change to one file of the core, which is made in a copy."""

    file: str
    right: str
    wrong: str

    def plant(self, text):
        assert text.count(self.right) == 1, f"{self.file} must have this once: {self.right}"
        return text.replace(self.right, self.wrong)


def fuzzer(name, bug=None, coverage=False):
    """Return the path of the program that fuzz_NAME.c makes."""
    checks = COVERAGE if coverage else MEMORY

    def flags(source):
        if source.stem.startswith("reduce"):
            return ["-O0", *checks]
        replaced = REPLACED if source.parent == CORE else []
        renames = [f"-D{function}=rig_{function}" for function in replaced]
        return ["-O1", *checks, *GUIDED, *renames]

    sources = [each for each in _core() if not each.stem.startswith(("py_", "module"))]
    sources += [HERE / f"{stem}.c" for stem in ("rig", "peer", "ranks", f"fuzz_{name}")]
    objects = _compile_all(CLANG, [*sources, CORE / "tls" / "tls.c"], flags, bug)
    return _link(CLANG, [*objects, "-lssl", "-lcrypto"], *checks, "-fsanitize=fuzzer")


def threaded_core(bug=None):
    """Return the path of the extension module, built under the thread sanitizer."""

    def flags(source):
        level = "-O0" if source.stem == "reduce_baseline" else "-O1"
        python = ["-DPy_LIMITED_API=0x030B0000", "-I" + sysconfig.get_path("include")]
        return [level, "-fsanitize=thread", "-Wno-tsan", "-ffp-contract=off", *python]

    return _link(GCC, _compile_all(GCC, _core(), flags, bug), "-shared")


def thread_runtime():
    """Return the library that a Python which loads `threaded_core` must have preloaded."""
    return _run(GCC, "-print-file-name=libtsan.so").strip()


def fixed_addresses():
    """Return a command's prefix. The runtimes cannot start under some kernels' random layouts."""
    prefix = ["setarch", platform.machine(), "--addr-no-randomize"]
    allowed = shutil.which("setarch") and not subprocess.run([*prefix, "true"]).returncode
    return prefix if allowed else []


def _core():
    return [source for source in sorted(CORE.glob("*.c")) if source.stem not in WIDE_KERNELS]


def _compile_all(compiler, sources, flags, bug):
    assert bug is None or CORE / bug.file in sources
    sources = sorted(sources, key=lambda source: source.stem != "reduce_baseline")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(lambda each: _compile(compiler, each, flags(each), bug), sources))


def _compile(compiler, source, flags, bug):
    text = source.read_text()
    if bug and bug.file == source.name:
        text = bug.plant(text)
        source = BUILD / "planted" / _digest(text) / source.name
        source.parent.mkdir(parents=True, exist_ok=True)
        source.write_text(text)
    return _make([compiler, *COMMON, *flags, f"-I{CORE}", "-c", source], text, _headers(text))


def _headers(text):
    """Return the text of all of our headers that `text` includes, at any depth."""
    names = re.findall(r'^#include "(.+)"', text, re.MULTILINE)
    paths = [CORE / name if (CORE / name).exists() else HERE / name for name in names]
    return [(header := path.read_text(), _headers(header)) for path in paths]


def _link(compiler, objects, *flags):
    aliases = [f"-Wl,--defsym={name}=reduce_baseline" for name in WIDE_KERNELS]
    return _make([compiler, *flags, *objects, *aliases, "-lm", "-lpthread"])


def _make(command, *inputs):
    path = BUILD / _digest(command, inputs)
    BUILD.mkdir(parents=True, exist_ok=True)
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            _run(*command, "-o", path.with_suffix(".partial"))
            path.with_suffix(".partial").rename(path)
    return path


def _run(*command):
    assert shutil.which(command[0]), f"{command[0]} is missing; .ci/run shows what to install"
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def _digest(*inputs):
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:20]
