"""MC-PPMN. This one definition runs in training, in inference and, with its leaves swapped, when frozen."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ppmn_fast.files import PathLike
from ppmn_fast.models.certainty import RAMPS, Calibration, evidence_of
from ppmn_fast.models.config import Config
from ppmn_fast.models.embedding import Embedding
from ppmn_fast.models.head import Classifier, Stream
from ppmn_fast.models.seen import Seen
from ppmn_fast.models.trunks import ColorTextureTrunk, SemanticTrunk
from ppmn_fast.nn.layers import OnKernels
from ppmn_fast.ops.color_texture_maps import check_images
from ppmn_fast.ops.fuse_pairs import Chosen
from ppmn_fast.ops.pixels import measures
from ppmn_fast.ops.scores import log_odds
from ppmn_fast.picture_size import HEIGHT, WIDTH

Projected = tuple[Tensor, ...]  # each stream's projection of some pictures, for one side


def check_pictures(images: Tensor) -> None:
    check_images(images)
    if images.shape[2:] != (HEIGHT, WIDTH):
        raise ValueError(
            f"images must be {HEIGHT} high and {WIDTH} wide, not {images.shape[2]} and {images.shape[3]}; "
            "resize them, or load them with ppmn_fast.read_pictures"
        )


class Network(OnKernels):
    """The streams, the classifier over them, and the embedding beside it."""

    score_weights: Tensor  # of the matcher's logit and the embedding's cosine, then the offset
    ramps: Tensor

    def __init__(self, config: Config, streams: dict[str, Stream]) -> None:
        super().__init__()
        self.config, self.streams = config, nn.ModuleDict(streams)
        self.classifier = Classifier(len(streams), config)
        channels = [stream.trunk.channels for stream in streams.values()]
        self.embedding = Embedding(channels, config) if config.embedding else None
        self.register_buffer("score_weights", torch.tensor([1.0, 0.0, 0.0]))
        self.register_buffer("ramps", torch.tensor(RAMPS), persistent=False)
        self.seen, self.calibration = Seen(), Calibration()

    def each_stream(self) -> list[Stream]:
        return [stream for stream in self.streams.values() if isinstance(stream, Stream)]

    def projected_channels(self) -> list[int]:
        return [stream.matching.projected_channels for stream in self.each_stream()]

    def forward(self, images_a: Tensor, images_b: Tensor) -> Tensor:
        """Logits [N, 2] of the pairs (images_a[n], images_b[n]); class 1 is "same person"."""
        check_pictures(images_a)
        check_pictures(images_b)
        if images_a.shape[0] != images_b.shape[0]:
            raise ValueError(
                f"pass as many pictures on each side, not {len(images_a)} and {len(images_b)}, or call score"
            )
        if images_a.device != self.score_weights.device or images_b.device != images_a.device:
            raise ValueError(f"the model is on {self.score_weights.device}; move both batches of pictures there")
        return self.classifier([stream(images_a, images_b) for stream in self.each_stream()])

    def maps(self, images: Tensor) -> list[Tensor]:
        return [stream.trunk(images) for stream in self.each_stream()]

    def project(self, maps: Sequence[Tensor], sides: Sequence[int]) -> list[Projected]:
        """For each of these sides: 0 for probes, and 1 for a gallery."""
        if not sides:
            return []
        return list(zip(*[stream.project(x, sides) for stream, x in zip(self.each_stream(), maps)]))

    def match(self, probes: Projected, gallery: Projected, chosen: Chosen = None) -> Tensor:
        """The matcher's logit of each chosen pair, or of all pairs probe by probe."""
        features = [stream.compare(a, b, chosen) for stream, a, b in zip(self.each_stream(), probes, gallery)]
        logits = self.classifier(features).to(torch.promote_types(self.score_weights.dtype, torch.float32))
        return logits[:, 1] - logits[:, 0]

    def evidence(self, images: Tensor) -> Tensor:
        """[N] from 0 to 1: how much each picture shows. A blank, dark or noisy one has almost none."""
        return evidence_of(measures(images, self.backend_for("pixels")), self.ramps.float())

    def log_odds(self, logits: Tensor, cosines: Tensor | None, evidence: Tensor) -> Tensor:
        """The model's score. `evidence` is the product of each pair's."""
        ceiling = self.calibration.ceiling
        return log_odds(logits, cosines, evidence, self.score_weights, ceiling, self.backend_for("scores"))


def new_streams(config: Config, pretrained: bool | PathLike) -> dict[str, Stream]:
    return {
        name: Stream(SemanticTrunk(config, pretrained) if name == "sc" else ColorTextureTrunk(config), config)
        for name in config.streams
    }
