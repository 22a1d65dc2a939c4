"""The CUDA kernel with no GPU: compiled by NVRTC, and run on CPU threads."""

import ctypes
import subprocess

import pytest
import torch

from ppmn_fast.kernels.color_texture_maps import grid_and_arguments, source
from tests.checks import plain_histograms

CUDA_ON_THREADS = """
#include <algorithm>
#include <barrier>
#include <bit>
#include <thread>
#include <vector>
using std::max, std::min;
#define __device__
#define __global__
#define __launch_bounds__(threads)
#define __shared__ static
#define __fdividef(a, b) ((a) / float(b))
#define __float_as_uint std::bit_cast<unsigned>
#define __syncthreads() block_barrier->arrive_and_wait()
thread_local struct { unsigned x; } threadIdx, blockIdx;
std::barrier<>* block_barrier;
"""
LAUNCH = """
extern "C" void launch(i64 blocks, i64 images, i64 maps, i64 height, i64 width, i64 n, i64 c, i64 y, i64 x) {
  std::barrier<> barrier(THREADS);
  block_barrier = &barrier;
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < THREADS; ++thread)
    threads.emplace_back([=] {
      for (threadIdx.x = thread, blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x, __syncthreads())
        color_texture_maps((unsigned char*)images, (Four*)maps, height, width, n, c, y, x);
    });
}
"""
VARIANTS = [(3, torch.bfloat16), (4, torch.float32), (5, torch.float16)]


@pytest.mark.parametrize(("radius", "out_dtype"), VARIANTS)
def test_equals_the_definition_on_cpu_threads(tmp_path, radius, out_dtype):
    command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", "-pthread", "-xc++", "-", "-o", tmp_path / "kernel.so"]
    subprocess.run(command, input=CUDA_ON_THREADS + source(radius, out_dtype) + LAUNCH, text=True, check=True)
    for height, width in [(160, 80), (47, 91), (4, 5)]:
        images = torch.randint(256, (2, height, width, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
        out = torch.full((2, height // 4, width // 4, 64), torch.nan, dtype=out_dtype)
        blocks, arguments = grid_and_arguments(images, out)
        ctypes.CDLL(tmp_path / "kernel.so").launch(*map(ctypes.c_int64, (blocks, *arguments)))
        assert torch.equal(out.permute(0, 3, 1, 2).double(), plain_histograms(images, radius))


@pytest.mark.parametrize("architecture", [80, 89, 90, 120])
@pytest.mark.parametrize(("radius", "out_dtype"), VARIANTS)
def test_compiles_without_spills(architecture, radius, out_dtype):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(source(radius, out_dtype).encode(), b"kernel.cu", 0, [], [])
    options = [b"--std=c++17", f"--gpu-architecture=sm_{architecture}".encode(), b"--ptxas-options=-v"]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    print(log.decode())
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS
    assert b" 0 bytes stack frame, 0 bytes spill stores" in log
