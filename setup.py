"""Builds csrc/ once for each instruction set; ppmn_fast._C picks among the builds at run time."""

import platform
import sys
from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup

BUILDS: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    BUILDS["avx2"] = ["-mavx2", "-mfma"]
    BUILDS["avx512"] = ["-mfma", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512bf16"]
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []

setup(
    ext_modules=[
        Pybind11Extension(
            f"ppmn_fast._C.{name}",
            [f"csrc/builds/{name}.cpp"],
            depends=sorted(map(str, Path("csrc").glob("*.h"))),
            cxx_std=17,
            extra_compile_args=["-O3", "-ffp-contract=fast", "-fno-math-errno", *flags, *OPENMP],
            extra_link_args=OPENMP,
        )
        for name, flags in BUILDS.items()
    ],
    options={"build_ext": {"parallel": len(BUILDS)}},
)
