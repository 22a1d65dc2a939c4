"""torchvision's DeepLabV3 on our kernels, with its checkpoint unchanged.

usage: python accelerate_deeplab.py [CHECKPOINT]
"""

import sys

import torch
from torchvision.models.segmentation import deeplabv3_resnet50

import ppmn_fast

options = {"weights_backbone": None, "aux_loss": True}
original = deeplabv3_resnet50(**options).eval()
checkpoint = torch.load(sys.argv[1]) if sys.argv[1:] else original.state_dict()
original.load_state_dict(checkpoint)

faster = ppmn_fast.accelerate(deeplabv3_resnet50(**options).eval())
faster.load_state_dict(checkpoint)

picture = torch.randn(1, 3, 129, 129)
with torch.no_grad(), ppmn_fast.explain(faster) as choices:
    ours, theirs = faster(picture)["out"], original(picture)["out"]
print(*choices, sep="\n")
print("the same result:", bool((ours - theirs).norm() < 1e-4 * theirs.norm()))
