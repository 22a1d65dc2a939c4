import numpy as np
import onnxruntime
import pytest
import torch

from ppmn_fast.retrieval.export import export_onnx
from tests.checks import pictures
from tests.test_models import FAST, built


@pytest.mark.parametrize("config", [{"backbone": "resnet18", **FAST}, {"streams": ["ctm"]}], ids=["fast", "paper"])
def test_onnx_runtime_gives_our_scores_at_any_batch_size(config, tmp_path):
    model = built(**config)
    encoder, matcher = map(onnxruntime.InferenceSession, export_onnx(model, tmp_path))
    for a, b in [(pictures(1), pictures(5, 1)), (torch.randint(256, (4, 3, 160, 80), dtype=torch.uint8), pictures(1))]:
        (probe, _, *for_probe), (_, gallery, *for_gallery) = (encoder.run(None, {"images": x.numpy()}) for x in (a, b))
        inputs = dict(
            zip(
                ["probe", "gallery", "probe_embedding", "gallery_embedding"], [probe, gallery, *for_probe, *for_gallery]
            )
        )
        np.testing.assert_allclose(matcher.run(None, inputs)[0], model.score(a, b), atol=2e-4)
