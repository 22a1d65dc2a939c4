"""Other people's networks, through `accelerate`."""

import copy

import pytest
import torch
import torchvision
from torchvision.models.segmentation.deeplabv3 import ASPP

from benchmarks.cases import DTYPES, calls, long, maps, placed, with_backward
from ppmn_fast import accelerate

NETWORKS = {
    "DeepLabV3's ASPP on 2 of 2048x33x33": (lambda: ASPP(2048, (12, 24, 36)), 2, 2048, 33),
    "DeepLabV3's ASPP on 2 of 2048x65x65": (lambda: ASPP(2048, (12, 24, 36)), 2, 2048, 65),
    "VGG-16's convolutions on 4 of 224x224": (lambda: torchvision.models.vgg16().features, 4, 3, 224),
    "ResNet-34 on 16 of 224x224": (torchvision.models.resnet34, 16, 3, 224),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", [*list(NETWORKS)[:1], *map(long, list(NETWORKS)[1:])])
def test_accelerate(race, variants, name, dtype):
    make, images, channels, side = NETWORKS[name]
    plain, x = placed(make().eval(), dtype), maps(images, channels, dtype, (side, side))
    moved = accelerate(copy.deepcopy(plain))
    ours, *theirs = calls([moved, *variants(plain)], x)
    forward = [torch.no_grad()(form) for form in theirs]
    race("`accelerate`", f"{name}, {dtype}, forward", torch.no_grad()(ours), dtype, tuned=forward)
    both = [with_backward(form, list(plain.parameters())) for form in theirs]
    ours = with_backward(ours, list(moved.parameters()))
    race("`accelerate`", f"{name}, {dtype}, forward and backward", ours, dtype, tuned=both)
