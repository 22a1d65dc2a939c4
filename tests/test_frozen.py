"""A frozen model as a module, in each precision, and with its launches replayed."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ppmn_fast import Encoding, crop, read_pictures
from ppmn_fast.nn.packed import PackedPyramid
from tests.checks import DEFAULT, FAST, assert_near, built, pictures

DEVICES = ["cpu"] + ["cuda"] * torch.cuda.is_available()


@pytest.fixture(scope="module")
def model():
    return built(**DEFAULT)


@pytest.mark.parametrize(
    ("precision", "tolerance"), [(torch.float64, 1e-3), (torch.float32, 1e-3), (torch.bfloat16, 0.1), (torch.int8, 0.3)]
)
def test_each_precision_gives_the_models_scores(cpu_kernel, model, precision, tolerance):
    a, b = pictures(3), torch.cat([pictures(3), pictures(2, 1)])
    assert_near(model.freeze(precision).score(a, b).float(), model.score(a, b), tolerance)


def test_int8_runs_the_papers_head_too():
    model, a = built(streams="ctm"), pictures(3)
    assert_near(model.freeze(torch.int8).score(a, a), model.score(a, a), 0.3)


def test_it_can_be_copied_pickled_and_moved(model):
    frozen, a = model.freeze(), pictures(2)
    expected = frozen.score(a, a)
    for other in (copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen)), frozen.to("cpu").train()):
        assert torch.equal(other.score(a, a), expected)
    assert_near(frozen(a, a.flip(0)), model(a, a.flip(0)).detach())
    assert {x.device.type for x in copy.deepcopy(frozen).to("meta").state_dict().values()} == {"meta"}


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore")
def test_a_trace_gives_the_right_result(model):
    frozen, a, b = model.freeze(), pictures(2), pictures(2, 1)
    traced = torch.jit.trace(frozen, (a, a), check_trace=False)
    assert_near(traced(b, a), frozen(b, a))
    assert_near(torch.jit.trace(model, (a, a), check_trace=False)(b, a).detach(), frozen(b, a))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("config", [DEFAULT, {"streams": "ctm", **FAST}], ids=["default", "light"])
def test_a_replay_runs_no_layer_and_gives_a_plain_calls_bits(config, device, monkeypatch):
    model = built(**config).to(device)
    frozen, inputs = model.freeze(), [(pictures(1, k), pictures(3, k + 9)) for k in range(5)]
    expected = [model.freeze().score(a, b) for a, b in inputs]
    results = [frozen.score(a, b) for a, b in inputs[:2]]
    monkeypatch.setattr(PackedPyramid, "forward", None)
    results += [frozen.score(a, b) for a, b in inputs[2:]]
    assert all(map(torch.equal, results, expected))


@pytest.mark.parametrize("most_copied", [1 << 24, 0], ids=["replayed", "too much to copy"])
def test_whole_batches_have_a_plain_calls_bits(model, monkeypatch, most_copied):
    monkeypatch.setattr("ppmn_fast._C.recording.MOST_COPIED_BYTES", most_copied)
    monkeypatch.setattr("ppmn_fast.inference.scorer.Scorer.batch", 13)
    images, frozen = pictures(39), model.freeze()
    embeddings = frozen.embed(images)
    assert torch.equal(embeddings[13:], torch.cat([model.freeze().embed(part) for part in images[13:].split(13)]))
    with patch.object(PackedPyramid, "forward", autospec=True, side_effect=PackedPyramid.forward) as forward:
        assert torch.equal(frozen.embed(images[:13]), embeddings[:13])
    assert forward.called == (most_copied == 0)


def test_threads_share_a_frozen_model(model):
    frozen, batches = model.freeze(), [pictures(2, k) for k in range(16)]
    expected = [frozen.embed(batch) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(frozen.embed, batches), expected))


def test_pictures_may_be_paths_images_or_arrays_of_any_sizes(model, tmp_path):
    image = Image.fromarray(pictures(1)[0].permute(1, 2, 0).numpy()).resize((50, 131))
    image.save(tmp_path / "a.png")
    embeddings = model.embed([tmp_path / "a.png", image, np.asarray(image), image.resize((9, 9))])
    assert embeddings.shape == (4, 512)
    torch.testing.assert_close(embeddings.norm(dim=1), torch.ones(4))
    torch.testing.assert_close(embeddings[:3], model.embed(read_pictures([image])).expand(3, -1))


def test_encodings_join(model):
    a = pictures(5)
    assert_near(model.score(Encoding.cat([model.encode(a[:2]), model.encode(a[2:])]), a), model.score(a, a))
    assert len(model.encode(a)[torch.tensor(1)]) == 1
    with pytest.raises(ValueError, match="same sides"):
        Encoding.cat([model.encode(a, "probe"), model.encode(a)])


@pytest.mark.parametrize(("device", "backend"), [("cpu", "reference"), *((device, "auto") for device in DEVICES)])
@given(left=st.integers(-20, 290), top=st.integers(-20, 390), width=st.integers(21, 300), height=st.integers(21, 400))
def test_a_box_is_cut_as_its_file_would_be_read(device, backend, left, top, width, height):
    frame = np.random.default_rng(0).integers(256, size=(400, 300, 3), dtype=np.uint8)
    expected = read_pictures([frame[max(top, 0) : top + height, max(left, 0) : left + width]])
    bgr = torch.from_numpy(frame[..., ::-1].copy()).to(device)
    ours = crop(bgr, [[left, top, left + width, top + height]], bgr=True, backend=backend)
    assert (ours.cpu().int() - expected).abs().max() <= 1


def test_embedding_a_frames_boxes(model):
    frozen, frame = model.freeze(), pictures(1)[0].permute(1, 2, 0).numpy()
    boxes = np.array([[0, 0, 80, 160], [-50, -50, 500, 500], [900, 900, 950, 990]])
    embeddings = frozen.embed(frame, boxes)
    torch.testing.assert_close(embeddings[:2], frozen.embed(pictures(1)).expand(2, -1))
    assert (embeddings.shape, frozen.embed(frame, []).shape) == ((3, 512), (0, 512))
    with pytest.raises(ValueError, match="not a width and height"):
        frozen.embed(frame, [[50, 50, 20, 40]])
    with pytest.raises(ValueError, match="in pixels"):
        frozen.embed(frame, [[0.1, 0.1, 0.5, 0.9]])
