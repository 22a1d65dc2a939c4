"""A model as two ONNX graphs: the encoder, from pixels, and the matcher."""

import importlib.util
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from ppmn_fast.files import PathLike, replacing
from ppmn_fast.models.encoding import SIDES, Encoding
from ppmn_fast.models.frozen import FrozenPPMN
from ppmn_fast.models.ppmn import PPMN, restored
from ppmn_fast.picture_size import HEIGHT, WIDTH


class _Encoder(nn.Module):
    def __init__(self, model: FrozenPPMN) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        encoding = self.model.encode_batch(images, SIDES)
        return (torch.cat(encoding.probe, 1), torch.cat(encoding.gallery, 1), encoding.embedding)[
            : 2 + self.model.has_embedding
        ]


class _Matcher(_Encoder):
    def forward(self, probe: Tensor, gallery: Tensor, *embeddings: Tensor) -> Tensor:  # type: ignore[override]
        for_probe, for_gallery = embeddings or (probe, gallery)  # without an embedding, these are never read
        a, b = (tuple(maps.split(self.model.channels, 1)) for maps in (probe, gallery))
        return self.model.score_tile(Encoding(a, (), for_probe), Encoding((), b, for_gallery))


def _write(module: nn.Module, inputs: dict[str, tuple[Tensor, str]], outputs: list[str], path: Path) -> None:
    """`inputs` gives an example of each input, and the name of its first axis."""
    examples = tuple(example.contiguous() for example, _ in inputs.values())
    axes = {axis: torch.export.Dim(axis) for _, axis in inputs.values()}
    shapes = torch.export.ShapesCollection()
    for example, (_, axis) in zip(examples, inputs.values()):
        shapes[example] = {0: axes[axis]}
    with warnings.catch_warnings(action="ignore"), replacing(path) as temporary:
        torch.onnx.export(
            module.eval(),
            examples,
            temporary,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=shapes.dynamic_shapes(module, examples),
            external_data=False,
            verbose=False,
        )


def export_onnx(model: PPMN, out: PathLike) -> list[Path]:
    """Writes encoder.onnx and matcher.onnx, in float32 and for any batch size."""
    if not importlib.util.find_spec("onnxscript"):
        raise ImportError("export needs the onnx extra; pip install onnx onnxscript")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    frozen = restored(*model.stored(), "reference", "the model").float().freeze(torch.float32)
    paths, images = (
        [Path(out, "encoder.onnx"), Path(out, "matcher.onnx")],
        torch.zeros(3, 3, HEIGHT, WIDTH, dtype=torch.uint8),
    )
    probe, gallery, *embedding = _Encoder(frozen)(images)
    _write(
        _Encoder(frozen),
        {"images": (images, "pictures")},
        ["probe", "gallery", "embedding"][: 2 + len(embedding)],
        paths[0],
    )
    inputs = {"probe": (probe[:2], "probes"), "gallery": (gallery, "candidates")}
    for values in embedding:
        inputs |= {"probe_embedding": (values[:2].clone(), "probes"), "gallery_embedding": (values, "candidates")}
    _write(_Matcher(frozen), inputs, ["scores"], paths[1])
    return paths
