import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage.filters.rank import windowed_histogram

from ppmn_fast import ColorTextureMaps
from ppmn_fast.functional import color_texture_maps
from ppmn_fast.ops.color_texture_maps import _op
from tests.checks import histogram_bins, plain_histograms

LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: x.repeat_interleave(2, 3)[..., 1::2],
    "gray": lambda x: x[:, :1].expand_as(x),
}


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


@given(
    count=st.integers(0, 3),
    height=st.integers(4, 40) | st.integers(158, 170),
    width=st.integers(4, 70),
    radius=st.integers(1, 6) | st.just(500),
    layout=st.sampled_from(list(LAYOUTS)),
    out=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
)
def test_equals_the_definition(histogram_kernel, count, height, width, radius, layout, out):
    images = LAYOUTS[layout](noise(count, 3, height, width).to(histogram_kernel.device))
    maps = color_texture_maps(images, radius=radius, dtype=out, backend=histogram_kernel.backend)
    assert maps.dtype == out
    assert torch.equal(maps.double().cpu(), plain_histograms(images, radius))


def test_colours_on_the_edges_of_bins(histogram_kernel):
    levels = torch.tensor([0, 1, 2, 3, 4, 31, 32, 48, 64, 96, 127, 128, 192, 224, 254, 255], dtype=torch.uint8)
    images = torch.cartesian_prod(levels, levels, levels).T.reshape(1, 3, 64, 64).to(histogram_kernel.device)
    assert torch.equal(
        color_texture_maps(images, backend=histogram_kernel.backend).double().cpu(), plain_histograms(images)
    )


def test_square_roots(histogram_kernel, dtype):
    images = noise(2, 3, 23, 17).to(histogram_kernel.device)
    images[1] = 200
    roots = color_texture_maps(images, root=True, dtype=dtype, backend=histogram_kernel.backend)
    torch.testing.assert_close(roots.cpu(), plain_histograms(images).sqrt().to(dtype), rtol=2e-7, atol=0)


def test_white_fills_whole_windows_and_padding_counts_nowhere(histogram_kernel):
    white = torch.full((1, 3, 16, 16), 255, dtype=torch.uint8, device=histogram_kernel.device)
    maps = ColorTextureMaps(backend=histogram_kernel.backend)(white)[0]
    assert maps[:, 1, 1].nonzero().flatten().tolist() == [7, 15, 23, 24, 32, 47, 48]
    assert (maps[7, 1, 1], maps[7, 0, 1], maps[7, 0, 0]) == (1, 48 / 64, 36 / 64)


def test_windows_agree_with_scikit_image():
    images, footprint = noise(1, 3, 32, 24), np.pad(np.ones((8, 8), bool), (1, 0))  # offsets -3 to 4
    planes = histogram_bins(images[0]).astype(np.uint8)
    shares = np.concatenate([windowed_histogram(p, footprint, n_bins=n) for p, n in zip(planes, [8] * 6 + [16])], 2)
    maps = color_texture_maps(images)[0].permute(1, 2, 0).numpy()
    np.testing.assert_allclose(maps / maps[..., :8].sum(2, keepdims=True), shares[1::4, 1::4], atol=1e-6)


def test_registration():
    assert set(torch.library.opcheck(_op, (noise(2, 3, 13, 9), 3, True, torch.bfloat16, "cpp")).values()) == {"SUCCESS"}


def test_compiles_whole():
    images = noise(2, 3, 16, 12)
    assert torch.equal(
        torch.compile(ColorTextureMaps(), fullgraph=True, backend="aot_eager")(images), color_texture_maps(images)
    )


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (torch.rand(1, 3, 8, 8), {}, r"uint8.*\* 255"),
        (noise(1, 8, 8, 3), {}, r"permute\(0, 3, 1, 2\)"),
        (noise(3, 8, 8), {}, r"images\[None\]"),
        (np.zeros((1, 3, 8, 8), np.uint8), {}, "from_numpy"),
        (noise(1, 3, 3, 8), {}, "at least 4 by 4"),
        (noise(1, 3, 8, 8), {"radius": 0}, "positive integer"),
        (noise(1, 3, 8, 8), {"dtype": torch.int32}, "float32"),
        (noise(1, 3, 8, 8), {"backend": "triton"}, "has only cpp, cupy"),
        (noise(1, 3, 8, 8), {"backend": "cupy"}, "cannot run on the cupy"),
        (noise(1, 3, 8, 8), {"backend": "fast"}, "must be one of"),
    ],
)
def test_bad_input_says_what_to_pass(images, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        color_texture_maps(images, **options)
