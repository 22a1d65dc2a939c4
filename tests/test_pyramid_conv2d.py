import platform

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ppmn_fast import PyramidConv2d, last_backends
from ppmn_fast._C import library
from ppmn_fast.functional import pyramid_conv2d
from ppmn_fast.ops import policy
from ppmn_fast.ops.backend import product_kernels
from ppmn_fast.ops.pyramid_conv2d import FrozenPyramid, _kernel, convolve
from tests.checks import TILE_FLOOR, assert_as_accurate, plain_pyramid, value_and_grads

# (images, channels, height, width), widths, rates, kernel size, sources
SAMPLES = {
    "paper": ((5, 64, 10, 5), (80, 32, 16), (1, 2, 3), 3, 2),
    "odd": ((3, 7, 4, 6), (5, 67), (2, 1), 3, 1),
    "deep": ((3, 230, 3, 2), (70,), (1,), 3, 1),
    "one_picture": ((1, 18, 7, 3), (10,), (1,), 3, 2),
    "rate_past_the_map": ((2, 6, 3, 2), (4, 4), (2, 9), 3, 1),
    "fully_connected": ((9, 1100, 1, 1), (66,), (1,), 1, 1),
    "five_by_five": ((2, 4, 6, 7), (6,), (2,), 5, 1),
}


def problem(shape, widths, rates, size, sources, kernel, dtype=torch.float32, algorithm="auto"):
    """Our function and the plain one, their inputs, and a gradient."""
    fan_in = sources * shape[1] * size * size
    weights = [torch.randn(width, sources * shape[1], size, size) / fan_in**0.5 for width in widths]
    inputs = [*(torch.randn(shape) for _ in range(sources)), *weights, *(torch.randn(width) for width in widths)]

    def parts(tensors):
        return tensors[:sources], tensors[sources : -len(widths)], tensors[-len(widths) :], rates

    def ours(*tensors):
        return convolve(*parts(tensors), backend=kernel.backend, algorithm=algorithm)

    def plain(*tensors):
        return plain_pyramid(torch.cat(tensors[:sources], 1), *parts(tensors)[1:])

    return ours, plain, [x.to(kernel.device, dtype) for x in inputs], torch.randn(shape[0], sum(widths), *shape[2:])


@pytest.mark.parametrize("algorithm", ["direct", "spectral"])
@pytest.mark.parametrize("sample", SAMPLES)
def test_value_and_gradients(kernel, dtype, sample, algorithm):
    assert_as_accurate(*problem(*SAMPLES[sample], kernel, dtype, algorithm), 2 if algorithm == "direct" else 4)
    assert last_backends()["pyramid_conv2d"] == kernel.backend


@given(
    shape=st.tuples(st.integers(1, 9), st.integers(1, 70), st.integers(1, 7), st.integers(1, 7)),
    branches=st.lists(st.tuples(st.integers(1, 70), st.integers(1, 5)), min_size=1, max_size=3),
    algorithm=st.sampled_from(["direct", "spectral"]),
    half=st.booleans(),
)
def test_any_shape(kernel, shape, branches, algorithm, half):
    dtype = {"cpp": torch.bfloat16, "triton": torch.float16}[kernel.backend] if half else torch.float32
    assert_as_accurate(*problem(shape, *zip(*branches), 3, 1, kernel, dtype, algorithm), 4)


@given(
    shape=st.tuples(st.integers(1, 5), st.integers(32, 140), st.integers(1, 22), st.integers(1, 13)),
    branches=st.lists(st.tuples(st.integers(32, 70), st.integers(1, 4)), min_size=1, max_size=2),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_tiles_on_any_shape(cpu_kernel, shape, branches, dtype):
    assert_as_accurate(*problem(shape, *zip(*branches), 3, 1, cpu_kernel, dtype, "tiles"), 4, TILE_FLOOR)


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 22), st.integers(1, 22)),
    branches=st.lists(st.tuples(st.integers(1, 70), st.integers(3, 13)), min_size=1, max_size=2),
    sources=st.integers(1, 2),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_phases_on_any_shape(cpu_kernel, shape, branches, sources, dtype):
    assert_as_accurate(*problem(shape, *zip(*branches), 3, sources, cpu_kernel, dtype, "phases"), 4)


def test_a_large_map_takes_tiles_with_the_same_bits_at_any_thread_count(cpu_kernel, monkeypatch):
    monkeypatch.setattr("ppmn_fast._C.products.Plan.run", None)
    ours, plain, inputs, grad = problem((9, 64, 40, 20), (80,), (1,), 3, 1, cpu_kernel)
    assert_as_accurate(ours, plain, inputs, grad, 4, TILE_FLOOR)
    first = value_and_grads(ours, inputs, grad)
    monkeypatch.setattr("ppmn_fast._C.library.threads", lambda: 5)
    assert all(map(torch.equal, first, value_and_grads(ours, inputs, grad)))


def test_weights_transformed_ahead_as_for_a_large_batch(cpu_kernel, dtype, monkeypatch):
    monkeypatch.setattr("ppmn_fast._C.spectral.FEW_IMAGES", 0)
    assert_as_accurate(*problem(*SAMPLES["paper"], cpu_kernel, dtype, "spectral"), 4)


@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 70), st.integers(1, 13), st.integers(1, 13)),
    layer=st.tuples(st.integers(1, 70), st.sampled_from([1, 3, 7]), st.integers(1, 3), st.integers(1, 3)),
)
def test_a_frozen_layer_with_any_stride(cpu_kernel, shape, layer):
    width, size, rate, stride = layer
    x, weight = torch.randn(shape), torch.randn(width, shape[1], size, size) / (size * shape[1] ** 0.5)
    exact = F.conv2d(x.double(), weight.double(), None, stride, rate * (size // 2), rate)
    ours = FrozenPyramid([weight], [None], [rate], torch.float32, stride)(x, None, False, "cpp")
    may_take_tiles = (size, stride) == (3, 1) and min(shape[1], width) >= 32
    torch.testing.assert_close(ours.double(), exact, rtol=0, atol=30 * TILE_FLOOR if may_take_tiles else 2e-5)
    # The outputs have a spread of 1 at most, and a lone one may be near zero by chance.
    assert (ours - exact).square().mean().sqrt() <= TILE_FLOOR


@given(
    shape=st.tuples(st.integers(1, 5), st.sampled_from([3, 20, 64, 70]), st.integers(1, 21), st.integers(1, 11)),
    layer=st.tuples(st.integers(8, 70), st.sampled_from([1, 3, 7]), st.integers(1, 2), st.integers(1, 2)),
)
def test_int8_is_within_its_rounding_and_no_picture_depends_on_its_batch(cpu_kernel, shape, layer):
    width, size, rate, stride = layer
    x, weight = torch.randn(shape), torch.randn(width, shape[1], size, size)
    x[0] *= 1000
    expected = F.conv2d(x, weight, None, stride, rate * (size // 2), rate)
    frozen = FrozenPyramid([weight], [None], [rate], torch.int8, stride)
    ours = frozen(x, None, False, "cpp")
    assert ((ours - expected).flatten(1).norm(dim=1) < 0.08 * expected.flatten(1).norm(dim=1)).all()
    assert torch.equal(frozen(x[-1:], None, False, "cpp"), ours[-1:])


def test_int8_weights_keep_their_sums(cpu_kernel):
    """On an even input, plain rounding would be off by the root of depth / 12 steps, which is 9."""
    weight = torch.randn(200, 1000, 1, 1)
    steps = weight.abs().amax((1, 2, 3)) / library.largest_int8_weight()
    sums = FrozenPyramid([weight], [None], [1], torch.int8, 1)(torch.ones(1, 1000, 1, 1), None, False, "cpp")
    assert ((sums.flatten() - weight.sum((1, 2, 3))) / steps).std() < 2


@pytest.mark.parametrize("algorithm", ["direct", "spectral", "tiles"])
def test_a_frozen_pyramid_adds_a_shortcut_before_relu(kernel, dtype, algorithm, monkeypatch):
    if (kernel.backend, algorithm) == ("triton", "tiles"):
        pytest.skip("only the CPU has tiles")
    monkeypatch.setattr(policy, "algorithm_for", lambda *_: algorithm)
    _, plain, (x, *weights, first, second), addend = problem((3, 20, 10, 5), (24, 70), (2, 1), 3, 1, kernel, dtype)
    addend, kept = addend.to(x), addend.to(x, copy=True)
    expected = (plain(*(t.double() for t in (x, *weights, first, second))) + addend).relu()
    ours = FrozenPyramid(weights, [first, second], (2, 1), dtype, 1)(x, addend, True, kernel.backend)
    assert (ours - expected).norm() < max(2 * torch.finfo(dtype).eps, 2e-6) * expected.norm()
    assert torch.equal(addend, kept)


def test_tf32_is_rounded_and_so_has_no_bias(kernel, monkeypatch):
    if kernel.backend != "triton":
        pytest.skip("only a GPU has TF32")
    monkeypatch.setattr("ppmn_fast.kernels.launching.INTERPRETED", False)
    torch.backends.cudnn.conv.fp32_precision = "tf32"  # the fixture puts it back
    x, weight = (1 + torch.rand(shape, device=kernel.device) for shape in [(2, 64, 3, 2), (16, 64, 3, 3)])
    ours = convolve([x], [weight], None, [1], backend="triton", algorithm="direct")
    errors = ours / F.conv2d(x.double(), weight.double(), padding=1) - 1
    assert 1e-6 < errors.abs().max() < 2e-4  # truncation would give 7e-4


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 is slow on them")
def test_subnormal_numbers_count_as_zero_only_inside_the_kernels(cpu_kernel):
    tiny = torch.full((1, 4, 3, 3), 1e-40)
    assert not pyramid_conv2d(tiny, [torch.ones(4, 4, 3, 3)], None, [1], backend="cpp").any()
    assert (tiny + tiny).all()


def test_mixed_algorithms_in_several_chunks(kernel, monkeypatch):
    by_rate = {1: "spectral", 2: "direct", 3: "tiles" if kernel.backend == "cpp" else "spectral"}
    monkeypatch.setattr(policy, "algorithm_for", lambda backend, branch, *_: by_rate[branch.rate])
    monkeypatch.setattr(product_kernels(kernel.backend, 0), "CHUNK_BYTES", 1 << 17)
    assert_as_accurate(*problem((7, 32, 10, 5), (32, 16, 16), (1, 2, 3), 3, 1, kernel), 4, TILE_FLOOR)


@pytest.mark.parametrize("layout", ["channels_last", "transposed", "sliced"])
def test_any_strides_and_a_gradient_of_stride_zero(kernel, layout):
    ours, plain, inputs, grad = problem(*SAMPLES["odd"], kernel)
    change = {
        "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x,
        "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
        "sliced": lambda x: x.repeat_interleave(2, -1)[..., 1::2],
    }[layout]
    assert_as_accurate(
        ours, plain, [change(x) for x in inputs], torch.ones((), device=kernel.device).expand(grad.shape)
    )


def test_an_empty_batch(kernel):
    ours, plain, inputs, grad = problem((0, 4, 10, 5), (6, 2), (1, 2), 3, 1, kernel)
    torch.testing.assert_close(value_and_grads(ours, inputs, grad), value_and_grads(plain, inputs, grad))


@pytest.mark.parametrize("algorithm", ["direct", "spectral"])
def test_the_same_bits_at_any_thread_count(kernel, algorithm):
    ours, _, inputs, grad = problem(
        *SAMPLES["paper" if kernel.backend == "cpp" else "odd"], kernel, algorithm=algorithm
    )
    first, threads = value_and_grads(ours, inputs, grad), torch.get_num_threads()
    torch.set_num_threads(5 if kernel.backend == "cpp" else threads)
    second = value_and_grads(ours, inputs, grad)
    torch.set_num_threads(threads)
    assert all(map(torch.equal, first[:4], second[:4]))  # the biases' gradients are PyTorch's own sums


@pytest.mark.parametrize("algorithm", ["direct", "spectral"])
def test_large_float16_activations_stay_finite(kernel, algorithm):
    ours, plain, inputs, _ = problem((2, 16, 10, 5), (16,), (1,), 3, 1, kernel, torch.float16, algorithm)
    inputs[0] = 10_000 + inputs[0]
    torch.testing.assert_close(ours(*inputs), plain(*inputs), rtol=0, atol=100)


@pytest.mark.parametrize("sample", ["paper", "odd"])
def test_registration(sample):
    (images, channels, height, width), widths, rates, size, sources = SAMPLES[sample]
    maps = [torch.randn(images, height, width, channels, requires_grad=True) for _ in range(sources)]
    weights = [torch.randn(n, sources * channels, size, size, requires_grad=True) for n in widths]
    arguments = maps, weights, torch.randn(sum(widths), requires_grad=True), list(rates), True, "cpp", "auto", 0
    assert set(torch.library.opcheck(_kernel.op, arguments).values()) == {"SUCCESS"}


def test_takes_over_convs_and_keeps_their_memory_format(kernel):
    convs = [nn.Conv2d(4, 6, 3, padding=r, dilation=r, bias=r == 1, device=kernel.device) for r in (1, 3)]
    pyramid, x = PyramidConv2d.from_convs(convs, kernel.backend), torch.randn(2, 4, 6, 5, device=kernel.device)
    assert pyramid.branches[1].weight is convs[1].weight
    for given_x in (x, x.contiguous(memory_format=torch.channels_last)):
        torch.testing.assert_close(pyramid(given_x), torch.cat([conv(given_x) for conv in convs], 1), check_stride=True)


@pytest.mark.parametrize(
    "options", [{"padding": 0}, {"padding": 1, "stride": 2}, {"padding": 1, "padding_mode": "reflect"}]
)
def test_refuses_convs_that_it_would_change(options):
    with pytest.raises(ValueError, match="keeps the size"):
        PyramidConv2d.from_convs([nn.Conv2d(4, 6, 3, **options)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(4, 5, 5)}, r"\[N, C, H, W\]"),
        ({"x": torch.zeros(1, 3, 5, 5)}, r"\[width, 3, k, k\]"),
        ({"x": torch.zeros(1, 4, 5, 5, dtype=torch.uint8)}, "floating-point"),
        ({"x": torch.zeros(1, 4, 5, 5, dtype=torch.float16)}, "autocast"),
        ({"x": torch.zeros(1, 4, 5, 5, device="meta")}, "one device"),
        ({"rates": [1, 2]}, "one positive integer rate"),
        ({"rates": [0]}, "one positive integer rate"),
        ({"biases": [torch.zeros(5)]}, "bias"),
        ({"backend": "cupy"}, "has only"),
    ],
)
def test_bad_input_says_what_to_pass(change, message):
    good = {"x": torch.zeros(1, 4, 5, 5), "weights": [torch.zeros(6, 4, 3, 3)], "biases": None, "rates": [1]}
    with pytest.raises((TypeError, ValueError), match=message):
        pyramid_conv2d(**good | change)
