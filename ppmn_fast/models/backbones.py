"""ImageNet networks cut to a stride of 16."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from ppmn_fast.files import PathLike
from ppmn_fast.picture_size import HEIGHT, MAP_HEIGHT, MAP_WIDTH, WIDTH


class Backbone(NamedTuple):
    """`net` maps normalised pictures to [N, channels, 10, 5], or to a list that ends with that."""

    net: nn.Module
    channels: int
    mean: Sequence[float]
    std: Sequence[float]


def build(name: str, pretrained: bool | PathLike, shallow: bool) -> Backbone:
    """`pretrained` is whether to download ImageNet weights, or a file that holds them.

    The stage of stride 32 is dilated to keep a stride of 16, or with `shallow` is left out.
    """
    try:
        backbone = (_googlenet if name == "googlenet" else partial(_timm, name))(pretrained is True, shallow)
    except (OSError, RuntimeError) as error:
        if pretrained is not True:
            raise
        remedy = "pass a file of them (pretrained=FILE, or --backbone-weights FILE)"
        raise OSError(f"the ImageNet weights of {name} did not download ({error}); {remedy}") from error
    if not isinstance(pretrained, bool):
        _load(backbone.net, _read(Path(pretrained)), str(pretrained))
    return backbone


def _read(path: Path) -> Mapping[str, Tensor]:
    if not path.is_file():
        raise FileNotFoundError(f"there is no file of backbone weights at {path}")
    try:
        return (
            safetensors.torch.load_file(path)
            if path.suffix == ".safetensors"
            else torch.load(path, "cpu", weights_only=True)
        )
    except Exception as error:  # pickle and safetensors each have errors of their own
        raise ValueError(f"{path} does not hold a state_dict ({type(error).__name__})") from error


def _load(net: nn.Module, state: Mapping[str, Tensor], source: str) -> None:
    # Cutting a model, timm renames `stages.0` to `stages_0` or `model.stages.0`. Layers past the cut are not needed.
    given = {key.replace(".", "_"): value for key, value in state.items()}
    for key, own in net.state_dict().items():
        value = given.get(key.removeprefix("model.").replace(".", "_"))
        if value is not None and value.shape == own.shape:
            own.copy_(value)
        elif not key.endswith("num_batches_tracked"):
            raise ValueError(f"{source} is not for this backbone: it has no {key} of shape {list(own.shape)}")


def _googlenet(download: bool, shallow: bool) -> Backbone:
    from torchvision.models import GoogLeNet, GoogLeNet_Weights  # slow to import, and the CTM stream does without

    whole = GoogLeNet(aux_logits=False, init_weights=False)
    whole.maxpool4 = nn.MaxPool2d(3, 1, 1)
    for conv in (*whole.inception5a.modules(), *whole.inception5b.modules()):
        if isinstance(conv, nn.Conv2d) and conv.kernel_size == (3, 3):
            conv.dilation = conv.padding = (2, 2)
    net = nn.Sequential(OrderedDict(list(whole.named_children())[: -6 if shallow else -3]))
    if download:
        _load(net, GoogLeNet_Weights.IMAGENET1K_V1.get_state_dict(check_hash=True), "the download")
    return Backbone(net, 832 if shallow else 1024, (0.5,) * 3, (0.5,) * 3)


def _timm(name: str, download: bool, shallow: bool) -> Backbone:
    import timm  # likewise

    if not timm.is_model(name):  # which also keeps a model file from naming a hub repository
        raise ValueError(f"backbone must be 'googlenet' or the name of a timm model, not {name!r}")
    # A dilated last stage is best; else the last stage of stride 16, at our picture size if the model fixes one.
    choices: list[dict[str, Any]] = [{"output_stride": 16}, {}, {"img_size": (HEIGHT, WIDTH)}]
    for options in choices[1:] if shallow else choices:
        with suppress(TypeError, AssertionError, RuntimeError, ValueError), torch.no_grad():
            outputs = timm.create_model(name, features_only=True, **options).eval()(torch.zeros(1, 3, HEIGHT, WIDTH))
            fitting = [k for k, out in enumerate(outputs) if out.shape[2:] == (MAP_HEIGHT, MAP_WIDTH)]
            if fitting:
                break
    else:
        raise ValueError(f"{name} has no {MAP_HEIGHT}x{MAP_WIDTH} feature map for a {HEIGHT}x{WIDTH} picture")
    net = timm.create_model(name, download, features_only=True, out_indices=[fitting[-1] - len(outputs)], **options)
    config: Any = net.pretrained_cfg
    return Backbone(net, outputs[fitting[-1]].shape[1], config["mean"], config["std"])
