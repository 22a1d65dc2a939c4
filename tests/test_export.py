import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from ppmn_fast.retrieval.export import export_onnx
from tests.checks import DEFAULT, FAST, built, pictures


@pytest.mark.parametrize(
    "config", [DEFAULT, {"streams": "ctm", **FAST}, {"streams": "ctm"}], ids=["default", "light", "paper"]
)
def test_onnx_runtime_gives_our_scores_at_any_batch_size(config, tmp_path):
    model = built(**config)
    files = export_onnx(model, tmp_path)
    assert not any(text in file.read_bytes() for file in files for text in (b"ppmn_fast/", b"site-packages"))
    graph = onnx.shape_inference.infer_shapes(onnx.load(files[0])).graph
    readers = {node.op_type for node in graph.node if "images" in node.input}
    assert readers <= {"Cast", "Shape"}  # TensorRT takes uint8 only as an input
    assert onnx.TensorProto.UINT8 not in {value.type.tensor_type.elem_type for value in graph.value_info}
    encoder, matcher = map(onnxruntime.InferenceSession, files)
    for a, b in [(pictures(1), pictures(5, 1)), (torch.randint(256, (4, 3, 160, 80), dtype=torch.uint8), pictures(1))]:
        (probe, _, *for_probe), (_, gallery, *for_gallery) = (encoder.run(None, {"images": x.numpy()}) for x in (a, b))
        inputs = dict(
            zip(
                ["probe", "gallery", "probe_embedding", "gallery_embedding"], [probe, gallery, *for_probe, *for_gallery]
            )
        )
        np.testing.assert_allclose(matcher.run(None, inputs)[0], model.score(a, b), atol=2e-4)


def test_an_export_that_dies_leaves_the_old_pair(tmp_path, monkeypatch):
    def write(module, inputs, outputs, path):
        if path.name == "matcher.onnx":
            raise KeyboardInterrupt
        path.write_text("new")

    for name in ("encoder.onnx", "matcher.onnx"):
        (tmp_path / name).write_text("old")
    monkeypatch.setattr("ppmn_fast.inference.export._write", write)
    with pytest.raises(KeyboardInterrupt):
        export_onnx(built(streams="ctm", **FAST), tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old", "old"]
