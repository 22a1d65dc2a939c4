import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ppmn_fast.ops.backend import product_kernels
from ppmn_fast.ops.conventions import maps_dtype
from ppmn_fast.ops.fuse_pairs import FrozenFusion, Pairing, _kernel, fuse_pairs
from tests.checks import assert_as_accurate, plain_pool, value_and_grads

# probes, gallery, (channels, height, width), outputs, kernel size, pool
SAMPLES = {
    "paper": (2, 3, (96, 10, 5), 80, 3, 3),
    "light": (3, 2, (160, 10, 5), 70, 1, 2),
    "slim": (3, 4, (32, 10, 5), 64, 1, 2),
    "odd_paper": (1, 9, (7, 3, 4), 5, 3, 2),
    "odd_light": (2, 1, (7, 9, 8), 19, 1, 3),
}


def problem(probes, gallery, shape, outputs, size, pool, kernel, dtype=torch.float32, chosen=None, symmetric=False):
    weight = torch.randn(outputs, shape[0], size, size) / (shape[0] * size * size) ** 0.5
    inputs = [
        x.to(kernel.device, dtype)
        for x in (torch.randn(probes, *shape), torch.randn(gallery, *shape), weight, torch.randn(outputs) - 0.5)
    ]
    i, j = chosen or torch.cartesian_prod(torch.arange(probes), torch.arange(gallery)).T
    chosen = chosen and tuple(x.to(kernel.device) for x in chosen)

    def ours(a, b, weight, bias):
        return fuse_pairs(a, b, Pairing(chosen, pool, symmetric), weight, bias, backend=kernel.backend, always=True)

    def fused(a, b, weight, bias):
        return F.conv2d((a[i] - b[j]).abs() if symmetric else (a[i] + b[j]).relu(), weight, bias, padding="same")

    def plain(*tensors):
        return plain_pool(fused(*tensors).relu(), pool)

    # Rounding may hand a near tie to another position, so only clear winners get a gradient.
    exact = fused(*(x.double().cpu() for x in inputs))
    best, margin = plain_pool(exact, pool), max(8 * torch.finfo(dtype).eps, 1e-4)
    windows = F.unfold(F.pad(exact, (0, pool, 0, pool), value=-1e9).flatten(0, 1)[:, None], pool, stride=2)
    windows = windows.view(*exact.shape[:2], pool * pool, exact.shape[2] // 2 + 1, exact.shape[3] // 2 + 1)
    close = (windows[..., : best.shape[2], : best.shape[3]] > best[:, :, None] - margin).sum(2)
    return ours, plain, inputs, torch.randn(best.shape) * ((close == 1) & (best.abs() > margin))


@pytest.mark.parametrize("sample", SAMPLES)
def test_value_and_gradients(kernel, dtype, sample):
    assert_as_accurate(
        *problem(*SAMPLES[sample], kernel, dtype, symmetric="slim" in sample), 4 if "paper" in sample else 2
    )


@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 7), st.integers(1, 7)),
    outputs=st.integers(1, 70),
    size=st.sampled_from([1, 3]),
    pool=st.integers(1, 4),
    pairs=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 3)), min_size=1, max_size=10),
    symmetric=st.booleans(),
)
def test_chosen_pairs_of_any_shape(kernel, shape, outputs, size, pool, pairs, symmetric):
    chosen = tuple(torch.tensor(pairs).T)
    assert_as_accurate(*problem(3, 4, shape, outputs, size, pool, kernel, chosen=chosen, symmetric=symmetric), 4)


@pytest.mark.parametrize("size", [1, 3])
def test_many_pairs_in_several_chunks_give_the_same_bits_twice(kernel, monkeypatch, size):
    # Triton's 1x1 kernels need over 64 pairs to take two blocks. Its 3x3 ones take few pairs in a small chunk.
    for_triton = {1: (9, 8, (16, 2, 2), 16), 3: (4, 3, (16, 2, 2), 16)}[size]
    sizes, chunk_bytes = ((13, 11, (16, 10, 5), 256), 1 << 21) if kernel.backend == "cpp" else (for_triton, 1 << 13)
    monkeypatch.setattr(product_kernels(kernel.backend, 0), "CHUNK_BYTES", chunk_bytes)
    ours, plain, inputs, grad = problem(*sizes, size, 2, kernel)
    assert_as_accurate(ours, plain, inputs, grad, 4)
    assert all(map(torch.equal, value_and_grads(ours, inputs, grad), value_and_grads(ours, inputs, grad)))


@pytest.mark.parametrize("sample", ["paper", "light"])
def test_nan_stays_in_its_own_pairs(kernel, sample):
    ours, _, inputs, _ = problem(*SAMPLES[sample], kernel)
    inputs[1][1, 0, 4, 2] = torch.nan
    poisoned = ours(*inputs).isnan().flatten(1).any(1).view(len(inputs[0]), -1)
    assert poisoned.tolist() == [[column == 1 for column in range(len(inputs[1]))]] * len(inputs[0])


def test_large_float16_activations_stay_finite(kernel):
    ours, plain, inputs, _ = problem(*SAMPLES["paper"], kernel, torch.float16)
    inputs[0] = inputs[0] + 10_000
    torch.testing.assert_close(ours(*inputs), plain(*inputs), rtol=0, atol=100)


@pytest.mark.parametrize("size", [1, 3])
def test_registration(size):
    a, b, weight, bias = (
        torch.randn(s, requires_grad=True) for s in [(2, 10, 5, 6), (3, 10, 5, 6), (8, 6, size, size), (8,)]
    )
    arguments = a, b, torch.tensor([0, 1, 1]), torch.tensor([2, 0, 1]), weight, bias, True, 3, False, "cpp", 0
    assert set(torch.library.opcheck(_kernel.op, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("size", [1, 3])
def test_a_frozen_fusion_is_right_for_few_pairs_and_for_many(kernel, size):
    channels = 256 if kernel.backend == "cpp" else 16
    shapes = (4, channels, 10, 5), (3, channels, 10, 5), (channels, channels, size, size), (channels,)
    a, b, weight, bias = (torch.randn(shape, device=kernel.device) for shape in shapes)
    pairing = Pairing(None, 3)
    expected = fuse_pairs(a, b, pairing, weight.div_(size * channels**0.5), bias, backend="reference")
    frozen = FrozenFusion(weight, bias, torch.float32)
    torch.testing.assert_close(frozen(a, b, pairing, kernel.backend), expected, rtol=0, atol=5e-5)
    torch.testing.assert_close(frozen(a[:1], b, pairing, kernel.backend), expected[:3], rtol=0, atol=5e-5)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("size", [1, 3])
def test_int8_is_within_its_rounding(cpu_kernel, size, symmetric):
    a, b, bias = torch.randn(4, 36, 10, 5), torch.randn(3, 36, 10, 5), torch.randn(70)
    weight, pairing = torch.randn(70, 36, size, size) / (6 * size), Pairing(None, 2, symmetric)
    expected = fuse_pairs(a, b, pairing, weight, bias, backend="reference")
    error = (FrozenFusion(weight, bias, torch.int8)(a, b, pairing, "cpp") - expected).norm() / expected.norm()
    assert 1e-5 < error < 0.03


@pytest.mark.parametrize(("weight", "bias"), [((8, 5, 1, 1), 8), ((8, 6, 1, 3), 8), ((8, 6, 1, 1), 7)])
def test_a_layer_of_the_wrong_shape_is_refused(weight, bias):
    a = torch.zeros(2, 6, 4, 4)
    with pytest.raises(ValueError, match="the fusion conv needs"):
        fuse_pairs(a, a, Pairing(None, 2), torch.zeros(weight), torch.zeros(bias), backend="cpp")


@given(
    shape=st.tuples(st.sampled_from([7, 16, 32, 100]), st.integers(1, 11), st.integers(1, 7)),
    outputs=st.sampled_from([5, 64, 70, 130]),
    size=st.sampled_from([1, 1, 3]),
    pool=st.integers(1, 3),
    gallery=st.integers(1, 40),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.int8]),
    averages_rows=st.booleans(),
)
def test_a_frozen_fusion_of_any_shape(cpu_kernel, shape, outputs, size, pool, gallery, dtype, averages_rows):
    stored = maps_dtype(dtype)
    a, b, bias = (torch.randn(sizes).to(stored) for sizes in [(3, *shape), (gallery, *shape), outputs])
    weight = (torch.randn(outputs, shape[0], size, size) / size / shape[0] ** 0.5).to(stored)
    hidden = (a[:, None].double() - b).abs().flatten(0, 1)
    expected = plain_pool(F.conv2d(hidden, weight.double(), bias.double(), padding="same").relu(), pool)
    expected = expected.mean(3, keepdim=True) if averages_rows else expected
    out = FrozenFusion(weight, bias, dtype)(a, b, Pairing(None, pool, True, averages_rows), "cpp")
    assert out.shape == expected.shape
    assert (out - expected).norm() <= (1e-5 if dtype == torch.float32 else 0.04) * expected.norm()
