"""A folded network gives the plain one's result, whatever the wiring."""

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

from ppmn_fast import set_backend
from ppmn_fast.inference.folding import folded_network


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.wiring = wiring
        self.wide, self.down = nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 32, 3, 2, 1, bias=False)
        self.one, self.other, self.skip = (
            nn.Conv2d(32, 32, 1),
            nn.Conv2d(32, 32, 1, bias=False),
            nn.Conv2d(32, 32, 1, 2),
        )
        self.norm, self.relu = nn.BatchNorm2d(32), nn.ReLU(inplace=True)
        self.pool, self.oblong = nn.MaxPool2d(3, 2, 1), nn.MaxPool2d((3, 1))

    def forward(self, x):
        return self.wiring(self, 2 * x)


def siblings(m, x):
    return torch.cat([m.wide(F.relu(m.one(x))), F.relu(m.norm(m.other(x)))], 1)


WIRINGS = {
    "shortcut": lambda m, x: m.relu(m.norm(m.wide(x)) + x),
    "strided_shortcut": lambda m, x: m.pool(m.relu(m.down(x) + m.norm(m.skip(x)))),
    "shortcut_that_broadcasts": lambda m, x: m.relu(x.mean((2, 3), keepdim=True) + m.wide(x)),
    "conv_that_broadcasts": lambda m, x: m.relu(x + m.one(x.mean((2, 3), keepdim=True))),
    "input_changed_before_the_sum": lambda m, x: m.wide(x) + m.relu(x),
    "sum_with_itself_and_a_number": lambda m, x: m.one((y := m.wide(x)) + y) + 1,
    "one_layer_twice": lambda m, x: m.wide(m.relu(m.norm(m.wide(x)))),
    "siblings": siblings,
    "input_changed_between_siblings": lambda m, x: F.relu(m.one(x)) * m.relu(x) * F.relu(m.other(x)),
    "pools": lambda m, x: m.oblong(m.wide(m.pool(m.relu(m.pool(m.wide(x)))))),
}


def with_statistics(net):
    for norm in (m for m in net.modules() if isinstance(m, nn.BatchNorm2d)):
        for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            nn.init.uniform_(values, 0.5, 1)
    return net.eval()


@pytest.mark.parametrize("backend", ["cpp", "reference"])
@pytest.mark.parametrize("wiring", WIRINGS)
@torch.no_grad()
def test_any_wiring(wiring, backend):
    net, x = with_statistics(Wired(WIRINGS[wiring])), torch.randn(10, 32, 13, 9)
    torch.testing.assert_close(
        set_backend(folded_network(net, torch.float32), backend)(x), net(x), rtol=1e-4, atol=1e-4
    )


@torch.no_grad()
def test_siblings_and_a_shortcut_leave_one_layer_each():
    for wiring, layers in (("siblings", 2), ("shortcut", 1)):
        graph = folded_network(Wired(WIRINGS[wiring]), torch.float32).graph
        assert [node.op for node in graph.nodes].count("call_module") == layers


@pytest.mark.parametrize("name", ["resnet10t", "regnetx_002", "repvgg_a0", "gcresnext26ts", "hrnet_w18_small"])
@torch.no_grad()
def test_timm_networks(name):
    net, x = with_statistics(timm.create_model(name, features_only=True)), torch.randn(2, 3, 64, 32)
    for ours, plain in zip(folded_network(net, torch.float32)(x), net(x), strict=True):
        assert (ours - plain).norm() < 1e-4 * plain.norm()


def test_a_network_that_cannot_be_folded_says_so_and_still_runs():
    net, x = Wired(lambda m, x: m.wide(x) if x.sum() > 0 else x).eval(), torch.ones(1, 32, 4, 4)
    with pytest.warns(UserWarning, match="cannot be folded"):
        folded = folded_network(net, torch.float32)
    torch.testing.assert_close(folded(x), net(x))
