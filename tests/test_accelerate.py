import copy
import pickle
import threading

import onnxruntime
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint
from torchvision.models.segmentation.deeplabv3 import ASPP

from ppmn_fast import accelerate, explain, last_backends, set_backend
from tests.checks import assert_near


def network():
    return nn.Sequential(
        nn.Conv2d(3, 64, 3, 2, 1),
        nn.Conv2d(64, 64, 3, padding=1, bias=False),
        nn.ReLU(inplace=True),
        nn.Conv2d(64, 64, 3, padding=2, dilation=2),
        nn.Conv2d(64, 64, 3, padding=1, groups=2),
    )


@pytest.fixture
def nets():
    plain = network()
    return set_backend(accelerate(copy.deepcopy(plain)), "cpp"), plain


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_keeps_keys_hooks_values_strides_and_gradients(nets, precision):
    x, results = torch.randn(2, 3, 40, 30), []
    for net in nets:
        net[1].register_forward_hook(lambda layer, inputs, out: 2 * out)
        with torch.autocast("cpu", precision, precision != torch.float32), explain(net) as choices:
            out = net(x)
        results.append([out, *torch.autograd.grad(out.square().sum(), list(net.parameters()))])
        assert [choice.layer for choice in choices] == (["1", "3"] if net is nets[0] else [])
    assert list(nets[0].state_dict()) == list(nets[1].state_dict())
    assert (results[0][0].dtype, results[0][0].stride()) == (results[1][0].dtype, results[1][0].stride())
    for ours, plain in zip(*results):
        assert (ours - plain).norm() < (1e-5 if precision == torch.float32 else 0.1) * plain.norm()


@torch.no_grad()
@pytest.mark.filterwarnings("ignore")
def test_pickles_traces_compiles_and_exports(nets):
    (ours, plain), x = nets, torch.randn(2, 3, 20, 20)
    assert_near(pickle.loads(pickle.dumps(ours))(x), plain(x))
    if hasattr(torch.jit, "trace"):
        assert_near(torch.jit.trace(ours, torch.randn_like(x))(x), plain(x))
    assert_near(torch.compile(ours, fullgraph=True, backend="aot_eager")(x), plain(x))
    exported = torch.onnx.export(ours.eval(), (x,), input_names=["x"], verbose=False).model_proto.SerializeToString()
    assert_near(torch.from_numpy(onnxruntime.InferenceSession(exported).run(None, {"x": x.numpy()})[0]), plain(x))


def test_tells_what_it_left_and_why(capsys):
    accelerate(network(), verbose=True)
    lines = ["0: left, because it has a stride", "1: moved", "3: moved", "4: left, because it has groups"]
    assert capsys.readouterr().out.splitlines() == lines


@pytest.fixture
def blocks():
    plain = nn.Sequential(nn.Conv2d(3, 32, 1), ASPP(32, (2, 3, 5), 48)).eval()
    return set_backend(accelerate(copy.deepcopy(plain)), "cpp"), plain


def assert_same_step(ours, plain, run=lambda net, x: net(x)):
    x = torch.randn(2, 3, 12, 9)
    results = [
        [out := run(net, x), *torch.autograd.grad(out.square().sum(), net.parameters())] for net in (ours, plain)
    ]
    for mine, theirs in zip(*results):
        assert (mine - theirs).norm() <= 1e-4 * theirs.norm()


def test_dilated_convolutions_of_one_input_run_as_one_pyramid(blocks):
    for net in blocks:
        net[1].convs[2][0].register_forward_hook(lambda layer, inputs, out: out.mul_(2))
    with explain(blocks[0]) as choices:
        assert_same_step(*blocks)
    assert [choice.layer for choice in choices] == ["1.convs.1.0"]
    assert list(blocks[0].state_dict()) == list(blocks[1].state_dict())


@pytest.mark.filterwarnings("ignore")
def test_a_pyramid_of_layers_can_be_copied_compiled_and_checkpointed(blocks):
    ours, plain = blocks
    assert_same_step(pickle.loads(pickle.dumps(ours)), plain)
    x = torch.randn(2, 3, 12, 9)
    assert_near(torch.compile(ours, fullgraph=True, backend="aot_eager")(x), plain(x))

    def each_branch_checkpointed(net, x):
        maps = net[0](x)
        return net[1].project(torch.cat([checkpoint(one, maps, use_reentrant=False) for one in net[1].convs], 1))

    assert_same_step(ours, plain, each_branch_checkpointed)


@torch.no_grad()
def test_a_sibling_that_is_called_alone_gets_no_stale_output(blocks):
    (first, second), plain = (blocks[0][1].convs[number][0] for number in (1, 2)), blocks[1][1].convs[2][0]
    x, other = torch.randn(2, 2, 32, 8, 8)
    first(x)
    assert_near(second(other), plain(other))
    first(x)
    assert_near(second(x.add_(1)), plain(x))
    first(x)
    second.weight.mul_(3), plain.weight.mul_(3)
    assert_near(second(x), plain(x))


def test_dynamic_compilation_serves_every_size_on_the_kernel():
    plain = nn.Sequential(nn.Conv2d(128, 128, 3, padding=1))
    torch.compiler.reset()
    compiled = torch.compile(accelerate(copy.deepcopy(plain)), fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in [(2, 128, 9, 7), (3, 128, 12, 5), (5, 128, 6, 11)]:
            x = torch.randn(shape)
            assert_near(compiled(x), plain(x))
    assert last_backends()["pyramid_conv2d"] == "cpp"


@pytest.mark.parametrize("side", [1, 30])
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_auto_compiles_as_one_graph(precision, trains, side):
    plain, x = nn.Conv2d(64, 64, 3, padding=1), torch.randn(2, 64, side, side)
    torch.compiler.reset()
    compiled = torch.compile(accelerate(copy.deepcopy(plain)), fullgraph=True, backend="eager")
    with torch.set_grad_enabled(trains), torch.autocast("cpu", precision, precision != torch.float32):
        assert (compiled(x) - plain(x)).norm() < 0.02 * plain(x).norm()


def test_a_gradient_penalty_has_the_same_gradients(blocks):
    def input_gradient(net, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(net(x).tanh().sum(), x, create_graph=True)[0]

    assert_same_step(*blocks, input_gradient)


@torch.no_grad()
@pytest.mark.filterwarnings("ignore")
def test_tangents_keywords_and_complex_numbers_work_as_before(nets):
    x, tangent = torch.randn(2, 2, 64, 9, 9)
    with forward_ad.dual_level():
        assert_near(*(forward_ad.unpack_dual(net[1](input=forward_ad.make_dual(x, tangent))).tangent for net in nets))
    assert torch.equal(*(net[1].to(torch.complex64)(torch.complex(x, tangent)) for net in nets))


class Counting(nn.Module):
    """While it runs, another thread calls a module of its own."""

    other_results = []  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Sequential(nn.Conv2d(32, 48, 3, padding=r, dilation=r)) for r in (2, 3))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.last = torch.cat([branch(x) for branch in self.branches], 1)
        other = threading.Thread(target=lambda: self.other_results.append(nn.ReLU()(torch.ones(()))))
        other.start(), other.join()
        return self.last


def test_looking_for_siblings_disturbs_no_hook_state_or_thread(capsys):
    net, hooked = Counting(), []
    last = net(torch.randn(1, 32, 4, 4))
    net.branches[0].register_forward_hook(lambda *_: hooked.append(1))
    accelerate(net, verbose=True)
    assert "a pyramid of 2" in capsys.readouterr().out
    assert (hooked, net.calls, Counting.other_results) == ([], 1, [1, 1])
    assert net.last is last


@pytest.mark.parametrize("change", [{"stride": (2, 2)}, {"padding": (0, 0)}, {"padding_mode": "reflect"}], ids=str)
def test_a_layer_that_is_changed_afterwards_obeys(nets, blocks, change):
    for layers in ([net[1] for net in nets], [net[1].convs[1][0] for net in blocks]):
        for layer in layers:
            vars(layer).update(change)
        x = torch.randn(2, layers[0].in_channels, 12, 9)
        assert torch.equal(layers[0](x), layers[1](x))


def test_a_parametrized_weight_is_worked_out_once(nets):
    layer, calls = nets[0][1], []
    parametrize.register_parametrization(layer, "weight", counted := nn.Identity())
    counted.register_forward_hook(lambda *_: calls.append(1))
    layer(torch.randn(2, 64, 12, 9))
    assert calls == [1]
