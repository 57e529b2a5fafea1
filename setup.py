"""Builds the C core. Where that fails the package still installs, and runs on its NumPy twin."""

from glob import glob

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "collective._core",
            sources=sorted(glob("collective/core/*.c")),
            depends=sorted(glob("collective/core/*.h")),
            define_macros=[("Py_LIMITED_API", "0x030B0000"), ("_GNU_SOURCE", None)],
            # Contraction into fused multiply-adds would change the bits from one CPU to another.
            extra_compile_args=[
                "-std=gnu11",
                "-O3",
                "-ffp-contract=off",
                "-fvisibility=hidden",
                "-Wall",
                "-Wextra",
            ],
            libraries=["m", "pthread"],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
