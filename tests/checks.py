"""Plain definitions to check against, and tolerances derived from PyTorch's own error."""

import subprocess
import sys
from dataclasses import asdict

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from ppmn_fast import PPMN
from ppmn_fast.models.config import PRESETS

DEFAULT = asdict(PRESETS["fast"])
TILE_FLOOR = 15 * 2 * 2**-23  # Winograd's points multiply the transforms' own roundings by 15
FAST = {"head": "light"} | dict.fromkeys(["norm", "tied", "embedding", "shallow", "mirror", "refined"], True)


def histogram_bins(image, radius=3):
    """uint8 [3, H, W] -> [7, H, W]: each pixel's bin in R, G, B, H, S, V and SILTP."""
    r, g, b = rgb = image.cpu().numpy().astype(int)
    value, spread = rgb.max(0), np.ptp(rgb, axis=0)
    circle = np.maximum(6 * spread, 1)
    hue = 8 * (np.select([r == value, g == value], [g - b, 2 * spread + b - r], 4 * spread + r - g) % circle) // circle
    gray = (77 * r + 150 * g + 29 * b + 128) // 256
    y, x = np.indices(gray.shape)
    code = 0
    for digit, (dy, dx) in enumerate([(0, 1), (-1, 0), (0, -1), (1, 0)]):
        other = gray[(y + radius * dy).clip(0, y.max()), (x + radius * dx).clip(0, x.max())]
        code += 3**digit * np.select([10 * other < 7 * gray, 10 * other > 13 * gray], [1, 2])
    saturation = np.minimum(8 * spread // np.maximum(value, 1), 7)
    return np.stack([r // 32, g // 32, b // 32, hue, saturation, value // 32, code * 16 // 81])


def plain_histograms(images, radius=3):
    count, _, height, width = images.shape
    maps = torch.zeros(count, 64, height // 4, width // 4, dtype=torch.float64)
    for image, out in zip(images, maps):
        channels = histogram_bins(image, radius) + 8 * np.arange(7)[:, None, None]
        for y, x in np.ndindex(out.shape[1:]):
            window = channels[:, max(4 * y - 2, 0) : 4 * y + 6, max(4 * x - 2, 0) : 4 * x + 6]
            out[:, y, x] = torch.from_numpy(np.bincount(window.ravel(), minlength=64) / 64)
    return maps


def plain_pyramid(x, weights, biases, rates):
    return torch.cat([F.conv2d(x, w, b, padding="same", dilation=r) for w, b, r in zip(weights, biases, rates)], 1)


def plain_pool(x, size):
    """Padded far enough that a map smaller than the window has one window too."""
    short = [max(size - side, 0) for side in x.shape[2:]]
    return F.max_pool2d(F.pad(x, (0, short[1], 0, short[0]), value=-torch.inf), size, 2, ceil_mode=True)


def plain_head(head, a, b):
    """The head as the paper writes it, from the module's weights."""
    hidden = torch.cat([branch(torch.cat([a, b], 1)) for branch in head.branches], 1).relu()
    return plain_pool(head.fuse(hidden).relu(), head.pool)


def pictures(count, seed=0):
    """Blocks of colour, which tell pictures apart better than noise does."""
    blocks = torch.randint(256, (count, 3, 8, 4), generator=torch.Generator().manual_seed(seed))
    return F.interpolate(blocks.float(), (160, 80), mode="bilinear").byte()


def built(**config):
    """A model whose batch norms have statistics and gains of their own, so that a wrong fold shows."""
    torch.manual_seed(0)
    model = PPMN(pretrained=False, **config)
    for norm in (m for m in model.modules() if isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d)):
        norm.momentum = 1.0
        nn.init.uniform_(norm.weight, 0.5, 1.5)
        nn.init.uniform_(norm.bias, -0.2, 0.2)
    with torch.no_grad():
        model(pictures(8, 5), pictures(8, 6))
        if model.embedding:
            model.embedding(model.maps(pictures(8, 5)))
            model.score_weights.copy_(torch.tensor([0.5, 7, -1]))
    return model.eval()


def assert_near(ours, expected, tolerance=2e-3):
    torch.testing.assert_close(ours, expected, rtol=0, atol=tolerance * expected.std().item())


def value_and_grads(function, inputs, grad):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = function(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, grad.to(out))]


def assert_as_accurate(ours, plain, inputs, grad, value_factor=2, float_floor=4e-7):
    """Our error against float64 is at most twice PyTorch's own, and four times for gradients, plus a floor."""
    exact = value_and_grads(plain, [x.double() for x in inputs], grad.to(inputs[0].dtype))
    results = value_and_grads(ours, inputs, grad), value_and_grads(plain, inputs, grad)
    for number, (truth, mine, theirs) in enumerate(zip(exact, *results)):
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
        floor = max(torch.finfo(mine.dtype).eps / 2, float_floor) * truth.norm()
        allowed = (4 if number else value_factor) * (theirs - truth).norm() + floor
        assert (mine - truth).norm() <= allowed, f"result {number}"


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=550, **options
    )


def same_weights(first, second):
    states = first.state_dict(), second.state_dict()
    return states[0].keys() == states[1].keys() and all(torch.equal(x, states[1][key]) for key, x in states[0].items())
