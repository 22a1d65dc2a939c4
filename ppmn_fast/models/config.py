"""The model's options. The command line is made from this, so it must not import torch."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

STREAMS = ("sc", "ctm")


class Head(NamedTuple):
    widths: tuple[int, ...]  # of the pyramid's branches
    fused_channels: int
    fusion_kernel: int
    pool: int
    hidden: int = 1024  # of the fully connected layers
    narrowed: int = 0  # channels that a 1x1 layer leaves for the pyramid, if there is one
    symmetric: bool = False


HEADS = {
    "paper": Head((512, 256, 256), 1024, 3, 3),
    "light": Head((256, 128, 128), 256, 1, 2),
    "slim": Head((16, 8, 8), 64, 1, 2, hidden=128, narrowed=64, symmetric=True),
}


def option(default: Any, meaning: str = "", adjustable: bool = False) -> Any:
    """One with a `meaning` is a flag of `ppmn train`. No weight depends on an `adjustable` one."""
    return field(default=default, metadata={"help": meaning, "adjustable": adjustable})


@dataclass(frozen=True)
class Config:
    """The defaults are the paper's model. docs/model.md describes each option."""

    streams: tuple[str, ...] = option(STREAMS, "sc (the ImageNet backbone), ctm (the histograms) or sc,ctm")
    backbone: str = option("googlenet", "googlenet or a timm model")
    head: str = option("paper", "paper, light or slim")
    rates: tuple[int, ...] = option((1, 2, 3), "the pyramid's three dilation rates")
    radius: int = option(3, "the distance between the pixels that a texture code compares")
    dropout: float = option(0.4, "after each hidden fully connected layer", adjustable=True)
    shallow: bool = option(False, "1 leaves out the backbone's last stage, and 0 dilates it")
    mirror: bool = option(False, "1 encodes each picture with its mirror image, in twice the time", adjustable=True)
    refined: bool = option(False, "0 leaves out our changes to the layers")
    peaks: bool = option(False, "1 embeds each feature's strongest response, and 0 the means of five stripes")
    norm: bool = option(False)
    tied: bool = option(False)
    embedding: bool = option(False)

    def __post_init__(self) -> None:
        names = [self.streams] if isinstance(self.streams, str) else list(self.streams)
        if not names or sorted(names) != sorted(set(names) & set(STREAMS)):
            raise ValueError(f"streams must be 'sc', 'ctm' or both, not {self.streams!r}")
        object.__setattr__(self, "streams", tuple(name for name in STREAMS if name in names))
        object.__setattr__(self, "rates", tuple(self.rates))
        if self.head not in HEADS:
            raise ValueError(f"head must be one of {', '.join(HEADS)}, not {self.head!r}")
        if len(self.rates) != 3 or not all(isinstance(rate, int) and rate > 0 for rate in self.rates):
            raise ValueError(f"rates must be three positive integers such as 1,2,3, not {self.rates}")
        if self.radius < 1 or not 0 <= self.dropout < 1:
            raise ValueError(f"radius must be at least 1 and dropout in [0, 1), not {self.radius} and {self.dropout}")
        if self.refined and not self.tied:
            raise ValueError("refined layers need tied=True, which a model of the fast recipe has")
        if self.head == "slim" and not self.refined:
            raise ValueError("the slim head needs refined layers; without them, choose the light head")


PRESETS = {
    "paper": Config(),
    "fast": Config(
        backbone="resnet18.tv_in1k",
        head="slim",
        dropout=0.0,
        shallow=True,
        refined=True,
        peaks=True,
        norm=True,
        tied=True,
        embedding=True,
    ),
}
