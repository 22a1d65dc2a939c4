"""The model as users meet it: the network, with the ways to score, freeze, save and load it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ppmn_fast.data.pictures import Pictures, listed
from ppmn_fast.files import PathLike, load_tensors, save_tensors
from ppmn_fast.inference.encoding import Encoding
from ppmn_fast.inference.frozen import FrozenPPMN, evaluation_copy
from ppmn_fast.inference.scorer import Inputs, Scorer
from ppmn_fast.models import storage
from ppmn_fast.models.config import Config
from ppmn_fast.models.ppmn import Network, new_streams
from ppmn_fast.nn.layers import set_backend
from ppmn_fast.ops.backend import check_module_backend
from ppmn_fast.ops.conventions import working_dtype

FROZEN_FROM_PICTURES, FROZEN_FROM_PAIRS = 128, 2048  # a job this large repays freezing


def _listed(inputs: Inputs) -> Any:
    return inputs if isinstance(inputs, Encoding) else listed(inputs)


class PPMN(Network):
    """Reads two pictures, uint8 RGB [N, 3, 160, 80], and says whether they show one person.

    The defaults are the paper's model, and `options` are the other fields of models.config.Config.
    `pretrained` is whether to download the backbone's ImageNet weights, or a file of them.

    >>> model, images = PPMN("ctm", head="light"), torch.zeros(3, 3, 160, 80, dtype=torch.uint8)
    >>> model(images, images).shape, model.score(images[:1], images).shape
    (torch.Size([3, 2]), torch.Size([1, 3]))
    """

    def __init__(
        self,
        streams: Sequence[str] = Config.streams,
        backbone: str = Config.backbone,
        head: str = Config.head,
        pretrained: bool | PathLike = True,
        rates: Sequence[int] = Config.rates,
        radius: int = Config.radius,
        backend: str = "auto",
        **options: Any,
    ) -> None:
        names = (streams,) if isinstance(streams, str) else tuple(streams)
        config = Config(names, backbone, head, tuple(rates), radius, **options)
        check_module_backend(
            backend, ["pyramid_conv2d", "color_texture_maps"] if "ctm" in names else ["pyramid_conv2d"]
        )
        super().__init__(config, new_streams(config, pretrained))
        set_backend(self, backend)

    def encode(self, images: Pictures, side: str = "both") -> Encoding:
        """What `score` needs of each picture. side="probe" or "gallery" makes half, and "none" just the embedding.

        Example: model.score(["probe.jpg"], model.encode(["a.jpg", "b.jpg"], "gallery"))
        """
        images = listed(images)
        return self._scorer([images]).encode(images, side)

    def embed(self, pictures: Any, boxes: Any = None, bgr: bool = False) -> Tensor:
        """float32 [N, 512] of pictures, or of boxes [N, 4] as x1, y1, x2, y2 in a uint8 frame [H, W, 3].

        Example: model.embed(frame_from_opencv, [[10, 20, 90, 180]], bgr=True)
        """
        pictures = listed(pictures) if boxes is None else pictures
        return self._scorer([pictures] if boxes is None else []).embed(pictures, boxes, bgr)

    def score(self, probes: Inputs, gallery: Inputs, by: str = "both") -> Tensor:
        """Log-odds [Q, G], in bounded memory. by="matcher" gives the logit, and "embedding" the cosine.

        Example: model.score(["probe.jpg"], ["a.jpg", "b.jpg"]).argmax(1)
        """
        a, b = _listed(probes), _listed(gallery)
        return self._scorer([a, b], len(a) * len(b)).score(a, b, by)

    def score_pairs(
        self, probes: Inputs, gallery: Inputs, probe_indices: Any, gallery_indices: Any, by: str = "both"
    ) -> Tensor:
        """Log-odds [N] of chosen pairs, at the cost of those alone.

        Example: model.score_pairs(probes, gallery, [0, 0, 1], [4, 7, 7])
        """
        a, b = _listed(probes), _listed(gallery)
        scorer = self._scorer([a, b], torch.as_tensor(probe_indices).numel())
        return scorer.score_pairs(a, b, probe_indices, gallery_indices, by)

    def freeze(self, dtype: torch.dtype | None = None) -> FrozenPPMN:
        """A snapshot for inference, its weights folded and packed once. By default dtype follows autocast.

        Example: model.freeze(torch.int8).embed(["a.jpg"])
        """
        return FrozenPPMN(self, dtype or working_dtype(self.score_weights))

    def fingerprint(self) -> str:
        """A digest of everything that decides the model's scores."""
        return storage.digest(self)

    def save(self, path: PathLike) -> None:
        """Writes the one file that `load` reads.

        Example: model.save("mine.safetensors")
        """
        save_tensors(path, "model", storage.FORMAT_VERSION, *storage.stored(self))

    def _scorer(self, inputs: Sequence[Any], pairs: int = 0) -> Scorer:
        """One in evaluation mode. It changes nothing in this model, which other threads may be using."""
        pictures = sum(len(some) for some in inputs if not isinstance(some, Encoding))
        if pictures >= FROZEN_FROM_PICTURES or pairs >= FROZEN_FROM_PAIRS:
            return self.freeze()
        network = evaluation_copy(self) if any(module.training for module in self.modules()) else self
        dtype = working_dtype(self.score_weights)
        return Scorer(network, dtype, autocast=dtype != self.score_weights.dtype)


def restored(stored: storage.Stored, backend: str, path: PathLike) -> PPMN:
    return storage.restored(partial(PPMN, backend=backend), *stored, path)


def load(path: PathLike, device: torch.device | str = "cpu", backend: str = "auto") -> PPMN:
    """A saved model, or the model of a run folder, in evaluation mode. It downloads nothing and runs no stored code.

    Example: load("runs/mine").score(["probe.jpg"], ["a.jpg", "b.jpg"])
    """
    stored = load_tensors(storage.model_file(path), "model", storage.FORMAT_VERSION)
    return restored(stored, backend, path).to(device).eval()
