"""ImageNet networks cut to a stride of 16."""

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ppmn_fast.files import PathLike
from ppmn_fast.nn.layers import SubsampledConv2d
from ppmn_fast.ops.backend import first_line
from ppmn_fast.picture_size import HEIGHT, MAP_HEIGHT, MAP_WIDTH, WIDTH


class Backbone(NamedTuple):
    """`net` maps normalised pictures to 10x5 maps, or to a list that ends with them."""

    net: nn.Module
    channels: int
    mean: Sequence[float]
    std: Sequence[float]
    channel_axis: int = 1


class _ByThread(dict[Any, Any]):
    """A few of timm's models collect a call's maps in one place, which threads that share the model would mix up."""

    def __getitem__(self, key: Any) -> Any:
        return self.setdefault((key, threading.get_ident()), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__((key, threading.get_ident()), value)


def build(name: str, pretrained: bool | PathLike, shallow: bool) -> Backbone:
    """`pretrained` is whether to download ImageNet weights, or a file that holds them.

    The stage of stride 32 is dilated to keep a stride of 16, or with `shallow` is left out.
    """
    if not isinstance(pretrained, bool) and not Path(pretrained).is_file():
        raise FileNotFoundError(f"there is no file of backbone weights at {pretrained}")
    backbone = _googlenet(pretrained, shallow) if name == "googlenet" else _timm(name, pretrained, shallow)
    for conv in backbone.net.modules():
        is_pointwise = type(conv) is nn.Conv2d and (conv.kernel_size, conv.padding) == ((1, 1), (0, 0))
        if is_pointwise and conv.stride != (1, 1) and conv.in_channels % 16:  # type: ignore[operator]
            conv.__class__ = SubsampledConv2d
    return backbone


def count_weights(name: str) -> int:
    """Of the whole network, without making them."""
    if name == "googlenet":
        return 5_600_000
    import timm  # slow to import, and the CTM stream does without

    _check_name(name)
    with torch.device("meta"):
        return sum(weight.numel() for weight in timm.create_model(name, num_classes=0).parameters())


def _loading_error(name: str, pretrained: bool | PathLike, cause: str) -> Exception:
    if pretrained is True:
        remedy = "pass a file of them (pretrained=FILE, or --backbone-weights FILE)"
        return OSError(f"the ImageNet weights of {name} did not download ({cause}); {remedy}")
    return ValueError(f"{pretrained} does not hold a state_dict for {name} ({cause[:300]})")


def _googlenet(pretrained: bool | PathLike, shallow: bool) -> Backbone:
    from timm.models import load_state_dict
    from torchvision.models import GoogLeNet, GoogLeNet_Weights

    whole = GoogLeNet(aux_logits=False, init_weights=False)
    whole.maxpool4 = nn.MaxPool2d(3, 1, 1)
    for conv in (*whole.inception5a.modules(), *whole.inception5b.modules()):
        if isinstance(conv, nn.Conv2d) and conv.kernel_size == (3, 3):
            conv.dilation = conv.padding = (2, 2)
    net = nn.Sequential(OrderedDict(list(whole.named_children())[: -6 if shallow else -3]))
    if pretrained:
        try:
            state: Mapping[str, Tensor] = (
                GoogLeNet_Weights.IMAGENET1K_V1.get_state_dict(check_hash=True)
                if pretrained is True
                else load_state_dict(str(pretrained))
            )
            lacking = net.load_state_dict(state, strict=False).missing_keys  # layers past the cut are not needed
        except Exception as error:  # the network, pickle and safetensors each have errors of their own
            raise _loading_error("googlenet", pretrained, first_line(error)) from error
        if lacking:
            raise _loading_error("googlenet", pretrained, f"it has no {lacking[0]}")
    return Backbone(net, 832 if shallow else 1024, (0.5,) * 3, (0.5,) * 3)


def _check_name(name: str) -> None:
    import timm

    if not timm.is_model(name):  # which also keeps a model file from naming a hub repository
        raise ValueError(f"backbone must be 'googlenet' or the name of a timm model, not {name!r}")
    architecture, _, tag = name.partition(".")
    if tag and name not in (known := timm.list_pretrained(f"{architecture}.*")):
        raise ValueError(f"{architecture} has no weights with the tag {tag!r}; it has {', '.join(known) or 'none'}")


def _cut(name: str, shallow: bool) -> tuple[dict[str, Any], int, int]:
    """The options under which timm ends a model at a 10x5 map, that map's channels, and their axis."""
    import timm

    # A dilated last stage is best; else the last stage of stride 16, at our picture size if the model fixes one.
    choices: list[dict[str, Any]] = [{"output_stride": 16}, {}, {"img_size": (HEIGHT, WIDTH)}]
    cause = ""
    for options in choices[1:] if shallow else choices:
        try:
            with torch.no_grad():
                net: Any = timm.create_model(name, features_only=True, **options).eval()
                outputs = net(torch.zeros(1, 3, HEIGHT, WIDTH))
        except Exception as error:  # each family refuses an option in its own way
            cause = cause or first_line(error)
            continue
        axis = 3 if getattr(net, "output_fmt", "NCHW") == "NHWC" else 1
        sizes = [tuple(out.movedim(axis, 1).shape[2:]) for out in outputs]
        if (MAP_HEIGHT, MAP_WIDTH) in sizes:
            from_end = sizes[::-1].index((MAP_HEIGHT, MAP_WIDTH)) + 1
            index = len(net.feature_info) - from_end
            return options | {"out_indices": [index]}, outputs[-from_end].shape[axis], axis
        cause = f"its maps are {', '.join(f'{height}x{width}' for height, width in sizes)}"
    raise ValueError(f"{name} has no {MAP_HEIGHT}x{MAP_WIDTH} feature map for a {HEIGHT}x{WIDTH} picture ({cause})")


def _timm(name: str, pretrained: bool | PathLike, shallow: bool) -> Backbone:
    import timm

    _check_name(name)
    options, channels, axis = _cut(name, shallow)
    from_file = not isinstance(pretrained, bool)
    random_start: dict[str, Tensor] = {}
    if from_file:
        options["pretrained_cfg_overlay"] = {"file": str(pretrained), "custom_load": False}
        with torch.random.fork_rng([]):
            random_start = dict(timm.create_model(name, features_only=True, **options).named_parameters())
    try:
        net: Any = timm.create_model(name, pretrained=bool(pretrained), features_only=True, **options)
    except Exception as error:  # as for GoogLeNet
        raise _loading_error(name, pretrained, " ".join(str(error).split())) from error
    # timm only logs a weight that a file lacks. Both networks drew the same random start, which gives it away.
    for key, weight in random_start.items():
        if weight.dim() > 1 and weight.std() > 0 and torch.equal(weight, net.get_parameter(key)):
            raise _loading_error(name, pretrained, f"it has no {key}")
    if isinstance(net, timm.models.FeatureHookNet):
        net.hooks._feature_outputs = _ByThread()  # type: ignore[assignment]
    config: Any = net.pretrained_cfg
    return Backbone(net, channels, config["mean"], config["std"], axis)
