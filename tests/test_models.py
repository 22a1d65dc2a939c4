import json

import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
import torchvision
from safetensors import safe_open
from torch import nn

from ppmn_fast import PPMN, last_backends, load
from ppmn_fast.functional import color_texture_maps
from ppmn_fast.models import frozen as frozen_module
from ppmn_fast.training.augmentation import NOISE
from ppmn_fast.training.fast import Objective
from ppmn_fast.training.settings import FastSettings
from tests.checks import pictures, plain_head, same_weights

FAST = {
    "head": "light",
    "norm": True,
    "tied": True,
    "embedding": True,
    "shallow": True,
    "mirror": True,
    "refined": True,
}
TRAINING_OPS = "color_texture_maps", "pyramid_conv2d", "norm_pool", "fuse_pairs"
CONFIGS = {
    "ctm-paper": {"streams": "ctm"},
    "googlenet-light": {"streams": ["sc"], "head": "light", "norm": True},
    "both-tied": {"backbone": "resnet18", **FAST, "mirror": False, "refined": False},
    "both-fast": {"backbone": "resnet18", **FAST},
}


def built(**config):
    """Batch norm gets statistics and gains of its own, so that a wrong fold shows."""
    torch.manual_seed(0)
    model = PPMN(pretrained=False, **config)
    for norm in (m for m in model.modules() if isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d)):
        norm.momentum = 1.0
        nn.init.uniform_(norm.weight, 0.5, 1.5)
        nn.init.uniform_(norm.bias, -0.2, 0.2)
    with torch.no_grad():
        model(pictures(8, 5), pictures(8, 6))
        if model.embedding:
            model.embedding([stream.trunk(pictures(8, 5)) for stream in model.each_stream()])
            model.score_weights.copy_(torch.tensor([0.5, 7, -1]))
    return model.eval()


@pytest.fixture(scope="module", params=CONFIGS)
def model(request):
    return built(**CONFIGS[request.param])


@pytest.fixture
def small():
    return built(streams=["ctm"], **FAST)


def assert_near(ours, expected, tolerance=2e-3):
    torch.testing.assert_close(ours, expected, rtol=0, atol=tolerance * expected.std().item())


@torch.no_grad()
def test_the_ctm_model_is_the_papers():
    model, a, b = built(streams=["ctm"]), pictures(3), pictures(3, 1)
    stream = model.streams["ctm"]
    convs = [m for m in stream.trunk.modules() if isinstance(m, nn.Conv2d)]

    def trunk(x):
        for number, conv in enumerate(convs):
            x = F.conv2d(x, conv.weight, conv.bias, padding=1).relu()
            x = F.max_pool2d(x, 3, 2, ceil_mode=True) if number < 2 else x
        return x

    x = (
        plain_head(stream.matching, trunk(color_texture_maps(a)), trunk(color_texture_maps(b)))
        .permute(0, 2, 3, 1)
        .flatten(1)
    )
    for layer in (stream.fc6, *model.classifier.hidden):
        x = F.linear(x, layer.weight, layer.bias).relu()
    assert [len(conv.weight) for conv in convs] == [128, 256, 512]
    assert_near(model(a, b), model.classifier.out(x))


@torch.no_grad()
def test_every_way_of_scoring_gives_forwards_logit(model):
    a, b = pictures(2), pictures(3, 1)
    i, j = torch.cartesian_prod(torch.arange(2), torch.arange(3)).T
    expected, frozen = model(a[i], b[j]).diff().view(2, 3), model.freeze()
    assert_near(model.score(a, b, "matcher"), expected)
    assert_near(frozen.score(frozen.encode(a), model.encode(b, "gallery"), "matcher"), expected)
    assert_near(frozen.score_pairs(a, frozen.encode(b), i, j, "matcher"), expected.flatten())


@torch.no_grad()
def test_training_scores_the_same_pairs_as_forward(model):
    images, i, j = pictures(5), torch.tensor([1, 0, 1]), torch.tensor([2, 2, 0])
    maps, expected = [stream.trunk(images) for stream in model.each_stream()], model(images[i], images[2 + j])
    assert_near(model.match(maps, 2, (i, j)), expected)
    assert_near(model.match(maps, 2)[3 * i + j], expected)


def test_a_training_step_reads_no_value():
    """On a GPU that would wait, and the step could not be a CUDA graph. The meta device has no values to read."""
    model = PPMN(backbone="resnet18", pretrained=False, **FAST)
    with torch.device("meta"):
        objective = Objective(model.to("meta"), nn.Linear(512, 20), FastSettings(), torch.float32, matching=True)
        objective(torch.empty(32, 3, 160, 80, dtype=torch.uint8), torch.empty(32, NOISE), torch.arange(16)).backward()
    assert all(weight.grad is not None for weight in model.parameters() if weight.requires_grad)


@torch.no_grad()
def test_the_score_is_the_weighted_sum(small):
    a, b = pictures(4), pictures(3, 1)
    units = [F.normalize(small.embedding([small.streams["ctm"].trunk(x)])) for x in (a, b)]
    assert_near(small.score(a, b, "embedding"), units[0] @ units[1].T)
    assert_near(small.score(a, b), 0.5 * small.score(a, b, "matcher") + 7 * units[0] @ units[1].T - 1)


@torch.no_grad()
def test_each_stream_has_an_equal_say_in_the_cosine():
    model, a = built(backbone="resnet18", **FAST), pictures(4)
    maps = [stream.trunk(a) for stream in model.each_stream()]
    halves = model.embedding(maps).chunk(2, 1)
    assert torch.equal(model.embedding([maps[0], 2 * maps[1]]).chunk(2, 1)[0], halves[0])
    assert_near(model.score(a, a, "embedding"), sum(F.normalize(x) @ F.normalize(x).T for x in halves) / 2)


def test_a_mirror_image_scores_as_its_picture(small):
    a, b = pictures(3), pictures(4, 1)
    assert_near(small.freeze().score(a.flip(3), b), small.score(a, b.flip(3)))


@pytest.mark.parametrize(("name", "channels"), [("googlenet", 832), ("resnet18", 256)])
def test_a_shallow_backbone_ends_at_its_own_stride_of_16(name, channels):
    trunk = PPMN("sc", name, "light", pretrained=False, shallow=True).streams["sc"].trunk
    assert trunk(pictures(2)).shape == (2, trunk.channels, 10, 5) == (2, channels, 10, 5)
    assert {conv.dilation for conv in trunk.modules() if isinstance(conv, nn.Conv2d)} == {(1, 1)}


def test_autocast_sets_the_precision_of_scoring(small):
    a, b = pictures(6), pictures(6, 1)
    with torch.autocast("cpu", torch.bfloat16):
        encoding, scores = small.encode(a), small.freeze().score(a, b)
    assert (encoding.probe[0].dtype, scores.dtype) == (torch.bfloat16, torch.float32)
    assert_near(scores, small.score(a, b), 0.1)
    assert_near(small.score(encoding, b), small.score(a, b), 0.1)


def test_tiles_do_not_change_the_scores(small, monkeypatch):
    a, b = pictures(9), pictures(70, 1)
    expected, i, j = small.score(a, b), torch.randint(9, (200,)), torch.randint(70, (200,))
    monkeypatch.setattr(frozen_module, "ENCODING_BYTES", 8 * 102_400)
    monkeypatch.setattr(frozen_module, "TILE_BYTES", 5 * 15_360)
    assert_near(small.score(a, b), expected)
    assert_near(small.score_pairs(a, small.encode(b).map(torch.Tensor.contiguous), i, j), expected[i, j])
    assert small.score(a[:0], b).shape == (0, 70)
    assert small.score(a, small.encode(b[:0])).shape == (9, 0)
    assert small.score_pairs(a, b, [], []).shape == (0,)


@pytest.mark.parametrize("folded_from", [1, 100])
def test_scoring_a_model_in_training_changes_nothing(small, monkeypatch, folded_from):
    monkeypatch.setattr(frozen_module, "FOLDED_FROM", folded_from)
    expected = small.score(pictures(2), pictures(3))
    before = {key: x.clone() for key, x in small.train().state_dict().items()}
    assert torch.equal(small.score(pictures(2), pictures(3)), expected)
    assert all(module.training for module in small.modules())
    torch.testing.assert_close(small.state_dict(), before)


def test_a_snapshot_keeps_its_weights_and_the_model_does_not(small):
    frozen, a = small.freeze(), pictures(3)
    expected = small.score(a, a)
    for tensor in small.state_dict().values():
        tensor.data.copy_(tensor * 1.5)
    assert_near(frozen.score(a, a), expected)
    assert_near(small.score(a, a), small.freeze().score(a, a))
    assert not torch.allclose(small.score(a, a), expected, atol=0.1)


def test_back_ends_share_one_state_dict_and_one_gradient():
    models = [built(streams=["ctm"], backend=backend, dropout=0, **FAST).train() for backend in ("cpp", "reference")]
    models[0].load_state_dict(models[1].state_dict())
    grads = []
    for model in models:
        model(pictures(4), pictures(4, 1)).square().sum().backward()
        assert {last_backends()[op] for op in TRAINING_OPS} == {model.backend}
        grads.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]))
    assert (grads[0] - grads[1]).norm() < 1e-2 * grads[1].norm()


def test_compiles_whole(small, tmp_path):
    a, b = pictures(2), pictures(2, 1)
    compiled = torch.compile(small, fullgraph=True, backend="aot_eager")
    assert_near(compiled(a, b), small(a, b))
    compiled.save(tmp_path / "model")
    assert same_weights(load(tmp_path / "model"), small)


def test_save_and_load(model, tmp_path):
    model.save(tmp_path / "model.safetensors")
    loaded = load(tmp_path)
    assert same_weights(loaded, model)
    assert (loaded.config, loaded.fingerprint()) == (model.config, model.fingerprint())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tensors, header: tensors.pop("classifier.out.bias"), "Missing key"),
        (lambda tensors, header: header.update(format_version=3), "format 3"),
        (lambda tensors, header: header.pop("kind"), "not a ppmn_fast model"),
        (
            lambda tensors, header: header["config"].update(streams=["sc"], backbone="hf-hub:someone/net"),
            "name of a timm model",
        ),
    ],
)
def test_a_wrong_file_is_an_error(small, tmp_path, spoil, message):
    small.save(path := tmp_path / "model")
    with safe_open(path, "pt") as file:
        tensors, header = safetensors.torch.load(path.read_bytes()), json.loads(file.metadata()["ppmn_fast"])
    spoil(tensors, header)
    safetensors.torch.save_file(tensors, path, {"ppmn_fast": json.dumps(header)})
    with pytest.raises(ValueError, match=message):
        load(path)


def test_a_missing_or_pickled_file_is_an_error(tmp_path):
    torch.save({}, tmp_path / "pickle")
    with pytest.raises(ValueError, match="damaged"):
        load(tmp_path / "pickle")
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "nothing")


def test_googlenet_takes_its_download(monkeypatch):
    made_up = torchvision.models.GoogLeNet(init_weights=False)
    monkeypatch.setattr(torchvision.models.GoogLeNet_Weights, "get_state_dict", lambda *_, **__: made_up.state_dict())
    trunk = PPMN(["sc"], head="light").streams["sc"].trunk.eval()
    assert all(torch.equal(x, made_up.state_dict()[key]) for key, x in trunk.net.state_dict().items())
    assert trunk.net.inception5b.branch2[1].conv.dilation == (2, 2)
    assert trunk(pictures(1)).shape == (1, 1024, 10, 5)
    assert trunk.inputs(torch.tensor([0, 255]).expand(1, 3, 1, 2), torch.float32)[0, 0].tolist() == [
        pytest.approx([-1, 1])
    ]


def test_a_failed_download_is_an_error(monkeypatch):
    def fail(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr(torchvision.models.GoogLeNet_Weights, "get_state_dict", fail)
    with pytest.raises(OSError, match=r"did not download.*--backbone-weights"):
        PPMN()


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv3_small_050", "convnext_atto", "vit_tiny_patch16_224"])
def test_timm_backbones_from_a_file(name, tmp_path):
    size = {"img_size": (160, 80)} if "vit" in name else {}
    state = timm.create_model(name, **size).state_dict()
    safetensors.torch.save_file(state, tmp_path / "net.safetensors")
    model = PPMN(["sc"], name, "light", tmp_path / "net.safetensors").eval()
    assert any(torch.equal(next(model.streams["sc"].trunk.parameters()), x) for x in state.values())
    assert_near(model.freeze().encode(pictures(2)).probe[0], model.encode(pictures(2)).probe[0])
    with pytest.raises(ValueError, match="not for this backbone"):
        PPMN(["sc"], "googlenet", "light", tmp_path / "net.safetensors")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m(pictures(1).float(), pictures(1)), "uint8"),
        (lambda m: m.encode(pictures(1)[..., :64]), "160 high and 80 wide"),
        (lambda m: m(pictures(1), pictures(2)), "as many"),
        (lambda m: m.score(m.encode(pictures(1), "gallery"), pictures(1)), "probe encoding"),
        (lambda m: m.score(pictures(1), pictures(1), "embedding"), "no trained embedding"),
        (lambda m: m.score_pairs(pictures(1), pictures(1), [0], [1]), "indices"),
        (lambda m: PPMN(["rgb"]), "streams must be"),
    ],
)
def test_bad_input_says_what_to_pass(call, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        call(PPMN(["ctm"], head="light"))
