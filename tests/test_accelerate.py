import copy
import pickle

import onnxruntime
import pytest
import torch
from torch import nn

from ppmn_fast import accelerate, explain, set_backend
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
    assert_near(torch.jit.trace(ours, torch.randn_like(x))(x), plain(x))
    assert_near(torch.compile(ours, fullgraph=True, backend="aot_eager")(x), plain(x))
    exported = torch.onnx.export(ours.eval(), (x,), input_names=["x"], verbose=False).model_proto.SerializeToString()
    assert_near(torch.from_numpy(onnxruntime.InferenceSession(exported).run(None, {"x": x.numpy()})[0]), plain(x))


def test_tells_what_it_left_and_why(capsys):
    accelerate(network(), verbose=True)
    lines = ["0: left, because it has a stride", "1: moved", "3: moved", "4: left, because it has groups"]
    assert capsys.readouterr().out.splitlines() == lines
