import json
from concurrent.futures import ThreadPoolExecutor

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
from ppmn_fast.inference import scorer
from tests.checks import DEFAULT, FAST, assert_near, built, pictures, plain_head, same_weights

TRAINING_OPS = "color_texture_maps", "pyramid_conv2d", "norm_pool", "fuse_pairs"
CONFIGS = {
    "ctm-paper": {"streams": "ctm"},
    "googlenet-light": {"streams": ["sc"], "head": "light", "norm": True},
    "both-tied": {"backbone": "resnet18", **FAST, "mirror": False, "refined": False},
    "both-light": {"backbone": "resnet18", **FAST},
    "default": DEFAULT,
}


@pytest.fixture(scope="module", params=CONFIGS)
def model(request):
    return built(**CONFIGS[request.param])


@pytest.fixture
def small():
    return built(streams=["ctm"], **FAST)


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
    maps, expected = (
        [stream.trunk(images) for stream in model.each_stream()],
        model(images[i], images[2 + j]).diff()[:, 0],
    )
    probes, gallery = model.project(maps, [0, 1])
    assert_near(model.match(probes, gallery, (i, 2 + j)), expected)
    assert_near(model.match(probes, gallery)[5 * i + 2 + j], expected)


@torch.no_grad()
def test_the_score_is_the_weighted_sum(small):
    a, b = pictures(4), pictures(3, 1)
    units = [F.normalize(small.embedding(small.maps(x))[:, 0]) for x in (a, b)]
    assert_near(small.score(a, b, "embedding"), units[0] @ units[1].T)
    assert_near(small.score(a, b), 0.5 * small.score(a, b, "matcher") + 7 * units[0] @ units[1].T - 1)


@torch.no_grad()
def test_each_stream_has_an_equal_say_in_the_cosine():
    model, a = built(backbone="resnet18", **FAST), pictures(4)
    maps = [stream.trunk(a) for stream in model.each_stream()]
    halves = model.embedding(maps).unbind(1)
    assert torch.equal(model.embedding([maps[0], 2 * maps[1]])[:, 0], halves[0])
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


def test_cutting_a_job_into_parts_does_not_change_the_scores(small, monkeypatch):
    a, b = pictures(9), pictures(70, 1)
    expected, i, j = small.score(a, b), torch.randint(9, (200,)), torch.randint(70, (200,))
    monkeypatch.setattr(scorer, "ENCODING_BYTES", 8 * 102_400)
    monkeypatch.setattr(scorer, "PAIR_BYTES", 40 * 102_400)
    assert_near(small.score(a, b), expected)
    assert_near(small.score_pairs(a, small.encode(b).map(torch.Tensor.contiguous), i, j), expected[i, j])
    assert small.score(a[:0], b).shape == (0, 70)
    assert small.score(a, small.encode(b[:0])).shape == (9, 0)
    assert small.score_pairs(a, b, [], []).shape == (0,)


@pytest.mark.parametrize("frozen_from", [1, 100])
def test_threads_that_score_a_model_in_training_change_nothing(small, monkeypatch, frozen_from):
    monkeypatch.setattr("ppmn_fast.inference.model.FROZEN_FROM_PICTURES", frozen_from)
    expected = small.score(pictures(2), pictures(3))
    before = {key: x.clone() for key, x in small.train().state_dict().items()}
    with ThreadPoolExecutor(4) as pool:
        for scores in pool.map(lambda _: small.score(pictures(2), pictures(3)), range(12)):
            assert torch.equal(scores, expected)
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
        (lambda tensors, header: header.update(format_version=4), "format 4"),
        (lambda tensors, header: tensors["score_weights"].fill_(torch.nan), "score_weights is not what was saved"),
        (lambda tensors, header: (tensors["score_weights"].fill_(torch.nan), header.pop("checksums")), "holds NaN"),
        (
            lambda tensors, header: header["config"].update(streams=["sc"], backbone="convnext_xxlarge"),
            "far too few for the backbone",
        ),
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
    black_and_white = torch.tensor([0, 255], dtype=torch.uint8).expand(1, 3, 1, 2)
    assert trunk.inputs(black_and_white, torch.float32)[0, 0, 0].tolist() == pytest.approx([-1, 1])


def test_a_failed_download_is_an_error(monkeypatch):
    def fail(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr(torchvision.models.GoogLeNet_Weights, "get_state_dict", fail)
    with pytest.raises(OSError, match=r"did not download.*--backbone-weights"):
        PPMN()


@pytest.mark.parametrize(
    "name", ["resnet18", "convnext_atto", "xception41", "vit_tiny_patch16_224", "swin_tiny_patch4_window7_224"]
)
@pytest.mark.filterwarnings("ignore:this backbone cannot be folded")
def test_timm_backbones_from_a_file(name, tmp_path):
    state = timm.create_model(name).state_dict()
    safetensors.torch.save_file(state, tmp_path / "net.safetensors")
    model = PPMN(["sc"], name, "light", tmp_path / "net.safetensors").eval()
    first = next(x for x in model.streams["sc"].trunk.parameters() if x.dim() == 4)
    assert any(torch.equal(first, x) for x in state.values())
    assert_near(model.freeze().encode(pictures(2)).probe[0], model.encode(pictures(2)).probe[0])
    with pytest.raises(ValueError, match="does not hold a state_dict for googlenet"):
        PPMN(["sc"], "googlenet", "light", tmp_path / "net.safetensors")


def test_weights_as_a_training_script_saves_them(tmp_path):
    state = timm.create_model("resnet10t").state_dict()
    torch.save({"epoch": 3, "state_dict": {f"module.{key}": x for key, x in state.items()}}, tmp_path / "net.pth")
    trunk = PPMN("sc", "resnet10t", "light", tmp_path / "net.pth").streams["sc"].trunk
    assert torch.equal(trunk.net.layer2[0].conv1.weight, state["layer2.0.conv1.weight"])
    with pytest.raises(ValueError, match="does not hold a state_dict for resnet18"):
        PPMN("sc", "resnet18", "light", tmp_path / "net.pth")
    with pytest.raises(ValueError, match="no weights with the tag 'tv_in1'"):
        PPMN("sc", "resnet18.tv_in1", "light")


def test_a_stem_that_pytorch_would_corrupt_the_heap_on_learns():
    trunk = PPMN("sc", "repvgg_a0", "light", pretrained=False, shallow=True).streams["sc"].trunk
    trunk.to(memory_format=torch.channels_last)(pictures(4)).square().sum().backward()
    (stem,) = [conv for conv in trunk.modules() if isinstance(conv, nn.Conv2d) and conv.weight.shape[1:] == (3, 1, 1)]
    x = torch.randn(2, 3, 9, 8)
    torch.testing.assert_close(stem(x), F.conv2d(x, stem.weight, stride=2))
    assert type(stem) is not nn.Conv2d and stem.weight.grad.any()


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
