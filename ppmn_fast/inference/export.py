"""A model as two ONNX graphs: the encoder, from pixels, and the matcher."""

import importlib.util
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from ppmn_fast.files import PathLike, flush_to_disk, scratch_folder
from ppmn_fast.inference.encoding import SIDES, Encoding
from ppmn_fast.inference.frozen import FrozenPPMN
from ppmn_fast.inference.model import PPMN
from ppmn_fast.nn.layers import set_backend
from ppmn_fast.picture_size import HEIGHT, MAP_HEIGHT, MAP_WIDTH, WIDTH


class _Graph(nn.Module):
    def __init__(self, model: FrozenPPMN) -> None:
        super().__init__()
        self.model = model


class _Encoder(_Graph):
    def forward(self, images: Tensor) -> list[Tensor]:
        """Each side is the streams' maps and then the picture's evidence, joined on channels."""
        encoding = self.model.encode_batch(images.float(), SIDES)  # TensorRT takes uint8 only as an input
        evidence = encoding.evidence[:, None, None, None].expand(-1, 1, MAP_HEIGHT, MAP_WIDTH)
        sides = [torch.cat([*maps, evidence], 1) for maps in (encoding.probe, encoding.gallery)]
        return [*sides, encoding.embedding] if self.model.has_embedding else sides


class _Matcher(_Graph):
    def forward(self, probe: Tensor, gallery: Tensor, *embeddings: Tensor) -> Tensor:
        for_probe, for_gallery = embeddings or (probe, gallery)  # without an embedding, these are never read
        a, b = (side[:, :-1].split(self.model.channels, 1) for side in (probe, gallery))
        probes = Encoding(a, (), for_probe, probe[:, -1, 0, 0])
        return self.model.score_all(probes, Encoding((), b, for_gallery, gallery[:, -1, 0, 0]))


def _write(module: nn.Module, inputs: dict[str, tuple[Tensor, str]], outputs: list[str], path: Path) -> None:
    """`inputs` gives an example of each input, and the name of its first axis."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    examples = tuple(example.clone(memory_format=torch.contiguous_format) for example, _ in inputs.values())
    axes = {axis: torch.export.Dim(axis) for _, axis in inputs.values()}
    shapes = torch.export.ShapesCollection()
    for example, (_, axis) in zip(examples, inputs.values()):
        shapes[example] = {0: axes[axis]}
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module.eval(),
            examples,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=shapes.dynamic_shapes(module, examples),
            verbose=False,
        )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # it holds stack traces, with this machine's paths
    program.save(path, external_data=False)
    flush_to_disk(path)


def export_onnx(model: PPMN, out: PathLike) -> list[Path]:
    """Writes out/encoder.onnx and out/matcher.onnx, in float32 and for any batch size.

    Example: encoder_path, matcher_path = export_onnx(load("runs/mine"), "exported/")
    """
    if not importlib.util.find_spec("onnxscript"):
        raise ImportError("export needs the onnx extra; pip install onnx onnxscript")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    frozen = set_backend(model.freeze(torch.float32).cpu(), "reference")
    images = torch.zeros(3, 3, HEIGHT, WIDTH, dtype=torch.uint8)
    probe, gallery, *embedding = _Encoder(frozen)(images)
    _Matcher(frozen)(probe, gallery, *embedding, *embedding)  # so that no layer prepares itself while it is traced
    inputs = {"probe": (probe[:2], "probes"), "gallery": (gallery, "candidates")}
    outputs = ["probe", "gallery"]
    if embedding:
        inputs |= {"probe_embedding": (embedding[0][:2], "probes"), "gallery_embedding": (embedding[0], "candidates")}
        outputs.append("embedding")

    encoder, matcher = Path(out, "encoder.onnx"), Path(out, "matcher.onnx")
    with scratch_folder(Path(out)) as scratch:
        _write(_Encoder(frozen), {"images": (images, "pictures")}, outputs, scratch / encoder.name)
        _write(_Matcher(frozen), inputs, ["scores"], scratch / matcher.name)
        # Two renames are not one, so the old matcher goes first: it must never stand beside a new encoder.
        matcher.unlink(missing_ok=True)
        for path in (encoder, matcher):
            (scratch / path.name).replace(path)
    return [encoder, matcher]
