"""MC-PPMN, and its file."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ppmn_fast.files import PathLike, load_tensors, save_tensors
from ppmn_fast.models.encoding import Encoding, Pictures, check_pictures
from ppmn_fast.models.frozen import FrozenPPMN
from ppmn_fast.models.parts import HEADS, Classifier, Embedding, Stream
from ppmn_fast.models.seen import Seen
from ppmn_fast.models.trunks import ColorTextureTrunk, SemanticTrunk
from ppmn_fast.ops.backends import check_module_backend, share
from ppmn_fast.ops.fuse_pairs import Chosen

FORMAT_VERSION = 2
MODEL_FILE = "model.safetensors"
STREAMS = ("sc", "ctm")
FLAGS = ("shallow", "mirror", "refined")


class PPMN(nn.Module):
    """Reads two pictures, uint8 RGB [N, 3, 160, 80], and says whether they show one person.

    The defaults are the paper's model. `pretrained` may name a file of the backbone's ImageNet weights.
    The keyword options serve the fast recipe, and docs/api.md defines them.
    """

    score_weights: Tensor  # of the matcher's logit and the embedding's cosine, then the offset

    def __init__(
        self,
        streams: Sequence[str] = STREAMS,
        backbone: str = "googlenet",
        head: str = "paper",
        pretrained: bool | PathLike = True,
        rates: Sequence[int] = (1, 2, 3),
        radius: int = 3,
        backend: str = "auto",
        *,
        norm: bool = False,
        tied: bool = False,
        embedding: bool = False,
        dropout: float = 0.4,
        shallow: bool = False,
        mirror: bool = False,
        refined: bool = False,
    ) -> None:
        super().__init__()
        names = [streams] if isinstance(streams, str) else list(streams)
        if not names or sorted(names) != sorted(set(names) & set(STREAMS)):
            raise ValueError(f"streams must be 'sc', 'ctm' or both, not {streams!r}")
        if head not in HEADS:
            raise ValueError(f"head must be 'paper' or 'light', not {head!r}")
        if refined and not tied:
            raise ValueError("refined=True needs tied=True")
        self.backend = check_module_backend(backend, ["pyramid_conv2d"] + ["color_texture_maps"] * ("ctm" in names))
        self.config: dict[str, Any] = {
            "streams": [name for name in STREAMS if name in names],
            "backbone": backbone,
            "head": head,
            "rates": list(rates),
            "radius": radius,
            "norm": norm,
            "tied": tied,
            "embedding": embedding,
            "dropout": dropout,
        }
        # Listed only when on, so that a version-1 model keeps the fingerprint that its indexes hold.
        self.config |= {flag: True for flag, on in zip(FLAGS, (shallow, mirror, refined)) if on}
        products = share(backend, "pyramid_conv2d")
        self.streams = nn.ModuleDict()
        for name in self.config["streams"]:
            trunk = (
                SemanticTrunk(backbone, pretrained, shallow, mirror, backend)
                if name == "sc"
                else ColorTextureTrunk(radius, norm, refined, mirror, backend)
            )
            self.streams[name] = Stream(trunk, head, rates, norm, tied, bool(refined), products)
        self.classifier = Classifier(len(names), dropout)
        channels = [stream.trunk.channels for stream in self.each_stream()]
        self.embedding = Embedding(channels, refined) if embedding else None
        self.register_buffer("score_weights", torch.tensor([1.0, 0.0, 0.0]))
        self.seen = Seen()

    def each_stream(self) -> list[Stream]:
        return [stream for stream in self.streams.values() if isinstance(stream, Stream)]

    def projected_channels(self) -> list[int]:
        return [stream.matching.fuse.in_channels for stream in self.each_stream()]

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
        images, features = torch.cat([images_a, images_b]), []
        for stream in self.each_stream():
            a, b = stream.trunk(images).split([images_a.shape[0]] * 2)
            features.append(stream.features(stream.matching(a, b)))
        return self.classifier(features)

    def match(self, maps: Sequence[Tensor], probes: int, chosen: Chosen = None) -> Tensor:
        """Differentiable logits [pairs, 2] from each trunk's maps of some probes followed by a gallery.

        `chosen` is (probe indices, gallery indices). Without it, all pairs come probe by probe.
        """
        streams = zip(self.each_stream(), maps)
        return self.classifier([stream.features(stream.matching.among(x, probes, chosen)) for stream, x in streams])

    def encode(self, images: Tensor, side: str = "both") -> Encoding:
        """What `score` needs of each picture, in evaluation mode. See FrozenPPMN.encode."""
        return FrozenPPMN(self, job=[images]).encode(images, side)

    def score(self, probes: Pictures, gallery: Pictures, by: str = "both") -> Tensor:
        """Log-odds [Q, G], in evaluation mode and bounded memory. See FrozenPPMN.score."""
        return FrozenPPMN(self, job=[probes, gallery]).score(probes, gallery, by)

    def score_pairs(
        self, probes: Pictures, gallery: Pictures, probe_indices: Any, gallery_indices: Any, by: str = "both"
    ) -> Tensor:
        """Log-odds [N] of chosen pairs. See FrozenPPMN.score_pairs."""
        return FrozenPPMN(self, job=[probes, gallery]).score_pairs(probes, gallery, probe_indices, gallery_indices, by)

    def freeze(self, dtype: torch.dtype | None = None) -> FrozenPPMN:
        """A snapshot for inference, its weights folded and transformed once. By default dtype follows autocast."""
        return FrozenPPMN(self, dtype)

    def stored(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors and the header of the model's file."""
        # torch.compile on a submodule leaves its name in the keys.
        tensors = {key.replace("_orig_mod.", ""): value for key, value in self.state_dict().items()}
        header = {"config": self.config, "seen_people": self.seen.people, "splits": self.seen.splits}
        return tensors | {"seen_pictures": torch.from_numpy(self.seen.pictures)}, header

    def fingerprint(self) -> str:
        """A digest of everything that decides the model's scores."""
        digest = hashlib.sha256(json.dumps(self.config, sort_keys=True).encode())
        for tensor in self.state_dict().values():
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def save(self, path: PathLike) -> None:
        save_tensors(path, "model", FORMAT_VERSION, *self.stored())


def restored(tensors: dict[str, Tensor], header: dict[str, Any], backend: str, path: PathLike) -> PPMN:
    try:
        with torch.random.fork_rng([]):
            model = PPMN(**header["config"], pretrained=False, backend=backend)
        model.seen = Seen(header["seen_people"], tensors.pop("seen_pictures").numpy().copy(), header["splits"])
        model.to(tensors["score_weights"].dtype).load_state_dict(tensors)
    except (KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"{path} does not hold the model that it describes: {str(error)[:300]}") from error
    return model


def model_file(path: PathLike) -> Path:
    return Path(path, MODEL_FILE) if Path(path).is_dir() else Path(path)


def load(path: PathLike, device: torch.device | str = "cpu", backend: str = "auto") -> PPMN:
    """A saved model, or the model of a run folder, in evaluation mode. It downloads nothing and runs no stored code."""
    return restored(*load_tensors(model_file(path), "model", FORMAT_VERSION), backend, path).to(device).eval()
