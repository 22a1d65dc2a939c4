"""The Triton kernels with no GPU: run in the interpreter, and compiled for Ampere and Hopper."""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ppmn_fast.kernels.geometry import Pairs, Pooling
from ppmn_fast.ops.backends import kernels_of
from ppmn_fast.ops.convolution import Convolution
from ppmn_fast.ops.fusion import Fusion
from tests.checks import python

triton = pytest.importorskip("triton")
SMALLEST_SHARED_MEMORY = 99 << 10  # of any card since Ampere


def test_kernels_pass_their_tests_in_the_interpreter():
    def run(name):
        environment = os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
        return python("-m", "pytest", "-q", "-x", "-k", "triton", f"tests/test_{name}.py", env=environment)

    with ThreadPoolExecutor() as pool:
        for result in pool.map(run, ["pyramid_conv2d", "fuse_pairs", "pyramid_matching"]):
            assert result.returncode == 0, result.stdout[-4000:]


def launches(monkeypatch, dtype, images):
    """Every launch that the two heads make, forward and backward, as sources that Triton can compile."""
    found = {}

    def note(kernel, *arguments, grid, warmup, num_warps=4, num_stages=3, **constants):
        values = dict(zip(kernel.arg_names, arguments)) | constants
        constants |= {name: None for name, value in values.items() if value is None}
        types = {
            n: "constexpr" if n in constants else triton.runtime.jit.mangle_type(values[n]) for n in kernel.arg_names
        }
        loose = [p.name for p in kernel.params if p.do_not_specialize or p.do_not_specialize_on_alignment]
        assert all(name in loose for name, kind in types.items() if kind == "i32"), "a new value would recompile"
        hints = {(k,): [["tt.divisibility", 16]] for k, n in enumerate(types) if types[n][0] == "*" and n not in loose}
        source = triton.compiler.ASTSource(kernel, types, constants, hints)
        found[source.hash()] = source, {"num_warps": num_warps, "num_stages": num_stages}

    def tensor(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    monkeypatch.setattr(triton.runtime.jit.JITFunction, "run", note)
    kernels, maps = kernels_of("triton"), tensor(images, 10, 5, 1024)
    for algorithm, rates in [("direct", (1, 2, 3)), ("spectral", (1, 2))][: 1 + (dtype != torch.float32)]:
        pyramid = Convolution(kernels, [tensor(256, 2048, 3, 3) for _ in rates], rates, dtype, algorithm)
        out = pyramid.forward([maps, maps], tensor(pyramid.outputs, dtype=torch.float32), True)
        pyramid.forward([maps, maps], None, True, addend=out)
        pyramid.backward(
            out, [maps, maps], tensor(images, 10, 5, 2048), tensor(pyramid.outputs, 9, 2048, dtype=torch.float32)
        )
    pairs = Pairs(maps.flatten(1, 2), maps.flatten(1, 2), *[tensor(images, dtype=torch.int64)] * 2)
    for size, pool in [(1, 2), (3, 3)][: 1 + (dtype != torch.float32)]:
        fusion = Fusion(kernels, tensor(256, 1024, size, size), Pooling.of(10, 5, pool), dtype, images)
        out = fusion.forward(pairs, tensor(256, dtype=torch.float32), None)
        winners = tensor(*out.shape, dtype=torch.uint8)
        fusion.backward(pairs, fusion.forward(pairs, tensor(256, dtype=torch.float32), winners), winners)
    return found


def test_a_new_batch_size_compiles_nothing(monkeypatch):
    assert launches(monkeypatch, torch.bfloat16, 1).keys() == launches(monkeypatch, torch.bfloat16, 70_001).keys()


@pytest.mark.parametrize(
    ("architecture", "kind"), [(80, "bfloat16"), (90, "bfloat16"), (80, "float32"), (90, "float32")]
)
def test_compiles_for_tensor_cores_without_spills(monkeypatch, tmp_path, architecture, kind):
    unfit = []
    target = triton.backends.compiler.GPUTarget("cuda", architecture, 32)
    for source, options in launches(monkeypatch, getattr(torch, kind), 100).values():
        compiled = triton.compile(source, target, options)
        (tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
        report = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"], text=True
        )
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups())
        product = next((name for name in ("wgmma", "mma.sync") if name in compiled.asm["ptx"]), None)
        print(f"{source.name}: {registers} registers, {stack} B stack, {compiled.metadata.shared} B shared, {product}")
        if (
            compiled.metadata.shared > SMALLEST_SHARED_MEMORY
            or stack
            or not (product or source.name == "_add_pair_grads")
        ):
            unfit.append(source.name)
    assert not unfit
