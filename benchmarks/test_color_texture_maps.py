import pytest
import torch

from benchmarks import peers
from benchmarks.cases import GPU, calls, pictures
from ppmn_fast.functional import color_texture_maps
from ppmn_fast.ops.color_texture_maps import reference


@pytest.mark.parametrize("count", [1, 32, 1600 if GPU else 256])
def test_color_texture_maps(race, variants, count):
    images, dtype = pictures(count), torch.bfloat16 if GPU else torch.float32
    if GPU:
        forms = [
            *variants(lambda x: peers.histograms_by_comparison(x).to(dtype)),
            *variants(lambda x: reference(x, 3, dtype).permute(0, 3, 1, 2)),
        ]
        block = images.new_empty(count * (160 * 80 * 3 + 40 * 20 * 64 * 2) // 2)
        others = {"copy": block.clone}
    else:
        forms = [*variants(peers.histograms_by_bincount), lambda x: reference(x, 3, dtype).permute(0, 3, 1, 2)]
        others = {
            "bincount": lambda: peers.histograms_by_bincount(images),
            "scikit_image": lambda: peers.histograms_by_scikit_image(images[:4]),
            "share": {"scikit_image": min(4 / count, 1)},
        }
    race(
        "Colour-texture maps",
        f"{count} of 160x80",
        lambda: color_texture_maps(images, dtype=dtype),
        "float32",
        tuned=calls(forms, images),
        **others,
    )
