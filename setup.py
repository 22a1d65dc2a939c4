"""Builds csrc/ once for each instruction set; ppmn_fast._C picks among the builds at run time.

The builds are optional: with no GCC or clang the package still installs, and runs on PyTorch's own ops.
"""

import platform
import sys
from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup

FLAGS = ["-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing", "-fopenmp-simd"]
BUILDS: dict[str, list[str]] = {"portable": []}  # which is NEON on a 64-bit Arm
if platform.machine() == "x86_64":
    BUILDS["avx2"] = ["-mavx2", "-mfma"]
    BUILDS["avx512"] = ["-mfma", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512bf16"]
if sys.platform == "win32":  # MSVC has no vector extensions
    BUILDS = {}

setup(
    ext_modules=[
        Pybind11Extension(
            f"ppmn_fast._C.{name}",
            [f"csrc/builds/{name}.cpp"],
            depends=sorted(map(str, Path("csrc").glob("*.h"))),
            cxx_std=17,
            extra_compile_args=[*FLAGS, *flags],
            optional=True,
        )
        for name, flags in BUILDS.items()
    ],
    options={"build_ext": {"parallel": len(BUILDS)}},
)
