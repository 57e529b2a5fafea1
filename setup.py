"""Builds the C core. Where that fails the package still installs, with the Python executor.

With `_COLLECTIVE_REQUIRE_CORE=1`, as in the Makefile, such a failure ends the installation.
TLS is a module of its own, so that without OpenSSL's headers only `encrypt` is lost.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildInParallel(build_ext):
    """setuptools builds extensions side by side, but the files of each one in turn."""

    def build_extensions(self):
        compile_files = self.compiler.compile

        def compile_each(sources, **options):
            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
                return list(pool.map(lambda file: compile_files([file], **options)[0], sources))

        self.compiler.compile = compile_each
        super().build_extensions()


def extension(name, sources, libraries, required):
    return Extension(
        name,
        sources=sorted(glob(sources)),
        depends=sorted(glob("collective/core/*.h")),
        include_dirs=["collective/core"],
        define_macros=[("Py_LIMITED_API", "0x030B0000"), ("_GNU_SOURCE", None)],
        # Contraction into fused multiply-adds would change the bits from one CPU to another.
        extra_compile_args=[
            "-std=gnu11",
            "-O3",
            "-g1",
            "-ffp-contract=off",
            "-fvisibility=hidden",
            "-fno-plt",
            "-Wall",
            "-Wextra",
        ],
        libraries=libraries,
        py_limited_api=True,
        optional=not required,
    )


REQUIRED = bool(os.environ.get("_COLLECTIVE_REQUIRE_CORE"))

setup(
    ext_modules=[
        extension("collective._core", "collective/core/*.c", ["m", "pthread"], REQUIRED),
        extension("collective._tls", "collective/core/tls/*.c", ["ssl", "crypto"], False),
    ],
    cmdclass={"build_ext": BuildInParallel},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
