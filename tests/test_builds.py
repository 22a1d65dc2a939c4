"""The install builds the C++ with the machine's own compiler. This compiles it with clang too."""

import platform
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pybind11
import pytest

AVX512 = "-mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16"
BUILDS = {"portable": ""} | ({"avx2": "-mavx2 -mfma", "avx512": AVX512} if platform.machine() == "x86_64" else {})


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang")
@pytest.mark.parametrize("name", BUILDS)
def test_clang_compiles(name, tmp_path):
    headers = [f"-I{folder}" for folder in (pybind11.get_include(), sysconfig.get_path("include"))]
    source = Path(__file__).parents[1] / f"csrc/builds/{name}.cpp"
    command = ["clang++", "-std=c++17", "-fopenmp-simd", *BUILDS[name].split(), *headers, "-c", source]
    result = subprocess.run([*command, "-o", tmp_path / "out.o"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
