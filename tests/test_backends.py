"""The choice of back end, and the kernels at the edges of a process and of 32 bits."""

import itertools
import multiprocessing
import sys

import pytest
import torch

from ppmn_fast import PyramidConv2d, PyramidMatching, explain, last_backends, set_backend
from ppmn_fast._C import library, products
from ppmn_fast.functional import color_texture_maps
from ppmn_fast.kernels.errors import LaunchError
from ppmn_fast.ops import chooser
from ppmn_fast.ops.checks import faults
from ppmn_fast.ops.fuse_pairs import Pairing, fuse_pairs
from ppmn_fast.ops.prepared_fusion import PreparedFusion
from ppmn_fast.ops.prepared_pyramid import PreparedPyramid
from tests.checks import pictures, plain_head, plain_histograms, python

DEVICES = ["cpu"] + ["cuda"] * torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_the_checks_of_ppmn_info_pass(dtype):
    assert dict(faults("cpp", torch.device("cpu"), dtype)) == dict.fromkeys(
        ["color_texture_maps", "pyramid_conv2d", "fuse_pairs"]
    )


def test_auto_takes_the_reference_where_no_kernel_can_run():
    head, a = PyramidMatching(32, (64,), (1,), 64).double(), torch.randn(2, 32, 10, 5).double()
    torch.testing.assert_close(head(a, a), plain_head(head, a, a))
    assert last_backends()["fuse_pairs"] == last_backends()["pyramid_conv2d"] == "reference"


def test_import_and_info_work_without_triton_or_cupy():
    script = "import sys; sys.modules.update(triton=None, cupy=None); from ppmn_fast.cli import main; main(['info'])"
    printed = python("-c", script).stdout
    assert all(text in printed for text in ("pip install triton", "pip install cupy-cuda", "cpp        works"))


def test_a_gpu_without_triton_still_has_a_chooser(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A card")
    monkeypatch.setattr(chooser, "missing", lambda _: "it does not load")
    monkeypatch.setitem(sys.modules, "triton", None)
    assert chooser.chooser_for.__wrapped__(torch.device("cuda")).file.name.startswith("choices-A-card-torch")


def test_info_gives_the_remedy_when_the_cpp_build_is_missing():
    hidden = "sys.modules['ppmn_fast._C.portable'] = None"
    result = python("-c", f"import sys; {hidden}; from ppmn_fast.cli import main; main(['info'])")
    assert "reinstall ppmn-fast" in result.stdout


def test_without_the_cpp_build_a_model_runs_on_the_reference_and_says_so_once():
    script = """
import sys; sys.modules['ppmn_fast._C.portable'] = None
import torch, ppmn_fast
model, images = ppmn_fast.PPMN('ctm', head='light').freeze(), torch.zeros(2, 3, 160, 80, dtype=torch.uint8)
print([model.score(images, images).shape for _ in range(3)][-1], set(ppmn_fast.last_backends().values()))
"""
    result = python("-W", "always", "-c", script)
    assert result.stdout == "torch.Size([2, 2]) {'reference'}\n"
    assert result.stderr.count("UserWarning: ppmn_fast runs on PyTorch's own ops") == 1


def test_each_layer_tells_which_back_end_ran_and_why():
    head, a = PyramidMatching(32, (64,), (1,), 64), torch.randn(1, 32, 10, 5)
    with explain(head) as choices:
        head.all_pairs(a, a)
    assert [choice.layer for choice in choices] == ["branches", "branches", "fuse", "fuse"]
    assert str(choices[2]).startswith("fuse: fuse_pairs on reference, because so few pairs")
    assert last_backends()["fuse_pairs"] == "reference"
    head(a, a)
    assert len(choices) == 4


@pytest.mark.filterwarnings("error")  # a kernel that is wrong is passed over with a warning
@pytest.mark.parametrize("winner", ["PyTorch", "our products", "its products"])
def test_with_amx_a_race_decides_who_multiplies(cpu_kernel, monkeypatch, tmp_path, winner):
    times = {"PyTorch": [1, 2, 2], "our products": [2, 1, 2], "its products": [2, 2, 1]}[winner]
    clock = iter(times * 9)
    racing = chooser.Chooser(lambda work: next(clock), tmp_path / "choices.json")
    monkeypatch.setattr(chooser, "chooser_for", lambda _: racing)
    features = library.cpu_features() | {"amx", "neon"}
    monkeypatch.setattr(library, "cpu_features", lambda: features)
    head, a = PyramidMatching(256, (256,), (1,), 256).bfloat16(), torch.randn(4, 256, 10, 5).bfloat16()
    ours = head.all_pairs(a, a[:3])
    ours.sum().backward()
    routes = {key.split()[0]: (route.backend, route.variant) for key, route in racing.choices.items()}
    expected = {"PyTorch": ("reference", 0), "our products": ("cpp", 0), "its products": ("cpp", 1)}[winner]
    assert routes == dict.fromkeys(["pyramid_conv2d", "fuse_pairs"], expected)
    exact = plain_head(head.float(), a[:3].float(), a[:3].float())
    assert (ours[[0, 1, 2], [0, 1, 2]] - exact).norm() < 0.03 * exact.norm()


@pytest.mark.filterwarnings("error")
def test_frozen_layers_race_with_their_weights_packed(cpu_kernel, monkeypatch, tmp_path):
    packings, pack_into = [], products.pack_into
    monkeypatch.setattr(products, "pack_into", lambda *arguments: packings.append(pack_into(*arguments)))
    times = itertools.cycle([2, 1, 2])

    def clock(work):
        packings.clear()
        work()
        assert not packings
        return next(times)

    racing = chooser.Chooser(clock, tmp_path / "choices.json")
    monkeypatch.setattr(chooser, "chooser_for", lambda _: racing)
    features = library.cpu_features() | {"amx", "neon"}
    monkeypatch.setattr(library, "cpu_features", lambda: features)
    head, a = PyramidMatching(256, (256,), (1,), 256), torch.randn(4, 256, 10, 5).bfloat16()
    with torch.no_grad():
        exact = plain_head(head, a.float(), a.float())
        head.pack(torch.bfloat16)
        assert (head.pairs(a, a, range(4), range(4)) - exact).norm() < 0.03 * exact.norm()
    assert [("frozen" in key, route.backend) for key, route in racing.choices.items()] == [(True, "cpp")] * 2


@pytest.mark.parametrize("frozen", [False, True])
def test_a_winner_that_fails_at_a_real_launch_gives_way_to_pytorch(monkeypatch, tmp_path, frozen):
    times, failures = itertools.cycle([2, 1, 2]), []
    racing = chooser.Chooser(lambda work: next(times), tmp_path / "choices.json")
    monkeypatch.setattr(chooser, "chooser_for", lambda _: racing)
    features = library.cpu_features() | {"amx", "neon"}
    monkeypatch.setattr(library, "cpu_features", lambda: features)
    head, a = PyramidMatching(256, (256,), (1,), 256).bfloat16(), torch.randn(4, 256, 10, 5).bfloat16()
    if frozen:
        head.pack(torch.bfloat16)
    expected = set_backend(head, "reference").all_pairs(a, a)
    set_backend(head, "auto").all_pairs(a, a)

    def fail(*_):
        failures.append(1)
        raise LaunchError("no C compiler")

    monkeypatch.setattr(PreparedPyramid, "forward", fail)
    monkeypatch.setattr(PreparedFusion, "forward", fail)
    with pytest.warns(UserWarning, match="passed over.*no C compiler"):
        assert torch.equal(head.all_pairs(a, a), expected)
    failures.clear()
    with explain(head) as choices:
        head.all_pairs(a, a)
    assert not failures
    assert all("no C compiler" in str(choice) for choice in choices)
    assert {route.backend for route in chooser.Chooser(None, racing.file).choices.values()} == {"cpp"}
    with pytest.raises(LaunchError):
        set_backend(head, "cpp").all_pairs(a, a)


def _in_child(images, results):
    results.put(color_texture_maps(images, backend="cpp").numpy())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_works_after_a_fork():
    images, fork = pictures(4), multiprocessing.get_context("fork")
    expected, results = color_texture_maps(images, backend="cpp"), fork.Queue()  # the parent's threads now exist
    fork.Process(target=_in_child, args=(images, results), daemon=True).start()
    assert torch.equal(torch.from_numpy(results.get(timeout=30)), expected)
    workers = torch.utils.data.DataLoader(
        images,
        4,
        num_workers=1,
        timeout=30,
        multiprocessing_context=fork,
        collate_fn=lambda x: color_texture_maps(torch.stack(x)),
    )
    assert torch.equal(next(iter(workers)), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_histograms_past_2_to_the_31_elements(device):
    image = pictures(1).to(device)
    maps = color_texture_maps(image.expand(42_000, -1, -1, -1), dtype=torch.bfloat16)
    assert maps.numel() > 2**31
    assert torch.equal(maps[-1:].double().cpu(), plain_histograms(image))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [1, 3])
@torch.no_grad()
def test_pairs_past_65535_and_maps_past_2_to_the_31_elements(device, size):
    backend = "cpp" if device == "cpu" else "triton"
    # Pages that are never touched take no memory.
    b = torch.empty(2**31 // 64 + 300, 2, 2, 16, device=device).permute(0, 3, 1, 2)
    b[-300:] = torch.randn(300, 16, 2, 2)
    a, weight, bias = (torch.randn(shape, device=device) for shape in [(220, 16, 2, 2), (16, 16, size, size), (16,)])
    i, j = torch.cartesian_prod(torch.arange(220), torch.arange(len(b) - 300, len(b))).to(device).T
    ours = fuse_pairs(a, b, Pairing((i, j), 2), weight, bias, backend=backend, always=True)
    plain = fuse_pairs(a, b[-300:], Pairing(None, 2), weight, bias, backend="reference")
    assert len(ours) > 65_535
    assert (ours - plain).abs().max() < (1e-4 if device == "cpu" else 0.1)


@needs_gpu
@torch.no_grad()
def test_pyramid_past_2_to_the_31_elements():
    pyramid = PyramidConv2d(2048, (64,), (1,), "triton").cuda().half()
    x = torch.randn(21_000, 10, 5, 2048, device="cuda", dtype=torch.float16).permute(0, 3, 1, 2)
    torch.testing.assert_close(pyramid(x)[-2:], pyramid.branches[0](x[-2:]), rtol=0, atol=0.01)


@needs_gpu
@torch.no_grad()
def test_the_last_device_a_side_stream_and_graph_replay():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    head = PyramidMatching(64, (64, 64), (1, 2), 64, 1, 2, backend="triton").to(device).half()
    images, graph, stream = pictures(3).to(device), torch.cuda.CUDAGraph(), torch.cuda.Stream(device)

    def work():
        maps = color_texture_maps(images, dtype=torch.float16, backend="cupy")[..., :10, :5]
        return maps, head(maps, maps)

    maps, out = work()  # while device 0 is current
    torch.testing.assert_close(out, plain_head(head, maps, maps), rtol=0, atol=0.01)
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=stream):
        maps, out = work()
    images.copy_(pictures(3, seed=1))
    graph.replay()
    assert torch.equal(maps.double().cpu(), plain_histograms(images)[..., :10, :5])
    torch.testing.assert_close(out, plain_head(head, maps, maps), rtol=0, atol=0.01)
